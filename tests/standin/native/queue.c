/* The queues of streams, and the clocks.
 *
 * Work runs only when the host waits for it, or for something that follows it. So whatever is
 * submitted after a task has run follows that task, and an Order need name only unfinished ones.
 *
 * A device does one task at a time and has its own clock. A task starts at the later of that clock
 * and the host's at its submission. The host's advances by the cost of a launch and by waiting. */
#include "standin.h"

#define SHORTEST_TASK_NS 1000
#define QUEUE_DEPTH 1024 /* a real driver too makes the host wait when its queue is full */

static f64 host_ns;
static u64 last_number;
static LIST(Stream *) busy; /* the streams that have tasks */

void charge_host_launch(void) { host_ns += standin_options.host_launch_us * 1000; }

bool has_run(Place place) { return !place.stream || place.stream->done >= place.number; }

bool follows(const Order *order, Place place) {
    for (size_t i = 0; i < order->count; i++)
        if (order->items[i].stream == place.stream) return order->items[i].number >= place.number;
    return false;
}

static void add_place(Order *order, Place place) {
    for (size_t i = order->count; i--;) {
        if (order->items[i].stream == place.stream) place.number = MAX(place.number, order->items[i].number);
        if (order->items[i].stream == place.stream || has_run(order->items[i])) REMOVE(*order, i);
    }
    if (!has_run(place)) *APPEND(*order) = place;
}

void add_order(Order *order, const Order *earlier) {
    for (size_t i = 0; order != earlier && i < earlier->count; i++) add_place(order, earlier->items[i]);
}

void copy_order(Order *order, const Order *from) {
    order->count = 0;
    add_order(order, from);
}

/* The legacy stream and the blocking streams of its device wait for each other. */
void add_implicit_order(Stream *stream) {
    if (stream->flags & STREAM_NON_BLOCKING) return;
    for (size_t i = 0; i < busy.count; i++) {
        const Stream *other = busy.items[i];
        if (other->device == stream->device && !(other->flags & STREAM_NON_BLOCKING) && other->legacy != stream->legacy)
            add_order(&stream->order, &other->order);
    }
}

static void run_first_task(Stream *stream);

static void run_to(Place place) {
    while (!has_run(place)) run_first_task(place.stream);
}

static void run_first_task(Stream *stream) {
    Task *task = stream->first;
    f64 start = task->submitted_ns;
    for (size_t i = 0; i < task->order.count; i++) {
        Place earlier = task->order.items[i];
        run_to(earlier);
        start = MAX(start, earlier.stream->done_ns);
    }
    if (!(stream->first = task->next))
        for (size_t i = busy.count; i--;)
            if (busy.items[i] == stream) REMOVE(busy, i);
    stream->waiting--;
    stream->done = task->place.number;

    /* If a stream's first task follows this one, all of its tasks do. */
    bool watched = false;
    for (size_t i = 0; i < busy.count; i++)
        watched |= busy.items[i] != stream && !follows(&busy.items[i]->first->order, task->place);
    Device *device = stream->device;
    start = MAX(start, device->clock_ns);
    hazards_begin(task, watched);
    stream->done_ns = device->clock_ns = start + perform(task, start);
    if (!(stream->flags & STREAM_NON_BLOCKING)) device->blocking_done_ns = stream->done_ns;
    u64 oldest = UINT64_MAX;
    for (size_t i = 0; i < busy.count; i++) oldest = MIN(oldest, busy.items[i]->first->place.number);
    hazards_end(task, watched, last_number, oldest);

    free(task->order.items), free(task->work.launch.parameters), free(task->staged), free(task);
}

/* The stream that was given work last goes first: the order least like that of submission. */
static void run_everything(const Device *device) {
    for (;;) {
        Stream *latest = NULL;
        for (size_t i = 0; i < busy.count; i++) {
            Stream *each = busy.items[i];
            if ((!device || each->device == device) && (!latest || each->last->place.number > latest->last->place.number))
                latest = each;
        }
        if (!latest) return;
        run_to(latest->last->place);
    }
}

/* For the tests' own reports. It takes none of the host's time. */
EXPORT void standin_run_everything(void) {
    LOCKED;
    if (!require_init()) run_everything(NULL);
}

void enqueue(Stream *stream, const Work *work, char *staged) {
    if (hazards_are_full()) run_everything(NULL);
    if (stream->waiting == QUEUE_DEPTH) run_first_task(stream);
    add_implicit_order(stream);
    Task *task = malloc(sizeof *task);
    *task = (Task){*work, {stream, ++last_number}, .staged = staged, .submitted_ns = host_ns,
                   .options = standin_options, .counted = logging};
    if (work->kind == KERNEL) task->work.launch.parameters = copied_parameters(&work->launch);
    add_order(&task->order, &stream->order);
    add_place(&stream->order, task->place);
    if (work->kind <= FILL) stream->earliest_ns = host_ns + SHORTEST_TASK_NS;
    if (stream->first) stream->last->next = task;
    else stream->first = task, *APPEND(busy) = stream;
    stream->last = task;
    stream->waiting++;
    if (work->kind == RECORD) work->event->place = task->place;
}

static Result waited(Device *device, f64 until_ns) {
    host_ns = MAX(host_ns, until_ns);
    trim_pools(device, false);
    return sticky_error();
}

Result wait_for_device(Device *device) {
    run_everything(device);
    return waited(device, device->clock_ns);
}

/* When what a stream has been given ends. The legacy stream stands for the blocking ones too. */
static f64 finish(Stream *stream) {
    if (stream->legacy) add_implicit_order(stream);
    f64 end = stream->legacy ? MAX(stream->done_ns, stream->device->blocking_done_ns) : stream->done_ns;
    for (size_t i = 0; i < stream->order.count; i++) {
        Place place = stream->order.items[i];
        if (has_run(place)) continue;
        run_to(place);
        end = MAX(end, place.stream->done_ns);
    }
    return MAX(end, stream->done_ns);
}

void record(Event *event, Stream *stream) {
    enqueue(stream, &(Work){RECORD, .event = event}, NULL);
    copy_order(&event->order, &stream->order);
}

/* A task that does nothing, so that what follows the stream follows all that it has waited for. */
void mark(Stream *stream) {
    static Event unread;
    record(&unread, stream);
}

Result wait_for_stream(Stream *stream) { return waited(stream->device, finish(stream)); }

Result wait_for_event(Event *event) {
    run_to(event->place);
    return waited(event->device, event->time_ns);
}

/* Asking takes time too, so that a polling loop ends. */
static Result poll(f64 done_ns) {
    TRY(sticky_error());
    if (done_ns <= host_ns) return SUCCESS;
    host_ns += MAX(1000, (done_ns - host_ns) / 16);
    return NOT_READY;
}

/* Work that cannot have ended yet need not run for a query to be answered. */
static Result poll_without_running(const Order *order) {
    for (size_t i = 0; i < order->count; i++)
        if (!has_run(order->items[i])) TRY(poll(order->items[i].stream->earliest_ns));
    return SUCCESS;
}

Result poll_stream(Stream *stream) {
    if (stream->legacy) add_implicit_order(stream);
    TRY(poll_without_running(&stream->order));
    return poll(finish(stream));
}

Result poll_event(Event *event) {
    TRY(poll_without_running(&event->order));
    run_to(event->place);
    return poll(event->time_ns);
}
