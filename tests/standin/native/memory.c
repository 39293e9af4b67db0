/* Allocations and pointer queries.
 *
 * Device addresses lie outside the host's address space, so the host crashes on one as it would
 * with a real GPU. They are far apart and never reused, so a stray or stale pointer hits nothing. */
#include "standin.h"

static u64 next_address = (1ull << 56) + 512; /* no more aligned than hardware promises */
static LIST(Allocation *) allocations;        /* sorted by base */

/* The number of allocations that start at or before an address. */
static size_t rank(u64 address) {
    size_t low = 0, high = allocations.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (allocations.items[middle]->base <= address) low = middle + 1;
        else high = middle;
    }
    return low;
}

/* The last allocation that starts at or before an address. */
Allocation *allocation_from(u64 address) {
    size_t before = rank(address);
    return before ? allocations.items[before - 1] : NULL;
}

Allocation *allocation_at(u64 address) {
    Allocation *found = allocation_from(address);
    return found && address - found->base < found->size ? found : NULL;
}

Allocation *mapped_at(u64 address) {
    Allocation *found = allocation_from(address);
    return found && address - found->base < found->mapped ? found : NULL;
}

/* The allocation that a stray address was probably meant for. */
Allocation *allocation_near(u64 address) {
    size_t before = rank(address);
    Allocation *below = before ? allocations.items[before - 1] : NULL;
    Allocation *above = before < allocations.count ? allocations.items[before] : NULL;
    u64 past = below ? address - below->base - MIN(below->mapped, address - below->base) : UINT64_MAX;
    u64 short_of = above ? above->base - address : UINT64_MAX;
    if (MIN(past, short_of) >= SPACING / 4) return NULL;
    return past <= short_of ? below : above;
}

void *host_pointer(u64 address) {
    Allocation *found = mapped_at(address);
    return found ? found->host + (address - found->base) : (void *)address;
}

static Allocation *insert(Allocation allocation) {
    size_t at = rank(allocation.base);
    (void)APPEND(allocations);
    Allocation **place = &allocations.items[at];
    memmove(place + 1, place, (allocations.count - 1 - at) * sizeof *place);
    *place = malloc(sizeof allocation);
    **place = allocation;
    return *place;
}

Allocation *new_addresses(Device *device, MemoryKind kind) {
    next_address += 2 * SPACING;
    return insert((Allocation){next_address, .device = device, .kind = kind});
}

static char *fresh_memory(u64 bytes) {
    void *host;
    return posix_memalign(&host, 512, bytes) ? NULL : memset(host, POISON, bytes);
}

/* Puts fresh memory behind an allocation's addresses, or none. */
void map_memory(Allocation *allocation, u64 bytes) {
    if (allocation->kind != REGISTERED_MEMORY) free(allocation->host);
    allocation->host = bytes ? fresh_memory(bytes) : NULL;
    allocation->mapped = allocation->host ? bytes : 0;
}

static void release(Allocation *allocation) {
    if (allocation->kind == DEVICE_MEMORY) allocation->device->memory_used -= ROUND_UP(allocation->size, 512);
    map_memory(allocation, 0);
    size_t at = rank(allocation->base) - 1;
    REMOVE(allocations, at);
    free(allocation);
}

/* Pools belong to the device, so their memory outlives its context. */
void free_context_memory(Device *device) {
    for (size_t i = allocations.count; i--;) {
        Allocation *each = allocations.items[i];
        if (each->device == device && (each->kind == DEVICE_MEMORY || each->kind >= MANAGED_MEMORY)) release(each);
    }
}

static u64 free_bytes(const Device *device) {
    return MAX(standin_options.memory_bytes - (s64)device->memory_used, 0);
}

