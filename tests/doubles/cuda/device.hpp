// A stand-in for the public CUDA calls that torch, CuPy and ncclink make, driver and runtime in one
// library. Device memory is host memory. This header holds what its files share.
//
// Every entry on a stream gets the next tick of that stream, and a clock: for each stream, the last
// tick that is sure to come before it. The clock says when the entry may run, and whether two uses
// of some memory are in order. The host has a clock too, which its waits advance.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#define API extern "C" __attribute__((visibility("default")))
#define SAME_AS(name, other) API int name##_alias() __asm__(#name) __attribute__((alias(#other)));
#pragma GCC visibility push(default)
#include "standin.h"
#pragma GCC visibility pop

enum {
    OK = 0, INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_DEVICE = 101, NO_CONTEXT = 201,
    WRONG_DEVICE = 400, ILLEGAL_STATE = 401, NOT_FOUND = 500, NOT_READY = 600,
    NOT_IN_CAPTURE = 900, CAPTURE_INVALIDATED = 901, CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905, CAPTURE_IMPLICIT = 906, CAPTURED_EVENT = 907,
};
enum { MAX_DEVICES = 8 };

struct Stream;
struct Graph;
using Clock = std::map<Stream *, long>;
using Nodes = std::set<size_t>;  // places in a graph

struct Event {
    int device = 0;
    Clock clock;
    bool was_asked = false;
    std::shared_ptr<Graph> graph;  // if it was last recorded in a capture
    Nodes nodes;
};

struct Work {
    std::string name;
    std::vector<Span> spans;
    std::function<void()> run, release;
    Event *chain = nullptr;
    bool is_python = false;
    bool is_brief = false;  // it cannot block, so it needs no thread
    ~Work() { if (release) release(); }
};

struct Entry {
    Clock after;
    std::shared_ptr<Work> work;  // none for an event's record, or a wait for one
    long stalled_in;
};

struct Stream {
    int device = 0, priority = 0;
    bool is_blocking = false;  // in order with the legacy default stream
    bool is_running = false, destroyed = false;
    long issued = 0, done = 0, latest_work = 0, asked_about = 0;
    Clock clock;
    std::deque<Entry> queue;
    std::shared_ptr<Graph> capture;
    Nodes frontier;  // the nodes that the next captured one follows
};

struct Graph {
    struct Node {
        Stream *stream;
        Nodes after;
        std::shared_ptr<Work> work;
    };
    std::vector<Node> nodes;
    std::vector<Stream *> streams;  // the first began the capture
    std::map<Stream *, Stream *> lanes;  // on which each stream's nodes are replayed
    unsigned long long id;
    int mode;
    const void *thread;
    bool is_open = true, is_invalid = false;
};

// One lock guards everything. Threads outlive `exit`, so no global is ever destroyed.
inline std::mutex &everything = *new std::mutex;
struct Locked : std::unique_lock<std::mutex> {
    Locked() : unique_lock(everything) {}
};
[[noreturn]] void fail_the_test(const std::string &message);

// devices.cpp
int current_device();
bool has_context();

// streams.cpp
Stream *resolve(void *stream);
Stream *new_stream(int device);
bool is_legacy(Stream *stream);
void join(Clock &clock, const Clock &other);
void enqueue(Stream *stream, std::shared_ptr<Work> work, long stalled_in = 0);
void wait_for_room(Locked &lock, Stream *stream);
int submit(Locked &lock, Stream *stream, std::shared_ptr<Work> work);
int synchronize_stream(Locked &lock, Stream *stream);
void synchronize_device(Locked &lock, int device);
void check_free(const void *start, size_t size);  // for memory that is freed with no wait

// graphs.cpp. Those that return an error also invalidate the captures concerned.
int refuse_if_unsafe();  // for a call that is only allowed in the relaxed mode
int refuse_if_any_capture();
int refuse_if_implicit(Stream *stream);
int invalidate(Graph &graph, int error);
void capture(Stream *stream, std::shared_ptr<Work> work);
int wait_in_capture(Stream *stream, Event *event);

// races.cpp
void check_uses(Stream *stream, const Work &work);
void forget_uses(const void *start, size_t size);
