/* Finds missing barriers: two threads touch one cell of shared memory, at least one of them
 * writes, and no barrier lies between. Atomics may meet each other, and threads may store the
 * value that is already there. Volatile accesses are not checked.
 *
 * Time ticks at each barrier. A cell is as wide as the kernel's narrowest access. */
#include "machine.h"

#define SEVERAL 0xFFFF

typedef struct {
    u32 written, read, reader_lanes;
    u16 writer, reader_warp; /* or SEVERAL */
    bool atomic;
} Cell;

static Cell *cells;
static u32 shift, now, epoch;
static bool partial_syncs;

void races_start_grid(void) {
    shift = __builtin_ctz(block.program->narrowest_shared_access);
    free(cells);
    cells = calloc(block.options.races ? (block.shared_bytes + 16 + 15) >> shift : 1, sizeof *cells);
    now = 0;
    for (u32 i = 0; i < COUNT(block.warps); i++) {
        block.warps[i].synced = 0;
        if (partial_syncs) memset(block.warps[i].synced_with, 0, sizeof block.warps[i].synced_with);
    }
    partial_syncs = false;
}

void races_block_barrier(void) { epoch = ++now; }

void races_warp_barrier(Warp *w, u32 mask) {
    now++;
    if (mask == w->present) {
        w->synced = now;
        return;
    }
    partial_syncs = true;
    u32 known[WARP] = {0};
    EACH(lane, mask) ALL(other) known[other] = MAX(known[other], w->synced_with[lane][other]);
    EACH(lane, mask) known[lane] = now;
    EACH(lane, mask) memcpy(w->synced_with[lane], known, sizeof known);
}

/* Whether what `thread` did at `time`, since the last block barrier, precedes what `lane` does now. */
static bool precedes(u32 thread, u32 time, const Warp *w, u32 lane) {
    if (thread / WARP != w->index) return false;
    return thread % WARP == lane || time < w->synced || time < w->synced_with[lane][thread % WARP];
}

static _Noreturn void race(Warp *w, const Instruction *in, int lane, const char *does, u32 other, const char *did) {
    fault(LAUNCH_FAILED, w, in, lane, "shared-memory race: this thread %s what %s %s, with no barrier between",
          does, other == SEVERAL ? "other threads" : thread_name(other), did);
}

/* Readers that precede this one need not be remembered: what follows it follows them. */
static void forget_ordered_readers(Cell *cell, const Warp *w, u32 lane) {
    EACH(other, cell->reader_lanes)
        if (precedes(w->index * WARP + other, cell->read, w, lane)) cell->reader_lanes &= ~(1u << other);
}

void races_note_read(Warp *w, const Instruction *in, const Access *access) {
    if (!block.options.races || in->is_volatile) return;
    /* Copies of what the stores below could change, as far as the compiler knows. */
    const u32 unit = shift, count = access->bytes >> unit, since = epoch, time = now;
    const u32 warp = w->index, synced = w->synced;
    const bool partial = partial_syncs;
    Cell *const all = cells;
    EACH(lane, access->shared) {
        Cell *first = all + ((u32)access->address[lane] >> unit);
        for (Cell *cell = first; cell < first + count; cell++) {
            if (cell->written >= since && !precedes(cell->writer, cell->written, w, lane))
                race(w, in, lane, "reads", cell->writer, "wrote");
            if (cell->read < since) cell->reader_warp = warp, cell->reader_lanes = 0;
            else if (cell->reader_warp == SEVERAL) continue;
            else if (cell->reader_warp != warp) cell->reader_warp = SEVERAL;
            else if (cell->read < synced) cell->reader_lanes = 0;
            else if (partial) forget_ordered_readers(cell, w, lane);
            cell->reader_lanes |= 1u << lane;
            cell->read = time;
        }
    }
}

/* Call before the bytes change. `data` is NULL for an atomic. */
void races_note_write(Warp *w, const Instruction *in, int lane, u32 address, u32 bytes, const void *data) {
    if (!block.options.races || in->is_volatile) return;
    for (u32 at = 0; at < bytes; at += 1 << shift) {
        Cell *cell = cells + ((address + at) >> shift);
        if (cell->read >= epoch) {
            if (cell->reader_warp == SEVERAL) race(w, in, lane, "overwrites", SEVERAL, "read");
            EACH(other, cell->reader_lanes) {
                u32 reader = cell->reader_warp * WARP + other;
                if (!precedes(reader, cell->read, w, lane)) race(w, in, lane, "overwrites", reader, "read");
            }
        }
        u32 writer = w->index * WARP + lane;
        if (cell->written >= epoch && !precedes(cell->writer, cell->written, w, lane)) {
            if (data && !cell->atomic && !memcmp(block.shared + address + at, (const char *)data + at, 1 << shift))
                continue;
            if (data || !cell->atomic) race(w, in, lane, "overwrites", cell->writer, "wrote");
            if (cell->writer / WARP != w->index) writer = SEVERAL;
        }
        cell->written = now;
        cell->writer = writer;
        cell->atomic = !data;
    }
}

void races_read(Warp *w, const Instruction *in, const Access *access) {
    if (block.has_async) EACH(lane, access->shared) async_access(w, in, lane, access->address[lane], access->bytes, false);
    races_note_read(w, in, access);
}

void races_write(Warp *w, const Instruction *in, int lane, u32 address, u32 bytes, const void *data) {
    if (block.has_async) async_access(w, in, lane, address, bytes, true);
    races_note_write(w, in, lane, address, bytes, data);
}

void races_forget(u32 address, u32 bytes) {
    if (block.options.races) memset(cells + (address >> shift), 0, (bytes >> shift) * sizeof *cells);
}

u32 races_now(void) { return now; }
u32 races_epoch(void) { return epoch; }
u32 races_tick(void) { return ++now; }
