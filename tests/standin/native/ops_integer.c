/* Integer, bit and predicate instructions. */
#include "machine.h"

void write_masked(void *to, const void *values, size_t value_bytes, u32 mask) {
    if (value_bytes == 4) {
        u32 *restrict out = to;
        ALL(lane) out[lane] ^= (out[lane] ^ ((const u32 *)values)[lane]) & -(mask >> lane & 1);
    } else {
        u64 *restrict out = to;
        ALL(lane) out[lane] ^= (out[lane] ^ ((const u64 *)values)[lane]) & (u64)(s32)-(mask >> lane & 1);
    }
}

#define BITS(T) (8 * sizeof(T))
#define IS_SIGNED(T) ((T)-1 < 0)

/* The low bits of these do not depend on sign or on the bits above, so two widths serve all. */
#define MODULAR(T)                                                             \
    LANEWISE(mov, T, a) LANEWISE(add, T, a + b) LANEWISE(sub, T, a - b)        \
    LANEWISE(mul, T, a * b) LANEWISE(mad, T, a * b + c) LANEWISE(neg, T, -a)   \
    LANEWISE(and, T, a & b) LANEWISE(or, T, a | b) LANEWISE(xor, T, a ^ b)     \
    LANEWISE(not, T, ~a)                                                       \
    LANEWISE4(shl_##T, T, T, u32, T, T, b < BITS(T) ? a << b % BITS(T) : 0)    \
    OP(select_##T) {                                                           \
        T result[WARP];                                                        \
        const u32 bits = PREDICATE(3);                                         \
        ALL(lane) {                                                            \
            T a = ARG(T, 1)[lane], b = ARG(T, 2)[lane];                        \
            result[lane] = b ^ ((a ^ b) & (T)(s32)-(bits >> lane & 1));        \
        }                                                                      \
        write_masked(ARG(T, 0), result, sizeof(T), mask);                      \
    }
MODULAR(u32) MODULAR(u64)

/* Division by zero gives all ones, as on hardware. */
#define TYPED(T, Wide)                                                                               \
    COMPARISON(T)                                                                                    \
    LANEWISE(min, T, MIN(a, b)) LANEWISE(max, T, MAX(a, b))                                          \
    LANEWISE(sad, T, c + (a < b ? b - a : a - b))                                                    \
    LANEWISE(mulhi, T, (Wide)a * (Wide)b >> BITS(T))                                                 \
    LANEWISE(div, T, !b ? (T)-1 : IS_SIGNED(T) && b == (T)-1 ? -a : a / b)                           \
    LANEWISE(rem, T, !b ? (T)-1 : IS_SIGNED(T) && b == (T)-1 ? 0 : a % b)                            \
    LANEWISE4(shr_##T, T, T, u32, T, T, IS_SIGNED(T) || b < BITS(T) ? a >> MIN(b, (u32)BITS(T) - 1) : 0)
TYPED(s16, s32) TYPED(u16, u32) TYPED(s32, s64) TYPED(u32, u64)
TYPED(s64, __int128) TYPED(u64, unsigned __int128)

LANEWISE(abs, s16, a < 0 ? -a : a) LANEWISE(abs, s32, a < 0 ? -a : a) LANEWISE(abs, s64, a < 0 ? -a : a)

#define WIDENING(T, Wide) LANEWISE4(mulwide_##T, Wide, T, T, T, T, (Wide)a * (Wide)b)
WIDENING(s16, s32) WIDENING(u16, u32) WIDENING(s32, s64) WIDENING(u32, u64)

#define RESIZING(T) CONVERT(extend_##T, s64, T, a) CONVERT(truncate_##T, T, u64, a)
RESIZING(s8) RESIZING(u8) RESIZING(s16) RESIZING(u16) RESIZING(s32) RESIZING(u32)

/* Operand 3 is the carry in and operand 4 the carry out; for subtraction, the borrow. */
#define CARRYING(name, T, operator)                                                                     \
    OP(name##_##T) {                                                                                    \
        EACH(lane, mask) {                                                                              \
            unsigned __int128 total =                                                                   \
                (unsigned __int128)ARG(T, 1)[lane] operator ARG(T, 2)[lane] operator ARG(u32, 3)[lane]; \
            ARG(T, 0)[lane] = total;                                                                    \
            ARG(u32, 4)[lane] = total >> BITS(T) & 1;                                                   \
        }                                                                                               \
    }
CARRYING(addc, u32, +) CARRYING(addc, u64, +) CARRYING(subc, u32, -) CARRYING(subc, u64, -)

static u64 low_bits(u32 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

static u64 extract_field(u64 a, u32 start, u32 length, u32 width, bool is_signed) {
    if (!length) return 0;
    u32 inside = start >= width ? 0 : MIN(length, width - start);
    u64 field = inside ? a >> start & low_bits(inside) : 0;
    bool negative = is_signed && a >> MIN(start + length - 1, width - 1) & 1;
    return negative ? field | ~low_bits(inside) : field;
}

static u64 insert_field(u64 field, u64 into, u32 start, u32 length) {
    if (start >= 64) return into;
    u64 place = low_bits(length) << start;
    return (into & ~place) | (field << start & place);
}

static u64 reversed(u64 a, u32 width) {
    u64 result = 0;
    for (u32 i = 0; i < width; i++) result = result << 1 | (a >> i & 1);
    return result;
}

static u32 highest_bit(u64 a, u32 width, bool as_shift) {
    if (!a) return ~0u;
    u32 position = 63 - __builtin_clzll(a);
    return as_shift ? width - 1 - position : position;
}

#define FIELDS(T)                                                                                   \
    LANEWISE4(bfe_##T, T, T, u32, u32, T, extract_field(a, b & 255, c & 255, BITS(T), IS_SIGNED(T))) \
    CONVERT(bfind_##T, u32, T, highest_bit(IS_SIGNED(T) && (s64)a < 0 ? ~a : a, BITS(T), mode))
FIELDS(s32) FIELDS(u32) FIELDS(s64) FIELDS(u64)

#define COUNTS(T)                                                           \
    LANEWISE4(bfi_##T, T, T, T, u32, u32, insert_field(a, b, c & 255, d & 255)) \
    LANEWISE(brev, T, reversed(a, BITS(T)))                                 \
    CONVERT(popc_##T, u32, T, __builtin_popcountll(a))                      \
    CONVERT(clz_##T, u32, T, a ? __builtin_clzll(a) - (64 - BITS(T)) : BITS(T))
COUNTS(u32) COUNTS(u64)

static u32 permuted(u64 bytes, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        u32 byte = bytes >> 8 * (selectors & 7) & 255;
        result |= (selectors & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
    }
    return result;
}

static u32 looked_up(u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (int row = 0; row < 8; row++)
        result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

/* Bits 0 and 1 of `mode` say whether a and b are signed; above them is b's first byte. */
static u32 dot(u32 a, u32 b, u32 count, u32 mode) {
    u32 total = 0, width = 32 / count;
    for (u32 i = 0; i < count; i++)
        total += extract_field(a, i * width, width, 32, mode & 1) *
                 extract_field(b, (i + (mode >> 2)) * 8, 8, 32, mode & 2);
    return total;
}

LANEWISE(dp4a, u32, c + dot(a, b, 4, mode))
LANEWISE(dp2a, u32, c + dot(a, b, 2, mode))
LANEWISE(prmt, u32, permuted((u64)b << 32 | a, c))
LANEWISE(lop3, u32, looked_up(a, b, c, d))
LANEWISE(shf_l, u32, ((u64)b << 32 | a) << (mode ? MIN(c, 32) : c & 31) >> 32)
LANEWISE(shf_r, u32, ((u64)b << 32 | a) >> (mode ? MIN(c, 32) : c & 31))
LANEWISE(bmsk, u32, mode ? low_bits(MIN(b, 32)) << MIN(a, 32) : low_bits(b & 31) << (a & 31))
LANEWISE(szext, u32, extract_field(a, 0, mode ? MIN(b, 32) : b & 31, 32, false))
LANEWISE(szext, s32, extract_field(a, 0, mode ? MIN((u32)b, 32) : b & 31, 32, true))
LANEWISE(mad24, u32, ((u64)(a & 0xFFFFFF) * (b & 0xFFFFFF) >> mode) + c)
LANEWISE(mad24, s32, ((s64)(a << 8 >> 8) * (b << 8 >> 8) >> mode) + c)
LANEWISE(pack_halves, u32, (a & 0xFFFF) | b << 16)
LANEWISE4(pack_words, u64, u32, u32, u32, u32, (u64)b << 32 | a)

OP(mov_pred) { set_bits(ARG(u32, 0), PREDICATE(1), mask); }
OP(not_pred) { set_bits(ARG(u32, 0), ~PREDICATE(1), mask); }
OP(and_pred) { set_bits(ARG(u32, 0), PREDICATE(1) & PREDICATE(2), mask); }
OP(or_pred) { set_bits(ARG(u32, 0), PREDICATE(1) | PREDICATE(2), mask); }
OP(xor_pred) { set_bits(ARG(u32, 0), PREDICATE(1) ^ PREDICATE(2), mask); }
