/* Libraries, modules, kernel attributes and occupancy. A module is a library that dies with its
 * context. The loader in _loader.py turns an image into programs. */
#include "standin.h"
#include <signal.h>

typedef struct { char *name; u64 address, size; } Variable;
struct Library {
    LIST(Kernel *) kernels;
    LIST(Variable) variables;
    u64 context_id; /* of a module */
    bool unloaded;
};

/* The loader stores its result, or leaves INTERRUPTED there if Ctrl-C cut it short. */
#define INTERRUPTED (-1)
EXPORT void (*standin_loader)(Library *library, const void *image, int *result);

EXPORT void standin_add_kernel(Library *library, const Program *program) {
    Kernel *kernel = *APPEND(library->kernels) = malloc(sizeof *kernel);
    *kernel = (Kernel){*program, library};
    for (int i = 0; i < MAX_DEVICES; i++) {
        kernel->on[i].max_dynamic_shared = 49152 - program->static_shared_bytes;
        kernel->on[i].carveout = -1;
    }
}

EXPORT void standin_add_variable(Library *library, const char *name, u64 address, u64 size) {
    *APPEND(library->variables) = (Variable){strdup(name), address, size};
}

/* Runs outside the lock, because the loader needs Python's. */
static Result load(Library **library, const void *image) {
    TRY(require_init());
    TRY(sticky_error());
    if (!standin_loader) return unimplemented("loading code in a process that has not imported cuda.bindings");
    *library = calloc(1, sizeof **library);
    int result = INTERRUPTED;
    standin_loader(*library, image, &result);
    if (result != INTERRUPTED) return result;
    **library = (Library){0};
    result = INVALID_IMAGE;
    standin_loader(*library, image, &result);
    raise(SIGINT);
    return result;
}

EXPORT Result cuLibraryLoadData(Library **library, const void *image, int *jit_options, void **jit_values,
                                u32 jit_count, int *options, void **values, u32 count) {
    { INITIALISED; }
    return jit_count || count ? unimplemented("options of cuLibraryLoadData") : load(library, image);
}

EXPORT Result cuModuleLoadDataEx(Library **module, const void *image, u32 count, int *options, void **values) {
    { IN_CONTEXT; }
    if (count) return unimplemented("options of cuModuleLoadDataEx");
    TRY(load(module, image));
    (*module)->context_id = current_device()->context_id;
    return SUCCESS;
}

EXPORT Result cuModuleLoadData(Library **module, const void *image) {
    return cuModuleLoadDataEx(module, image, 0, NULL, NULL);
}

static Result check_library(const Library *library) {
    if (library && !library->unloaded && (!library->context_id || context_exists(library->context_id))) return SUCCESS;
    return refuse(INVALID_HANDLE, "the module has been unloaded, or its context destroyed");
}

/* Whether a kernel or function exists, and can run on `device` if one is given. */
Result check_kernel(const Kernel *kernel, const Device *device) {
    TRY(check_library(kernel ? kernel->library : NULL));
    u64 id = kernel->context_id;
    if (!id || (device ? id == device->context_id : context_exists(id))) return SUCCESS;
    return refuse(INVALID_HANDLE, "the function belongs to %s context", context_exists(id) ? "another" : "a destroyed");
}

static Kernel *function_on(const Kernel *kernel, const Device *device) {
    Kernel *function = kernel->on[device->ordinal].function;
    return function && function->context_id == device->context_id ? function : NULL;
}

/* A function's own limit, once it is set, overrides its kernel's. */
u32 max_dynamic_shared(const Kernel *kernel, const Device *device) {
    if (kernel->kernel) kernel = kernel->kernel;
    const Kernel *function = function_on(kernel, device);
    int own = function ? function->on[device->ordinal].max_dynamic_shared : -1;
    return own < 0 ? kernel->on[device->ordinal].max_dynamic_shared : own;
}

/* The memory is kept: queued launches and the launch log still point at the kernels. */
EXPORT Result cuLibraryUnload(Library *library) {
    INITIALISED;
    TRY(check_library(library));
    library->unloaded = true;
    return SUCCESS;
}

