/* Floating-point instructions and conversions. The 16-bit types compute in f64 and round once. */
#include "machine.h"
#include <fenv.h>

/* The translator brackets an instruction with this when it does not round to nearest. */
OP(set_rounding) { fesetround((int[]){FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD}[in->mode]); }

/* -0 is less than +0. A NaN loses unless `mode` (.NaN) is set. */
#define EXTREME(beats, zero) \
    (a != a ? (mode ? a : b) : b != b ? (mode ? b : a) : a == b ? (zero ? a : b) : a beats b ? a : b)

#define FLOATING(T, f)                                                                        \
    COMPARISON(T)                                                                             \
    LANEWISE(add, T, a + b) LANEWISE(sub, T, a - b) LANEWISE(mul, T, a * b)                   \
    LANEWISE(div, T, a / b) LANEWISE(fma, T, fma##f(a, b, c)) LANEWISE(rcp, T, 1 / a)         \
    LANEWISE(neg, T, -a) LANEWISE(abs, T, fabs##f(a)) LANEWISE(copysign, T, copysign##f(b, a)) \
    LANEWISE(min, T, EXTREME(<, signbit(a))) LANEWISE(max, T, EXTREME(>, signbit(b)))         \
    LANEWISE(sqrt, T, sqrt##f(a)) LANEWISE(rsqrt, T, 1 / sqrt(a))                             \
    LANEWISE(ex2, T, exp2##f(a)) LANEWISE(tanh, T, tanh##f(a))                                \
    LANEWISE(saturate, T, a > 0 ? MIN(a, 1) : 0)                                              \
    LANEWISE(relu, T, a <= 0 ? 0 : a)                                                         \
    LANEWISE(flush, T, fabs##f(a) < b ? copysign##f(0, a) : a)                                \
    CONVERT(T##_from_s64, T, s64, a) CONVERT(T##_from_u64, T, u64, a)                         \
    OP(classify_##T) { /* `mode` has a bit for each class: NaN, infinite, subnormal, other */ \
        u32 bits = 0;                                                                         \
        EACH(lane, mask) {                                                                    \
            int class = fpclassify(ARG(T, 1)[lane]);                                          \
            int bit = class == FP_NAN ? 0 : class == FP_INFINITE ? 1 : class == FP_SUBNORMAL ? 2 : 3; \
            bits |= (in->mode >> bit & 1) << lane;                                            \
        }                                                                                     \
        set_bits(ARG(u32, 0), bits, mask);                                                    \
    }
FLOATING(f32, f) FLOATING(f64, )

/* Approximate instructions err by as much as the PTX manual allows, up or down as a hash of the
 * input says. A result that is zero or a power of two is left exact: libdevice counts on that. */
static inline bool errs_upward(f64 input) { return bits_of_f32(input) * 0x9E3779B1u >> 31; }

static inline bool is_kept(f64 exact) {
    u64 bits;
    memcpy(&bits, &exact, 8);
    return !(bits << 12) || exact != exact;
}

/* The float32 that is farthest from `exact` and within `bound` of it, or else the nearest. */
static inline f32 off_by(f64 exact, f64 bound, f64 input) {
    if (is_kept(exact) || !isfinite((f32)exact)) return exact;
    f32 far = exact + (errs_upward(input) ? bound : -bound);
    if (fabs(far - exact) > bound) far = nextafterf(far, exact);
    return fabs(far - exact) > bound ? exact : far;
}

static inline f32 off_by_share(f64 exact, f64 share, f64 input) { return off_by(exact, share * fabs(exact), input); }

static inline f32 off_by_ulps(f64 exact, int ulps, f64 input) {
    f32 power = f32_from_bits(bits_of_f32(exact) & 0x7F800000);
    return off_by(exact, ulps * 0x1p-23 * (fabs(exact) < power ? power / 2 : power), input);
}

static inline f32 within_one(f32 a) { return a > 1 ? 1 : a < -1 ? -1 : a; }

static inline f32 wave(f64 exact, f32 angle) {
    return within_one(off_by(exact, fabsf(angle) <= 2 * M_PI ? exp2(-20.5) : exp2(-14.7), angle));
}

LANEWISE(ex2_approx, f32, off_by_ulps(exp2(a), 2, a))
LANEWISE(rcp_approx, f32, off_by_ulps(1.0 / a, 1, a))
LANEWISE(div_full, f32, off_by_ulps((f64)a / b, 2, a + b))
LANEWISE(div_approx, f32, fabsf(b) > 0x1p126f ? a * copysignf(0, b) : off_by_ulps((f64)a / b, 2, a + b))
LANEWISE(sqrt_approx, f32, off_by_share(sqrt(a), 0x1p-23, a))
LANEWISE(rsqrt_approx, f32, off_by_share(1 / sqrt(a), exp2(-22.9), a))
LANEWISE(lg2_approx, f32, off_by(log2(a), 0x1p-22 * MAX(1, fabs(log2(a))), a))
LANEWISE(tanh_approx, f32, within_one(off_by_share(tanh(a), 0x1p-11, a)))
LANEWISE(sin_approx, f32, wave(sin(a), a))
LANEWISE(cos_approx, f32, wave(cos(a), a))

/* With .ftz, these read and give only the upper word. */
static inline f64 upper_word(f64 a) {
    u64 bits;
    memcpy(&bits, &a, 8);
    bits &= ~0ull << 32;
    f64 cut;
    memcpy(&cut, &bits, 8);
    return a != a ? a : cut;
}
LANEWISE(rcp_coarse, f64, upper_word(1 / upper_word(a)))
LANEWISE(rsqrt_coarse, f64, upper_word(1 / sqrt(upper_word(a))))

/* Rounding to odd keeps enough for a second, narrower rounding to be the correct one. */
static f64 odd_sum(f64 a, f64 b) {
    f64 sum = a + b, part = sum - a, error = (a - (sum - part)) + (b - part);
    u64 bits;
    memcpy(&bits, &sum, 8);
    return !isfinite(sum) || error == 0 || bits & 1 ? sum : nextafter(sum, copysign(INFINITY, error));
}
LANEWISE(fma_narrow, f64, odd_sum(a * b, c))
CONVERT(odd_f64_from_s64, f64, s64, odd_sum(a & ~0xFFFFFFFFll, a & 0xFFFFFFFF))
CONVERT(odd_f64_from_u64, f64, u64, odd_sum(a & ~0xFFFFFFFFull, a & 0xFFFFFFFF))

/* The bits of `value` in a narrower IEEE format. */
u32 round_to_format(f64 value, int exponent_bits, int fraction_bits, Rounding rounding) {
    u32 infinity = ((1u << exponent_bits) - 1) << fraction_bits;
    if (value != value) return infinity | ((1u << fraction_bits) - 1);
    u64 bits;
    memcpy(&bits, &value, 8);
    bool negative = bits >> 63;
    u32 sign = (u32)negative << (exponent_bits + fraction_bits);
    if (value == 0 || isinf(value)) return sign | (value == 0 ? 0 : infinity);

    int exponent = (int)(bits >> 52 & 0x7FF) - 1023 + (1 << (exponent_bits - 1)) - 1;
    int dropped = MIN(52 - fraction_bits + MAX(1 - exponent, 0), 63);
    u64 significand = (bits & ((1ull << 52) - 1)) | 1ull << 52;
    u64 kept = significand >> dropped, rest = significand - (kept << dropped), half = 1ull << (dropped - 1);
    bool outward = rounding == (negative ? DOWNWARD : UPWARD);
    bool nearest = rounding == NEAREST_EVEN || rounding == NEAREST_AWAY;
    kept += nearest ? rest + (rounding == NEAREST_AWAY || kept & 1) > half : outward && rest;
    u64 magnitude = ((u64)MAX(exponent - 1, 0) << fraction_bits) + kept;
    return sign | (magnitude < infinity ? magnitude : nearest || outward ? infinity : infinity - 1);
}

CONVERT(f64_from_f32, f64, f32, a)
CONVERT(f64_from_f16, f64, u16, f16_value(a))
CONVERT(f64_from_bf16, f64, u16, bf16_value(a))
CONVERT(f32_from_f64, f32, f64, a)
CONVERT(f16_from_f64, u32, f64, round_to_format(a, 5, 10, mode))
CONVERT(bf16_from_f64, u32, f64, round_to_format(a, 8, 7, mode))
CONVERT(tf32_from_f64, u32, f64, round_to_format(a, 8, 10, mode) << 13)
LANEWISE(clamp, f64, a < b ? b : a > c ? c : a)
LANEWISE(integral, f64, mode == NEAREST_EVEN ? rint(a) : mode == TOWARD_ZERO ? trunc(a) : mode == DOWNWARD ? floor(a) : ceil(a))

/* These saturate. Operand 2 is what a NaN becomes. */
LANEWISE4(s64_from_f64, s64, f64, s64, s64, s64, a != a ? b : a >= 0x1p63 ? INT64_MAX : a < -0x1p63 ? INT64_MIN : (s64)a)
LANEWISE4(u64_from_f64, u64, f64, u64, u64, u64, a != a ? b : a >= 0x1p64 ? UINT64_MAX : a < 0 ? 0 : (u64)a)
