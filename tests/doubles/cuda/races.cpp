// Two uses of a byte that nothing puts in order, one of them a write, fail the test.
// They are compared as they are launched, so it does not matter which would have run first.
#include "device.hpp"

struct Use {
    std::string name;
    Stream *stream;
    long tick;
};
using UsePointer = std::shared_ptr<const Use>;

struct Bytes {
    uintptr_t end;
    UsePointer write;
    std::map<Stream *, UsePointer> reads;  // the latest on each stream since that write
};

static auto &memory = *new std::map<uintptr_t, Bytes>;  // by start; no two overlap

static void cut_at(uintptr_t place) {
    auto after = memory.lower_bound(place);
    if (after == memory.begin() || std::prev(after)->second.end <= place) return;
    Bytes &whole = std::prev(after)->second;
    memory.emplace(place, whole), whole.end = place;
}

static std::string describe(const Use &use) {
    char stream[32] = "the default stream";
    if (!is_legacy(use.stream)) sprintf(stream, "stream %p", (void *)use.stream);
    return use.name + " on " + stream;
}

static void require_order(const UsePointer &earlier, bool wrote, const Use &use, const Span &span) {
    if (!earlier) return;
    auto known = use.stream->clock.find(earlier->stream);
    if (known != use.stream->clock.end() && known->second >= earlier->tick) return;
    char place[64];
    sprintf(place, " %s %zu bytes at %p", span.is_written ? "writes" : "reads", span.size, span.start);
    fail_the_test("a race: " + describe(use) + place + ", and is not ordered after " +
                  describe(*earlier) + (wrote ? ", which writes there" : ", which reads there"));
}

static void note(const UsePointer &use, const Span &span) {
    uintptr_t start = (uintptr_t)span.start, end = start + span.size;
    cut_at(start), cut_at(end);
    for (uintptr_t place = start; place < end;) {
        auto next = memory.lower_bound(place);
        if (next == memory.end() || next->first > place)
            next = memory.emplace(place, Bytes{next == memory.end() ? end : std::min(end, next->first)}).first;
        Bytes &bytes = next->second;
        require_order(bytes.write, true, *use, span);
        if (span.is_written)
            for (auto &[_, read] : bytes.reads) require_order(read, false, *use, span);
        bytes.reads[use->stream] = use, place = bytes.end;
    }
    if (span.is_written) forget_uses(span.start, span.size), memory[start] = {end, use};
}

void check_uses(Stream *stream, const Work &work) {
    auto use = std::make_shared<const Use>(Use{work.name, stream, stream->issued});
    for (const Span &span : work.spans)
        if (span.size) note(use, span);
}

void forget_uses(const void *start, size_t size) {
    uintptr_t first = (uintptr_t)start, end = first + size;
    cut_at(first), cut_at(end);
    memory.erase(memory.lower_bound(first), memory.lower_bound(end));
}
