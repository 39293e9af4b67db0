/* What the driver (this folder) and the machine that runs kernels (machine.h) share.
 *
 * One lock guards everything. Work is queued, and runs inside the call that waits for it. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef float f32;
typedef double f64;

#define EXPORT __attribute__((visibility("default")))
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(n, unit) (((n) + (unit) - 1) / (unit) * (unit))
#define POISON 0xFF

/* A growing array. APPEND gives a pointer to a new last item, uninitialised. */
#define LIST(type) struct { type *items; size_t count, capacity; }
#define APPEND(list)                                                                        \
    ((list).count == (list).capacity                                                        \
         ? (list).items = realloc((list).items, ((list).capacity = 2 * (list).capacity + 8) \
                                                    * sizeof *(list).items)                 \
         : 0,                                                                               \
     &(list).items[(list).count++])
#define REMOVE(list, i) \
    memmove((list).items + (i), (list).items + (i) + 1, (--(list).count - (i)) * sizeof *(list).items)

/* errors.c */

#define ERRORS(X)                                                                              \
    X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(NO_DEVICE, 100)            \
    X(INVALID_DEVICE, 101) X(INVALID_IMAGE, 200) X(INVALID_CONTEXT, 201)                       \
    X(NO_BINARY_FOR_GPU, 209) X(INVALID_PTX, 218) X(INVALID_HANDLE, 400) X(ILLEGAL_STATE, 401) \
    X(NOT_FOUND, 500) X(NOT_READY, 600) X(ILLEGAL_ADDRESS, 700)                                \
    X(LAUNCH_OUT_OF_RESOURCES, 701) X(CONTEXT_IS_DESTROYED, 709) X(ASSERT, 710)                \
    X(HOST_MEMORY_ALREADY_REGISTERED, 712) X(STREAM_CAPTURE_MERGE, 902)                        \
    X(HOST_MEMORY_NOT_REGISTERED, 713) X(ILLEGAL_INSTRUCTION, 715) X(MISALIGNED_ADDRESS, 716)  \
    X(LAUNCH_FAILED, 719) X(COOPERATIVE_LAUNCH_TOO_LARGE, 720)                                 \
    X(NOT_SUPPORTED, 801) X(STREAM_CAPTURE_UNSUPPORTED, 900)                                   \
    X(STREAM_CAPTURE_INVALIDATED, 901) X(STREAM_CAPTURE_UNMATCHED, 903)                        \
    X(STREAM_CAPTURE_UNJOINED, 904) X(STREAM_CAPTURE_ISOLATION, 905)                           \
    X(STREAM_CAPTURE_IMPLICIT, 906) X(CAPTURED_EVENT, 907) X(STREAM_CAPTURE_WRONG_THREAD, 908)
#define ENUMERATE(name, code) name = code,
typedef enum { SUCCESS, ERRORS(ENUMERATE) } Result;

#define PRINTF(format_at) __attribute__((format(printf, format_at, format_at + 1)))
Result refuse(Result error, const char *format, ...) PRINTF(2);
Result unimplemented(const char *format, ...) PRINTF(1);
void set_fault(Result error, const char *message);
Result sticky_error(void);

#define TRY(call) do { Result result_ = (call); if (result_) return result_; } while (0)

/* devices.c */

int lock_driver(const char *function);
void unlock_driver(int *unused);
Result require_init(void);
Result require_context(void);

/* An entry point opens with one of these. The lock is held until it returns, and the outermost
 * call is logged. */
#define LOCKED __attribute__((cleanup(unlock_driver))) int held_ = lock_driver(__func__)
#define INITIALISED LOCKED; TRY(require_init())
#define IN_CONTEXT LOCKED; TRY(require_context())

typedef struct {
    const char *key, *name;
    int major, minor, multiprocessors, threads_per_sm, blocks_per_sm;
    int shared_per_sm, shared_optin, l2_bytes, clock_khz, memory_khz, bus_bits;
} Profile;

/* A device is also its primary context, which gets a new id when it is destroyed. */
#define MAX_DEVICES 8
typedef struct {
    const Profile *profile;
    int ordinal, position, retained;
    u64 memory_used, context_id;
    bool active;
    f64 clock_ns, blocking_done_ns;
} Device;
Device *current_device(void);
Device *device_at(int ordinal);
bool context_exists(u64 id);

/* Mirrored by Options in _native.py. */
typedef struct { s64 reverse, races, idle, memory_bytes, l2_bytes; f64 host_launch_us; } Options;
extern Options standin_options;

/* memory.c */

#define SPACING (1ull << 36)
typedef struct Pool Pool;

/* The first three belong to one device, and the last three have host addresses. */
typedef enum {
    DEVICE_MEMORY, POOL_MEMORY, GRAPH_MEMORY, MODULE_MEMORY, MANAGED_MEMORY, PINNED_MEMORY, REGISTERED_MEMORY
} MemoryKind;

/* `size` is what the host has been given, and `mapped` what work can reach now. They differ
 * between a stream-ordered call and the moment when its stream gets there. */
typedef struct {
    u64 base, size, mapped;
    char *host;
    Device *device;
    MemoryKind kind;
    u32 flags;
    Pool *pool;
    u64 capture;    /* of graph memory: the capture that allocates it */
    bool launched;  /* of graph memory: a launch has allocated it, and nothing has freed it */
    size_t traffic; /* its row in the counters' table, if that row names this base */
} Allocation;
Allocation *allocation_from(u64 address);
Allocation *allocation_at(u64 address);
Allocation *mapped_at(u64 address);
Allocation *allocation_near(u64 address);
Allocation *new_addresses(Device *device, MemoryKind kind);
void map_memory(Allocation *allocation, u64 bytes);
Result make_room(Device *device, u64 bytes);
void free_context_memory(Device *device);

