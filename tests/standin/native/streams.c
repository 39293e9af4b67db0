/* Streams and events. Their memory is never freed, so a stale handle never names a newer one. */
#include "standin.h"

enum { STREAM_LEGACY = 1, STREAM_PER_THREAD = 2 };
enum { EVENT_DISABLE_TIMING = 2 };

static LIST(Stream *) streams;
__thread bool zero_is_per_thread;

Stream *new_stream(Device *device, u32 flags, const char *name) {
    static u64 last_id;
    Stream *stream = malloc(sizeof *stream);
    *stream = (Stream){device, flags, .id = ++last_id};
    if (name) snprintf(stream->name, sizeof stream->name, "%s", name);
    else snprintf(stream->name, sizeof stream->name, "stream %p", (void *)stream);
    return stream;
}

void destroy_streams(Device *device) {
    for (size_t i = streams.count; i--;)
        if (streams.items[i]->device == device) REMOVE(streams, i);
}

Result look_up_stream(void *handle, Stream **stream) {
    static Stream *legacy[MAX_DEVICES];
    static __thread Stream *per_thread[MAX_DEVICES];
    if ((u64)handle <= STREAM_PER_THREAD) {
        Device *device = current_device();
        if (!device || !device->active) return device ? CONTEXT_IS_DESTROYED : INVALID_CONTEXT;
        bool is_legacy = handle ? (u64)handle == STREAM_LEGACY : !zero_is_per_thread;
        Stream **kept = (is_legacy ? legacy : per_thread) + device->ordinal;
        if (!*kept) *kept = new_stream(device, 0, is_legacy ? "the legacy stream" : "a per-thread stream");
        (*stream = *kept)->legacy = is_legacy;
        return SUCCESS;
    }
    for (size_t i = streams.count; i--;)
        if ((*stream = streams.items[i]) == handle) return SUCCESS;
    return refuse(INVALID_HANDLE, "%p is not a stream, or has been destroyed", handle);
}

/* The stream behind a handle that is about to be given work or waited for. */
Result find_stream(void *handle, Stream **stream) {
    TRY(look_up_stream(handle, stream));
    return (*stream)->legacy ? check_legacy_stream((*stream)->device) : SUCCESS;
}

#define ABOUT_STREAM INITIALISED; Stream *stream; TRY(look_up_stream(handle, &stream))
#define ON_STREAM INITIALISED; TRY(sticky_error()); Stream *stream; TRY(find_stream(handle, &stream))

EXPORT Result cuStreamCreateWithPriority(Stream **stream, u32 flags, int priority) {
    IN_CONTEXT;
    if (flags > STREAM_NON_BLOCKING) return INVALID_VALUE;
    *stream = *APPEND(streams) = new_stream(current_device(), flags, NULL);
    (*stream)->priority = priority;
    return SUCCESS;
}

EXPORT Result cuStreamCreate(Stream **stream, u32 flags) { LOCKED; return cuStreamCreateWithPriority(stream, flags, 0); }

/* What the stream was given still runs. */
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
    return wait_for_stream(stream);
}

EXPORT Result cuStreamQuery(void *handle) {
    ON_STREAM;
    TRY(check_not_capturing(stream, __func__));
    return poll_stream(stream);
}

static Result prepare_callback(void *handle) {
    ON_STREAM;
    return stream->capture ? unimplemented("a host callback in a captured graph") : wait_for_stream(stream);
}

/* A callback may be all that the host waits for, so it runs at once, after the stream's work. It
 * runs outside the lock, because it may need Python's. */
EXPORT Result cuStreamAddCallback(void *handle, void (*callback)(void *, Result, void *), void *data, u32 flags) {
    { LOCKED; TRY(prepare_callback(handle)); }
    callback(handle, SUCCESS, data);
    return SUCCESS;
}

EXPORT Result cuLaunchHostFunc(void *handle, void (*callback)(void *), void *data) {
    { LOCKED; TRY(prepare_callback(handle)); }
    callback(data);
    return SUCCESS;
}

/* Events */

EXPORT Result cuEventCreate(Event **event, u32 flags) {
    IN_CONTEXT;
    *event = malloc(sizeof **event);
    **event = (Event){current_device(), current_device()->context_id, .flags = flags};
    return SUCCESS;
}

static Result check_event(const Event *event) {
    if (event && context_exists(event->context_id)) return SUCCESS;
    return refuse(INVALID_HANDLE, "the event, or its context, has been destroyed");
}

EXPORT Result cuEventDestroy_v2(Event *event) {
    INITIALISED;
    TRY(check_event(event));
    free(event->order.items);
    event->context_id = 0;
    return SUCCESS;
}

EXPORT Result cuEventRecord(Event *event, void *handle) {
    ON_STREAM;
    TRY(check_event(event));
    if (event->device != stream->device) return refuse(INVALID_HANDLE, "the event belongs to another device");
    event->recorded = true;
    event->capture = 0;
    if (stream->capture) capture_record(event, stream);
    else record(event, stream);
    return SUCCESS;
}

EXPORT Result cuEventRecordWithFlags(Event *event, void *handle, u32 flags) {
    LOCKED;
    return flags ? unimplemented("event record flags %u", flags) : cuEventRecord(event, handle);
}

EXPORT Result cuStreamWaitEvent(void *handle, Event *event, u32 flags) {
    ON_STREAM;
    TRY(check_event(event));
    if (flags) return unimplemented("event wait flags %u", flags);
    if (!event->recorded) return SUCCESS;
    if (stream->capture || event->capture) return capture_wait(stream, event);
    add_order(&stream->order, &event->order);
    mark(stream);
    return SUCCESS;
}

static Result check_readable(const Event *event, const char *name) {
    TRY(sticky_error());
    TRY(check_event(event));
    Graph *graph = active_capture(event->capture);
    if (graph) return invalidate(graph, CAPTURED_EVENT, name);
    return event->capture ? INVALID_VALUE : check_unsafe_call(name);
}

EXPORT Result cuEventSynchronize(Event *event) {
    INITIALISED;
    TRY(check_readable(event, __func__));
    return wait_for_event(event);
}

EXPORT Result cuEventQuery(Event *event) {
    INITIALISED;
    TRY(check_readable(event, __func__));
    return poll_event(event);
}

EXPORT Result cuEventElapsedTime_v2(float *milliseconds, Event *start, Event *end) {
    INITIALISED;
    TRY(check_readable(start, __func__));
    TRY(check_readable(end, __func__));
    if (!start->recorded || !end->recorded || (start->flags | end->flags) & EVENT_DISABLE_TIMING
        || start->device != end->device)
        return INVALID_HANDLE;
    TRY(poll_event(start));
    TRY(poll_event(end));
    *milliseconds = (end->time_ns - start->time_ns) / 1e6;
    return SUCCESS;
}
