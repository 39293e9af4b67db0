/* Runs a grid: blocks one after another, and each warp of a block until it has to wait.
 * A block that waits for its whole grid is put aside until all the others have got as far.
 *
 * Of a warp's lanes, those at the lowest instruction run first. The translator orders the code so
 * that this brings divergent lanes back together. */
#include "machine.h"
#include <stdarg.h>
#include <stddef.h>

#define LAUNCH_NS 2000

Block block;

const char *thread_name(u32 thread) {
    static char names[2][48];
    static int turn;
    const Warp *w = &block.warps[thread / WARP];
    u32 lane = thread % WARP;
    turn = !turn;
    snprintf(names[turn], sizeof *names, "thread (%u, %u, %u)", w->tid[0][lane], w->tid[1][lane], w->tid[2][lane]);
    return names[turn];
}

static const char *text_at(u32 pc) {
    const char *text = block.program->text;
    while (pc--) text += strlen(text) + 1;
    return text;
}

void fault(Result error, const Warp *w, const Instruction *in, int lane, const char *format, ...) {
    char what[800], message[2048];
    va_list values;
    va_start(values, format);
    vsnprintf(what, sizeof what, format, values);
    va_end(values);
    snprintf(message, sizeof message, "%s\n  by %s of block (%u, %u, %u)\n  at %s\n  in %s", what,
             thread_name(w->index * WARP + lane), block.index[0], block.index[1], block.index[2],
             text_at(in - block.program->code), block.program->name);
    set_fault(error, message);
    longjmp(block.on_fault, 1);
}

static void park(Warp *w, u32 lanes, u32 pc) {
    if (lanes == ALL_LANES) ALL(lane) w->pc[lane] = pc;
    else EACH(lane, lanes) w->pc[lane] = pc;
}

/* The lanes that must arrive before `lane` can execute the collective it is at. */
static u32 partners(const Warp *w, const Instruction *in, int lane) {
    u32 members = in->flow == WHOLE_WARP ? ALL_LANES : SLOT(u32, MEMBERS_SLOT)[lane];
    if (!(members >> lane & 1))
        fault(ILLEGAL_INSTRUCTION, w, in, lane, "lane %d is not in its own member mask %#x", lane, members);
    if (in->flow == WHOLE_WARP && w->live != ALL_LANES)
        fault(ILLEGAL_INSTRUCTION, w, in, lane, "a whole warp is needed, but only lanes %#x are running", w->live);
    return members & w->live;
}

static bool all_partners_in(const Warp *w, const Instruction *in, u32 mask) {
    EACH(lane, mask) if (partners(w, in, lane) & ~mask) return false;
    return true;
}

static void release_collectives(Warp *w) {
    const Instruction *code = block.program->code;
    EACH(lane, w->at_collective) {
        if (!(w->at_collective >> lane & 1)) continue;
        const Instruction *in = &code[w->pc[lane]];
        u32 group = partners(w, in, lane);
        bool ready = !(group & ~w->at_collective);
        EACH(other, ready ? group : 0) {
            const Instruction *theirs = &code[w->pc[other]];
            bool alike = in->flow == COLLECTIVE && theirs->run == in->run && theirs->mode == in->mode;
            ready &= (theirs == in || alike) && partners(w, theirs, other) == group;
        }
        if (!ready) continue;
        in->run(w, in, group);
        EACH(other, group) w->pc[other]++;
        w->at_collective &= ~group;
    }
}

/* Runs `active` from `pc` until the lanes part, wait, or catch up with others at `rejoin`. */
static void run_lanes(Warp *w, u32 active, u32 pc, u32 rejoin) {
    const Instruction *code = block.program->code;
    const u64 lanes = counting ? __builtin_popcount(active) : 0;
    while (pc < rejoin) {
        const Instruction *in = &code[pc++];
        u32 mask = active & (*SLOT(u32, in->guard) ^ in->guard_flip);
        w->issued += in->opcode != 0;
        if (lanes) standin_executed[in->opcode] += lanes;
        if (!mask) continue;
        if (in->flow == PLAIN) {
            in->run(w, in, mask);
            continue;
        }
        switch (in->flow) {
            case BRANCH:
                if (w->polls >= POLLS_PER_TURN && in->offset < pc) {
                    w->polls = 0;
                    w->deferred |= mask;
                } else if (mask == active) {
                    pc = in->offset;
                    continue;
                }
                park(w, mask, in->offset);
                break;
            case EXIT:
                w->live &= ~mask;
                break;
            case BARRIER:
                w->at_barrier |= mask;
                park(w, mask, pc - 1);
                break;
            default:
                if (all_partners_in(w, in, mask)) {
                    in->run(w, in, mask);
                    continue;
                }
                w->at_collective |= mask;
                park(w, mask, pc - 1);
        }
        active &= ~mask;
        break;
    }
    park(w, active, pc);
}

