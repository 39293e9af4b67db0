/* Loads, stores, atomics and asynchronous copies. Operand 0 is the address; values follow. */
#include "machine.h"

OP(load_parameter) {
    for (int i = 0; i < in->elements; i++) {
        u64 value = 0, values[WARP];
        memcpy(&value, block.launch->parameters + in->offset + i * in->element_bytes, in->element_bytes);
        int unused = 64 - 8 * in->element_bytes;
        if (in->is_signed) value = (s64)(value << unused) >> unused;
        if (in->element_bytes == 8) ALL(lane) values[lane] = value;
        else ALL(lane) ((u32 *)values)[lane] = value;
        write_masked(ARG(char, 1 + i), values, MAX(in->element_bytes, 4), mask);
    }
}

static void begin(Access *access, Direction direction, Warp *w, const Instruction *in, u32 mask) {
    access->direction = direction;
    access->bytes = in->element_bytes * in->elements;
    locate(access, w, in, mask, in->space, ARG(u64, 0), in->offset);
    if (counting) count_access(access, in->element_bytes, direction == LOAD);
    w->polls += in->is_volatile || direction == ATOMIC;
}

OP(load) {
    Access access;
    begin(&access, LOAD, w, in, mask);
    if (access.shared) races_read(w, in, &access);
#define GATHER(Register, Memory) \
    {                                                                                \
        Register *to = ARG(Register, 1 + i);                                         \
        if (mask == ALL_LANES) ALL(lane) to[lane] = ((Memory *)access.host[lane])[i]; \
        else EACH(lane, mask) to[lane] = ((Memory *)access.host[lane])[i];           \
    }
    for (int i = 0; i < in->elements; i++) {
        if (in->element_bytes == 4) GATHER(u32, u32)
        else if (in->element_bytes == 8) GATHER(u64, u64)
        else if (in->element_bytes == 2 && in->is_signed) GATHER(u32, s16)
        else if (in->element_bytes == 2) GATHER(u32, u16)
        else if (in->is_signed) GATHER(u32, s8)
        else GATHER(u32, u8)
    }
}

static inline void scatter_lane(void *to, Warp *w, const Instruction *in, int lane) {
    for (int i = 0; i < in->elements; i++) {
        if (in->element_bytes == 4) ((u32 *)to)[i] = ARG(u32, 1 + i)[lane];
        else if (in->element_bytes == 8) ((u64 *)to)[i] = ARG(u64, 1 + i)[lane];
        else if (in->element_bytes == 2) ((u16 *)to)[i] = ARG(u32, 1 + i)[lane];
        else ((u8 *)to)[i] = ARG(u32, 1 + i)[lane];
    }
}

OP(store) {
    Access access;
    begin(&access, STORE, w, in, mask);
    EACH_IN_ORDER(lane, mask) {
        if (access.shared >> lane & 1) {
            u64 data[4];
            scatter_lane(data, w, in, lane);
            races_write(w, in, lane, access.address[lane], access.bytes, data);
        }
        scatter_lane(access.host[lane], w, in, lane);
    }
}

/* Operand 1 receives `old`, and memory the expression of it and operands 2 and 3. */
#define ATOM(name, T, expression)                                                                      \
    OP(atom_##name) {                                                                                  \
        Access access;                                                                                 \
        begin(&access, ATOMIC, w, in, mask);                                                           \
        EACH_IN_ORDER(lane, mask) {                                                                    \
            if (access.shared >> lane & 1) races_write(w, in, lane, access.address[lane], sizeof(T), NULL); \
            T old = *(T *)access.host[lane], b = ARG(STORAGE(T), 2)[lane], c = ARG(STORAGE(T), 3)[lane]; \
            (void)c;                                                                                   \
            *(T *)access.host[lane] = (expression);                                                    \
            ARG(STORAGE(T), 1)[lane] = old;                                                            \
        }                                                                                              \
    }
