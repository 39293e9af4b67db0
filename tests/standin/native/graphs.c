/* Stream capture, and graphs as lists of work in the order it was captured. */
#include "standin.h"
#include <pthread.h>

enum { MODE_GLOBAL, MODE_THREAD_LOCAL, MODE_RELAXED };
enum { STATUS_NONE, STATUS_ACTIVE, STATUS_INVALIDATED };
enum { STREAM_NON_BLOCKING = 1 };

/* A stream in a capture. `unjoined` is the end of its work that no other stream has waited for. */
typedef struct { Stream *stream; size_t unjoined; } Member;

/* Something of the caller's that graphs keep alive. */
typedef struct { void *data; void (*destroy)(void *); u32 references; } UserObject;

struct Graph {
    LIST(Work) work;
    LIST(UserObject *) objects; /* once for each reference held */
    LIST(Member) members; /* the first began the capture */
    u64 id;
    int mode;
    pthread_t thread;
    bool invalidated, frees_on_launch;
};

static LIST(Graph *) captures;
static __thread int thread_mode = MODE_GLOBAL;

u64 capture_id(const Graph *graph) { return graph->id; }
size_t capture_position(const Graph *graph) { return graph->work.count; }

Graph *active_capture(u64 id) {
    for (size_t i = 0; i < captures.count; i++)
        if (captures.items[i]->id == id) return captures.items[i];
    return NULL;
}

Result invalidate(Graph *graph, Result error, const char *what) {
    graph->invalidated = true;
    return refuse(error, "%s is not allowed during stream capture", what);
}

/* For calls that allocate, free or wait, which a capture forbids unless its mode is relaxed. */
Result check_unsafe_call(const char *name) {
    if (thread_mode == MODE_RELAXED) return SUCCESS;
    for (size_t i = 0; i < captures.count; i++) {
        Graph *graph = captures.items[i];
        bool forbidden = pthread_equal(graph->thread, pthread_self())
                             ? graph->mode != MODE_RELAXED
                             : graph->mode == MODE_GLOBAL && thread_mode == MODE_GLOBAL;
        if (forbidden) return invalidate(graph, STREAM_CAPTURE_UNSUPPORTED, name);
    }
    return SUCCESS;
}

Result check_not_capturing(Stream *stream, const char *name) {
    return stream->capture ? invalidate(stream->capture, STREAM_CAPTURE_UNSUPPORTED, name)
                           : check_unsafe_call(name);
}

static Graph *capture_on(const Device *device, u32 unless_flags) {
    for (size_t i = 0; i < captures.count; i++) {
        const Stream *origin = captures.items[i]->members.items[0].stream;
        if (origin->device == device && !(origin->flags & unless_flags)) return captures.items[i];
    }
    return NULL;
}

Result check_device_not_capturing(Device *device) {
    Graph *graph = capture_on(device, 0);
    return graph ? invalidate(graph, STREAM_CAPTURE_UNSUPPORTED, "cuCtxSynchronize") : SUCCESS;
}

Result check_legacy_stream(Device *device) {
    Graph *graph = capture_on(device, STREAM_NON_BLOCKING);
    return graph ? invalidate(graph, STREAM_CAPTURE_IMPLICIT, "using the default stream") : SUCCESS;
}

static Member *member(Graph *graph, Stream *stream) {
    for (size_t i = 0; i < graph->members.count; i++)
        if (graph->members.items[i].stream == stream) return &graph->members.items[i];
    stream->capture = graph;
    Member *added = APPEND(graph->members);
    *added = (Member){stream, 0};
    return added;
}

void join_capture(Graph *graph, Stream *stream, Stream *recorded_on, size_t position) {
    if (stream == recorded_on) return;
    Member *source = member(graph, recorded_on);
    size_t inherited = source == graph->members.items ? 0 : source->unjoined;
    if (source->unjoined <= position) source->unjoined = 0;
    Member *waiter = member(graph, stream);
    waiter->unjoined = MAX(waiter->unjoined, MIN(inherited, position));
}

static void append_work(Graph *graph, const Work *work) {
    Work *copy = APPEND(graph->work);
    *copy = *work;
    if (work->kind == KERNEL) copy->launch.parameters = copied_parameters(&work->launch);
}

