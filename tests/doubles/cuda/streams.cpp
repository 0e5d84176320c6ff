// Streams and events: the queues, what runs when, and the host's waits.
#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>

#include <condition_variable>
#include <thread>

#include "device.hpp"

#pragma GCC visibility push(default)
extern "C" {  // tests read and write these
long standin_events_created, standin_events_recorded, standin_stream_waits;
long standin_queue_length = 1024;
}
#pragma GCC visibility pop

static auto &changed = *new std::condition_variable;
static auto &used_streams = *new std::set<Stream *>;
static auto &busy_streams = *new std::set<Stream *>;
// What the host knows to be done. We cannot see how its threads wait for each other, so they share it.
static auto &host = *new Clock;
static Stream *const default_streams = new Stream[MAX_DEVICES];
static long epoch = 1;  // what a test stalled in an earlier epoch has completed
static int python_kernels;

Stream *new_stream(int device) {
    Stream *stream = new Stream;
    return stream->device = device, stream;
}

bool is_legacy(Stream *stream) { return stream == &default_streams[stream->device]; }

Stream *resolve(void *handle) {
    static thread_local Stream *per_thread[MAX_DEVICES];
    int device = current_device();
    if ((uintptr_t)handle < 2) return default_streams[device].device = device, default_streams + device;
    if ((uintptr_t)handle == 2) {
        if (!per_thread[device]) (per_thread[device] = new_stream(device))->is_blocking = true;
        return per_thread[device];
    }
    if (((Stream *)handle)->destroyed) fail_the_test("a stream was used after it was destroyed");
    return (Stream *)handle;
}

void join(Clock &clock, const Clock &other) {
    for (auto [stream, tick] : other) clock[stream] = std::max(clock[stream], tick);
}

static bool has_passed(const Clock &clock) {
    for (auto [stream, tick] : clock)
        if (stream->done < tick) return false;
    return true;
}

// ---- Running ----

static void advance();

static void retire(Stream *stream) {
    stream->queue.pop_front(), stream->done++;
    if (stream->queue.empty()) busy_streams.erase(stream);
    changed.notify_all();
}

static void run_on_a_thread(Stream *stream, Work *work) {
    stream->is_running = true, python_kernels += work->is_python;
    sigset_t all, before;  // signals belong to the program's own threads
    sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread([=] {
        work->run();
        Locked lock;
        stream->is_running = false, python_kernels -= work->is_python;
        retire(stream), advance();
    }).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    changed.notify_all();
}

static bool retire_one() {
    for (Stream *stream : busy_streams) {
        Entry &next = stream->queue.front();
        if (stream->is_running || next.stalled_in == epoch || !has_passed(next.after)) continue;
        if (next.work && next.work->run && !next.work->is_brief) {
            run_on_a_thread(stream, next.work.get());
            continue;
        }
        if (next.work && next.work->run) next.work->run();
        return retire(stream), true;
    }
    return false;
}

static void advance() { while (retire_one()) {} }

// A caller that holds the GIL keeps it, as in CUDA, except while one of our kernels needs it.
static void block_until(Locked &lock, const std::function<bool()> &is_over) {
    static auto holds_gil = (int (*)())dlsym(RTLD_DEFAULT, "PyGILState_Check");
    static auto release_gil = (void *(*)())dlsym(RTLD_DEFAULT, "PyEval_SaveThread");
    static auto take_gil = (void (*)(void *))dlsym(RTLD_DEFAULT, "PyEval_RestoreThread");
    while (!is_over()) {
        if (python_kernels && holds_gil()) {
            void *state = release_gil();
            changed.wait(lock), lock.unlock();
            take_gil(state), lock.lock();
        } else {
            changed.wait(lock);
        }
    }
}

// ---- Queueing ----