/* As in the real driver, pools give up what they are not using before anything fails. */
Result make_room(Device *device, u64 bytes) {
    if (bytes > free_bytes(device)) trim_pools(device, true);
    if (bytes <= MIN(free_bytes(device), SPACING)) return SUCCESS;
    return refuse(OUT_OF_MEMORY, "%lu bytes asked for, %lu free", bytes, free_bytes(device));
}

static Result allocate(u64 *address, u64 size, MemoryKind kind, u32 flags) {
    Device *device = current_device();
    if (!size) return INVALID_VALUE;
    if (kind == DEVICE_MEMORY) TRY(make_room(device, size));
    char *host = fresh_memory(size);
    if (!host) return OUT_OF_MEMORY;
    Allocation *a = kind < MANAGED_MEMORY ? new_addresses(device, kind)
                                          : insert((Allocation){(u64)host, .device = device, .kind = kind});
    a->size = a->mapped = size, a->host = host, a->flags = flags;
    if (kind == DEVICE_MEMORY) device->memory_used += ROUND_UP(size, 512);
    *address = a->base;
    return SUCCESS;
}

/* A module's variable. It belongs to every device and lasts as long as the process. */
EXPORT u64 standin_allocate_variable(u64 size) {
    LOCKED;
    u64 address = 0;
    allocate(&address, MAX(size, 1), MODULE_MEMORY, 0);
    return address;
}

EXPORT void standin_fill_variable(u64 address, const char *data, u64 size) {
    LOCKED;
    memcpy(host_pointer(address), data, size);
}

#define OUTSIDE_CAPTURE IN_CONTEXT; TRY(check_unsafe_call(__func__))

EXPORT Result cuMemAlloc_v2(u64 *address, size_t size) {
    OUTSIDE_CAPTURE;
    return allocate(address, size, DEVICE_MEMORY, 0);
}

EXPORT Result cuMemAllocManaged(u64 *address, size_t size, u32 flags) {
    OUTSIDE_CAPTURE;
    return allocate(address, size, MANAGED_MEMORY, flags);
}

EXPORT Result cuMemHostAlloc(u64 *address, size_t size, u32 flags) {
    OUTSIDE_CAPTURE;
    if (size) return allocate(address, size, PINNED_MEMORY, flags);
    *address = 0;
    return SUCCESS;
}

EXPORT Result cuMemAllocHost_v2(u64 *address, size_t size) { LOCKED; return cuMemHostAlloc(address, size, 0); }

EXPORT Result cuMemHostRegister_v2(char *host, size_t size, u32 flags) {
    OUTSIDE_CAPTURE;
    if (!size) return INVALID_VALUE;
    if (allocation_at((u64)host) || rank((u64)host) != rank((u64)host + size - 1))
        return HOST_MEMORY_ALREADY_REGISTERED;
    insert((Allocation){(u64)host, size, size, host, current_device(), REGISTERED_MEMORY, flags});
    return SUCCESS;
}

static Result free_kind(u64 address, u32 kinds, Result otherwise) {
    if (!address) return SUCCESS;
    Allocation *found = allocation_at(address);
    if (!found || found->base != address || !(kinds >> found->kind & 1)) return otherwise;
    TRY(wait_for_device(found->device));
    release(found);
    return SUCCESS;
}

#define FREEING INITIALISED; TRY(sticky_error()); TRY(check_unsafe_call(__func__))

EXPORT Result cuMemFree_v2(u64 address) {
    FREEING;
    if (is_idle_address(address)) return SUCCESS;
    Allocation *found = allocation_at(address);
    if (found && found->base == address && (found->kind == POOL_MEMORY || found->kind == GRAPH_MEMORY)) {
        /* As documented, this does not wait: it is like a free on a stream that follows nothing. */
        static Stream *unordered[MAX_DEVICES];
        Stream **stream = &unordered[found->device->ordinal];
        if (!*stream) *stream = new_stream(found->device, STREAM_NON_BLOCKING, "the host");
        TRY(free_in_order(found, *stream));
        poll_stream(*stream);
        return SUCCESS;
    }
    return free_kind(address, 1 << DEVICE_MEMORY | 1 << MANAGED_MEMORY, INVALID_VALUE);
}