Result capture_work(Stream *stream, const Work *work) {
    Graph *graph = stream->capture;
    if (graph->invalidated) return STREAM_CAPTURE_INVALIDATED;
    append_work(graph, work);
    member(graph, stream)->unjoined = graph->work.count;
    return SUCCESS;
}

EXPORT Result cuUserObjectCreate(UserObject **object, void *data, void (*destroy)(void *), u32 references, u32 flags) {
    *object = malloc(sizeof **object);
    **object = (UserObject){data, destroy, references};
    return SUCCESS;
}

static void *destroy_object(void *pointer) {
    UserObject *object = pointer;
    object->destroy(object->data);
    free(object);
    return NULL;
}

/* As in the real driver, the destructor runs on a thread of its own, so it may take any lock. */
EXPORT Result cuUserObjectRelease(UserObject *object, u32 references) {
    LOCKED;
    pthread_t thread;
    object->references -= references;
    if (!object->references && !pthread_create(&thread, NULL, destroy_object, object)) pthread_detach(thread);
    return SUCCESS;
}

EXPORT Result cuGraphRetainUserObject(Graph *graph, UserObject *object, u32 references, u32 moves) {
    LOCKED;
    if (!moves) object->references += references;
    while (references--) *APPEND(graph->objects) = object;
    return SUCCESS;
}

EXPORT Result cuGraphReleaseUserObject(Graph *graph, UserObject *object, u32 references) {
    LOCKED;
    for (size_t i = graph->objects.count; references && i--;) {
        if (graph->objects.items[i] != object) continue;
        graph->objects.items[i] = graph->objects.items[--graph->objects.count];
        cuUserObjectRelease(object, 1);
        references--;
    }
    return references ? INVALID_VALUE : SUCCESS;
}

EXPORT Result cuGraphDestroy(Graph *graph) {
    LOCKED;
    if (!graph) return INVALID_VALUE;
    for (size_t i = 0; i < graph->work.count; i++) free(graph->work.items[i].launch.parameters);
    for (size_t i = 0; i < graph->objects.count; i++) cuUserObjectRelease(graph->objects.items[i], 1);
    free(graph->objects.items);
    free(graph->work.items);
    free(graph->members.items);
    free(graph);
    return SUCCESS;
}

EXPORT Result cuThreadExchangeStreamCaptureMode(int *mode) {
    LOCKED;
    if (*mode < MODE_GLOBAL || *mode > MODE_RELAXED) return INVALID_VALUE;
    int previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return SUCCESS;
}

EXPORT Result cuStreamBeginCapture_v2(void *handle, int mode) {
    static u64 last_id;
    IN_CONTEXT;
    if ((u64)handle <= 1) return refuse(STREAM_CAPTURE_UNSUPPORTED, "the default stream cannot be captured");
    Stream *stream;
    TRY(find_stream(handle, &stream));
    if (stream->capture) return ILLEGAL_STATE;
    Graph *graph = *APPEND(captures) = malloc(sizeof *graph);
    *graph = (Graph){.id = ++last_id, .mode = mode, .thread = pthread_self()};
    member(graph, stream);
    return SUCCESS;
}

EXPORT Result cuStreamEndCapture(void *handle, Graph **captured) {
    INITIALISED;
    Stream *stream;
    TRY(find_stream(handle, &stream));
    Graph *graph = stream->capture;
    if (!graph) return ILLEGAL_STATE;
    if (graph->members.items[0].stream != stream) return STREAM_CAPTURE_UNMATCHED;
    if (graph->mode != MODE_RELAXED && !pthread_equal(graph->thread, pthread_self()))
        return STREAM_CAPTURE_WRONG_THREAD;
    Result result = SUCCESS;
    for (size_t i = 0; i < graph->members.count; i++) {
        graph->members.items[i].stream->capture = NULL;
        if (i && graph->members.items[i].unjoined) result = STREAM_CAPTURE_UNJOINED;
    }
    if (graph->invalidated) result = STREAM_CAPTURE_INVALIDATED;
    for (size_t i = 0; i < captures.count; i++)
        if (captures.items[i] == graph) captures.items[i] = captures.items[--captures.count];
    if (captured) *captured = result ? NULL : graph;
    if (result || !captured) cuGraphDestroy(graph);
    return result;
}

