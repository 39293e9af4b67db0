/* mbarrier, tensor maps and TMA copies, and who may touch the shared memory that TMA and wgmma use.
 *
 * A load's bytes arrive at once, but to touch them before a wait for their phase is a fault. A store's
 * leave at once, but to overwrite them before a wait for their group is one too. */
#include "machine.h"

#define CHUNK 16
#define MAP_BYTES 128
#define MOST_POLLS 10000 /* of one warp, while nothing happens to any barrier */

/* The warps that have learnt of something, and when the first did. A block barrier tells the rest. */
typedef struct { u32 warps, time; } News;

typedef struct { News end; Warp *copier; const Instruction *copy; } Phase;
typedef struct { u32 address, count, missing, parity, phase, previous; s64 expected, copied; } Barrier;

/* `phase` is that of the last copy to it, and `stored` the time of the last ordinary stores, by the
 * `lanes` of the warp `storer`. `readers` counts unfinished wgmma, and `senders` TMA stores. */
typedef struct { u32 phase, stored, storer, lanes, readers, senders; } Chunk;

/* A TMA store that has not been waited for. Each thread numbers its own groups. */
typedef struct { Warp *warp; const Instruction *in; u32 lane, group, address, bytes; } Store;

/* The real layout is opaque. As there, zeros are the defaults. */
typedef struct {
    u64 address, stride[4];
    u32 size[5], box[5], step[5];
    u8 last_axis, type, interleave, swizzle, fill, is_released;
} Map;
typedef struct { u64 address; News news; Map map; } Acquired;

static Chunk *chunks;
static LIST(Phase) phases; /* 0 stands for none */
static LIST(Barrier) barriers;
static LIST(Acquired) maps;
static LIST(Store) stores;
static u32 fenced[32][WARP], committed[32][WARP], all_fenced, polls[32];

static void learn(News *news, const Warp *w) {
    if (!news->warps) news->time = races_now();
    news->warps |= 1u << w->index;
}

static bool knows(const News *news, const Warp *w) {
    return news->warps >> w->index & 1 || (news->warps && news->time < races_epoch());
}

static u32 new_phase(void) {
    *APPEND(phases) = (Phase){0};
    return phases.count - 1;
}

/* The first step of a kernel that has any of these instructions. `mode` counts its accumulators. */
OP(start_async) {
    if (block.has_async) return;
    block.has_async = true;
    free(chunks);
    chunks = calloc(block.shared_bytes / CHUNK + 2, sizeof *chunks);
    phases.count = barriers.count = maps.count = stores.count = all_fenced = 0;
    new_phase();
    memset(fenced, 0, sizeof fenced), memset(committed, 0, sizeof committed), memset(polls, 0, sizeof polls);
    warpgroups_start_block(in->mode);
}

void async_end_block(void) {
    for (Phase *p = phases.items; p < phases.items + phases.count; p++)
        if (p->copy && !p->end.warps) fault(LAUNCH_FAILED, p->copier, p->copy, 0, "the block ends with this TMA copy in flight");
    for (Store *s = stores.items; s < stores.items + stores.count; s++)
        fault(LAUNCH_FAILED, s->warp, s->in, s->lane, "the block ends before this TMA store has read its tile");
    warpgroups_end_block();
}

static Chunk *touch(Warp *w, const Instruction *in, int lane, u32 address, bool writes) {
    Chunk *chunk = &chunks[address / CHUNK];
    if (chunk->phase && !knows(&phases.items[chunk->phase].end, w))
        fault(LAUNCH_FAILED, w, in, lane, "missing mbarrier wait: this %s what a TMA copy may still be writing",
              writes ? "overwrites" : "reads");
    if (writes && chunk->readers)
        fault(LAUNCH_FAILED, w, in, lane, "operand overwritten too early: a wgmma that reads it has not been waited for");
    if (writes && chunk->senders)
        fault(LAUNCH_FAILED, w, in, lane, "tile overwritten too early: a TMA store that reads it has not been waited for");
    return chunk;
}