EXPORT Result cuLibraryGetKernel(Kernel **kernel, Library *library, const char *name) {
    INITIALISED;
    TRY(check_library(library));
    for (size_t i = 0; i < library->kernels.count; i++)
        if (!strcmp(library->kernels.items[i]->program.name, name)) {
            *kernel = library->kernels.items[i];
            return SUCCESS;
        }
    return NOT_FOUND;
}

EXPORT Result cuLibraryGetGlobal(u64 *address, size_t *size, Library *library, const char *name) {
    INITIALISED;
    TRY(check_library(library));
    for (size_t i = 0; i < library->variables.count; i++) {
        const Variable *variable = &library->variables.items[i];
        if (strcmp(variable->name, name)) continue;
        if (address) *address = variable->address;
        if (size) *size = variable->size;
        return SUCCESS;
    }
    return NOT_FOUND;
}

EXPORT Result cuModuleUnload(Library *module) { LOCKED; return cuLibraryUnload(module); }
EXPORT Result cuLibraryGetModule(Library **module, Library *library) { IN_CONTEXT; *module = library; return SUCCESS; }
EXPORT Result cuKernelGetName(const char **name, Kernel *kernel) { LOCKED; *name = kernel->program.name; return SUCCESS; }
EXPORT Result cuFuncGetName(const char **name, Kernel *kernel) { LOCKED; return cuKernelGetName(name, kernel); }

EXPORT Result cuKernelGetFunction(Kernel **function, Kernel *kernel) {
    IN_CONTEXT;
    const Device *device = current_device();
    TRY(check_kernel(kernel, device));
    if (kernel->kernel) return refuse(INVALID_HANDLE, "this is a function, not a kernel");
    if ((*function = function_on(kernel, device))) return SUCCESS;
    *function = kernel->on[device->ordinal].function = malloc(sizeof *kernel);
    **function = (Kernel){kernel->program, kernel->library, device->context_id, kernel};
    (*function)->on[device->ordinal].max_dynamic_shared = (*function)->on[device->ordinal].carveout = -1;
    return SUCCESS;
}

EXPORT Result cuModuleGetFunction(Kernel **function, Library *module, const char *name) {
    IN_CONTEXT;
    Kernel *kernel;
    TRY(cuLibraryGetKernel(&kernel, module, name));
    if (module->context_id && module->context_id != current_device()->context_id)
        return refuse(INVALID_HANDLE, "the module belongs to another context");
    return cuKernelGetFunction(function, kernel);
}

EXPORT Result cuModuleGetGlobal_v2(u64 *address, size_t *size, Library *module, const char *name) {
    LOCKED;
    return cuLibraryGetGlobal(address, size, module, name);
}

EXPORT Result cuKernelGetParamInfo(Kernel *kernel, size_t index, size_t *offset, size_t *size) {
    LOCKED;
    if (index >= kernel->program.parameter_count) return INVALID_VALUE;
    *offset = kernel->program.parameters[index].start;
    if (size) *size = kernel->program.parameters[index].size;
    return SUCCESS;
}

/* Registers go to warps in units of 256, from four files of 16,384. */
static u32 warps_by_registers(const Kernel *kernel) {
    return 4 * (16384 / ROUND_UP(32 * MAX(kernel->program.registers, 1), 256));
}

u32 max_block_threads(const Kernel *kernel) {
    return MIN(kernel->program.max_threads, 32 * warps_by_registers(kernel));
}

enum { MAX_DYNAMIC_SHARED_SIZE_BYTES = 8, PREFERRED_SHARED_MEMORY_CARVEOUT = 9 };