static Clock clock_of_next(Stream *stream) {
    Clock clock = stream->clock;
    if (stream->is_blocking) join(clock, default_streams[stream->device].clock);
    if (is_legacy(stream))
        for (Stream *other : used_streams)
            if (other->is_blocking && other->device == stream->device) join(clock, other->clock);
    return join(clock, host), clock;
}

void enqueue(Stream *stream, std::shared_ptr<Work> work, long stalled_in) {
    stream->clock = clock_of_next(stream);
    if (work && work->chain) join(stream->clock, work->chain->clock);
    stream->queue.push_back({stream->clock, work, stalled_in});
    stream->clock[stream] = ++stream->issued;
    if (work) stream->latest_work = stream->issued, check_uses(stream, *work);
    if (work && work->chain) work->chain->clock = stream->clock;
    used_streams.insert(stream), busy_streams.insert(stream);
    advance();
}

void wait_for_room(Locked &lock, Stream *stream) {
    block_until(lock, [=] { return (long)stream->queue.size() < standin_queue_length; });
}

int submit(Locked &lock, Stream *stream, std::shared_ptr<Work> work) {
    if (int error = refuse_if_implicit(stream)) return error;
    if (stream->capture) return capture(stream, work), OK;
    return wait_for_room(lock, stream), enqueue(stream, work), OK;
}

API int standin_launch(void *stream, const Launch *given) {
    auto work = std::make_shared<Work>();
    work->name = given->name, work->chain = (Event *)given->chain;
    work->spans.assign(given->spans, given->spans + given->span_count);
    work->is_python = given->is_python;
    if (given->run) work->run = std::bind(given->run, given->context);
    if (given->release) work->release = std::bind(given->release, given->context);
    Locked lock;
    return submit(lock, resolve(stream), std::move(work));
}

// Whether work that came now could start at once.
API int standin_is_idle(void *stream) {
    Locked lock;
    return !resolve(stream)->capture && has_passed(clock_of_next(resolve(stream)));
}

// Waits for the stream, but the host learns nothing from that, so it hides no race.
API void standin_catch_up(void *stream) {
    Locked lock;
    Clock clock = clock_of_next(resolve(stream));
    block_until(lock, [&] { return has_passed(clock); });
}

// Holds the stream up until `standin_complete_all`.
API void standin_stall(void *stream) {
    Locked lock;
    if (!resolve(stream)->capture) enqueue(resolve(stream), nullptr, epoch);
}

API void standin_complete_all() {
    Locked lock;
    epoch++, advance();
}

// ---- The host's waits and queries ----

void check_free(const void *start, size_t size) {
    static Stream *of_the_host = new_stream(0);
    Work work;
    work.name = "freeing", work.spans = {{start, size, true}};
    of_the_host->clock = host;
    check_uses(of_the_host, work), forget_uses(start, size);
}

static int await(Locked &lock, Clock clock) {
    block_until(lock, [&] { return has_passed(clock); });
    return join(host, clock), OK;
}

// A GPU may be any amount behind the host. So that a program cannot owe its order to a lucky query,
// new work is never finished the first time that it is asked about.
static int query(const Clock &clock, bool was_asked) {
    for (auto [stream, tick] : clock)
        if (!was_asked && host[stream] < std::min(tick, stream->latest_work)) return NOT_READY;
    return has_passed(clock) ? (join(host, clock), OK) : NOT_READY;
}

int synchronize_stream(Locked &lock, Stream *stream) {
    if (stream->capture) return invalidate(*stream->capture, NOT_IN_CAPTURE);
    if (int error = refuse_if_implicit(stream)) return error;
    return await(lock, clock_of_next(stream));
}

void synchronize_device(Locked &lock, int device) {
    Clock clock;
    for (Stream *stream : used_streams)
        if (stream->device == device) join(clock, stream->clock);
    await(lock, clock);
}

API int cuCtxSynchronize() {
    Locked lock;
    if (int error = refuse_if_any_capture()) return error;
    return synchronize_device(lock, current_device()), OK;
}

