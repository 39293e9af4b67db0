/* ldmatrix, stmatrix, mma.sync and wgmma.
 *
 * The first three work on tiles of 8 rows by 16 bytes, one register each: lane 4r + i holds word i of row r. */
#include "machine.h"

/* Finds the tiles' rows from the addresses in operand 0, and returns the lanes that give one. */
static u32 locate_rows(Access *rows, Warp *w, const Instruction *in, Direction direction, const char *action) {
    rows->direction = direction, rows->bytes = 16;
    u32 givers = (1ull << 8 * in->elements) - 1;
    locate(rows, w, in, givers, in->space, ARG(u64, 0), in->offset);
    EACH(lane, givers & ~rows->shared) fault(ILLEGAL_ADDRESS, w, in, lane, "%s outside shared memory", action);
    return givers;
}

/* Operand 0 is the address, then a register for each tile. `mode` is set for .trans. */
OP(load_matrix) {
    Access rows;
    locate_rows(&rows, w, in, LOAD, "ldmatrix from");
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

/* The reverse, with the same operands. */
OP(store_matrix) {
    Access rows;
    u32 givers = locate_rows(&rows, w, in, STORE, "stmatrix to");
    if (counting) count_access(&rows, 2, false);
    EACH(lane, givers) {
        const u32 *row = ARG(u32, 1 + lane / 8) + lane % 8 * 4;
        races_write(w, in, lane, rows.address[lane], 16, row);
        memcpy(rows.host[lane], row, 16);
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

/* wgmma. Each warp computes its 16 rows at once, but to touch the sums or to overwrite the operands
 * before its wait is a fault. Groups are numbered from 1. */

typedef struct { u32 group, fences; } Accumulator; /* its last wgmma; the fences before its last access */
typedef struct { u32 address, group; } Reading;
static struct {
    u32 committed, finished, fences, issued;
    const Instruction *last;
    Accumulator *accumulators;
    LIST(Reading) readings;
} groups[32];

/* The operands of the wgmma that is being executed. */
static struct { f64 a[16][16], a_scales[16][16]; Row b[32][16], b_scales[32][16]; int depth; bool adds; } product;

void warpgroups_start_block(u32 accumulators) {
    for (u32 i = 0; i < block.warp_count; i++) {
        __auto_type g = &groups[i];
        g->committed = g->finished = g->fences = g->issued = g->readings.count = 0;
        free(g->accumulators);
        g->accumulators = calloc(accumulators + 1, sizeof(Accumulator));
    }
}

void warpgroups_end_block(void) {
    for (u32 i = 0; i < block.warp_count; i++)
        for (u32 other = i & ~3u; other <= (i | 3) && groups[i].issued; other++)
            if (other >= block.warp_count || groups[other].issued < groups[i].issued)
                fault(LAUNCH_FAILED, &block.warps[i], groups[i].last, 0, "a wgmma needs all four warps of its warpgroup");
}

OP(warpgroup_fence) { groups[w->index].fences++; }
OP(warpgroup_commit_group) { groups[w->index].committed++; }

OP(warpgroup_wait_group) {
    __auto_type g = &groups[w->index];
    if (g->committed > g->finished + in->mode) g->finished = g->committed - in->mode;
    size_t done = 0;
    for (; done < g->readings.count && g->readings.items[done].group <= g->finished; done++)
        operand_close(w, in, g->readings.items[done].address);
    if (done) memmove(g->readings.items, g->readings.items + done, (g->readings.count -= done) * sizeof(Reading));
}

/* One of these two comes before each step that names accumulator number `mode`. */
OP(accumulator_access) {
    __auto_type g = &groups[w->index];
    if (g->accumulators[in->mode].group > g->finished)
        fault(LAUNCH_FAILED, w, in, __builtin_ctz(mask), "missing wgmma.wait_group: a wgmma may still be writing this register");
    g->accumulators[in->mode].fences = g->fences;
}

OP(accumulator_add) {
    __auto_type g = &groups[w->index];
    if (g->accumulators[in->mode].fences == g->fences)
        fault(LAUNCH_FAILED, w, in, 0, "missing wgmma.fence since the last access to its registers");
    g->accumulators[in->mode].group = g->committed + 1;
}

/* Reads 8 rows of A or columns of B, from `first`, into out[row * row_step + k * k_step]. */
static void read_operand(Warp *w, const Instruction *in, int operand, u32 first, f64 *out, int row_step, int k_step) {
    const u64 descriptor = ARG(u64, operand)[0];
    ALL(lane) if (ARG(u64, operand)[lane] != descriptor) fault(ILLEGAL_INSTRUCTION, w, in, lane, "the lanes' descriptors differ");
    if (!(descriptor >> 62) || descriptor >> 49 & 7)
        fault(ILLEGAL_INSTRUCTION, w, in, 0, "the stand-in lacks descriptors with no swizzle or with a base offset");
    const u32 start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4;
    const u32 stride = (descriptor >> 32 & 0x3FFF) << 4, width = 256 >> (descriptor >> 62);
    const int format = in->mode & 3, count = format == TF32 ? 4 : 8;
    const bool transposed = in->mode >> (2 + operand) & 1;
    for (int chunk = 0; chunk < 16; chunk++) {
        const u32 row = transposed ? 0 : chunk % 8, k = transposed ? chunk : chunk / 8 * count;
        const u32 offset = transposed ? 2 * first / width * leading + 2 * first % width + k / 8 * stride + k % 8 * width
                                      : first / 8 * stride + row * width + chunk / 8 * 16;
        const u32 address = swizzle(start + offset, width);
        const char *data = operand_open(w, in, address);
        *APPEND(groups[w->index].readings) = (Reading){address, groups[w->index].committed + 1};
        for (int i = 0; i < count; i++)
            out[row * row_step + k * k_step + i * (transposed ? row_step : k_step)] =
                format == TF32 ? f32_from_bits(((u32 *)data)[i] & ~0x1FFFu)
                : format == F16 ? f16_value(((u16 *)data)[i]) : bf16_value(((u16 *)data)[i]);
    }
}

/* The operands are two descriptors and whether to add. `offset` is n, and `mode` has the format,
 * then a bit each for a transposed A and B. */
OP(warpgroup_operands) {
    const f64 least = (in->mode & 3) == F16 ? 0x1p-14 : 0x1p-126;
    groups[w->index].issued++, groups[w->index].last = in;
    product.depth = (in->mode & 3) == TF32 ? 8 : 16, product.adds = PREDICATE(2) & 1;
    for (int m = 0; m < 16; m += 8) read_operand(w, in, 0, w->index % 4 * 16 + m, product.a[m], 16, 1);
    scales_of(*product.a_scales, *product.a, 16 * 16, least);
    for (int n = 0; n < in->offset; n += 8) {
        read_operand(w, in, 1, n, (f64 *)product.b[n / 8], 1, 8);
        scales_of((f64 *)product.b_scales[n / 8], (f64 *)product.b[n / 8], 8 * product.depth, least);
    }
}

/* The four registers of the eight columns from `offset`. */
OP(warpgroup_sums) {
    Row sum[16];
    const int n = in->offset / 8;
    for (int i = 0; i < 4; i++) ALL(lane) OUTPUT(i, lane) = product.adds ? ARG(f32, i)[lane] : 0;
    for (int m = 0; m < 16; m++)
        add_products(&sum[m], product.a[m], product.a_scales[m], product.b[n], product.b_scales[n], product.depth, 0x1p-25);
    for (int i = 0; i < 4; i++) ALL(lane) ARG(f32, i)[lane] = OUTPUT(i, lane);
}
