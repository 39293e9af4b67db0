/* Start-up, options, device profiles and contexts. */
#include "standin.h"
#include <pthread.h>

static const Profile profiles[] = {
    {"T4", "Stand-in Tesla T4", 7, 5, 40, 1024, 16, 65536, 65536, 4 << 20, 1590000, 5001000, 256},
    {"A100", "Stand-in A100", 8, 0, 108, 2048, 32, 167936, 166912, 40 << 20, 1410000, 1215000, 5120},
    {"L4", "Stand-in L4", 8, 9, 58, 1536, 24, 102400, 101376, 48 << 20, 2040000, 6251000, 192},
    {"H100", "Stand-in H100", 9, 0, 132, 2048, 32, 233472, 232448, 50 << 20, 1980000, 2619000, 5120},
};

EXPORT Options standin_options;
static Device devices[MAX_DEVICES];
static int device_count, lock_depth;
static u64 last_context_id;
static bool initialised, forked;
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static __thread Device *context_stack[64];
static __thread int context_depth;

int lock_driver(const char *function) {
    pthread_mutex_lock(&mutex);
    if (!lock_depth) log_call(function);
    return lock_depth++;
}

void unlock_driver(int *depth) {
    lock_depth = *depth;
    pthread_mutex_unlock(&mutex);
}

/* As with the real driver, the child of a process that has used CUDA cannot use it. */
static void after_fork(void) {
    mutex = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    lock_depth = 0;
    forked |= initialised;
}