API int cudaStreamSynchronize(void *stream) {
    Locked lock;
    return synchronize_stream(lock, resolve(stream));
}

API int cudaStreamQuery(void *handle) {
    Locked lock;
    Stream *stream = resolve(handle);
    if (stream->capture) return invalidate(*stream->capture, NOT_IN_CAPTURE);
    bool was_asked = stream->asked_about == stream->issued;
    return stream->asked_about = stream->issued, query(clock_of_next(stream), was_asked);
}

API int cuEventQuery(Event *event) {
    Locked lock;
    if (event->graph) return invalidate(*event->graph, CAPTURED_EVENT);
    if (int error = refuse_if_unsafe()) return error;
    bool was_asked = event->was_asked;
    return event->was_asked = true, query(event->clock, was_asked);
}

API int cudaEventSynchronize(Event *event) {
    Locked lock;
    return event->graph ? invalidate(*event->graph, CAPTURED_EVENT) : await(lock, event->clock);
}

// ---- Streams and events ----

API int cudaStreamCreateWithPriority(Stream **out, unsigned is_nonblocking, int priority) {
    *out = new_stream(current_device());
    return (*out)->is_blocking = !is_nonblocking, (*out)->priority = priority, OK;
}

API int cudaStreamCreateWithFlags(Stream **out, unsigned flags) {
    return cudaStreamCreateWithPriority(out, flags, 0);
}

API int cudaStreamCreate(Stream **out) { return cudaStreamCreateWithFlags(out, 0); }
API int cudaStreamDestroy(void *stream) { return resolve(stream)->destroyed = true, OK; }
API int cudaStreamGetPriority(void *stream, int *out) { return *out = resolve(stream)->priority, OK; }
API int cudaStreamGetFlags(void *stream, int *out) { return *out = !resolve(stream)->is_blocking, OK; }

API int cudaEventCreateWithFlags(Event **out) {
    standin_events_created++;
    return (*out = new Event)->device = current_device(), OK;
}

API int cudaEventDestroy(Event *event) {
    Locked lock;
    return delete event, OK;
}

API int cudaEventElapsedTime(float *milliseconds) { return *milliseconds = 0, OK; }

// Unlike the runtime, the driver never picks a context by itself.
API int cuStreamCreate(Stream **out, unsigned flags) {
    return has_context() ? cudaStreamCreateWithFlags(out, flags) : NO_CONTEXT;
}

API int cuEventCreate(Event **out) { return has_context() ? cudaEventCreateWithFlags(out) : NO_CONTEXT; }

API int cudaEventRecord(Event *event, void *handle) {
    Locked lock;
    Stream *stream = resolve(handle);
    if (stream->device != event->device) return WRONG_DEVICE;
    if (int error = submit(lock, stream, nullptr)) return error;
    event->graph = stream->capture, event->nodes = stream->frontier;
    return event->clock = stream->clock, event->was_asked = false, OK;
}

// Only ncclink uses the driver's form.
API int cuEventRecord(Event *event, void *stream) {
    return standin_events_recorded++, cudaEventRecord(event, stream);
}

API int cuStreamWaitEvent(void *handle, Event *event) {
    Locked lock;
    Stream *stream = resolve(handle);
    standin_stream_waits++;
    if (int error = refuse_if_implicit(stream)) return error;
    if (stream->capture || event->graph) return wait_in_capture(stream, event);
    Clock awaited = event->clock;
    wait_for_room(lock, stream);
    return join(stream->clock, awaited), enqueue(stream, nullptr), OK;
}

SAME_AS(cudaDeviceSynchronize, cuCtxSynchronize)
SAME_AS(cudaEventCreate, cudaEventCreateWithFlags)
SAME_AS(cudaEventQuery, cuEventQuery)
SAME_AS(cudaEventRecordWithFlags, cudaEventRecord)
SAME_AS(cudaStreamWaitEvent, cuStreamWaitEvent)