/* Returns whether the warp gave up its turn with work left. */
static bool run_warp(Warp *w) {
    w->deferred = 0;
    for (;;) {
        if (w->at_collective) release_collectives(w);
        u32 ready = w->live & ~(w->at_barrier | w->at_collective | w->deferred);
        if (!ready) return w->deferred;
        u32 pcs[WARP], first = UINT32_MAX, rejoin = UINT32_MAX, active = 0;
        ALL(lane) pcs[lane] = w->pc[lane] | ((ready >> lane & 1) - 1);
        ALL(lane) first = MIN(first, pcs[lane]);
        ALL(lane) active |= (u32)(pcs[lane] == first) << lane;
        if (active != ready) EACH(lane, ready & ~active) rejoin = MIN(rejoin, pcs[lane]);
        run_lanes(w, active, first, rejoin);
    }
}

/* Called when no thread can run. Threads that have exited count as arrived, as on hardware.
 * A barrier's `mode` says whether all threads must be at the same instruction. */
static bool release_barrier(void) {
    const Instruction *code = block.program->code, *first = NULL;
    u32 first_thread = 0, arrived = 0, votes = 0;
    for (Warp *w = block.warps; w < block.warps + block.warp_count; w++) {
        EACH(lane, w->at_collective) {
            const Instruction *in = &code[w->pc[lane]];
            fault(LAUNCH_FAILED, w, in, lane, "deadlock: lanes %#x never all reach this warp instruction",
                  partners(w, in, lane));
        }
        EACH(lane, w->at_barrier) {
            const Instruction *in = &code[w->pc[lane]];
            if (!first) first = in, first_thread = w->index * WARP + lane;
            if (in != first && (in->mode || first->mode || in->offset != first->offset))
                fault(LAUNCH_FAILED, w, in, lane, "divergent barrier: %s waits at another, %s",
                      thread_name(first_thread), text_at(first - code));
            if (in->offset == GRID_BARRIER && !block.launch->cooperative)
                fault(LAUNCH_FAILED, w, in, lane, "a grid's barrier needs a cooperative launch");
            w->pc[lane]++;
        }
        arrived += __builtin_popcount(w->at_barrier);
        votes += __builtin_popcount(w->at_barrier & *SLOT(u32, STAGE_FLAG));
    }
    if (!first) return false;
    for (Warp *w = block.warps; w < block.warps + block.warp_count; w++) {
        w->at_barrier = 0;
        ALL(lane) SLOT(u32, STAGE_RESULT)[lane] = votes; /* for bar.red */
        ALL(lane) SLOT(u32, STAGE_B)[lane] = arrived;
    }
    races_block_barrier();
    block.waits_for_grid = first->offset == GRID_BARRIER;
    return !block.waits_for_grid;
}

static void start_block(void) {
    memset(block.shared, POISON, block.shared_bytes);
    block.has_async = false;
    for (Warp *w = block.warps; w < block.warps + block.warp_count; w++) {
        w->live = w->present;
        w->at_barrier = w->at_collective = w->polls = w->issued = w->slept_ns = 0;
        memset(w->pc, 0, sizeof w->pc);
        memset(w->local, POISON, (size_t)WARP * block.local_bytes);
        ALL(lane) w->async[lane].copies.count = 0;
    }
}

/* Runs the block until it ends, or `waits_for_grid`. */
static void run_block(void) {
    races_block_barrier();
    block.waits_for_grid = false;
    bool unfinished;
    do {
        unfinished = false;
        for (u32 i = 0; i < block.warp_count; i++)
            unfinished |= run_warp(&block.warps[block.options.reverse ? block.warp_count - 1 - i : i]);
    } while (unfinished || release_barrier());
    if (block.has_async) async_end_block();
}

static void mark_valid(u32 *valid, Span span) {
    for (u32 i = 0; i < span.size; i++) valid[span.start + i] = span.size - i;
}

