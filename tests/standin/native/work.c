/* Launches, copies and fills: checking them, capturing or queueing them, and performing them. */
#include "standin.h"

#define TRANSFER_NS(bytes) (1000 + (bytes) / 1000.0)

const char *work_name(const Work *work) {
    static const char *const names[] = {[COPY] = "memcpy", "memset", "an allocation", "a free", "an event"};
    return work->kind == KERNEL ? work->launch.kernel->program.name : names[work->kind];
}

static bool is_on_host(u64 address) { return address < 1ull << 55; }
static bool is_pageable(u64 address) { return is_on_host(address) && !allocation_at(address); }

static bool is_unmapped(u64 address, u64 bytes) {
    const Allocation *found = mapped_at(address);
    return found ? bytes > found->mapped - (address - found->base) : !is_on_host(address);
}

static void transfer(const Work *work, const char *staged) {
    if (is_unmapped(work->to, work->bytes) || (!staged && is_unmapped(work->from, work->bytes)))
        return set_fault(ILLEGAL_ADDRESS, "a copy or fill of memory that is freed or not yet allocated");
    if (noting) note_bytes(work->to, work->bytes, STORE);
    if (noting && work->kind == COPY && !staged) note_bytes(work->from, work->bytes, LOAD);
    char *to = host_pointer(work->to);
    if (work->kind == COPY) memmove(to, staged ? staged : host_pointer(work->from), work->bytes);
    else if (work->value_bytes == 1) memset(to, work->value, work->bytes);
    else
        for (u64 at = 0; at < work->bytes; at += work->value_bytes)
            memcpy(to + at, &work->value, work->value_bytes);
}

/* Returns how long it took. After a fault, launches, copies and fills are dropped. */
f64 perform(const Task *task, f64 start_ns) {
    const Work *work = &task->work;
    if (work->kind == RECORD) {
        if (work->event->place.number == task->place.number) work->event->time_ns = start_ns;
        return 0;
    }
    if (work->kind == ALLOCATE || work->kind == RELEASE) {
        Allocation *allocation = allocation_from(work->to);
        if (work->kind == ALLOCATE) map_memory(allocation, work->bytes);
        if (noting) note_bytes(work->to, allocation->mapped, STORE);
        if (work->kind == RELEASE) map_memory(allocation, 0);
        return 0;
    }
    if (sticky_error()) return 0;
    if (work->kind != KERNEL) {
        transfer(work, task->staged);
        return TRANSFER_NS(work->bytes);
    }
    counting = task->counted;
    return run_grid(&work->launch, task->place.stream->device, start_ns, &task->options);
}

/* The driver has finished with pageable memory when a call returns. */
void issue(const Work *work, Stream *stream, void *handle) {
    log_work(work, handle, stream->device);
    bool stages = work->kind == COPY && is_pageable(work->from);
    enqueue(stream, work, stages ? memcpy(malloc(work->bytes), (void *)work->from, work->bytes) : NULL);
    if (work->kind == COPY && is_pageable(work->to)) wait_for_stream(stream);
}

Result submit(const Work *work, void *handle) {
    Stream *stream;
    TRY(find_stream(handle, &stream));
    if (stream->capture) return capture_work(stream, work);
    if (work->kind == KERNEL) charge_host_launch();
    issue(work, stream, handle);
    return SUCCESS;
}

/* Copies and fills */

typedef enum { HOST, DEVICE, EITHER } Side;

static Result check_range(u64 address, u64 bytes, Side side) {
    Allocation *found = allocation_at(address);
    bool host_address = address && is_on_host(address);
    if (found ? bytes > found->size - (address - found->base) : side == DEVICE || !host_address)
        return refuse(INVALID_VALUE, "%lu bytes at %#lx are not inside one allocation", bytes, address);
    if (side == HOST && !host_address) return refuse(INVALID_VALUE, "%#lx is not a host address", address);
    return SUCCESS;
}

/* Even a blocking copy does not wait between device addresses. From pageable memory, it waits for
 * earlier work and returns once the source is staged, which is before the bytes have arrived. */
