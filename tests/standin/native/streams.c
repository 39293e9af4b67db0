/* Streams, events and the clocks.
 *
 * Each device is one queue with its own clock. Work and event records start at the later of that
 * clock and the host's, which advances only by the cost of a launch and by waiting. */
#include "standin.h"

enum { STREAM_LEGACY = 1, STREAM_PER_THREAD = 2 };
enum { EVENT_DISABLE_TIMING = 2 };

typedef struct {
    Device *device;
    u32 flags;
    bool recorded;
    f64 time_ns;
    u64 capture; /* the capture it was last recorded in, where, and after how much work */
    Stream *stream;
    size_t position;
} Event;

static f64 host_ns;
static LIST(Stream *) streams;

void charge_host_launch(void) { host_ns += standin_options.host_launch_us * 1000; }
f64 device_start(Device *device) { return MAX(device->clock_ns, host_ns); }

void wait_for_device(Device *device) {
    host_ns = device_start(device);
    trim_pools(device, false);
}

/* Asking takes time too, so that a polling loop ends. */
static Result poll(f64 done_ns) {
    if (done_ns <= host_ns) return SUCCESS;
    host_ns += MAX(1000, (done_ns - host_ns) / 16);
    return NOT_READY;
}

/* Streams */

static Result look_up(void *handle, Stream **stream) {
    static Stream legacy[MAX_DEVICES];
    static __thread Stream per_thread[MAX_DEVICES];
    if ((u64)handle <= STREAM_PER_THREAD) {
        Device *device = current_device();
        if (!device) return INVALID_CONTEXT;
        *stream = ((u64)handle == STREAM_PER_THREAD ? per_thread : legacy) + device->ordinal;
        (*stream)->device = device;
        return SUCCESS;
    }
    for (size_t i = 0; i < streams.count; i++)
        if ((*stream = streams.items[i]) == handle) return SUCCESS;
    return refuse(INVALID_HANDLE, "%p is not a stream", handle);
}

/* The stream behind a handle that is about to be given work or waited for. */
Result find_stream(void *handle, Stream **stream) {
    TRY(look_up(handle, stream));
    return (u64)handle <= STREAM_LEGACY ? check_legacy_stream((*stream)->device) : SUCCESS;
}

#define ABOUT_STREAM INITIALISED; Stream *stream; TRY(look_up(handle, &stream))
#define ON_STREAM INITIALISED; TRY(sticky_error()); Stream *stream; TRY(find_stream(handle, &stream))

EXPORT Result cuStreamCreateWithPriority(Stream **stream, u32 flags, int priority) {
    static u64 last_id;
    IN_CONTEXT;
    *stream = *APPEND(streams) = malloc(sizeof **stream);
    **stream = (Stream){current_device(), flags, priority, ++last_id};
    return SUCCESS;
}

EXPORT Result cuStreamCreate(Stream **stream, u32 flags) { LOCKED; return cuStreamCreateWithPriority(stream, flags, 0); }

/* The memory is kept, so that a stale handle never names a newer stream. */
EXPORT Result cuStreamDestroy_v2(void *handle) {
    INITIALISED;
    for (size_t i = 0; i < streams.count; i++)
        if (streams.items[i] == handle) {
            streams.items[i] = streams.items[--streams.count];
            return SUCCESS;
        }
    return INVALID_HANDLE;
}

EXPORT Result cuStreamGetFlags(void *handle, u32 *flags) { ABOUT_STREAM; *flags = stream->flags; return SUCCESS; }
EXPORT Result cuStreamGetPriority(void *handle, int *priority) { ABOUT_STREAM; *priority = stream->priority; return SUCCESS; }
EXPORT Result cuStreamGetId(void *handle, u64 *id) { ABOUT_STREAM; *id = stream->id; return SUCCESS; }
EXPORT Result cuStreamGetDevice(void *handle, int *ordinal) { ABOUT_STREAM; *ordinal = stream->device->ordinal; return SUCCESS; }
EXPORT Result cuStreamGetCtx(void *handle, Device **context) { ABOUT_STREAM; *context = stream->device; return SUCCESS; }