void async_access(Warp *w, const Instruction *in, int lane, u32 address, u32 bytes, bool writes) {
    for (u32 at = address / CHUNK * CHUNK; at < address + bytes; at += CHUNK) {
        Chunk *chunk = touch(w, in, lane, at, writes);
        if (!writes) continue;
        if (chunk->stored != races_now() || chunk->storer != w->index) chunk->lanes = 0;
        chunk->phase = 0, chunk->stored = races_now(), chunk->storer = w->index, chunk->lanes |= 1u << lane;
    }
}

/* It covers a thread's own stores, and those before the last barrier of its warp or its block. */
OP(fence_async) {
    u32 *times = fenced[w->index], now = races_tick();
    all_fenced = races_epoch();
    ALL(lane) times[lane] = mask >> lane & 1 ? now : MAX(times[lane], w->synced);
}

static void require_fence(Warp *w, const Instruction *in, int lane, const Chunk *chunk) {
    EACH(storer, chunk->lanes)
        if (chunk->stored >= MAX(all_fenced, fenced[chunk->storer][storer]))
            fault(LAUNCH_FAILED, w, in, lane, "missing fence.proxy.async after an ordinary store to this shared memory");
}

static void check_read(Warp *w, const Instruction *in, int lane, u32 address, u32 bytes) {
    Access access;
    access.bytes = bytes, access.shared = 1u << lane, access.address[lane] = address;
    races_note_read(w, in, &access);
}

const char *operand_open(Warp *w, const Instruction *in, u32 address) {
    const char *data = locate_lane(w, in, 0, SHARED, address, CHUNK, STORE);
    Chunk *chunk = touch(w, in, 0, address, false);
    require_fence(w, in, 0, chunk);
    check_read(w, in, 0, address, CHUNK);
    chunk->readers++;
    return data;
}

/* The read lasts until the wait, so whoever overwrites it needs a barrier after that. */
void operand_close(Warp *w, const Instruction *in, u32 address) {
    chunks[address / CHUNK].readers--;
    check_read(w, in, 0, address, CHUNK);
}

/* mbarrier. Operand 0 is its address. */

static char *aligned(Warp *w, const Instruction *in, int lane, Space space, u64 address, u32 bytes, Direction direction) {
    if (address % bytes) fault(MISALIGNED_ADDRESS, w, in, lane, "%#lx is not aligned to %u bytes", address, bytes);
    return locate_lane(w, in, lane, space, address, bytes, direction);
}

static Barrier *barrier_at(Warp *w, const Instruction *in, int lane, u32 address) {
    for (Barrier *b = barriers.items; b < barriers.items + barriers.count; b++)
        if (b->address == address) return check_read(w, in, lane, address, 8), b;
    fault(LAUNCH_FAILED, w, in, lane, "this mbarrier is not initialised");
}

static void overwrite_barrier(Warp *w, const Instruction *in, int lane, u32 address) {
    static const u64 zero;
    char *host = aligned(w, in, lane, SHARED, address, 8, STORE);
    races_write(w, in, lane, address, 8, &zero);
    memset(host, POISON, 8);
    for (size_t i = barriers.count; i--;)
        if (barriers.items[i].address == address) REMOVE(barriers, i);
}

OP(barrier_init) {
    EACH(lane, mask) {
        u32 address = ARG(u64, 0)[lane], count = ARG(u32, 1)[lane];
        overwrite_barrier(w, in, lane, address);
        *APPEND(barriers) = (Barrier){address, count, count, .phase = new_phase()};
    }
}

OP(barrier_invalidate) { EACH(lane, mask) overwrite_barrier(w, in, lane, ARG(u64, 0)[lane]); }

