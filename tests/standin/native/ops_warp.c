/* Instructions that exchange values between lanes, through the STAGE slots. `mask` is every lane
 * that takes part, which may be several groups with different member masks. */
#include "machine.h"

#define GROUP(lane) (SLOT(u32, MEMBERS_SLOT)[lane] & mask)
#define RESULT SLOT(u32, STAGE_RESULT)

OP(warp_barrier) {
    for (u32 left = mask; left;) {
        u32 group = GROUP(__builtin_ctz(left));
        races_warp_barrier(w, group);
        left &= ~group;
    }
}

OP(active_mask) { EACH(lane, mask) ARG(u32, 0)[lane] = mask; }

/* The value of a lane that takes no part is undefined, so it reads as poison. */
OP(shuffle) {
    enum { UP, DOWN, BUTTERFLY, INDEX };
    u32 in_range = 0;
    EACH(lane, mask) {
        int self = lane, b = SLOT(u32, STAGE_B)[lane] & 31, c = SLOT(u32, STAGE_C)[lane];
        int segment = c >> 8 & 31, bound = (self & segment) | (c & 31 & ~segment);
        int source = in->mode == UP ? self - b : in->mode == DOWN ? self + b
                   : in->mode == BUTTERFLY ? self ^ b : (self & segment) | (b & ~segment);
        if (in->mode == UP ? source >= bound : source <= bound) in_range |= 1u << lane;
        else source = self;
        RESULT[lane] = GROUP(lane) >> source & 1 ? SLOT(u32, STAGE_A)[source] : ~0u;
    }
    set_bits(SLOT(u32, STAGE_FLAG), in_range, mask);
}

OP(vote) {
    enum { EVERY, ANY, UNIFORM, BALLOT };
    u32 outcomes = 0;
    EACH(lane, mask) {
        u32 yes = RESULT[lane] = *SLOT(u32, STAGE_FLAG) & GROUP(lane);
        bool every = yes == GROUP(lane);
        outcomes |= (u32)(in->mode == EVERY ? every : in->mode == ANY ? yes != 0 : every || !yes) << lane;
    }
    set_bits(SLOT(u32, STAGE_FLAG), outcomes, mask);
}

/* `mode` is set for match.all. */
#define MATCH(T)                                                                                  \
    OP(match_##T) {                                                                               \
        u32 unanimous = 0;                                                                        \
        EACH(lane, mask) {                                                                        \
            u32 same = 0;                                                                         \
            EACH(other, GROUP(lane)) same |= (u32)(SLOT(T, STAGE_A)[other] == SLOT(T, STAGE_A)[lane]) << other; \
            unanimous |= (u32)(same == GROUP(lane)) << lane;                                      \
            RESULT[lane] = in->mode && same != GROUP(lane) ? 0 : same;                            \
        }                                                                                         \
        set_bits(SLOT(u32, STAGE_FLAG), unanimous, mask);                                         \
    }
MATCH(u32) MATCH(u64)

#define REDUX(name, T, expression)                          \
    OP(redux_##name##_##T) {                                \
        EACH(lane, mask) {                                  \
            T a = SLOT(T, STAGE_A)[lane];                   \
            EACH(other, GROUP(lane) & ~(1u << lane)) {      \
                T b = SLOT(T, STAGE_A)[other];              \
                a = (expression);                           \
            }                                               \
            RESULT[lane] = a;                               \
        }                                                   \
    }
REDUX(add, s32, a + b) REDUX(min, s32, MIN(a, b)) REDUX(max, s32, MAX(a, b))
REDUX(add, u32, a + b) REDUX(min, u32, MIN(a, b)) REDUX(max, u32, MAX(a, b))
REDUX(and, u32, a & b) REDUX(or, u32, a | b) REDUX(xor, u32, a ^ b)