EXPORT Result cuStreamGetCaptureInfo_v3(void *handle, int *status, u64 *id, Graph **captured,
                                        void **dependencies, void **edges, size_t *dependency_count) {
    IN_CONTEXT;
    Graph *graph = NULL;
    if ((u64)handle > 1) {
        Stream *stream;
        TRY(find_stream(handle, &stream));
        graph = stream->capture;
    } else if (capture_on(current_device(), STREAM_NON_BLOCKING)) {
        return STREAM_CAPTURE_IMPLICIT; /* asking does not invalidate the capture */
    }
    *status = !graph ? STATUS_NONE : graph->invalidated ? STATUS_INVALIDATED : STATUS_ACTIVE;
    if (id) *id = graph ? graph->id : 0;
    if (captured) *captured = graph;
    /* Work is replayed in order, so there are no nodes to depend on. */
    if (dependencies) *dependencies = NULL;
    if (edges) *edges = NULL;
    if (dependency_count) *dependency_count = 0;
    return SUCCESS;
}

EXPORT Result cuStreamGetCaptureInfo_v2(void *handle, int *status, u64 *id, Graph **captured,
                                        void **dependencies, size_t *dependency_count) {
    LOCKED;
    return cuStreamGetCaptureInfo_v3(handle, status, id, captured, dependencies, NULL, dependency_count);
}

EXPORT Result cuStreamIsCapturing(void *handle, int *status) {
    LOCKED;
    return cuStreamGetCaptureInfo_v3(handle, status, NULL, NULL, NULL, NULL, NULL);
}

EXPORT Result cuGraphGetNodes(Graph *graph, void **nodes, size_t *count) {
    INITIALISED;
    if (nodes) *count = MIN(*count, graph->work.count);
    else *count = graph->work.count;
    for (size_t i = 0; nodes && i < *count; i++) nodes[i] = &graph->work.items[i];
    return SUCCESS;
}

EXPORT Result cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, u64 flags) {
    IN_CONTEXT;
    if (!graph) return INVALID_VALUE;
    enum { AUTO_FREE_ON_LAUNCH = 1 };
    if (flags & ~AUTO_FREE_ON_LAUNCH) return unimplemented("graph instantiation flags %lu", flags);
    *executable = calloc(1, sizeof **executable);
    (*executable)->frees_on_launch = flags;
    for (size_t i = 0; i < graph->work.count; i++) append_work(*executable, &graph->work.items[i]);
    for (size_t i = 0; i < graph->objects.count; i++)
        cuGraphRetainUserObject(*executable, graph->objects.items[i], 1, false);
    return SUCCESS;
}

typedef struct { u64 flags; void *upload_stream, *failed_node; int result; } InstantiateParameters;

EXPORT Result cuGraphInstantiateWithParams(Graph **executable, Graph *graph, InstantiateParameters *p) {
    LOCKED;
    Result result = cuGraphInstantiateWithFlags(executable, graph, p->flags);
    p->failed_node = NULL;
    p->result = result != SUCCESS;
    return result;
}

EXPORT Result cuGraphExecDestroy(Graph *executable) { LOCKED; return cuGraphDestroy(executable); }

EXPORT Result cuGraphLaunch(Graph *executable, void *handle) {
    IN_CONTEXT;
    Stream *stream;
    TRY(find_stream(handle, &stream));
    if (stream->capture) return unimplemented("launching a graph during capture");
    for (size_t i = 0; i < executable->work.count; i++) {
        const Work *work = &executable->work.items[i];
        if (work->kind == ALLOCATE && allocation_from(work->to)->launched && !executable->frees_on_launch)
            return refuse(INVALID_VALUE, "what the graph's last launch allocated has not been freed");
    }
    charge_host_launch();
    for (size_t i = 0; i < executable->work.count && !sticky_error(); i++) {
        const Work *work = &executable->work.items[i];
        if (work->kind >= ALLOCATE) allocation_from(work->to)->launched = work->kind == ALLOCATE;
        perform(work, handle);
    }
    return SUCCESS;
}