/* modules.c */

typedef struct Instruction Instruction;
typedef struct { u64 slot, bytes, value; } Constant;
typedef struct { u32 start, size; } Span;

/* A translated kernel, mirrored by Program in _native.py, which owns what it points to. */
typedef struct {
    const char *name;
    const Instruction *code;
    const char *text; /* the PTX behind each instruction, one string after another */
    const Constant *constants;
    const Span *parameters, *shared, *local;
    u32 constant_count, parameter_count, shared_count, local_count;
    u32 register_bytes, dynamic_shared_start, narrowest_shared_access;
    u32 max_threads, required_block[3];
    u32 arch, registers, static_shared_bytes, stack_bytes, constant_bytes; /* from the cubin */
} Program;

typedef struct Library Library;

/* A kernel belongs to every context. A function is a kernel in one context. */
typedef struct Kernel {
    Program program;
    const Library *library;
    u64 context_id;        /* of a function */
    struct Kernel *kernel; /* that a function was made from */
    struct { int max_dynamic_shared, carveout; struct Kernel *function; } on[MAX_DEVICES];
} Kernel;
Result check_kernel(const Kernel *kernel, const Device *device);
Result cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, Kernel *kernel, int threads, size_t dynamic);
u32 max_block_threads(const Kernel *kernel);
u32 max_dynamic_shared(const Kernel *kernel, const Device *device);

typedef struct {
    const Kernel *kernel;
    u32 grid[3], block[3], dynamic_shared;
    char *parameters;
    bool cooperative;
} Launch;

/* queue.c */

typedef struct Graph Graph;
typedef struct Stream Stream;
typedef struct Event Event;

typedef struct {
    enum { KERNEL, COPY, FILL, ALLOCATE, RELEASE, RECORD } kind;
    Launch launch;
    u64 to, from, bytes;
    u32 value, value_bytes;
    Event *event;
} Work;

/* Tasks are numbered as they are submitted. An Order has the last one that it follows of each stream. */
typedef struct { Stream *stream; u64 number; } Place;
typedef LIST(Place) Order;

typedef struct Task {
    Work work;
    Place place;
    Order order;
    char *staged; /* a copy's source, if that is pageable memory */
    f64 submitted_ns;
    Options options;
    bool counted;
    struct Task *next;
} Task;

enum { STREAM_NON_BLOCKING = 1 };
struct Stream {
    Device *device;
    u32 flags, waiting;
    int priority;
    bool legacy;
    u64 id, done;
    f64 done_ns, earliest_ns; /* when its last task to run ended, and a bound on when its queue can */
    char name[48];
    Order order; /* of its next task */
    Task *first, *last;
    Graph *capture;
};

/* In a capture: how many of the graph's nodes there were when each branch's last one was added. */
#define MAX_BRANCHES 16
typedef struct { u32 count[MAX_BRANCHES]; } GraphOrder;

struct Event {
    Device *device;
    u64 context_id, capture; /* the capture that it was last recorded in */
    u32 flags;
    bool recorded;
    Place place;
    Order order;
    GraphOrder graph_order;
    f64 time_ns;
};

bool has_run(Place place);
bool follows(const Order *order, Place place);
void add_order(Order *order, const Order *earlier);
void copy_order(Order *order, const Order *from);
void add_implicit_order(Stream *stream);
void enqueue(Stream *stream, const Work *work, char *staged);
void record(Event *event, Stream *stream);
void mark(Stream *stream);
EXPORT void standin_run_everything(void);
void charge_host_launch(void);
Result wait_for_device(Device *device);
Result wait_for_stream(Stream *stream);
Result wait_for_event(Event *event);
Result poll_stream(Stream *stream);
Result poll_event(Event *event);

/* hazards.c */
typedef enum { LOAD, STORE, ATOMIC } Direction;
extern bool noting;
bool hazards_are_full(void);
void hazards_begin(const Task *task, bool watched);
void note_bytes(u64 address, u64 bytes, Direction direction);
void hazards_end(const Task *task, bool watched, u64 last_number, u64 oldest);

/* streams.c */
extern __thread bool zero_is_per_thread;
Stream *new_stream(Device *device, u32 flags, const char *name);
Result look_up_stream(void *handle, Stream **stream);
Result find_stream(void *handle, Stream **stream);
void destroy_streams(Device *device);

/* work.c */
Result submit(const Work *work, void *handle);
void issue(const Work *work, Stream *stream, void *handle);
f64 perform(const Task *task, f64 start_ns);
const char *work_name(const Work *work);
char *copied_parameters(const Launch *launch);
void *host_pointer(u64 address);

/* graphs.c */
Result capture_work(Stream *stream, const Work *work);
void capture_record(Event *event, Stream *stream);
Result capture_wait(Stream *stream, const Event *event);
Result check_unsafe_call(const char *name);
Result check_not_capturing(Stream *stream, const char *name);
Result check_device_not_capturing(Device *device);
Result check_legacy_stream(Device *device);
Result invalidate(Graph *graph, Result error, const char *what);
Graph *active_capture(u64 id);
u64 capture_id(const Graph *graph);

/* pools.c */
bool is_idle_address(u64 address);
void trim_pools(Device *device, bool entirely);
Result free_in_order(Allocation *allocation, Stream *stream);

/* scheduler.c: runs a grid and returns its duration in nanoseconds. */
f64 run_grid(const Launch *launch, Device *device, f64 start_ns, const Options *options);

/* counters.c */
extern bool logging, counting; /* what is submitted now; the task that is running */
void log_call(const char *function);
void log_work(const Work *work, void *stream, const Device *device);