static void advance(Warp *w, const Instruction *in, int lane, Barrier *b) {
    if (b->missing || b->copied < b->expected) return;
    if (b->copied > b->expected)
        fault(LAUNCH_FAILED, w, in, lane, "wrong byte count: the mbarrier expects %ld bytes, and is sent %ld", b->expected, b->copied);
    *b = (Barrier){b->address, b->count, b->count, !b->parity, new_phase(), b->phase};
}

/* arrive.expect_tx, with the bytes in operand 1. */
OP(barrier_expect) {
    memset(polls, 0, sizeof polls);
    EACH(lane, mask) {
        Barrier *b = barrier_at(w, in, lane, ARG(u64, 0)[lane]);
        advance(w, in, lane, b);
        if (!b->missing) fault(LAUNCH_FAILED, w, in, lane, "more than the mbarrier's %u arrivals in one phase", b->count);
        if (ARG(u32, 1)[lane] >> 20) fault(LAUNCH_FAILED, w, in, lane, "wrong byte count: an mbarrier counts to 2^20 - 1");
        b->missing--, b->expected += ARG(u32, 1)[lane];
    }
}

/* try_wait.parity: operand 1 is the parity, and operand 2 receives whether that phase has ended. */
OP(barrier_test) {
    u32 ended = 0;
    EACH(lane, mask) {
        Barrier *b = barrier_at(w, in, lane, ARG(u64, 0)[lane]);
        u32 parity = ARG(u32, 1)[lane];
        if (parity > 1) fault(ILLEGAL_INSTRUCTION, w, in, lane, "a parity of %u", parity);
        if (parity == b->parity) advance(w, in, lane, b);
        if (parity != b->parity) ended |= 1u << lane, learn(&phases.items[b->previous].end, w);
        else if (polls[w->index] > MOST_POLLS)
            fault(LAUNCH_FAILED, w, in, lane, "this wait can never end: the mbarrier lacks %u arrivals, and has %ld of %ld bytes",
                  b->missing, b->copied, b->expected);
    }
    polls[w->index] = ended == mask ? 0 : polls[w->index] + 1;
    if (ended != mask) w->polls = POLLS_PER_TURN;
    set_bits(ARG(u32, 2), ended, mask);
}

/* Tensor maps. Operand 0 is the address of one. */

/* Sets field `mode`, for the axis `offset`, to operand 1. */
OP(map_replace) {
    enum { ADDRESS, RANK, BOX, SIZE, STRIDE, STEP, TYPE, INTERLEAVE, SWIZZLE, FILL };
    EACH(lane, mask) {
        u64 address = ARG(u64, 0)[lane], value = ARG(u64, 1)[lane];
        char *host = aligned(w, in, lane, SHARED, address, MAP_BYTES, STORE);
        union { Map map; char bytes[MAP_BYTES]; } changed;
        Map *map = memcpy(&changed, host, MAP_BYTES);
        switch (in->mode) {
            case ADDRESS: map->address = value; break;
            case RANK: map->last_axis = value; break;
            case BOX: map->box[in->offset] = value; break;
            case SIZE: map->size[in->offset] = value; break;
            case STRIDE: map->stride[in->offset] = value; break;
            case STEP: map->step[in->offset] = value; break;
            case TYPE: map->type = value; break;
            case INTERLEAVE: map->interleave = value; break;
            case SWIZZLE: map->swizzle = value; break;
            case FILL: map->fill = value;
        }
        races_write(w, in, lane, address, MAP_BYTES, map);
        memcpy(host, map, MAP_BYTES);
    }
}

/* cp_fenceproxy, from the shared memory at operand 1. */
OP(map_release) {
    u64 from = ARG(u64, 1)[0];
    Map *map = (Map *)aligned(w, in, 0, GLOBAL, ARG(u64, 0)[0], MAP_BYTES, STORE);
    memcpy(map, aligned(w, in, 0, SHARED, from, MAP_BYTES, LOAD), MAP_BYTES);
    ALL(lane) check_read(w, in, lane, from + 4 * lane, 4);
    map->is_released = 1;
}

