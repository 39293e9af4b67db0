/* Stream capture and graphs. Each stream that takes part in a capture is a branch of the graph. */
#include "standin.h"
#include <pthread.h>

enum { MODE_GLOBAL, MODE_THREAD_LOCAL, MODE_RELAXED };
enum { STATUS_NONE, STATUS_ACTIVE, STATUS_INVALIDATED };

typedef struct { Work work; u32 branch; GraphOrder order; } Node;

/* In a capture, `order` is that of the stream's next node. An executable graph has its own streams. */
typedef struct { Stream *stream; GraphOrder order; } Branch;

/* Something of the caller's that graphs keep alive. */
typedef struct { void *data; void (*destroy)(void *); u32 references; } UserObject;

struct Graph {
    LIST(Node) nodes;
    LIST(UserObject *) objects; /* once for each reference held */
    Branch branches[MAX_BRANCHES]; /* the first began the capture */
    u32 branch_count;
    Order last_launch;
    u64 id, context_id;
    int mode;
    pthread_t thread;
    bool invalidated, frees_on_launch;
};

static LIST(Graph *) captures;
static __thread int thread_mode = MODE_GLOBAL;

u64 capture_id(const Graph *graph) { return graph->id; }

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
    for (size_t i = 0; i < captures.count; i++)
        for (u32 j = 0; j < captures.items[i]->branch_count; j++) {
            const Stream *stream = captures.items[i]->branches[j].stream;
            if (stream->device == device && !(stream->flags & unless_flags)) return captures.items[i];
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

static Branch *branch_of(Graph *graph, Stream *stream) {
    for (u32 i = 0; i < graph->branch_count; i++)
        if (graph->branches[i].stream == stream) return &graph->branches[i];
    if (graph->branch_count == MAX_BRANCHES) return NULL;
    stream->capture = graph;
    graph->branches[graph->branch_count].stream = stream;
    return &graph->branches[graph->branch_count++];
}

void capture_record(Event *event, Stream *stream) {
    event->capture = stream->capture->id;
    event->graph_order = branch_of(stream->capture, stream)->order;
}

/* A wait in which the stream, the event or both are of a capture. */
Result capture_wait(Stream *stream, const Event *event) {
    Graph *graph = active_capture(event->capture);
    if (!graph && !stream->capture) return refuse(INVALID_VALUE, "the event was recorded in a capture that has ended");
    if (!graph) return invalidate(stream->capture, STREAM_CAPTURE_ISOLATION, "waiting for work outside the capture");
    if (stream->legacy) return invalidate(graph, STREAM_CAPTURE_IMPLICIT, "using the default stream");
    if (stream->capture && stream->capture != graph) {
        graph->invalidated = true;
        return invalidate(stream->capture, STREAM_CAPTURE_MERGE, "waiting for another capture");
    }
    Branch *branch = branch_of(graph, stream);
    if (!branch) return unimplemented("more than %d streams in a capture", MAX_BRANCHES);
    for (u32 i = 0; i < MAX_BRANCHES; i++) branch->order.count[i] = MAX(branch->order.count[i], event->graph_order.count[i]);
    return SUCCESS;
}

static void add_node(Graph *graph, Node node) {
    if (node.work.kind == KERNEL) node.work.launch.parameters = copied_parameters(&node.work.launch);
    *APPEND(graph->nodes) = node;
}

Result capture_work(Stream *stream, const Work *work) {
    Graph *graph = stream->capture;
    if (graph->invalidated) return STREAM_CAPTURE_INVALIDATED;
    Branch *branch = branch_of(graph, stream);
    u32 index = branch - graph->branches;
    add_node(graph, (Node){*work, index, branch->order});
    branch->order.count[index] = graph->nodes.count;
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
    for (size_t i = 0; i < graph->nodes.count; i++) free(graph->nodes.items[i].work.launch.parameters);
    for (size_t i = 0; i < graph->objects.count; i++) cuUserObjectRelease(graph->objects.items[i], 1);
    free(graph->objects.items);
    free(graph->nodes.items);
    free(graph->last_launch.items);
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
    if (mode < MODE_GLOBAL || mode > MODE_RELAXED) return INVALID_VALUE;
    Stream *stream;
    TRY(look_up_stream(handle, &stream));
    if (stream->legacy) return refuse(STREAM_CAPTURE_UNSUPPORTED, "the default stream cannot be captured");
    if (stream->capture) return ILLEGAL_STATE;
    Graph *graph = *APPEND(captures) = malloc(sizeof *graph);
    *graph = (Graph){.id = ++last_id, .mode = mode, .thread = pthread_self()};
    branch_of(graph, stream);
    return SUCCESS;
}

EXPORT Result cuStreamEndCapture(void *handle, Graph **captured) {
    INITIALISED;
    Stream *stream;
    TRY(find_stream(handle, &stream));
    Graph *graph = stream->capture;
    if (!graph) return ILLEGAL_STATE;
    if (graph->branches[0].stream != stream) return STREAM_CAPTURE_UNMATCHED;
    if (graph->mode != MODE_RELAXED && !pthread_equal(graph->thread, pthread_self()))
        return STREAM_CAPTURE_WRONG_THREAD;
    Result result = SUCCESS;
    for (u32 i = 0; i < graph->branch_count; i++) {
        graph->branches[i].stream->capture = NULL;
        if (graph->branches[0].order.count[i] < graph->branches[i].order.count[i]) result = STREAM_CAPTURE_UNJOINED;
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
    INITIALISED;
    TRY(sticky_error());
    Stream *stream;
    TRY(look_up_stream(handle, &stream));
    if (stream->legacy && capture_on(stream->device, STREAM_NON_BLOCKING))
        return STREAM_CAPTURE_IMPLICIT; /* asking does not invalidate the capture */
    Graph *graph = stream->capture;
    *status = !graph ? STATUS_NONE : graph->invalidated ? STATUS_INVALIDATED : STATUS_ACTIVE;
    if (id) *id = graph ? graph->id : 0;
    if (captured) *captured = graph;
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
    if (nodes) *count = MIN(*count, graph->nodes.count);
    else *count = graph->nodes.count;
    for (size_t i = 0; nodes && i < *count; i++) nodes[i] = &graph->nodes.items[i];
    return SUCCESS;
}

EXPORT Result cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, u64 flags) {
    IN_CONTEXT;
    if (!graph) return INVALID_VALUE;
    enum { AUTO_FREE_ON_LAUNCH = 1 };
    if (flags & ~AUTO_FREE_ON_LAUNCH) return unimplemented("graph instantiation flags %lu", flags);
    *executable = calloc(1, sizeof **executable);
    (*executable)->frees_on_launch = flags;
    (*executable)->context_id = current_device()->context_id;
    (*executable)->branch_count = graph->branch_count;
    for (u32 i = 1; i < graph->branch_count; i++)
        (*executable)->branches[i].stream = new_stream(current_device(), STREAM_NON_BLOCKING, "a branch of a graph");
    for (size_t i = 0; i < graph->nodes.count; i++) add_node(*executable, graph->nodes.items[i]);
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

static Result check_launchable(const Graph *executable, const Stream *stream) {
    if (!executable || executable->context_id != stream->device->context_id)
        return refuse(INVALID_VALUE, "the graph belongs to another context, or to a destroyed one");
    for (size_t i = 0; i < executable->nodes.count; i++) {
        const Work *work = &executable->nodes.items[i].work;
        if (work->kind == KERNEL) TRY(check_kernel(work->launch.kernel, NULL));
        if (work->kind == ALLOCATE && allocation_from(work->to)->launched && !executable->frees_on_launch)
            return refuse(INVALID_VALUE, "what the graph's last launch allocated has not been freed");
    }
    return SUCCESS;
}

/* The first branch runs on the stream itself, which waits for the others at the end. */
EXPORT Result cuGraphLaunch(Graph *executable, void *handle) {
    IN_CONTEXT;
    Stream *stream;
    TRY(find_stream(handle, &stream));
    if (stream->capture) return unimplemented("launching a graph during capture");
    TRY(check_launchable(executable, stream));
    charge_host_launch();
    Branch *branches = executable->branches;
    branches[0].stream = stream;
    add_order(&stream->order, &executable->last_launch);
    add_implicit_order(stream);
    for (u32 i = 1; i < executable->branch_count; i++) add_order(&branches[i].stream->order, &stream->order);

    Order *after = calloc(executable->nodes.count + 1, sizeof *after); /* indexed by a count of nodes */
    for (size_t i = 0; i < executable->nodes.count; i++) {
        const Node *node = &executable->nodes.items[i];
        Stream *own = branches[node->branch].stream;
        for (u32 j = 0; j < executable->branch_count; j++) add_order(&own->order, &after[node->order.count[j]]);
        if (node->work.kind >= ALLOCATE) allocation_from(node->work.to)->launched = node->work.kind == ALLOCATE;
        issue(&node->work, own, handle);
        copy_order(&after[i + 1], &own->order);
    }
    for (size_t i = 0; i <= executable->nodes.count; i++) add_order(&stream->order, &after[i]), free(after[i].items);
    free(after);
    mark(stream);
    copy_order(&executable->last_launch, &stream->order);
    return SUCCESS;
}