EXPORT Result cuMemFreeHost(u64 address) {
    FREEING;
    return free_kind(address, 1 << PINNED_MEMORY, INVALID_VALUE);
}

EXPORT Result cuMemHostUnregister(u64 address) {
    FREEING;
    return free_kind(address, 1 << REGISTERED_MEMORY, HOST_MEMORY_NOT_REGISTERED);
}

EXPORT Result cuMemGetInfo_v2(size_t *available, size_t *total) {
    IN_CONTEXT;
    *available = free_bytes(current_device());
    *total = standin_options.memory_bytes;
    return SUCCESS;
}

static const Allocation *described(u64 address) {
    static Allocation idle;
    if (!is_idle_address(address)) return allocation_at(address);
    idle = (Allocation){address, SPACING, .device = current_device(), .kind = POOL_MEMORY};
    return &idle;
}

EXPORT Result cuMemGetAddressRange_v2(u64 *base, size_t *size, u64 address) {
    IN_CONTEXT;
    const Allocation *found = described(address);
    if (!found) return NOT_FOUND;
    if (base) *base = found->base;
    if (size) *size = found->size;
    return SUCCESS;
}

EXPORT Result cuMemHostGetDevicePointer_v2(u64 *address, u64 host, u32 flags) {
    IN_CONTEXT;
    Allocation *found = allocation_at(host);
    if (!found || found->kind < PINNED_MEMORY) return INVALID_VALUE;
    *address = host;
    return SUCCESS;
}

EXPORT Result cuMemHostGetFlags(u32 *flags, u64 host) {
    IN_CONTEXT;
    Allocation *found = allocation_at(host);
    if (!found || found->kind < PINNED_MEMORY) return INVALID_VALUE;
    *flags = found->flags;
    return SUCCESS;
}

static Result pointer_attribute(void *value, int attribute, u64 address, const Allocation *a) {
    Device *device = !a ? NULL : a->device ? a->device : device_at(0);
#define ANSWER(name, code, type, answer) case code: *(type *)value = a ? (answer) : 0; return SUCCESS
    switch (attribute) {
        ANSWER(CONTEXT, 1, Device *, a->kind == POOL_MEMORY || a->kind == GRAPH_MEMORY ? NULL : device);
        ANSWER(MEMORY_TYPE, 2, u32, a->kind >= PINNED_MEMORY ? 1 : 2);
        ANSWER(DEVICE_POINTER, 3, u64, address);
        ANSWER(HOST_POINTER, 4, u64, a->kind >= MANAGED_MEMORY ? address : 0);
        ANSWER(BUFFER_ID, 7, u64, a->base);
        ANSWER(IS_MANAGED, 8, u32, a->kind == MANAGED_MEMORY);
        ANSWER(RANGE_START_ADDR, 11, u64, a->base);
        ANSWER(RANGE_SIZE, 12, u64, a->size);
        ANSWER(MAPPED, 13, u32, 1);
        ANSWER(MEMPOOL_HANDLE, 17, Pool *, a->pool);
        case 9: /* DEVICE_ORDINAL */ *(int *)value = a ? device->ordinal : -2; return SUCCESS;
    }
    return unimplemented("pointer attribute %d", attribute);
}

EXPORT Result cuPointerGetAttribute(void *value, int attribute, u64 address) {
    INITIALISED;
    const Allocation *found = described(address);
    return found ? pointer_attribute(value, attribute, address, found) : INVALID_VALUE;
}

EXPORT Result cuPointerGetAttributes(u32 count, int *attributes, void **values, u64 address) {
    INITIALISED;
    for (u32 i = 0; i < count; i++)
        TRY(pointer_attribute(values[i], attributes[i], address, described(address)));
    return SUCCESS;
}