OP(map_acquire) {
    int lane = __builtin_ctz(mask);
    Acquired *added = APPEND(maps);
    *added = (Acquired){ARG(u64, 0)[lane]};
    memcpy(&added->map, aligned(w, in, lane, GLOBAL, added->address, MAP_BYTES, LOAD), sizeof(Map));
    learn(&added->news, w);
}

static const Map *acquired_map(Warp *w, const Instruction *in, int lane, u64 address) {
    const Map *map = (Map *)aligned(w, in, lane, GLOBAL, address, MAP_BYTES, LOAD);
    if (map->is_released != 1) fault(LAUNCH_FAILED, w, in, lane, "missing tensormap.cp_fenceproxy: this is no released tensor map");
    for (Acquired *a = maps.items; a < maps.items + maps.count; a++)
        if (a->address == address && knows(&a->news, w) && !memcmp(&a->map, map, sizeof *map)) return map;
    fault(LAUNCH_FAILED, w, in, lane, "missing fence.proxy.tensormap since this tensor map was written");
}

enum { TYPE_TF32 = 11 };
static const u8 type_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 0, 8, 2, 4}; /* 0 flushes subnormals */

/* The rules of cuTensorMapEncodeTiled, and what is not implemented here. */
static const char *flaw_of(const Map *map, u32 rank) {
    if (map->last_axis + 1u != rank) return "another rank than the copy";
    if (map->type >= COUNT(type_bytes) || !type_bytes[map->type] || map->interleave || map->fill || map->swizzle > 3)
        return "a type, interleave, fill or swizzle that the stand-in lacks";
    if (map->address % 16) return "an address that is no multiple of 16";
    for (u32 i = 0; i < rank; i++) {
        if (!map->size[i] || map->size[i] > 1u << 31) return "a size outside 1 to 2^31";
        if (!map->box[i] || map->box[i] > 256) return "a box side outside 1 to 256";
        if (map->step[i] != 1) return "an element stride other than 1";
        if (i && (map->stride[i - 1] % 16 || map->stride[i - 1] >> 40)) return "a stride that is no multiple of 16 below 2^40";
    }
    u32 row = map->box[0] * type_bytes[map->type];
    return (map->swizzle ? row != 16u << map->swizzle : row % 16) ? "box rows that do not fit its swizzle" : NULL;
}