EXPORT Result cuKernelGetAttribute(int *value, int attribute, Kernel *kernel, int ordinal) {
    INITIALISED;
    if (!device_at(ordinal)) return INVALID_DEVICE;
    TRY(check_kernel(kernel, NULL));
    const Program *program = &kernel->program;
#define ANSWER(name, code, answer) case code: *value = (answer); return SUCCESS
    switch (attribute) {
        ANSWER(MAX_THREADS_PER_BLOCK, 0, max_block_threads(kernel));
        ANSWER(SHARED_SIZE_BYTES, 1, program->static_shared_bytes);
        ANSWER(CONST_SIZE_BYTES, 2, program->constant_bytes);
        ANSWER(LOCAL_SIZE_BYTES, 3, program->stack_bytes);
        ANSWER(NUM_REGS, 4, program->registers);
        ANSWER(PTX_VERSION, 5, program->arch);
        ANSWER(BINARY_VERSION, 6, program->arch);
        ANSWER(, MAX_DYNAMIC_SHARED_SIZE_BYTES, max_dynamic_shared(kernel, device_at(ordinal)));
        ANSWER(, PREFERRED_SHARED_MEMORY_CARVEOUT, kernel->on[ordinal].carveout);
    }
    return unimplemented("reading kernel attribute %d", attribute);
}

EXPORT Result cuKernelSetAttribute(int attribute, int value, Kernel *kernel, int ordinal) {
    INITIALISED;
    Device *device = device_at(ordinal);
    if (!device) return INVALID_DEVICE;
    TRY(check_kernel(kernel, device));
    if (attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES) {
        int limit = device->profile->shared_optin - kernel->program.static_shared_bytes;
        if (value < 0 || value > limit)
            return refuse(INVALID_VALUE, "%d bytes of dynamic shared memory; the device has room for %d", value, limit);
        kernel->on[ordinal].max_dynamic_shared = value;
    } else if (attribute == PREFERRED_SHARED_MEMORY_CARVEOUT) {
        if (value < -1 || value > 100) return INVALID_VALUE;
        kernel->on[ordinal].carveout = value;
    } else {
        return unimplemented("setting kernel attribute %d", attribute);
    }
    return SUCCESS;
}

EXPORT Result cuFuncGetAttribute(int *value, int attribute, Kernel *kernel) {
    IN_CONTEXT;
    return cuKernelGetAttribute(value, attribute, kernel, current_device()->ordinal);
}

EXPORT Result cuFuncSetAttribute(Kernel *kernel, int attribute, int value) {
    IN_CONTEXT;
    return cuKernelSetAttribute(attribute, value, kernel, current_device()->ordinal);
}

/* A preference, which hardware too is free to disregard. */
EXPORT Result cuFuncSetCacheConfig(Kernel *kernel, u32 preference) { LOCKED; return preference > 3 ? INVALID_VALUE : SUCCESS; }
EXPORT Result cuKernelSetCacheConfig(Kernel *kernel, u32 preference, int ordinal) { LOCKED; return cuFuncSetCacheConfig(kernel, preference); }

EXPORT Result cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, Kernel *kernel, int threads, size_t dynamic) {
    IN_CONTEXT;
    TRY(check_kernel(kernel, current_device()));
    if (threads <= 0) return INVALID_VALUE;
    const Device *device = current_device();
    const Profile *p = device->profile;
    size_t reserved = p->shared_per_sm - p->shared_optin;
    size_t shared = ROUND_UP(kernel->program.static_shared_bytes + dynamic + reserved, 128);
    int warps = MIN(warps_by_registers(kernel), p->threads_per_sm / 32u);
    *blocks = MIN(p->blocks_per_sm, warps / ((threads + 31) / 32));
    if (shared) *blocks = MIN(*blocks, (int)(p->shared_per_sm / shared));
    if ((u32)threads > max_block_threads(kernel) || dynamic > max_dynamic_shared(kernel, device))
        *blocks = 0;
    return SUCCESS;
}

EXPORT Result cuOccupancyMaxPotentialBlockSize(int *grid, int *block, Kernel *kernel, size_t (*shared_for)(int),
                                               size_t dynamic, int limit) {
    TRY(require_context());
    int most = 0, largest = max_block_threads(kernel);
    *grid = *block = 0;
    for (int threads = limit ? MIN(limit, largest) : largest; threads > 0; threads = (threads - 1) / 32 * 32) {
        int blocks;
        TRY(cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_for ? shared_for(threads) : dynamic));
        if (blocks * threads <= most) continue;
        most = blocks * threads;
        *block = threads;
        *grid = blocks * current_device()->profile->multiprocessors;
    }
    return SUCCESS;
}