static void prepare_memory(void) {
    const Program *p = block.program;
    Span dynamic = {p->dynamic_shared_start, block.launch->dynamic_shared};
    block.shared_bytes = dynamic.start + dynamic.size;
    block.shared = malloc(block.shared_bytes + 16);
    block.shared_valid = calloc(block.shared_bytes + 1, sizeof(u32));
    for (u32 i = 0; i < p->shared_count; i++) mark_valid(block.shared_valid, p->shared[i]);
    mark_valid(block.shared_valid, dynamic);

    block.local_bytes = 0;
    for (u32 i = 0; i < p->local_count; i++)
        block.local_bytes = MAX(block.local_bytes, p->local[i].start + p->local[i].size);
    block.local_valid = calloc(block.local_bytes + 1, sizeof(u32));
    for (u32 i = 0; i < p->local_count; i++) mark_valid(block.local_valid, p->local[i]);
}

static void prepare_warp(Warp *w, u32 index, u32 threads) {
    const Program *p = block.program;
    const u32 *shape = block.launch->block;
    w->index = index;
    w->present = threads - index * WARP >= WARP ? ALL_LANES : (1u << threads % WARP) - 1;
    w->local = malloc((size_t)WARP * block.local_bytes + 1);
    w->registers = memset(aligned_alloc(128, p->register_bytes), POISON, p->register_bytes);
    for (const Constant *c = p->constants; c < p->constants + p->constant_count; c++)
        if (c->bytes == 8) ALL(lane) SLOT(u64, c->slot)[lane] = c->value;
        else ALL(lane) SLOT(u32, c->slot)[lane] = c->value;
    ALL(lane) {
        u32 thread = index * WARP + lane;
        w->tid[0][lane] = thread % shape[0];
        w->tid[1][lane] = thread / shape[0] % shape[1];
        w->tid[2][lane] = thread / shape[0] / shape[1];
    }
}

/* What a block holds while it waits for its grid. Copies under way do not last through the wait. */
static char **asides;
static u64 aside_count;

static size_t move_block(char *aside, bool is_saving) {
    size_t at = 0;
#define MOVE(place, bytes) \
    (aside ? memcpy(is_saving ? aside + at : (void *)(place), is_saving ? (void *)(place) : aside + at, bytes) : 0, at += (bytes))
    MOVE(block.shared, block.shared_bytes);
    for (Warp *w = block.warps; w < block.warps + block.warp_count; w++) {
        MOVE(w, offsetof(Warp, async));
        MOVE(w->registers, block.program->register_bytes);
        MOVE(w->local, (size_t)WARP * block.local_bytes);
    }
    return at;
}

/* A nanosecond for each warp instruction, plus the longest that any warp slept. */
static f64 run_blocks(void) {
    const u32 *grid = block.launch->grid;
    u64 blocks = (u64)grid[0] * grid[1] * grid[2], issued = 0, slept = 0;
    if (block.launch->cooperative) asides = calloc(aside_count = blocks, sizeof *asides);
    for (u64 round = 0, waiting = blocks; waiting; round++) {
        waiting = 0;
        for (u64 i = 0; i < blocks; i++) {
            u64 n = block.options.reverse ? blocks - 1 - i : i;
            block.index[0] = n % grid[0];
            block.index[1] = n / grid[0] % grid[1];
            block.index[2] = n / grid[0] / grid[1];
            if (round) move_block(asides[n], false);
            else start_block();
            run_block();
            if (waiting != (block.waits_for_grid ? i : 0)) {
                set_fault(LAUNCH_FAILED, "deadlock: some blocks wait for the grid, and others have ended");
                return 0;
            }
            if (block.waits_for_grid) {
                waiting++;
                move_block(asides[n] = realloc(asides[n], move_block(NULL, true)), true);
                continue;
            }
            for (Warp *w = block.warps; w < block.warps + block.warp_count; w++) {
                issued += w->issued;
                slept = MAX(slept, w->slept_ns);
            }
        }
    }
    return issued + slept;
}

f64 run_grid(const Launch *launch, Device *device, f64 start_ns, const Options *options) {
    u32 threads = launch->block[0] * launch->block[1] * launch->block[2];
    block.launch = launch;
    block.program = &launch->kernel->program;
    block.device = device;
    block.options = *options;
    block.start_ns = start_ns;
    block.recent = NULL;
    block.warp_count = (threads + WARP - 1) / WARP;
    prepare_memory();
    for (u32 i = 0; i < block.warp_count; i++) prepare_warp(&block.warps[i], i, threads);
    races_start_grid();

    volatile f64 duration = LAUNCH_NS;
    if (!setjmp(block.on_fault)) duration += run_blocks();

    for (u32 i = 0; i < block.warp_count; i++) free(block.warps[i].registers), free(block.warps[i].local);
    while (aside_count) free(asides[--aside_count]);
    free(asides), asides = NULL;
    free(block.shared), free(block.shared_valid), free(block.local_valid);
    return duration;
}
