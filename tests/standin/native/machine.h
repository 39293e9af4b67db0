/* The machine that runs translated kernels (see ptx/translator.py for the other half).
 *
 * It executes one instruction for all the active lanes of a warp at a time. A register is 32
 * consecutive values at a byte offset, its slot, in the warp's register file: u32 for types of up
 * to 32 bits, else u64. A predicate is one u32 with a bit for each lane. */
#pragma once
#include "standin.h"
#include <math.h>
#include <setjmp.h>

#define WARP 32
#define ALL_LANES 0xFFFFFFFFu
#define POLLS_PER_TURN 64 /* atomic or volatile accesses in a loop before others get a turn */

typedef struct Warp Warp;
typedef void Handler(Warp *w, const Instruction *in, u32 mask);

/* These enums, slots and Instruction are mirrored in ptx/machine.py. */
typedef enum { PLAIN, BRANCH, EXIT, BARRIER, COLLECTIVE, WHOLE_WARP } Flow;
typedef enum { GENERIC, GLOBAL, SHARED, LOCAL, CONSTANT, ARGUMENT } Space;
#define GRID_BARRIER (-1) /* as the number of a barrier */
#define SHARED_WINDOW (0x7Eull << 56)
#define LOCAL_WINDOW (0x7Full << 56)

/* Lanes may meet at different copies of a collective, so its operands pass through fixed slots. */
enum { MEMBERS_SLOT = 0, STAGE_A = 128, STAGE_B = 384, STAGE_C = 512, STAGE_RESULT = 640, STAGE_FLAG = 768 };

struct Instruction {
    Handler *run;
    s64 offset; /* added to an address, or a branch's target */
    u32 guard, guard_flip, mode;
    u16 opcode; /* for the counters; 0 for the extra steps of one PTX instruction */
    u8 flow, space, element_bytes, elements, is_signed, is_volatile;
    u32 arg[14];
};

typedef struct { u32 address, bytes; u64 group; char data[16]; } AsyncCopy;

struct Warp {
    char *registers, *local;
    u32 index, present, live, at_barrier, at_collective, deferred;
    u32 pc[WARP], tid[3][WARP];
    u32 polls;
    u64 issued, slept_ns;
    struct { LIST(AsyncCopy) copies; u64 group; } async[WARP];
    u32 synced, synced_with[WARP][WARP]; /* for races.c */
};

/* The block being run. */
typedef struct {
    const Launch *launch;
    const Program *program;
    Device *device;
    Options options; /* as they were at the launch */
    f64 start_ns;
    u32 index[3], warp_count;
    bool waits_for_grid, has_async;
    Warp warps[32];
    char *shared;
    u32 *shared_valid, *local_valid; /* for each byte, how many remain of the array it is in */
    u32 shared_bytes, local_bytes;
    Allocation *recent; /* saves looking up the same allocation for every lane */
    jmp_buf on_fault;
} Block;
extern Block block;

#define OP(name) EXPORT void op_##name(Warp *w, const Instruction *in, u32 mask)
#define SLOT(type, slot) ((type *)(w->registers + (slot)))
#define ARG(type, i) SLOT(type, in->arg[i])
#define PREDICATE(i) (*ARG(u32, i))
#define ALL(lane) for (int lane = 0; lane < WARP; lane++)
#define EACH(lane, mask) \
    for (u32 rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), 1); rest_ &= rest_ - 1)
/* For effects whose order can be seen. */
#define EACH_IN_ORDER(lane, mask)                                                                  \
    for (u32 rest_ = (mask), lane;                                                                 \
         rest_ && (lane = block.options.reverse ? 31 - __builtin_clz(rest_) : __builtin_ctz(rest_), 1); \
         rest_ &= ~(1u << lane))

static inline void set_bits(u32 *predicate, u32 bits, u32 mask) { *predicate = (*predicate & ~mask) | (bits & mask); }

void write_masked(void *to, const void *values, size_t value_bytes, u32 mask);

/* Defines an instruction that computes operand 0 from the lane's values a, b, c and d of operands
 * 1 to 4. It computes every lane, which vectorises, and keeps the active ones. */
#define STORAGE(type) __typeof__(_Generic((type)0, s8: (s32)0, u8: (u32)0, s16: (s32)0, u16: (u32)0, default: (type)0))
#define LANEWISE4(name, R, A, B, C, D, expression)                                \
    OP(name) {                                                                    \
        STORAGE(R) result[WARP];                                                  \
        const u32 mode = in->mode;                                                \
        ALL(lane) {                                                               \
            A a = ARG(STORAGE(A), 1)[lane]; B b = ARG(STORAGE(B), 2)[lane];       \
            C c = ARG(STORAGE(C), 3)[lane]; D d = ARG(STORAGE(D), 4)[lane];       \
            (void)a, (void)b, (void)c, (void)d, (void)mode;                       \
            result[lane] = (R)(expression);                                       \
        }                                                                         \
        if (mask == ALL_LANES) memcpy(ARG(char, 0), result, sizeof result);       \
        else write_masked(ARG(char, 0), result, sizeof *result, mask);            \
    }