EXPORT Result cuStreamGetCtx_v2(void *handle, Device **context, void **green_context) {
    LOCKED;
    if (green_context) *green_context = NULL;
    return cuStreamGetCtx(handle, context);
}

EXPORT Result cuStreamSynchronize(void *handle) {
    ON_STREAM;
    TRY(check_not_capturing(stream, __func__));
    wait_for_device(stream->device);
    return SUCCESS;
}

EXPORT Result cuStreamQuery(void *handle) {
    ON_STREAM;
    TRY(check_not_capturing(stream, __func__));
    return poll(stream->device->clock_ns);
}

static Result check_callback(void *handle) {
    ON_STREAM;
    return stream->capture ? unimplemented("a host callback in a captured graph") : SUCCESS;
}

/* Callbacks run outside the lock, because they may need Python's. */
EXPORT Result cuStreamAddCallback(void *handle, void (*callback)(void *, Result, void *), void *data, u32 flags) {
    { LOCKED; TRY(check_callback(handle)); }
    callback(handle, SUCCESS, data);
    return SUCCESS;
}

EXPORT Result cuLaunchHostFunc(void *handle, void (*callback)(void *), void *data) {
    { LOCKED; TRY(check_callback(handle)); }
    callback(data);
    return SUCCESS;
}

/* Events */

EXPORT Result cuEventCreate(Event **event, u32 flags) {
    IN_CONTEXT;
    *event = malloc(sizeof **event);
    **event = (Event){current_device(), flags};
    return SUCCESS;
}

EXPORT Result cuEventDestroy_v2(Event *event) {
    INITIALISED;
    free(event);
    return SUCCESS;
}

EXPORT Result cuEventRecord(Event *event, void *handle) {
    ON_STREAM;
    if (event->device != stream->device) return refuse(INVALID_HANDLE, "the event belongs to another device");
    event->recorded = true;
    event->stream = stream;
    event->capture = stream->capture ? capture_id(stream->capture) : 0;
    if (stream->capture) event->position = capture_position(stream->capture);
    else event->time_ns = stream->device->clock_ns = device_start(stream->device);
    return SUCCESS;
}

EXPORT Result cuEventRecordWithFlags(Event *event, void *handle, u32 flags) {
    LOCKED;
    return flags ? unimplemented("event record flags %u", flags) : cuEventRecord(event, handle);
}

EXPORT Result cuStreamWaitEvent(void *handle, Event *event, u32 flags) {
    ON_STREAM;
    if (flags) return unimplemented("event wait flags %u", flags);
    Graph *graph = active_capture(event->capture);
    if (stream->capture && event->recorded && graph != stream->capture)
        return invalidate(stream->capture, STREAM_CAPTURE_ISOLATION, "waiting for work outside the capture");
    if (graph) join_capture(graph, stream, event->stream, event->position);
    else if (event->capture) return INVALID_VALUE;
    else stream->device->clock_ns = MAX(stream->device->clock_ns, event->time_ns);
    return SUCCESS;
}

static Result check_readable(const Event *event, const char *name) {
    TRY(sticky_error());
    Graph *graph = active_capture(event->capture);
    if (graph) return invalidate(graph, CAPTURED_EVENT, name);
    return event->capture ? INVALID_VALUE : check_unsafe_call(name);
}

EXPORT Result cuEventSynchronize(Event *event) {
    INITIALISED;
    TRY(check_readable(event, __func__));
    host_ns = MAX(host_ns, event->time_ns);
    trim_pools(event->device, false);
    return SUCCESS;
}

EXPORT Result cuEventQuery(Event *event) {
    INITIALISED;
    TRY(check_readable(event, __func__));
    return poll(event->time_ns);
}

EXPORT Result cuEventElapsedTime_v2(float *milliseconds, Event *start, Event *end) {
    INITIALISED;
    TRY(check_readable(start, __func__));
    TRY(check_readable(end, __func__));
    if (!start->recorded || !end->recorded || (start->flags | end->flags) & EVENT_DISABLE_TIMING
        || start->device != end->device)
        return INVALID_HANDLE;
    TRY(poll(MAX(start->time_ns, end->time_ns)));
    *milliseconds = (end->time_ns - start->time_ns) / 1e6;
    return SUCCESS;
}
