// Capturing streams into graphs, and replaying those.
#include "device.hpp"

#pragma GCC visibility push(default)
extern "C" {
long standin_forbidden_in_capture;  // for tests of code that might swallow the error
}
#pragma GCC visibility pop

enum { GLOBAL, THREAD_LOCAL, RELAXED };
using Handle = std::shared_ptr<Graph>;  // a graph and its executable forms share their work

static auto &captures = *new std::set<Graph *>;
static thread_local int thread_mode = GLOBAL;

int invalidate(Graph &graph, int error) {
    return standin_forbidden_in_capture++, graph.is_invalid |= graph.is_open, error;
}

int refuse_if_unsafe() {
    for (Graph *graph : captures) {
        bool is_ours = graph->thread == &thread_mode && graph->mode != RELAXED;
        if (thread_mode != RELAXED && (is_ours || (thread_mode == GLOBAL && graph->mode == GLOBAL)))
            return invalidate(*graph, NOT_IN_CAPTURE);
    }
    return OK;
}

int refuse_if_any_capture() {
    for (Graph *graph : captures)
        if (graph->streams[0]->device == current_device()) return invalidate(*graph, NOT_IN_CAPTURE);
    return OK;
}

static Graph *implicit_capture(Stream *legacy) {
    for (Graph *graph : captures)
        for (Stream *stream : graph->streams)
            if (is_legacy(legacy) && stream->is_blocking && stream->device == legacy->device) return graph;
    return nullptr;
}

int refuse_if_implicit(Stream *stream) {
    Graph *graph = implicit_capture(stream);
    return graph ? invalidate(*graph, CAPTURE_IMPLICIT) : OK;
}

void capture(Stream *stream, std::shared_ptr<Work> work) {
    if (!work) return;
    stream->capture->nodes.push_back({stream, stream->frontier, work});
    stream->frontier = {stream->capture->nodes.size() - 1};
}

int wait_in_capture(Stream *stream, Event *event) {
    if (!event->graph) return event->clock.empty() ? OK : invalidate(*stream->capture, CAPTURE_ISOLATION);
    if (!event->graph->is_open) return invalidate(*event->graph, CAPTURED_EVENT);
    if (is_legacy(stream)) return invalidate(*event->graph, CAPTURE_IMPLICIT);
    if (!stream->capture) (stream->capture = event->graph)->streams.push_back(stream);
    if (stream->capture != event->graph) return invalidate(*event->graph, CAPTURE_ISOLATION);
    return stream->frontier.insert(event->nodes.begin(), event->nodes.end()), OK;
}

API int cuThreadExchangeStreamCaptureMode(int *mode) { return std::swap(*mode, thread_mode), OK; }

API int cudaStreamGetCaptureInfo(void *handle, int *status, unsigned long long *id, Handle **graph) {
    Stream *stream = resolve(handle);
    Locked lock;
    if (implicit_capture(stream)) return CAPTURE_IMPLICIT;
    *status = stream->capture ? 1 + stream->capture->is_invalid : 0;
    if (id && *status) *id = stream->capture->id;
    if (graph) *graph = nullptr;
    return OK;
}

API int cuStreamIsCapturing(Stream *stream, int *status) {
    if ((uintptr_t)stream > 2 && !stream->capture && !stream->destroyed) return *status = 0, OK;
    return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr);
}

API int standin_is_capturing(void *stream) { return resolve(stream)->capture != nullptr; }

API int cudaStreamBeginCapture(void *handle, int mode) {
    static unsigned long long begun;
    Locked lock;
    Stream *stream = resolve(handle);
    if (stream->capture || is_legacy(stream)) return stream->capture ? ILLEGAL_STATE : NOT_IN_CAPTURE;
    Graph &graph = *(stream->capture = std::make_shared<Graph>());
    graph.streams = {stream}, graph.id = ++begun, graph.mode = mode, graph.thread = &thread_mode;
    return captures.insert(&graph), OK;
}

API int cudaStreamEndCapture(void *handle, Handle **out) {
    Locked lock;
    Handle open = resolve(handle)->capture;
    *out = nullptr;
    if (!open) return ILLEGAL_STATE;
    Nodes joined = open->streams[0]->frontier;
    for (size_t node = open->nodes.size(); node--;)
        if (joined.count(node)) joined.merge(Nodes(open->nodes[node].after));
    for (Stream *stream : open->streams) stream->capture = nullptr, stream->frontier = {};
    captures.erase(open.get()), open->is_open = false;
    // Events keep the capture, but must not keep its work: NCCL waits for that to be released.
    Handle graph = std::make_shared<Graph>();
    graph->nodes.swap(open->nodes);
    if (open->is_invalid) return CAPTURE_INVALIDATED;
    if (joined.size() < graph->nodes.size()) return CAPTURE_UNJOINED;
    return *out = new Handle(graph), OK;
}

API int cudaGraphGetNodes(Handle *graph, void *, size_t *count) {
    return *count = (*graph)->nodes.size(), OK;
}

API int cudaGraphInstantiate(Handle **out, Handle *graph) { return *out = new Handle(*graph), OK; }

API int cudaGraphDestroy(Handle *graph) {
    Locked lock;
    return delete graph, OK;
}

// The branches of a graph run side by side, so a race inside it is found too.
API int cudaGraphLaunch(Handle *executable, void *handle) {
    Locked lock;
    Graph &graph = **executable;
    Stream *stream = resolve(handle);
    if (stream->capture) return invalidate(*stream->capture, NOT_IN_CAPTURE);
    if (int error = submit(lock, stream, nullptr)) return error;
    std::vector<Clock> ends;
    for (auto &node : graph.nodes) {
        Stream *&lane = graph.lanes[node.stream];
        if (!lane) lane = new_stream(stream->device);
        join(lane->clock, stream->clock);
        for (size_t earlier : node.after) join(lane->clock, ends[earlier]);
        enqueue(lane, node.work), ends.push_back(lane->clock);
    }
    for (auto [_, lane] : graph.lanes) join(stream->clock, lane->clock);
    return enqueue(stream, nullptr), OK;
}

SAME_AS(cudaThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode)
SAME_AS(cudaStreamIsCapturing, cuStreamIsCapturing)
SAME_AS(cudaStreamGetCaptureInfo_v2, cudaStreamGetCaptureInfo)
SAME_AS(cudaGraphInstantiateWithFlags, cudaGraphInstantiate)
SAME_AS(cudaGraphExecDestroy, cudaGraphDestroy)
