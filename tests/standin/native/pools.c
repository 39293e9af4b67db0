/* Stream-ordered allocation: pools, and the memory of graphs.
 *
 * An allocation gets the address that was freed last, if that free is ordered before it. What a
 * pool has reserved is only a number: the bytes exist from the allocation to the free. */
#include "standin.h"

#define GRANULE (2ull << 20)

/* While the driver is idle, addresses come from here and have no memory behind them. */
#define IDLE_START (3ull << 56)
#define IDLE_BYTES (1ull << 52)

typedef struct { u64 address, bytes; Place place; } Freed;

struct Pool {
    Device *device;
    u64 limit, threshold, reserved, reserved_high, used, used_high;
    LIST(Freed) freed;
    bool destroyed;
};

static LIST(Pool *) pools;
static Pool *default_pools[MAX_DEVICES];

bool is_idle_address(u64 address) { return address - IDLE_START < IDLE_BYTES; }

static Pool *new_pool(Device *device, u64 limit) {
    Pool *pool = *APPEND(pools) = malloc(sizeof *pool);
    *pool = (Pool){device, ROUND_UP(limit, GRANULE)};
    return pool;
}

static Pool *default_pool(Device *device) {
    Pool **pool = &default_pools[device->ordinal];
    return *pool ? *pool : (*pool = new_pool(device, 0));
}

static Result check_pool(const Pool *pool) {
    for (size_t i = 0; i < pools.count; i++)
        if (pools.items[i] == pool && !pool->destroyed) return SUCCESS;
    return refuse(INVALID_VALUE, "%p is not a memory pool", (void *)pool);
}

static void reserve(Pool *pool, u64 bytes) {
    pool->device->memory_used += bytes - pool->reserved;
    pool->reserved = bytes;
    pool->reserved_high = MAX(pool->reserved_high, bytes);
}

static bool is_reusable(const Freed *freed, const Stream *stream) {
    return has_run(freed->place) || (stream && follows(&stream->order, freed->place));
}

/* The bytes that a stream cannot have, or with none the bytes that cannot be given up. */
static u64 outstanding(const Pool *pool, const Stream *stream) {
    u64 bytes = pool->used;
    for (size_t i = 0; i < pool->freed.count; i++)
        if (!is_reusable(&pool->freed.items[i], stream)) bytes += pool->freed.items[i].bytes;
    return bytes;
}

static void trim(Pool *pool, u64 keep) {
    if (pool->reserved > keep) reserve(pool, MIN(pool->reserved, ROUND_UP(MAX(outstanding(pool, NULL), keep), GRANULE)));
}

void trim_pools(Device *device, bool entirely) {
    for (size_t i = 0; i < pools.count; i++)
        if (pools.items[i]->device == device) trim(pools.items[i], entirely ? 0 : pools.items[i]->threshold);
}

typedef struct { int type, handle_types, location_type, ordinal; void *security; size_t max_bytes; } PoolProperties;

EXPORT Result cuMemPoolCreate(Pool **pool, const PoolProperties *p) {
    enum { PINNED = 1, ON_A_DEVICE = 1 };
    INITIALISED;
    TRY(check_unsafe_call(__func__));
    if (p->type != PINNED || !p->location_type || !device_at(p->ordinal)) return INVALID_VALUE;
    if (p->handle_types || p->location_type != ON_A_DEVICE) return unimplemented("pools that are shared or on the host");
    *pool = new_pool(device_at(p->ordinal), p->max_bytes);
    return SUCCESS;
}

#define ON_POOL INITIALISED; TRY(check_pool(pool))

/* Its allocations stay valid until they are freed. */
EXPORT Result cuMemPoolDestroy(Pool *pool) {
    ON_POOL;
    if (pool == default_pools[pool->device->ordinal]) return INVALID_VALUE;
    pool->destroyed = true;
    trim(pool, pool->threshold = 0);
    return SUCCESS;
}

EXPORT Result cuDeviceGetDefaultMemPool(Pool **pool, int ordinal) {
    INITIALISED;
    if (!device_at(ordinal)) return INVALID_DEVICE;
    *pool = default_pool(device_at(ordinal));
    return SUCCESS;
}

EXPORT Result cuDeviceGetMemPool(Pool **pool, int ordinal) { LOCKED; return cuDeviceGetDefaultMemPool(pool, ordinal); }

EXPORT Result cuMemPoolTrimTo(Pool *pool, size_t keep) {
    ON_POOL;
    TRY(check_unsafe_call(__func__));
    trim(pool, keep);
    return SUCCESS;
}

enum { RELEASE_THRESHOLD = 4, RESERVED_NOW, RESERVED_HIGH, USED_NOW, USED_HIGH };

EXPORT Result cuMemPoolGetAttribute(Pool *pool, int attribute, u64 *value) {
    ON_POOL;
    switch (attribute) {
        case RELEASE_THRESHOLD: *value = pool->threshold; return SUCCESS;
        case RESERVED_NOW: *value = pool->reserved; return SUCCESS;
        case RESERVED_HIGH: *value = pool->reserved_high; return SUCCESS;
        case USED_NOW: *value = pool->used; return SUCCESS;
        case USED_HIGH: *value = pool->used_high; return SUCCESS;
    }
    return unimplemented("reading pool attribute %d", attribute);
}

