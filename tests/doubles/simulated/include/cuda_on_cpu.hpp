// As much of CUDA C++ as CuPy's elementwise kernels and reductions need, for the host's compiler.
#pragma once

#include <math.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstddef>
#include <functional>
#include <tuple>
#include <vector>

#include "../../cuda/standin.h"

#define __CUDACC_VER_MAJOR__ 13
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __shared__ static thread_local
#define __align__(bytes) alignas(bytes)
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll

struct dim3 { unsigned x, y, z; };
static thread_local dim3 gridDim, blockDim, blockIdx, threadIdx;

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }

// Only a kernel that kills time reads the clock, so this lets other processes run.
static long long clock64() {
    timespec now;
    usleep(1000), clock_gettime(CLOCK_MONOTONIC, &now);
    return 2 * (now.tv_sec * 1000000000ll + now.tv_nsec);
}

namespace on_cpu {

using Body = std::function<void()>;
static thread_local ucontext_t scheduler, *running;
static thread_local const Body *body;
static thread_local bool has_ended;

static dim3 place(unsigned number, dim3 size) {
    return {number % size.x, number / size.x % size.y, number / size.x / size.y};
}

// The threads of a block take turns, each as far as its next barrier.
static void run_in_turns(unsigned count) {
    enum { STACK = 1 << 15 };
    std::vector<ucontext_t> threads(count);
    std::vector<bool> ended(count);
    char *stacks = new char[count * STACK];
    for (unsigned i = 0; i < count; i++) {
        getcontext(&threads[i]);
        threads[i].uc_stack = {stacks + i * STACK, 0, STACK}, threads[i].uc_link = &scheduler;
        makecontext(&threads[i], [] { (*body)(), has_ended = true; }, 0);
    }
    for (unsigned left = count, i = 0; left; i = (i + 1) % count) {
        if (ended[i]) continue;
        threadIdx = place(i, blockDim), has_ended = false;
        swapcontext(&scheduler, running = &threads[i]);
        left -= ended[i] = has_ended;
    }
    delete[] stacks;
}

static void run_grid(dim3 grid, dim3 block, bool has_barriers, const Body &kernel) {
    unsigned threads = block.x * block.y * block.z;
    gridDim = grid, blockDim = block, body = &kernel;
    for (unsigned number = 0; number < grid.x * grid.y * grid.z; number++) {
        blockIdx = place(number, grid);
        if (has_barriers) run_in_turns(threads);
        else for (unsigned i = 0; i < threads; i++) threadIdx = place(i, block), kernel();
    }
}

template <class T> void add_spans(std::vector<Span> &, const T &, bool, ...) {}

// Nothing tells how far a kernel goes from a bare pointer.
template <class T> void add_spans(std::vector<Span> &spans, T *pointer, bool writes, int) {
    spans.push_back({pointer, 1, writes});
}

template <class Array, class = typename Array::index_t, class = decltype(&std::declval<Array>()[0])>
void add_spans(std::vector<Span> &spans, const Array &array, bool writes, int) {
    for (ptrdiff_t i = 0; i < array.size(); i++) {
        const char *element = (const char *)&const_cast<Array &>(array)[i];
        if (i && (const char *)spans.back().start + spans.back().size == element)
            spans.back().size += sizeof array[i];
        else spans.push_back({element, sizeof array[i], writes});
    }
}

template <class... Parameters, size_t... places>
int launch(const char *name, void (*kernel)(Parameters...), bool has_barriers, std::vector<bool> writes,
           const unsigned *sizes, void *stream, void **given, std::index_sequence<places...>) {
    std::tuple<Parameters...> arguments{*(Parameters *)given[places]...};
    std::vector<Span> spans;
    (add_spans(spans, std::get<places>(arguments), writes[places], 0), ...);
    dim3 grid = *(dim3 *)sizes, block = *(dim3 *)(sizes + 3);
    Body *work = new Body([=] { run_grid(grid, block, has_barriers, [&] { std::apply(kernel, arguments); }); });
    Launch launch = {name, spans.data(), spans.size(), [](void *work) { (*(Body *)work)(); },
                     [](void *work) { delete (Body *)work; }, work};
    return standin_launch(stream, &launch);
}

template <class... Parameters> auto places_of(void (*)(Parameters...)) {
    return std::index_sequence_for<Parameters...>();
}

}  // namespace on_cpu

static void __syncthreads() { swapcontext(on_cpu::running, &on_cpu::scheduler); }

#define LAUNCHER(name, has_barriers, ...)                                                    \
    extern "C" int launch_##name(const unsigned *sizes, void *stream, void **arguments) {    \
        return on_cpu::launch("CuPy's " #name, name, has_barriers, {__VA_ARGS__}, sizes,     \
                              stream, arguments, on_cpu::places_of(name));                   \
    }