#define LANEWISE(name, T, expression) LANEWISE4(name##_##T, T, T, T, T, T, expression)
#define CONVERT(name, R, A, expression) LANEWISE4(name, R, A, A, A, A, expression)

/* `mode` has a bit for each outcome that counts as true: less, equal, greater, unordered. */
#define COMPARISON(T)                                                                        \
    OP(compare_##T) {                                                                        \
        const u32 mode = in->mode;                                                           \
        u32 bits = 0;                                                                        \
        ALL(lane) {                                                                          \
            T a = ARG(STORAGE(T), 1)[lane], b = ARG(STORAGE(T), 2)[lane];                    \
            u32 outcome = (a < b) | (a == b) << 1 | (a > b) << 2;                            \
            bits |= (u32)(((outcome | (outcome == 0) << 3) & mode) != 0) << lane;            \
        }                                                                                    \
        set_bits(ARG(u32, 0), bits, mask);                                                   \
    }

static inline f32 f32_from_bits(u32 bits) { f32 value; memcpy(&value, &bits, 4); return value; }
static inline u32 bits_of_f32(f32 value) { u32 bits; memcpy(&bits, &value, 4); return bits; }
static inline f32 bf16_value(u16 bits) { return f32_from_bits((u32)bits << 16); }
static inline f32 flushed(f32 a) { return fabsf(a) < 0x1p-126f ? copysignf(0, a) : a; }

static inline f32 f16_value(u16 bits) {
    u32 exponent = bits >> 10 & 31, fraction = bits & 0x3FF;
    u32 normal = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
    u32 magnitude = exponent ? normal : bits_of_f32((s32)fraction * 0x1p-24f);
    return f32_from_bits(magnitude | (u32)(bits >> 15) << 31);
}

/* ops_float.c */
typedef enum { NEAREST_EVEN, TOWARD_ZERO, DOWNWARD, UPWARD, NEAREST_AWAY } Rounding;
u32 round_to_format(f64 value, int exponent_bits, int fraction_bits, Rounding rounding);

/* scheduler.c */
_Noreturn void fault(Result error, const Warp *w, const Instruction *in, int lane, const char *format, ...) PRINTF(5);
const char *thread_name(u32 thread);

/* access.c */
typedef struct {
    Direction direction;
    u32 bytes;
    u32 global, shared, local; /* which lanes went to each space */
    const u32 *present;        /* NULL, or how many of the bytes each lane really moves */
    u64 address[WARP];
    char *host[WARP];
} Access;
void locate(Access *access, Warp *w, const Instruction *in, u32 mask, Space space, const u64 *base, s64 offset);
char *locate_lane(Warp *w, const Instruction *in, int lane, Space space, u64 address, u32 bytes, Direction direction);

/* races.c */
void races_start_grid(void);
void races_block_barrier(void);
void races_warp_barrier(Warp *w, u32 mask);
void races_read(Warp *w, const Instruction *in, const Access *access);
void races_write(Warp *w, const Instruction *in, int lane, u32 address, u32 bytes, const void *data);
/* For bulk.c: the same two without its own checks, and the clock that ticks at each barrier. */
void races_note_read(Warp *w, const Instruction *in, const Access *access);
void races_note_write(Warp *w, const Instruction *in, int lane, u32 address, u32 bytes, const void *data);
void races_forget(u32 address, u32 bytes);
u32 races_now(void);
u32 races_epoch(void);
u32 races_tick(void);

/* bulk.c */
static inline u32 swizzle(u32 address, u32 width) { return address ^ (address >> 3 & (width - 16)); }
void async_access(Warp *w, const Instruction *in, int lane, u32 address, u32 bytes, bool writes);
void async_end_block(void);
const char *operand_open(Warp *w, const Instruction *in, u32 address);
void operand_close(Warp *w, const Instruction *in, u32 address);

/* ops_tensor.c */
void warpgroups_start_block(u32 accumulators);
void warpgroups_end_block(void);

/* counters.c */
#define MAX_OPCODES 4096
extern u64 standin_executed[MAX_OPCODES];
void count_access(const Access *access, u32 element_bytes, bool may_merge);
