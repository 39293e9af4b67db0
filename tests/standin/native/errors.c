/* Error names, the sticky fault, and the messages that explain both. */
#include "standin.h"
#include <stdarg.h>

static Result fault;
static char fault_message[2048], refusal[1024], gaps[4096];

Result refuse(Result error, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(refusal, sizeof refusal, format, values);
    va_end(values);
    return error;
}

/* A caller may swallow the error code, so the gap is also printed and kept for the test run. */
Result unimplemented(const char *format, ...) {
    LOCKED;
    char what[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(what, sizeof what, format, values);
    va_end(values);
    fprintf(stderr, "stand-in GPU: not implemented: %s\n", what);
    size_t used = strlen(gaps);
    snprintf(gaps + used, sizeof gaps - used, "%s\n", what);
    return refuse(NOT_SUPPORTED, "not implemented: %s", what);
}

void set_fault(Result error, const char *message) {
    fault = error;
    snprintf(fault_message, sizeof fault_message, "%s", message);
    fprintf(stderr, "stand-in GPU: fault: %s\n", message);
}

Result sticky_error(void) { return fault; }

EXPORT Result cuGetErrorName(Result error, const char **name) {
#define NAME(error_name, code) case code: *name = "CUDA_ERROR_" #error_name; return SUCCESS;
    switch (error) {
        ERRORS(NAME)
        case SUCCESS: *name = "CUDA_SUCCESS"; return SUCCESS;
    }
    *name = NULL;
    return INVALID_VALUE;
}

EXPORT Result cuGetErrorString(Result error, const char **text) {
    if (!error || error != fault) return cuGetErrorName(error, text);
    *text = fault_message;
    return SUCCESS;
}

EXPORT const char *standin_refusal(void) { return refusal; }

EXPORT Result standin_take_fault(char *message, size_t size) {
    LOCKED;
    standin_run_everything();
    Result error = fault;
    snprintf(message, size, "%s", fault_message);
    fault = SUCCESS;
    return error;
}

EXPORT void standin_take_gaps(char *lines, size_t size) {
    LOCKED;
    snprintf(lines, size, "%s", gaps);
    gaps[0] = 0;
}

EXPORT void standin_report_gap(const char *what) { unimplemented("%s", what); }