EXPORT Result cuMemPoolSetAttribute(Pool *pool, int attribute, const u64 *value) {
    ON_POOL;
    if (attribute < RELEASE_THRESHOLD) return unimplemented("setting pool attribute %d", attribute);
    if (attribute == RELEASE_THRESHOLD) pool->threshold = *value;
    else if (attribute == RESERVED_HIGH && !*value) pool->reserved_high = pool->reserved;
    else if (attribute == USED_HIGH && !*value) pool->used_high = pool->used;
    else return INVALID_VALUE;
    return SUCCESS;
}

static Result take(Pool *pool, u64 bytes, Stream *stream, Allocation **allocation) {
    add_implicit_order(stream);
    u64 needed = ROUND_UP(outstanding(pool, stream) + bytes, GRANULE);
    if (needed > pool->reserved) {
        if (pool->limit && needed > pool->limit) return refuse(OUT_OF_MEMORY, "the pool's limit is %lu bytes", pool->limit);
        trim(pool, 0);
        TRY(make_room(pool->device, needed - pool->reserved));
        reserve(pool, needed);
    }
    pool->used += bytes;
    pool->used_high = MAX(pool->used_high, pool->used);
    for (size_t i = pool->freed.count; i--;) {
        if (!is_reusable(&pool->freed.items[i], stream)) continue;
        *allocation = allocation_from(pool->freed.items[i].address);
        REMOVE(pool->freed, i);
        return SUCCESS;
    }
    *allocation = new_addresses(pool->device, POOL_MEMORY);
    (*allocation)->pool = pool;
    return SUCCESS;
}

EXPORT Result cuMemAllocFromPoolAsync(u64 *address, size_t size, Pool *pool, void *handle) {
    static u64 idle_offset;
    INITIALISED;
    if (standin_options.idle) {
        *address = IDLE_START + idle_offset;
        idle_offset = (idle_offset + ROUND_UP(size, 512)) % (IDLE_BYTES / 2);
        return SUCCESS;
    }
    TRY(sticky_error());
    Stream *stream;
    TRY(find_stream(handle, &stream));
    TRY(check_pool(pool));
    *address = 0;
    if (!size) return SUCCESS;
    if (size > SPACING / 2) return refuse(OUT_OF_MEMORY, "%lu bytes asked for", size);
    Allocation *allocation;
    if (stream->capture) {
        allocation = new_addresses(pool->device, GRAPH_MEMORY);
        allocation->capture = capture_id(stream->capture);
    } else {
        TRY(check_unsafe_call("allocating on a stream that is not being captured"));
        TRY(take(pool, ROUND_UP(size, 512), stream, &allocation));
    }
    allocation->size = size;
    *address = allocation->base;
    return submit(&(Work){ALLOCATE, .to = *address, .bytes = size}, handle);
}

EXPORT Result cuMemAllocAsync(u64 *address, size_t size, void *handle) {
    INITIALISED;
    Stream *stream;
    TRY(look_up_stream(handle, &stream));
    return cuMemAllocFromPoolAsync(address, size, default_pool(stream->device), handle);
}

Result free_in_order(Allocation *allocation, Stream *stream) {
    if (allocation->kind == GRAPH_MEMORY && !allocation->launched)
        return refuse(INVALID_VALUE, "the graph that allocates this has not been launched");
    enqueue(stream, &(Work){RELEASE, .to = allocation->base}, NULL);
    allocation->launched = false;
    Pool *pool = allocation->pool;
    if (!pool) return SUCCESS;
    u64 bytes = ROUND_UP(allocation->size, 512);
    *APPEND(pool->freed) = (Freed){allocation->base, bytes, stream->first ? stream->last->place : (Place){0}};
    pool->used -= bytes;
    allocation->size = 0;
    return SUCCESS;
}

EXPORT Result cuMemFreeAsync(u64 address, void *handle) {
    INITIALISED;
    if (!address || is_idle_address(address)) return SUCCESS;
    TRY(sticky_error());
    Stream *stream;
    TRY(find_stream(handle, &stream));
    Allocation *found = allocation_at(address);
    if (!found || found->base != address) return refuse(INVALID_VALUE, "%#lx is not an allocation", address);
    if (stream->capture) {
        if (found->kind != GRAPH_MEMORY)
            return refuse(INVALID_VALUE, "a capture can free only what a graph allocates");
        if (found->capture == capture_id(stream->capture)) found->size = 0;
        return capture_work(stream, &(Work){RELEASE, .to = address});
    }
    if (found->kind != POOL_MEMORY && found->kind != GRAPH_MEMORY)
        return unimplemented("cuMemFreeAsync of memory that is not from a pool");
    TRY(check_unsafe_call("freeing on a stream that is not being captured"));
    return free_in_order(found, stream);
}
