/* What kernels did while counting was on. The exported structs are mirrored in _counters.py. */
#include "machine.h"

typedef struct { u64 requests, values, bytes, sectors, sector_bytes_used, by_width[6]; } GlobalTraffic;
typedef struct { u64 requests, bytes, wavefronts, conflicts; } SharedTraffic;
typedef struct { u64 base, size, bytes[3]; } AllocationTraffic;
typedef struct {
    const char *name;
    u64 stream, bytes;
    u32 kind, device, grid[3], block[3], shared;
    const Program *program;
    char *parameters;
} Logged;

/* The arrays of three are indexed by Direction. */
EXPORT struct {
    GlobalTraffic global[3];
    SharedTraffic shared[3];
    u64 local[3];
    LIST(AllocationTraffic) allocations;
    LIST(Logged) log;
    LIST(const char *) calls;
} standin_counters;

bool logging, counting;
EXPORT u64 standin_launches;
EXPORT u64 standin_executed[MAX_OPCODES];
EXPORT const char *standin_opcodes[MAX_OPCODES];

/* The number under which an opcode is counted, or 0 if the table is full. */
EXPORT int standin_opcode(const char *name) {
    LOCKED;
    for (int i = 1; i < MAX_OPCODES; i++) {
        if (!standin_opcodes[i]) standin_opcodes[i] = strdup(name);
        if (!strcmp(standin_opcodes[i], name)) return i;
    }
    return 0;
}

/* Returns whether counting was on before. Turning it on starts from zero. */
EXPORT bool standin_count(bool on) {
    LOCKED;
    bool before = logging;
    if (on && !before) {
        free(standin_counters.allocations.items);
        for (size_t i = 0; i < standin_counters.log.count; i++) free(standin_counters.log.items[i].parameters);
        free(standin_counters.log.items);
        free(standin_counters.calls.items);
        memset(&standin_counters, 0, sizeof standin_counters);
        memset(standin_executed, 0, sizeof standin_executed);
    }
    logging = on;
    return before;
}

void log_call(const char *function) {
    if (logging && !strncmp(function, "cu", 2)) *APPEND(standin_counters.calls) = function;
}

void log_work(const Work *work, void *stream, const Device *device) {
    standin_launches += work->kind == KERNEL;
    if (!logging || work->kind > FILL) return;
    const Launch *launch = &work->launch;
    Logged *entry = APPEND(standin_counters.log);
    *entry = (Logged){work_name(work), (u64)stream, work->bytes, work->kind, device->ordinal, .shared = launch->dynamic_shared};
    memcpy(entry->grid, launch->grid, sizeof entry->grid);
    memcpy(entry->block, launch->block, sizeof entry->block);
    if (work->kind != KERNEL) return;
    entry->program = &launch->kernel->program;
    entry->parameters = copied_parameters(launch);
}

static AllocationTraffic *traffic_of(Allocation *allocation) {
    __typeof__(standin_counters.allocations) *table = &standin_counters.allocations;
    if (allocation->traffic >= table->count || table->items[allocation->traffic].base != allocation->base) {
        allocation->traffic = table->count;
        *APPEND(*table) = (AllocationTraffic){allocation->base};
    }
    AllocationTraffic *row = &table->items[allocation->traffic];
    row->size = MAX(row->size, allocation->mapped);
    return row;
}

static void count_global(const Access *access, u32 element_bytes) {
    GlobalTraffic *total = &standin_counters.global[access->direction];
    u64 sectors[WARP];
    u32 used[WARP], count = 0, lanes = __builtin_popcount(access->global);
    Allocation *allocation = NULL;
    EACH(lane, access->global) {
        u64 address = access->address[lane];
        if (!allocation || address - allocation->base >= allocation->mapped) allocation = mapped_at(address);
        u32 bytes = access->present ? access->present[lane] : access->bytes;
        traffic_of(allocation)->bytes[access->direction] += bytes;
        total->bytes += bytes;
        total->values += (bytes + element_bytes - 1) / element_bytes;
        int i = (int)count - 1;
        while (i >= 0 && sectors[i] != address / 32) i--;
        if (i < 0) sectors[i = count++] = address / 32, used[i] = 0;
        used[i] |= ((1ull << bytes) - 1) << address % 32;
    }
    total->requests++;
    total->by_width[__builtin_ctz(access->bytes)] += lanes;
    total->sectors += count;
    for (u32 i = 0; i < count; i++) total->sector_bytes_used += __builtin_popcount(used[i]);
}

/* The passes that one group of lanes needs: the most distinct words that it wants from any bank.
 * An aligned wide access covers its banks evenly, so its first word stands for all of them. */
static u32 wavefronts(const Access *access, u32 lanes) {
    u32 words[WARP], count = 0, most = 0;
    u8 in_bank[32] = {0};
    EACH(lane, lanes) {
        u32 word = (u32)access->address[lane] / 4, i = 0;
        /* Only loads and stores are broadcast: atomics on one word take turns. */
        while (i < count && (words[i] != word || access->direction == ATOMIC)) i++;
        if (i < count) continue;
        words[count++] = word;
        in_bank[word % 32]++;
        most = MAX(most, in_bank[word % 32]);
    }
    return most;
}

static bool pairs_agree(const Access *access, int distance) {
    EACH(lane, access->shared)
        if (access->shared >> (lane ^ distance) & 1 && access->address[lane] != access->address[lane ^ distance])
            return false;
    return true;
}

/* A wavefront moves 128 bytes, so 8-byte accesses go half a warp at a time and 16-byte accesses a
 * quarter. Twice as many lanes go together when they load in pairs from the same addresses. */
static void count_shared(const Access *access, bool may_merge) {
    SharedTraffic *total = &standin_counters.shared[access->direction];
    u32 together = MIN(WARP, 128 / access->bytes);
    if (together < WARP && may_merge && (pairs_agree(access, 1) || pairs_agree(access, 2))) together *= 2;
    total->requests++;
    total->bytes += __builtin_popcount(access->shared) * access->bytes;
    for (u32 first = 0; first < WARP; first += together) {
        u32 passes = wavefronts(access, access->shared & ((1ull << together) - 1) << first);
        total->wavefronts += passes;
        total->conflicts += passes ? passes - 1 : 0;
    }
}

void count_access(const Access *access, u32 element_bytes, bool may_merge) {
    if (access->global) count_global(access, element_bytes);
    if (access->shared) count_shared(access, may_merge);
    standin_counters.local[access->direction] += __builtin_popcount(access->local);
}
