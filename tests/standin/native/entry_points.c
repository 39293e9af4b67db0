/* cuGetProcAddress. Clients ask for hundreds of names and call few, so each name that is not
 * implemented gets a stub of its own, which reports that name if it is ever called. */
#include "standin.h"
#include <dlfcn.h>

#define STUBS 1000
static char *stub_names[STUBS];

static __attribute__((noinline)) Result stub_called(int index) {
    return unimplemented("driver entry point %s", stub_names[index]);
}

#define TEN(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7) X(n##8) X(n##9)
#define HUNDRED(X, n) TEN(X, n##0) TEN(X, n##1) TEN(X, n##2) TEN(X, n##3) TEN(X, n##4) \
                      TEN(X, n##5) TEN(X, n##6) TEN(X, n##7) TEN(X, n##8) TEN(X, n##9)
#define THOUSAND(X) HUNDRED(X, 10) HUNDRED(X, 11) HUNDRED(X, 12) HUNDRED(X, 13) HUNDRED(X, 14) \
                    HUNDRED(X, 15) HUNDRED(X, 16) HUNDRED(X, 17) HUNDRED(X, 18) HUNDRED(X, 19)
#define DEFINE_STUB(n) static Result stub_##n(void) { return stub_called(n - 1000); }
#define LIST_STUB(n) stub_##n,
THOUSAND(DEFINE_STUB)
static Result (*const stubs[STUBS])(void) = {THOUSAND(LIST_STUB)};

static void *stub_for(const char *name) {
    for (int i = 0; i < STUBS; i++) {
        if (!stub_names[i]) stub_names[i] = strdup(name);
        if (!strcmp(stub_names[i], name)) return stubs[i];
    }
    return NULL;
}

/* A client may ask for the functions in which stream 0 is the per-thread stream. Each is a wrapper
 * that passes on as many integers as any of them takes. */
#define ARGUMENTS u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g, u64 h, u64 i, u64 j, u64 k
typedef Result Function(ARGUMENTS);
static Function *wrapped[100];

#define DEFINE_WRAPPER(n)                                                  \
    static Result wrapper_##n(ARGUMENTS) {                                 \
        zero_is_per_thread = true;                                         \
        Result result = wrapped[n - 100](a, b, c, d, e, f, g, h, i, j, k); \
        zero_is_per_thread = false;                                        \
        return result;                                                     \
    }
#define LIST_WRAPPER(n) wrapper_##n,
HUNDRED(DEFINE_WRAPPER, 1)
static Function *const wrappers[] = {HUNDRED(LIST_WRAPPER, 1)};

static void *per_thread_form(const char *name, Function *function) {
    static const char *const words[] = {"Stream", "Launch", "Memcpy", "Memset", "EventRecord", "Async"};
    for (size_t word = 0; word < COUNT(words); word++)
        for (size_t i = 0; i < COUNT(wrapped) && strstr(name, words[word]); i++) {
            if (!wrapped[i]) wrapped[i] = function;
            if (wrapped[i] == function) return wrappers[i];
        }
    return function;
}

/* Names whose arguments changed while the older form stayed in use. Newest first. */
static const struct { const char *name; int since; const char *suffix; } revisions[] = {
    {"cuCtxGetDevice", 13000, "_v2"},         {"cuCtxGetDevice", 0, ""},
    {"cuCtxSynchronize", 13000, "_v2"},       {"cuCtxSynchronize", 0, ""},
    {"cuStreamGetCtx", 12050, "_v2"},         {"cuStreamGetCtx", 0, ""},
    {"cuStreamGetCaptureInfo", 12030, "_v3"}, {"cuStreamGetCaptureInfo", 0, "_v2"},
};

static void *own_symbol(const char *name, const char *suffix) {
    static void *self;
    Dl_info info;
    if (!self && dladdr((void *)own_symbol, &info)) self = dlopen(info.dli_fname, RTLD_NOW);
    char symbol[128];
    snprintf(symbol, sizeof symbol, "%s%s", name, suffix);
    return dlsym(self, symbol);
}

static void *implementation(const char *name, int version) {
    for (size_t i = 0; i < COUNT(revisions); i++)
        if (!strcmp(revisions[i].name, name) && version >= revisions[i].since)
            return own_symbol(name, revisions[i].suffix);
    void *second = own_symbol(name, "_v2");
    return second ? second : own_symbol(name, "");
}

EXPORT Result cuGetProcAddress_v2(const char *name, void **function, int version, u64 flags,
                                  int *status) {
    *function = implementation(name, version);
    LOCKED;
    enum { PER_THREAD_DEFAULT_STREAM = 2 };
    if (!*function) *function = stub_for(name);
    else if (flags & PER_THREAD_DEFAULT_STREAM) *function = per_thread_form(name, *function);
    if (status) *status = !*function;
    return SUCCESS;
}
