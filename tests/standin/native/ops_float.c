/* Floating-point instructions and conversions. The 16-bit types compute in f64 and round once.
 * Approximate instructions give the accurate result, which is within their error bounds. */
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

LANEWISE(lg2, f32, log2f(a)) LANEWISE(sin, f32, sinf(a)) LANEWISE(cos, f32, cosf(a))
LANEWISE(div_approx, f32, fabsf(b) > 0x1p126f ? a * copysignf(0, b) : a / b)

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