static Result copy(u64 to, Side to_side, u64 from, Side from_side, u64 bytes, void *handle, bool blocking) {
    IN_CONTEXT;
    if (!bytes || is_idle_address(to) || is_idle_address(from)) return SUCCESS;
    TRY(check_range(to, bytes, to_side));
    TRY(check_range(from, bytes, from_side));
    Stream *stream;
    TRY(find_stream(handle, &stream));
    bool waits = blocking && (is_on_host(to) || is_on_host(from)), stages = is_pageable(from) && !is_on_host(to);
    if (!stream->capture && (waits || is_pageable(to))) TRY(check_unsafe_call("a copy that the host waits for"));
    if (waits && stages) TRY(wait_for_stream(stream));
    TRY(submit(&(Work){COPY, .to = to, .from = from, .bytes = bytes}, handle));
    return waits && !stages ? wait_for_stream(stream) : is_pageable(to) ? sticky_error() : SUCCESS;
}

#define COPIES(blocking, asynchronous, to_side, from_side)                     \
    EXPORT Result blocking(u64 to, u64 from, size_t bytes) {                   \
        LOCKED;                                                                \
        return copy(to, to_side, from, from_side, bytes, NULL, true);          \
    }                                                                          \
    EXPORT Result asynchronous(u64 to, u64 from, size_t bytes, void *stream) { \
        LOCKED;                                                                \
        return copy(to, to_side, from, from_side, bytes, stream, false);       \
    }
COPIES(cuMemcpy, cuMemcpyAsync, EITHER, EITHER)
COPIES(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, DEVICE, HOST)
COPIES(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, HOST, DEVICE)
COPIES(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, DEVICE, DEVICE)

static Result fill(u64 to, u32 value, u32 value_bytes, u64 count, void *handle, bool blocking) {
    IN_CONTEXT;
    if (!count || is_idle_address(to)) return SUCCESS;
    if (to % value_bytes) return refuse(INVALID_VALUE, "%#lx is misaligned", to);
    u64 bytes = count * value_bytes;
    TRY(check_range(to, bytes, DEVICE));
    Stream *stream;
    TRY(find_stream(handle, &stream));
    const Allocation *target = allocation_at(to);
    if (target->kind <= GRAPH_MEMORY && target->device != stream->device)
        return refuse(INVALID_VALUE, "%#lx is on another device", to);
    TRY(submit(&(Work){FILL, .to = to, .bytes = bytes, .value = value, .value_bytes = value_bytes}, handle));
    return blocking && target->kind >= PINNED_MEMORY ? wait_for_stream(stream) : SUCCESS;
}

#define FILLS(bits)                                                                           \
    EXPORT Result cuMemsetD##bits##_v2(u64 to, u##bits value, size_t count) {                 \
        LOCKED;                                                                               \
        return fill(to, value, sizeof value, count, NULL, true);                              \
    }                                                                                         \
    EXPORT Result cuMemsetD##bits##Async(u64 to, u##bits value, size_t count, void *stream) { \
        LOCKED;                                                                               \
        return fill(to, value, sizeof value, count, stream, false);                           \
    }
FILLS(8) FILLS(16) FILLS(32)

/* Launches */

static size_t parameter_bytes(const Program *program) {
    if (!program->parameter_count) return 0;
    Span last = program->parameters[program->parameter_count - 1];
    return last.start + last.size;
}

char *copied_parameters(const Launch *launch) {
    size_t bytes = parameter_bytes(&launch->kernel->program);
    return memcpy(malloc(bytes + 1), launch->parameters, bytes);
}