static const char *setting(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

static _Noreturn void bad_setting(const char *name, const char *expected) {
    fprintf(stderr, "stand-in GPU: %s=%s: expected %s\n", name, getenv(name), expected);
    exit(2);
}

static f64 number_setting(const char *name, const char *otherwise) {
    char *end;
    f64 value = strtod(setting(name, otherwise), &end);
    if (*end || value < 0) bad_setting(name, "a number");
    return value;
}

__attribute__((constructor)) static void read_options(void) {
    const char *order = setting("STANDIN_ORDER", "forward");
    if (strcmp(order, "forward") && strcmp(order, "reverse"))
        bad_setting("STANDIN_ORDER", "forward or reverse");
    standin_options = (Options){
        .reverse = !strcmp(order, "reverse"),
        .races = number_setting("STANDIN_RACES", "1"),
        .idle = number_setting("STANDIN_IDLE", "0"),
        .memory_bytes = number_setting("STANDIN_MEMORY_BYTES", "4294967296"),
        .l2_bytes = number_setting("STANDIN_L2_BYTES", "262144"),
        .host_launch_us = number_setting("STANDIN_HOST_LAUNCH_US", "0"),
    };
    pthread_atfork(NULL, NULL, after_fork);
}

static const Profile *profile_named(const char *key) {
    for (size_t i = 0; i < COUNT(profiles); i++)
        if (!strcasecmp(profiles[i].key, key)) return &profiles[i];
    bad_setting("STANDIN_DEVICES", "a comma list of T4, A100, L4 and H100");
}

static void find_devices(void) {
    const Profile *installed[MAX_DEVICES];
    int count = 0;
    for (char *rest = strdupa(setting("STANDIN_DEVICES", "H100")); rest && count < MAX_DEVICES;)
        installed[count++] = profile_named(strsep(&rest, ","));

    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    for (char *rest = strdupa(visible ? visible : "0,1,2,3,4,5,6,7"); rest && device_count < count;) {
        char *end, *word = strsep(&rest, ",");
        long position = strtol(word, &end, 10);
        if (end == word || position < 0 || position >= count) break;
        devices[device_count] = (Device){installed[position], device_count, position, .context_id = ++last_context_id};
        device_count++;
    }
}

EXPORT Result cuInit(u32 flags) {
    LOCKED;
    if (forked) return NOT_INITIALIZED;
    if (flags) return INVALID_VALUE;
    if (!initialised) find_devices();
    initialised = device_count > 0;
    return initialised ? SUCCESS : NO_DEVICE;
}

Result require_init(void) { return initialised && !forked ? SUCCESS : NOT_INITIALIZED; }

Result require_context(void) {
    TRY(require_init());
    if (!current_device()) return INVALID_CONTEXT;
    return current_device()->active ? sticky_error() : CONTEXT_IS_DESTROYED;
}

Device *current_device(void) { return context_depth ? context_stack[context_depth - 1] : NULL; }
Device *device_at(int ordinal) { return ordinal >= 0 && ordinal < device_count ? &devices[ordinal] : NULL; }

bool context_exists(u64 id) {
    for (int i = 0; i < device_count; i++)
        if (devices[i].context_id == id) return true;
    return false;
}

#define ON_DEVICE(ordinal) INITIALISED; Device *device = device_at(ordinal); if (!device) return INVALID_DEVICE

EXPORT Result cuDriverGetVersion(int *version) { LOCKED; *version = 13050; return SUCCESS; }
EXPORT Result cuDeviceGetCount(int *count) { INITIALISED; *count = device_count; return SUCCESS; }
EXPORT Result cuDeviceGet(int *handle, int ordinal) { ON_DEVICE(ordinal); *handle = ordinal; return SUCCESS; }

EXPORT Result cuDeviceGetName(char *name, int size, int ordinal) {
    ON_DEVICE(ordinal);
    snprintf(name, size, "%s", device->profile->name);
    return SUCCESS;
}

EXPORT Result cuDeviceGetUuid_v2(char uuid[16], int ordinal) {
    ON_DEVICE(ordinal);
    memcpy(uuid, "stand-in GPU no.", 16);
    uuid[14] = device->profile - profiles;
    uuid[15] = device->position;
    return SUCCESS;
}

EXPORT Result cuDeviceGetPCIBusId(char *id, int size, int ordinal) {
    ON_DEVICE(ordinal);
    snprintf(id, size, "0000:%02X:00.0", device->position + 1);
    return SUCCESS;
}

EXPORT Result cuDeviceTotalMem_v2(size_t *bytes, int ordinal) {
    ON_DEVICE(ordinal);
    *bytes = standin_options.memory_bytes;
    return SUCCESS;
}

EXPORT Result cuDeviceCanAccessPeer(int *can, int ordinal, int peer) {
    ON_DEVICE(ordinal);
    *can = 0;
    return SUCCESS;
}

EXPORT Result cuDeviceGetAttribute(int *value, int attribute, int ordinal) {
    ON_DEVICE(ordinal);
    const Profile *p = device->profile;
#define ANSWER(name, code, answer) case code: *value = (answer); return SUCCESS
    switch (attribute) {
        ANSWER(MAX_THREADS_PER_BLOCK, 1, 1024);
        ANSWER(MAX_BLOCK_DIM_X, 2, 1024);
        ANSWER(MAX_BLOCK_DIM_Y, 3, 1024);
        ANSWER(MAX_BLOCK_DIM_Z, 4, 64);
        ANSWER(MAX_GRID_DIM_X, 5, INT32_MAX);
        ANSWER(MAX_GRID_DIM_Y, 6, 65535);
        ANSWER(MAX_GRID_DIM_Z, 7, 65535);
        ANSWER(MAX_SHARED_MEMORY_PER_BLOCK, 8, 49152);
        ANSWER(TOTAL_CONSTANT_MEMORY, 9, 65536);
        ANSWER(WARP_SIZE, 10, 32);
        ANSWER(MAX_PITCH, 11, INT32_MAX);
        ANSWER(MAX_REGISTERS_PER_BLOCK, 12, 65536);
        ANSWER(CLOCK_RATE, 13, p->clock_khz);
        ANSWER(MULTIPROCESSOR_COUNT, 16, p->multiprocessors);
        ANSWER(KERNEL_EXEC_TIMEOUT, 17, 0);
        ANSWER(INTEGRATED, 18, 0);
        ANSWER(CAN_MAP_HOST_MEMORY, 19, 1);
        ANSWER(COMPUTE_MODE, 20, 0);
        ANSWER(CONCURRENT_KERNELS, 31, 1);
        ANSWER(ECC_ENABLED, 32, 1);
        ANSWER(PCI_BUS_ID, 33, device->position + 1);
        ANSWER(PCI_DEVICE_ID, 34, 0);
        ANSWER(TCC_DRIVER, 35, 0);
        ANSWER(MEMORY_CLOCK_RATE, 36, p->memory_khz);
        ANSWER(GLOBAL_MEMORY_BUS_WIDTH, 37, p->bus_bits);
        ANSWER(L2_CACHE_SIZE, 38, standin_options.l2_bytes ? standin_options.l2_bytes : p->l2_bytes);
        ANSWER(MAX_THREADS_PER_MULTIPROCESSOR, 39, p->threads_per_sm);
        ANSWER(ASYNC_ENGINE_COUNT, 40, 3);
        ANSWER(UNIFIED_ADDRESSING, 41, 1);
        ANSWER(PCI_DOMAIN_ID, 50, 0);
        ANSWER(COMPUTE_CAPABILITY_MAJOR, 75, p->major);
        ANSWER(COMPUTE_CAPABILITY_MINOR, 76, p->minor);
        ANSWER(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 81, p->shared_per_sm);
        ANSWER(MAX_REGISTERS_PER_MULTIPROCESSOR, 82, 65536);
        ANSWER(MANAGED_MEMORY, 83, 1);
        ANSWER(MULTI_GPU_BOARD, 84, 0);
        ANSWER(SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO, 87, p->minor == 0 ? 2 : p->major == 7 ? 32 : 64);
        ANSWER(PAGEABLE_MEMORY_ACCESS, 88, 0);
        ANSWER(CONCURRENT_MANAGED_ACCESS, 89, 1);
        ANSWER(COOPERATIVE_LAUNCH, 95, 1);
        ANSWER(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97, p->shared_optin);
        ANSWER(MAX_BLOCKS_PER_MULTIPROCESSOR, 106, p->blocks_per_sm);
        ANSWER(RESERVED_SHARED_MEMORY_PER_BLOCK, 111, p->shared_per_sm - p->shared_optin);
        ANSWER(MEMORY_POOLS_SUPPORTED, 115, 1);
        ANSWER(MEMPOOL_SUPPORTED_HANDLE_TYPES, 119, 0);
    }
    return unimplemented("device attribute %d", attribute);
}

EXPORT Result cuDevicePrimaryCtxRetain(Device **context, int ordinal) {
    ON_DEVICE(ordinal);
    device->retained++;
    device->active = true;
    *context = device;
    return SUCCESS;
}

static void end_context(Device *device) {
    wait_for_device(device);
    free_context_memory(device);
    destroy_streams(device);
    device->active = false;
    device->context_id = ++last_context_id;
}

EXPORT Result cuDevicePrimaryCtxRelease_v2(int ordinal) {
    ON_DEVICE(ordinal);
    if (!device->retained) return INVALID_CONTEXT;
    if (!--device->retained) end_context(device);
    return SUCCESS;
}

EXPORT Result cuDevicePrimaryCtxReset_v2(int ordinal) {
    ON_DEVICE(ordinal);
    end_context(device);
    return SUCCESS;
}

EXPORT Result cuDevicePrimaryCtxGetState(int ordinal, u32 *flags, int *active) {
    ON_DEVICE(ordinal);
    *flags = 0;
    *active = device->active;
    return SUCCESS;
}

EXPORT Result cuCtxGetCurrent(Device **context) { INITIALISED; *context = current_device(); return SUCCESS; }

EXPORT Result cuCtxPushCurrent_v2(Device *context) {
    INITIALISED;
    if (!context) return INVALID_CONTEXT;
    if (context_depth == COUNT(context_stack)) return unimplemented("a deeper context stack");
    context_stack[context_depth++] = context;
    return SUCCESS;
}

EXPORT Result cuCtxPopCurrent_v2(Device **context) {
    INITIALISED;
    if (!context_depth) return INVALID_CONTEXT;
    if (context) *context = current_device();
    context_depth--;
    return SUCCESS;
}

EXPORT Result cuCtxSetCurrent(Device *context) {
    INITIALISED;
    if (context_depth) context_depth--;
    return context ? cuCtxPushCurrent_v2(context) : SUCCESS;
}

EXPORT Result cuCtxGetDevice_v2(int *ordinal, Device *context) {
    INITIALISED;
    if (!context && !(context = current_device())) return INVALID_CONTEXT;
    *ordinal = context->ordinal;
    return SUCCESS;
}

EXPORT Result cuCtxGetId(Device *context, u64 *id) {
    INITIALISED;
    if (!context && !(context = current_device())) return INVALID_CONTEXT;
    *id = context->context_id;
    return SUCCESS;
}

EXPORT Result cuCtxSynchronize_v2(Device *context) {
    INITIALISED;
    if (!context && !(context = current_device())) return INVALID_CONTEXT;
    TRY(check_device_not_capturing(context));
    return wait_for_device(context);
}

EXPORT Result cuCtxGetDevice(int *ordinal) { LOCKED; return cuCtxGetDevice_v2(ordinal, NULL); }
EXPORT Result cuCtxSynchronize(void) { LOCKED; return cuCtxSynchronize_v2(NULL); }

EXPORT Result cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    IN_CONTEXT;
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return SUCCESS;
}