#define ORDERED_ATOMS(T) ATOM(min_##T, T, MIN(old, b)) ATOM(max_##T, T, MAX(old, b)) ATOM(add_##T, T, old + b)
#define UNSIGNED_ATOMS(T)                                                                     \
    ORDERED_ATOMS(T) ATOM(and_##T, T, old & b) ATOM(or_##T, T, old | b) ATOM(xor_##T, T, old ^ b) \
    ATOM(exch_##T, T, b) ATOM(cas_##T, T, old == b ? c : old)
ORDERED_ATOMS(s32) ORDERED_ATOMS(s64) UNSIGNED_ATOMS(u32) UNSIGNED_ATOMS(u64)
ATOM(cas_u16, u16, old == b ? c : old)
ATOM(inc_u32, u32, old >= b ? 0 : old + 1)
ATOM(dec_u32, u32, !old || old > b ? b : old - 1)
ATOM(add_f64, f64, old + b)
/* Only in global memory does this flush subnormals. */
ATOM(add_f32, f32, access.global >> lane & 1 ? flushed(flushed(old) + flushed(b)) : old + b)

static u32 add_f16(u16 a, u16 b) { return round_to_format((f64)f16_value(a) + f16_value(b), 5, 10, NEAREST_EVEN); }
static u32 add_bf16(u16 a, u16 b) { return round_to_format((f64)bf16_value(a) + bf16_value(b), 8, 7, NEAREST_EVEN); }
ATOM(add_f16, u16, add_f16(old, b))
ATOM(add_bf16, u16, add_bf16(old, b))
ATOM(add_f16x2, u32, add_f16(old, b) | add_f16(old >> 16, b >> 16) << 16)
ATOM(add_bf16x2, u32, add_bf16(old, b) | add_bf16(old >> 16, b >> 16) << 16)

/* cp.async [0], [1] + mode, with operand 2 the bytes to read. The destination holds poison from
 * now until the wait, since hardware may write it at any time between. */
OP(copy_async) {
    static const char poison[16] = {[0 ... 15] = (char)POISON};
    const u32 bytes = in->element_bytes;
    Access to, from;
    to.direction = STORE, from.direction = LOAD;
    to.bytes = from.bytes = bytes;
    from.global = from.shared = from.local = 0;
    from.present = ARG(u32, 2);
    locate(&to, w, in, mask, SHARED, ARG(u64, 0), in->offset);
    EACH_IN_ORDER(lane, mask) {
        u64 source = from.address[lane] = ARG(u64, 1)[lane] + (s32)in->mode;
        u32 present = from.present[lane];
        if (present > bytes) fault(ILLEGAL_INSTRUCTION, w, in, lane, "cp.async reads %u of %u bytes", present, bytes);
        AsyncCopy copy = {to.address[lane], bytes, w->async[lane].group};
        if (present) {
            if (source % bytes)
                fault(MISALIGNED_ADDRESS, w, in, lane, "misaligned global load of %u bytes at %#lx", bytes, source);
            memcpy(copy.data, locate_lane(w, in, lane, GLOBAL, source, present, LOAD), present);
            from.global |= 1u << lane;
        }
        *APPEND(w->async[lane].copies) = copy;
        const char *meanwhile = memcmp(to.host[lane], copy.data, bytes) ? poison : copy.data;
        races_write(w, in, lane, copy.address, bytes, meanwhile);
        memcpy(to.host[lane], meanwhile, bytes);
    }
    if (counting) count_access(&from, 4, false), count_access(&to, 4, false);
}

OP(commit_copies) { EACH(lane, mask) w->async[lane].group++; }

/* Lands every committed group but the latest `mode`. */
OP(wait_for_copies) {
    EACH_IN_ORDER(lane, mask) {
        AsyncCopy *copies = w->async[lane].copies.items;
        size_t count = w->async[lane].copies.count, landed = 0;
        for (; landed < count && copies[landed].group + in->mode < w->async[lane].group; landed++) {
            const AsyncCopy *copy = &copies[landed];
            races_write(w, in, lane, copy->address, copy->bytes, copy->data);
            memcpy(block.shared + copy->address, copy->data, copy->bytes);
        }
        if (landed) memmove(copies, copies + landed, (count - landed) * sizeof *copies);
        w->async[lane].copies.count -= landed;
    }
}
