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

/* D = A B + C for 16 x 8 outputs. The operands are D (0-3), C (4-7), B (8-9) and A (10-13);
 * `elements` is the number of tiles along k and `mode` the format of A and B.
 * Products are summed exactly enough and rounded once; hardware truncates, so last bits differ. */
OP(multiply_matrices) {
    f64 a[16][16], b[16][8], sum[16][8];
    const int tile_depth = in->mode == TF32 ? 4 : 8, depth = in->elements * tile_depth;
    for (int t = 0; t < in->elements; t++) {
        unpack(&b[t * tile_depth][0], 1, 8, ARG(u32, 8 + t), in->mode);
        unpack(&a[0][t * tile_depth], 16, 1, ARG(u32, 10 + 2 * t), in->mode);
        unpack(&a[8][t * tile_depth], 16, 1, ARG(u32, 11 + 2 * t), in->mode);
    }
#define OUTPUT(i, lane) sum[lane / 4 + 8 * (i / 2)][lane % 4 * 2 + i % 2]
    for (int i = 0; i < 4; i++) ALL(lane) OUTPUT(i, lane) = ARG(f32, 4 + i)[lane];
    for (int k = 0; k < depth; k++)
        for (int m = 0; m < 16; m++)
            for (int n = 0; n < 8; n++) sum[m][n] += a[m][k] * b[k][n];
    for (int i = 0; i < 4; i++) ALL(lane) ARG(f32, i)[lane] = OUTPUT(i, lane);
}