static u32 nearest_tf32(u32 bits) {
    return (bits >> 23 & 255) == 255 ? bits : (bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFFu;
}

/* One lane's copy, whose operands begin with the map and the tile, and end with `mode` coordinates
 * from operand 3. */
typedef struct { const Map *map; u32 tile, bytes, width; s64 start[5]; } Box;

static Box box_of(Warp *w, const Instruction *in, int lane) {
    const Map *map = acquired_map(w, in, lane, ARG(u64, 0)[lane]);
    const char *flaw = flaw_of(map, in->mode);
    if (flaw) fault(ILLEGAL_INSTRUCTION, w, in, lane, "the tensor map has %s", flaw);
    Box box = {map, ARG(u64, 1)[lane], type_bytes[map->type], 16 << map->swizzle};
    if (box.tile % (8 * box.width)) fault(MISALIGNED_ADDRESS, w, in, lane, "the tile is not aligned to %u bytes", 8 * box.width);
    if (ARG(u32, 3)[lane] * box.bytes % 16) fault(ILLEGAL_INSTRUCTION, w, in, lane, "the box starts at no multiple of 16 bytes");
    for (u32 i = 0; i < in->mode; i++) box.bytes *= map->box[i], box.start[i] = ARG(s32, 3 + i)[lane];
    return box;
}

/* Finds the chunk that lies `offset` bytes into a box, and returns how much of it is in the tensor. */
static u32 find_chunk(const Box *box, u32 offset, u64 *address) {
    const Map *map = box->map;
    u32 size = type_bytes[map->type], inside = 0;
    *address = map->address;
    for (u32 i = 0, rest = offset / size; i <= map->last_axis; rest /= map->box[i++]) {
        s64 at = box->start[i] + rest % map->box[i];
        if (at < 0 || at >= map->size[i]) return 0;
        if (!i) inside = MIN(CHUNK, (map->size[0] - at) * size);
        *address += at * (i ? map->stride[i - 1] : size);
    }
    return inside;
}

/* A load, which gives zeros outside the tensor. Operand 2 is the mbarrier. */
OP(copy_tensor) {
    memset(polls, 0, sizeof polls);
    EACH(lane, mask) {
        const Box box = box_of(w, in, lane);
        Barrier *b = barrier_at(w, in, lane, ARG(u64, 2)[lane]);
        require_fence(w, in, lane, &chunks[b->address / CHUNK]);
        for (u32 done = 0; done < box.bytes; done += CHUNK) {
            u64 source;
            u32 data[4] = {0}, address = swizzle(box.tile + done, box.width), inside = find_chunk(&box, done, &source);
            if (inside) memcpy(data, locate_lane(w, in, lane, GLOBAL, source, inside, LOAD), inside);
            for (int i = 0; i < 4 && box.map->type == TYPE_TF32; i++) data[i] = nearest_tf32(data[i]);
            char *host = locate_lane(w, in, lane, SHARED, address, CHUNK, STORE);
            Chunk *chunk = touch(w, in, lane, address, true);
            require_fence(w, in, lane, chunk);
            races_note_write(w, in, lane, address, CHUNK, data);
            races_forget(address, CHUNK); /* the mbarrier orders what follows */
            memcpy(host, data, CHUNK);
            *chunk = (Chunk){b->phase};
        }
        b->copied += box.bytes;
        phases.items[b->phase].copier = w, phases.items[b->phase].copy = in;
    }
}

/* A store. As on hardware, a chunk that begins inside the tensor is written whole. */
OP(store_tensor) {
    EACH(lane, mask) {
        const Box box = box_of(w, in, lane);
        if (box.map->type == TYPE_TF32) fault(ILLEGAL_INSTRUCTION, w, in, lane, "the stand-in lacks TMA stores of TF32");
        for (u32 i = 0; i < in->mode; i++)
            if (box.start[i] < 0) fault(ILLEGAL_INSTRUCTION, w, in, lane, "a TMA store starts at a negative index");
        for (u32 done = 0; done < box.bytes; done += CHUNK) {
            u64 target;
            u32 address = swizzle(box.tile + done, box.width);
            const char *data = locate_lane(w, in, lane, SHARED, address, CHUNK, STORE);
            Chunk *chunk = touch(w, in, lane, address, false);
            check_read(w, in, lane, address, CHUNK);
            require_fence(w, in, lane, chunk);
            chunk->senders++;
            if (find_chunk(&box, done, &target)) memcpy(locate_lane(w, in, lane, GLOBAL, target, CHUNK, STORE), data, CHUNK);
        }
        *APPEND(stores) = (Store){w, in, lane, committed[w->index][lane] + 1, box.tile, box.bytes};
    }
}

OP(stores_commit_group) { EACH(lane, mask) committed[w->index][lane]++; }

/* Leaves the latest `mode` groups. The reads last until now, so other threads need a barrier after it. */
OP(stores_wait_group) {
    for (size_t i = stores.count; i--;) {
        const Store s = stores.items[i];
        if (s.warp != w || !(mask >> s.lane & 1) || s.group + in->mode > committed[w->index][s.lane]) continue;
        for (u32 address = s.address; address < s.address + s.bytes; address += CHUNK)
            chunks[address / CHUNK].senders--, check_read(w, in, s.lane, address, CHUNK);
        REMOVE(stores, i);
    }
}
