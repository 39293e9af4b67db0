/* Turns a kernel's addresses into host pointers, or faults. */
#include "machine.h"

static const char *const direction_names[] = {"load", "store", "atomic"};

static _Noreturn __attribute__((cold)) void bad_access(Warp *w, const Instruction *in, int lane, Space space,
                                                       u64 address, u32 bytes, Direction direction, u32 alignment) {
    const char *name = space == SHARED ? "shared" : space == LOCAL || space == ARGUMENT ? "local" : "global";
    char where[160];
    snprintf(where, sizeof where, "address %#lx, in no allocation", address);
    if (*name == 'g') {
        const Allocation *near = allocation_near(address);
        if (near && !near->mapped)
            snprintf(where, sizeof where, "address %#lx, in stream-ordered memory that is freed or not yet allocated", address);
        else if (near)
            snprintf(where, sizeof where, "offset %ld of an allocation of %lu bytes%s", (s64)(address - near->base),
                     near->mapped, near->kind <= GRAPH_MEMORY && near->device != block.device ? " on another device" : "");
    } else {
        const Program *p = block.program;
        const Span *spans = space == SHARED ? p->shared : p->local;
        Span near = {p->dynamic_shared_start, space == SHARED ? block.launch->dynamic_shared : 0};
        s64 at = (s32)address, best = near.size ? llabs(at - near.start - near.size / 2) - near.size / 2 : INT64_MAX;
        for (u32 i = 0; i < (space == SHARED ? p->shared_count : p->local_count); i++) {
            s64 distance = llabs(at - spans[i].start - spans[i].size / 2) - spans[i].size / 2;
            if (distance < best) best = distance, near = spans[i];
        }
        snprintf(where, sizeof where, "offset %ld of an array of %u bytes", at - near.start, near.size);
    }
    bool misaligned = address & (alignment - 1);
    fault(misaligned ? MISALIGNED_ADDRESS : ILLEGAL_ADDRESS, w, in, lane, "%s %s %s of %u bytes at %s",
          misaligned ? "misaligned" : "out-of-bounds", name, direction_names[direction], bytes, where);
}

/* The three lookups give NULL for an address that is out of bounds. */

static inline char *global_pointer(u64 address, u32 bytes) {
    Allocation *a = block.recent;
    if (!a || address - a->base >= a->mapped) {
        a = mapped_at(address);
        if (!a || (a->kind <= GRAPH_MEMORY && a->device != block.device)) return NULL;
        block.recent = a;
    }
    return address - a->base + bytes <= a->mapped ? a->host + (address - a->base) : NULL;
}

static inline char *shared_pointer(u32 address, u32 bytes, Direction direction) {
    if (address >= block.shared_bytes) return NULL;
    /* NVVM widens a read of an array's last three words into a 16-byte vector. */
    u32 needed = bytes == 16 && direction == LOAD ? 12 : bytes;
    return block.shared_valid[address] >= needed ? block.shared + address : NULL;
}

static inline char *local_pointer(Warp *w, int lane, u32 address, u32 bytes) {
    if (address >= block.local_bytes || block.local_valid[address] < bytes) return NULL;
    return w->local + (size_t)lane * block.local_bytes + address;
}

static inline Space space_of(u64 address) {
    /* Rounding keeps an address that is just below a window in that window. */
    u64 window = (address + (1ull << 55)) >> 56 << 56;
    return window == SHARED_WINDOW ? SHARED : window == LOCAL_WINDOW ? LOCAL : GLOBAL;
}

static inline char *pointer(Warp *w, int lane, Space space, u64 address, u32 bytes, Direction direction) {
    if (space == SHARED) return shared_pointer(address, bytes, direction);
    if (space == LOCAL || space == ARGUMENT) return local_pointer(w, lane, address, bytes);
    return global_pointer(address, bytes);
}

/* One lane's access of any length, with the alignment left to the caller. */
char *locate_lane(Warp *w, const Instruction *in, int lane, Space space, u64 address, u32 bytes, Direction direction) {
    if (space == GENERIC) space = space_of(address);
    char *host = pointer(w, lane, space, address, bytes, direction);
    if (!host) bad_access(w, in, lane, space, address, bytes, direction, 1);
    if (noting && space == GLOBAL) note_bytes(address, bytes, direction);
    return host;
}

/* The usual case, checked for all lanes at once: every address is aligned and in one array. */
static inline bool locate_together(Space space, Access *access, u32 mask) {
    const u64 first = access->address[__builtin_ctz(mask)];
    u64 lowest = first, highest = first, low_bits = 0;
    ALL(lane) {
        u64 address = first ^ ((first ^ access->address[lane]) & (u64)(s32)-(mask >> lane & 1));
        lowest = MIN(lowest, address), highest = MAX(highest, address), low_bits |= address;
    }
    if (low_bits & (access->bytes - 1) || highest - lowest > INT32_MAX) return false;
    u32 extent = highest - lowest + access->bytes;
    char *host = space == SHARED ? shared_pointer(lowest, extent, STORE) : global_pointer(lowest, extent);
    if (!host) return false;
    ALL(lane) access->host[lane] = host + (access->address[lane] - lowest);
    return true;
}

static inline __attribute__((always_inline)) void locate_in(Space space, Access *access, Warp *w,
                                                            const Instruction *in, u32 mask) {
    const u32 bytes = access->bytes;
    const Direction direction = access->direction;
    EACH(lane, mask) {
        u64 address = access->address[lane];
        char *host = pointer(w, lane, space, address, bytes, direction);
        if (!host || address & (bytes - 1)) bad_access(w, in, lane, space, address, bytes, direction, bytes);
        access->host[lane] = host;
    }
}

/* Completes an access whose direction and size are set. */
void locate(Access *access, Warp *w, const Instruction *in, u32 mask, Space space, const u64 *base, s64 offset) {
    access->present = NULL;
    ALL(lane) access->address[lane] = base[lane] + offset;
    u32 shared = space == SHARED ? mask : 0, local = space == LOCAL || space == ARGUMENT ? mask : 0;
    if (space == GENERIC) EACH(lane, mask) {
        shared |= (u32)(space_of(access->address[lane]) == SHARED) << lane;
        local |= (u32)(space_of(access->address[lane]) == LOCAL) << lane;
    }
    u32 global = mask & ~(shared | local);
    if (!(mask == global && locate_together(GLOBAL, access, mask))
        && !(mask == shared && locate_together(SHARED, access, mask))) {
        locate_in(GLOBAL, access, w, in, global);
        locate_in(SHARED, access, w, in, shared);
        locate_in(LOCAL, access, w, in, local);
    }
    /* Constants and the arguments of calls are not memory traffic. */
    access->global = space == CONSTANT ? 0 : global;
    if (noting) EACH(lane, access->global) note_bytes(access->address[lane], access->bytes, access->direction);
    access->shared = shared;
    access->local = space == ARGUMENT ? 0 : local;
}
