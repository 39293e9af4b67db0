/* Special registers, sleeping, traps and printf. */
#include "machine.h"

OP(nothing) {}
OP(thread_index) { write_masked(ARG(u32, 0), w->tid[in->mode], 4, mask); }

#define SPECIAL(name, T, expression) LANEWISE4(name, T, T, T, T, T, expression)
SPECIAL(block_size, u32, block.launch->block[mode])
SPECIAL(block_index, u32, block.index[mode])
SPECIAL(grid_size, u32, block.launch->grid[mode])
SPECIAL(lane_index, u32, lane)
SPECIAL(warp_index, u32, w->index)
SPECIAL(dynamic_shared_size, u32, block.launch->dynamic_shared)
/* `mode` has a bit for each of: lower lanes, this lane, higher lanes. */
SPECIAL(lane_mask, u32, (mode & 1 ? (1u << lane) - 1 : 0) | (mode >> 1 & 1) << lane | (mode & 4 ? ~1u << lane : 0))

static f64 warp_time_ns(const Warp *w) { return block.start_ns + w->issued + w->slept_ns; }
SPECIAL(nanoseconds, u64, warp_time_ns(w))
SPECIAL(cycles, u64, warp_time_ns(w) * block.device->profile->clock_khz / 1e6)

OP(sleep) {
    u32 longest = 0;
    EACH(lane, mask) longest = MAX(longest, ARG(u32, 0)[lane]);
    w->slept_ns += longest;
    w->polls++;
}

OP(trap) { fault(LAUNCH_FAILED, w, in, __builtin_ctz(mask), "trap"); }

static const char *string_at(Warp *w, const Instruction *in, int lane, u64 address) {
    for (u64 at = address; *locate_lane(w, in, lane, GENERIC, at, 1, LOAD); at++) {}
    return locate_lane(w, in, lane, GENERIC, address, 1, LOAD);
}

OP(assertion_failed) {
    int lane = __builtin_ctz(mask);
    fault(ASSERT, w, in, lane, "assertion failed: %s", string_at(w, in, lane, ARG(u64, 0)[lane]));
}

/* Returns the number of values printed, as the device's printf does. */
static int print_lane(Warp *w, const Instruction *in, int lane, const char *format, u64 values) {
    int printed = 0;
    while (*format) {
        if (*format != '%' || *++format == '%') {
            putchar(*format++);
            continue;
        }
        int length = strspn(format, "-+ #0123456789.hl");
        char kind = format[length], specifier[32];
        if (!kind || !strchr("cdiouxXpeEfFgGaAs", kind) || length > 24) {
            unimplemented("printf conversion %%%.*s", length + 1, format);
            fault(NOT_SUPPORTED, w, in, lane, "printf conversion %%%.*s", length + 1, format);
        }
        snprintf(specifier, sizeof specifier, "%%%.*s", length + 1, format);
        format += length + 1;
        u32 bytes = strchr("cdiouxX", kind) && !strchr(specifier, 'l') ? 4 : 8;
        values = ROUND_UP(values, bytes);
        const char *value = locate_lane(w, in, lane, GENERIC, values, bytes, LOAD);
        values += bytes;
        if (kind == 's') printf(specifier, string_at(w, in, lane, *(u64 *)value));
        else if (strchr("eEfFgGaA", kind)) printf(specifier, *(f64 *)value);
        else if (bytes == 8) printf(specifier, *(u64 *)value);
        else printf(specifier, *(u32 *)value);
        printed++;
    }
    return printed;
}

OP(print) {
    EACH_IN_ORDER(lane, mask)
        ARG(u32, 0)[lane] = print_lane(w, in, lane, string_at(w, in, lane, ARG(u64, 1)[lane]), ARG(u64, 2)[lane]);
    fflush(stdout);
}
