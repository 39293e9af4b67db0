/* Finds missing waits: two tasks touch one byte of global memory, at least one of them writes, and
 * neither follows the other. Atomics may meet each other. Allocating and freeing count as writing.
 *
 * A task's bytes are noted only while something is queued that does not follow it, or has run that
 * it does not follow. Work on one stream therefore costs nothing. */
#include "standin.h"

#define MOST_REMEMBERED 256

/* A bit for each byte of an allocation, for each Direction. Words outside low..high are zero. */
typedef struct { u64 base, bytes, low, high, *bits[3]; } Touched;

typedef struct {
    Place place;
    u64 ran_after; /* the number of the last task that was submitted before this one ran */
    const char *name;
    LIST(Touched) touched;
} Footprint;

static LIST(Footprint) remembered;
static Footprint current;
bool noting;

bool hazards_are_full(void) { return remembered.count >= MOST_REMEMBERED; }

static bool is_unordered(const Footprint *earlier, const Task *task) {
    return earlier->ran_after >= task->place.number && earlier->place.stream != task->place.stream
           && !follows(&task->order, earlier->place);
}

void hazards_begin(const Task *task, bool watched) {
    noting = watched;
    for (size_t i = 0; i < remembered.count; i++) noting |= is_unordered(&remembered.items[i], task);
    noting &= task->options.races && task->work.kind != RECORD;
    current = (Footprint){task->place, .name = work_name(&task->work)};
}

static Touched *touched(u64 address) {
    for (Touched *t = current.touched.items; t < current.touched.items + current.touched.count; t++)
        if (address - t->base < t->bytes) return t;
    const Allocation *allocation = mapped_at(address);
    if (!allocation) return NULL;
    Touched *added = APPEND(current.touched);
    *added = (Touched){allocation->base, allocation->mapped, UINT64_MAX};
    return added;
}

void note_bytes(u64 address, u64 bytes, Direction direction) {
    Touched *t = bytes ? touched(address) : NULL;
    if (!t) return;
    if (!t->bits[direction]) t->bits[direction] = calloc(t->bytes / 64 + 1, 8);
    u64 first = address - t->base, last = MIN(first + bytes, t->bytes) - 1;
    t->low = MIN(t->low, first / 64), t->high = MAX(t->high, last / 64);
    for (u64 word = first / 64; word <= last / 64; word++)
        t->bits[direction][word] |= (word == first / 64 ? ~0ull << first % 64 : ~0ull)
                                    & (word == last / 64 ? ~0ull >> (63 - last % 64) : ~0ull);
}

static void compare(const Footprint *earlier, const Touched *theirs, const Touched *ours) {
    static const char *const verbs[] = {"reads", "writes", "updates"};
    for (Direction a = LOAD; a <= ATOMIC; a++)
        for (Direction b = LOAD; b <= ATOMIC; b++) {
            if ((a == b && a != STORE) || !theirs->bits[a] || !ours->bits[b]) continue;
            for (u64 word = MAX(theirs->low, ours->low); word <= MIN(theirs->high, ours->high); word++) {
                u64 both = theirs->bits[a][word] & ours->bits[b][word];
                if (!both) continue;
                char message[2048];
                snprintf(message, sizeof message,
                         "global-memory race at offset %lu of an allocation of %lu bytes, with no wait between the streams:\n"
                         "  on %s, %.800s %s it\n  on %s, %.800s %s it",
                         64 * word + __builtin_ctzl(both), ours->bytes, earlier->place.stream->name, earlier->name,
                         verbs[a], current.place.stream->name, current.name, verbs[b]);
                return set_fault(LAUNCH_FAILED, message);
            }
        }
}

static void forget(Footprint *footprint) {
    for (size_t i = 0; i < footprint->touched.count; i++)
        for (Direction d = LOAD; d <= ATOMIC; d++) free(footprint->touched.items[i].bits[d]);
    free(footprint->touched.items);
}

/* `oldest` is the number of the oldest task that has yet to run. */
void hazards_end(const Task *task, bool watched, u64 last_number, u64 oldest) {
    noting = false;
    for (size_t i = remembered.count; i--;) {
        Footprint *earlier = &remembered.items[i];
        for (size_t j = 0; j < earlier->touched.count && is_unordered(earlier, task); j++)
            for (size_t k = 0; k < current.touched.count && !sticky_error(); k++)
                if (earlier->touched.items[j].base == current.touched.items[k].base)
                    compare(earlier, &earlier->touched.items[j], &current.touched.items[k]);
        if (earlier->ran_after < oldest) forget(earlier), REMOVE(remembered, i);
    }
    current.ran_after = last_number;
    if (watched && current.touched.count) *APPEND(remembered) = current;
    else forget(&current);
}
