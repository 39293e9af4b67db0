/* ldmatrix and mma.sync.
 *
 * Both work on tiles of 8 rows by 16 bytes, one register each: lane 4r + i holds word i of row r. */
#include "machine.h"

/* Operand 0 is the address, then a register for each tile. `mode` is set for .trans. */
OP(load_matrix) {
    Access rows;
    rows.direction = LOAD, rows.bytes = 16;
    u32 givers = (1ull << 8 * in->elements) - 1;
    locate(&rows, w, in, givers, in->space, ARG(u64, 0), in->offset);
    EACH(lane, givers & ~rows.shared) fault(ILLEGAL_ADDRESS, w, in, lane, "ldmatrix from outside shared memory");
    races_read(w, in, &rows);
    if (counting) count_access(&rows, 2, false);
    for (int tile = 0; tile < in->elements; tile++) {
        char **row = rows.host + 8 * tile;
        ALL(lane) {
            int r = lane / 4, i = lane % 4;
            ARG(u32, 1 + tile)[lane] = in->mode ? ((u16 *)row[2 * i])[r] | (u32)((u16 *)row[2 * i + 1])[r] << 16
                                                : ((u32 *)row[r])[i];
        }
    }
}

enum { F16, BF16, TF32 };

/* Writes a tile's values to out[row * row_step + column * column_step]. */
static inline void unpack(f64 *out, int row_step, int column_step, const u32 *tile, int format) {
    ALL(lane) {
        f64 *row = out + lane / 4 * row_step;
        int i = lane % 4;
        if (format == TF32) {
            row[i * column_step] = f32_from_bits(tile[lane] & ~0x1FFFu);
        } else {
            u16 low = tile[lane], high = tile[lane] >> 16;
            row[2 * i * column_step] = format == F16 ? f16_value(low) : bf16_value(low);
            row[(2 * i + 1) * column_step] = format == F16 ? f16_value(high) : bf16_value(high);
        }
    }
}

/* A row of outputs. */
typedef f64 Row __attribute__((vector_size(64)));
typedef s32 WholeRow __attribute__((vector_size(32)));

static inline void keep_larger(Row *most, const Row *other) {
    for (int n = 0; n < 8; n++) (*most)[n] = MAX((*most)[n], (*other)[n]);
}

/* Two to the exponent that each value is stored with, which is `least` for a subnormal; 0 for 0. */
static inline void scales_of(f64 *scales, const f64 *values, int count, f64 least) {
    for (int i = 0; i < count; i++) {
        u64 bits;
        memcpy(&bits, &values[i], 8);
        bits &= 0x7FFull << 52;
        f64 scale;
        memcpy(&scale, &bits, 8);
        scales[i] = scale == 0 ? 0 : MAX(scale, least);
    }
}

static inline f64 cut_to_f32(f64 value) {
    f32 nearest = value;
    bool outward = fabs(nearest) > fabs(value) && fabs(value) < 0x1p128;
    return f32_from_bits(bits_of_f32(nearest) - outward);
}

/* Adds `count` products to each of a row's sums as a tensor core does: every term is cut towards
 * zero at `precision` below the largest exponent, they are added exactly, and the sum is cut. */
static inline void add_products(Row *sum, const f64 *a, const f64 *a_scales, const Row *b, const Row *b_scales,
                                int count, f64 precision) {
    Row largest, plain = *sum;
    scales_of((f64 *)&largest, (f64 *)sum, 8, 0x1p-126);
    for (int k = 0; k < count; k++) {
        Row scale = a_scales[k] * b_scales[k];
        keep_larger(&largest, &scale);
        plain += a[k] * b[k];
    }
    Row unit = (largest + 0x1p-400) * precision, per_unit = 1 / unit;
#define CUT(terms) __builtin_convertvector(__builtin_convertvector((terms) * per_unit, WholeRow), Row)
    Row total = CUT(*sum);
    for (int k = 0; k < count; k++) total += CUT(a[k] * b[k]);
    total *= unit;
    for (int n = 0; n < 8; n++) (*sum)[n] = isfinite(plain[n]) ? cut_to_f32(total[n]) : plain[n];
}

/* D = A B + C for 16 x 8 outputs. The operands are D (0-3), C (4-7), B (8-9) and A (10-13);
 * `elements` is the number of tiles along k and `mode` the format of A and B.
 * An H100 adds both tiles at once and keeps 25 bits; earlier GPUs add one at a time and keep 24. */
OP(multiply_matrices) {
    f64 a[16][16] = {0}, a_scales[16][16];
    Row b[16], b_scales[16], sum[16];
    const int tile_depth = in->mode == TF32 ? 4 : 8, depth = in->elements * tile_depth;
    for (int t = 0; t < in->elements; t++) {
        unpack((f64 *)&b[t * tile_depth], 1, 8, ARG(u32, 8 + t), in->mode);
        unpack(&a[0][t * tile_depth], 16, 1, ARG(u32, 10 + 2 * t), in->mode);
        unpack(&a[8][t * tile_depth], 16, 1, ARG(u32, 11 + 2 * t), in->mode);
    }
    const f64 least = in->mode == F16 ? 0x1p-14 : 0x1p-126;
    scales_of(*a_scales, *a, 16 * 16, least);
    scales_of((f64 *)b_scales, (f64 *)b, 8 * depth, least);
#define OUTPUT(i, lane) sum[lane / 4 + 8 * (i / 2)][lane % 4 * 2 + i % 2]
    for (int i = 0; i < 4; i++) ALL(lane) OUTPUT(i, lane) = ARG(f32, 4 + i)[lane];
    const bool hopper = block.device->profile->major >= 9;
    const int together = hopper ? depth : tile_depth;
    for (int k = 0; k < depth; k += together)
        for (int m = 0; m < 16; m++)
            add_products(&sum[m], &a[m][k], &a_scales[m][k], &b[k], &b_scales[k], together, hopper ? 0x1p-25 : 0x1p-24);
    for (int i = 0; i < 4; i++) ALL(lane) ARG(f32, i)[lane] = OUTPUT(i, lane);
}

/* D = A B + C for 8 x 8 float64 outputs and a depth of 4, by fused multiply-adds in order of k.
 * The operands are D (0-1), C (2-3), A and B. */
OP(multiply_doubles) {
    for (int i = 0; i < 2; i++) ALL(lane) {
        f64 sum = ARG(f64, 2 + i)[lane];
        int row = lane / 4, column = lane % 4 * 2 + i;
        for (int k = 0; k < 4; k++) sum = fma(ARG(f64, 4)[4 * row + k], ARG(f64, 5)[4 * column + k], sum);
        ARG(f64, i)[lane] = sum;
    }
}