static Result check_limits(const Launch *launch, const Device *device) {
    static const u32 max_block[3] = {1024, 1024, 64}, max_grid[3] = {INT32_MAX, 65535, 65535};
    const Program *program = &launch->kernel->program;
    const Profile *profile = device->profile;
    if (program->arch / 10 != (u32)profile->major || program->arch % 10 > (u32)profile->minor)
        return refuse(NO_BINARY_FOR_GPU, "code for sm_%u cannot run on a %s", program->arch, profile->name);
    for (int axis = 0; axis < 3; axis++) {
        u32 grid = launch->grid[axis], block = launch->block[axis], required = program->required_block[axis];
        if (!grid || grid > max_grid[axis])
            return refuse(INVALID_VALUE, "grid.%c is %u; the limit is %u", "xyz"[axis], grid, max_grid[axis]);
        if (!block || block > max_block[axis])
            return refuse(INVALID_VALUE, "block.%c is %u; the limit is %u", "xyz"[axis], block, max_block[axis]);
        if (required && block != required)
            return refuse(INVALID_VALUE, "block.%c is %u; the kernel requires %u", "xyz"[axis], block, required);
    }
    u32 threads = launch->block[0] * launch->block[1] * launch->block[2];
    if (threads > program->max_threads)
        return refuse(INVALID_VALUE, "%u threads in a block; the limit is %u", threads, program->max_threads);
    if (threads > max_block_threads(launch->kernel))
        return refuse(LAUNCH_OUT_OF_RESOURCES, "%u threads of %u registers do not fit in a block",
                      threads, program->registers);
    u32 allowed = max_dynamic_shared(launch->kernel, device);
    if (launch->dynamic_shared > allowed)
        return refuse(INVALID_VALUE, "%u bytes of dynamic shared memory; the kernel's limit is %u",
                      launch->dynamic_shared, allowed);
    return SUCCESS;
}

/* The blocks of a cooperative launch must all be on the device at once. */
static Result check_residence(const Launch *launch, Kernel *kernel) {
    int each;
    const u32 *grid = launch->grid, *shape = launch->block;
    TRY(cuOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, shape[0] * shape[1] * shape[2], launch->dynamic_shared));
    u64 blocks = (u64)grid[0] * grid[1] * grid[2], most = (u64)each * current_device()->profile->multiprocessors;
    if (blocks <= most) return SUCCESS;
    return refuse(COOPERATIVE_LAUNCH_TOO_LARGE, "%lu blocks in a cooperative launch; the limit is %lu", blocks, most);
}

static Result launch_kernel(Kernel *kernel, Launch launch, void *handle, void **arguments, void **extra) {
    IN_CONTEXT;
    if (!kernel) return INVALID_HANDLE;
    if (standin_options.idle) return SUCCESS;
    Stream *stream;
    TRY(look_up_stream(handle, &stream));
    if (stream->device != current_device()) return refuse(INVALID_HANDLE, "the stream belongs to another device");
    TRY(check_kernel(kernel, stream->device));
    if (extra) return unimplemented("kernel arguments passed in `extra`");
    const Program *program = &kernel->program;
    if (program->parameter_count && !arguments) return INVALID_VALUE;
    char parameters[parameter_bytes(program) + 1];
    memset(parameters, 0, sizeof parameters);
    for (u32 i = 0; i < program->parameter_count; i++)
        memcpy(parameters + program->parameters[i].start, arguments[i], program->parameters[i].size);
    launch.parameters = parameters;
    TRY(check_limits(&launch, current_device()));
    if (launch.cooperative) TRY(check_residence(&launch, kernel));
    return submit(&(Work){KERNEL, launch}, handle);
}

EXPORT Result cuLaunchKernel(Kernel *kernel, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x,
                             u32 block_y, u32 block_z, u32 shared, void *handle, void **arguments,
                             void **extra) {
    LOCKED;
    Launch launch = {kernel, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared};
    return launch_kernel(kernel, launch, handle, arguments, extra);
}

typedef struct { int id; union { int flag; u64 bytes[8]; } value; } LaunchAttribute;
typedef struct {
    u32 grid[3], block[3], shared;
    void *stream;
    LaunchAttribute *attributes;
    u32 attribute_count;
} LaunchConfig;

EXPORT Result cuLaunchKernelEx(const LaunchConfig *c, Kernel *kernel, void **arguments, void **extra) {
    LOCKED;
    enum { IGNORE = 0, COOPERATIVE = 2 };
    Launch launch = {kernel, {c->grid[0], c->grid[1], c->grid[2]}, {c->block[0], c->block[1], c->block[2]}, c->shared};
    for (u32 i = 0; i < c->attribute_count; i++) {
        const LaunchAttribute *attribute = &c->attributes[i];
        if (attribute->id == COOPERATIVE) launch.cooperative = attribute->value.flag;
        if (attribute->id != IGNORE && attribute->id != COOPERATIVE)
            return unimplemented("launch attribute %d", attribute->id);
    }
    return launch_kernel(kernel, launch, c->stream, arguments, extra);
}
