// Device memory, pinned memory, and copies.
#include <unistd.h>

#include "device.hpp"

#pragma GCC visibility push(default)
extern "C" {
void *standin_latest_copy_stream;  // of ncclink's latest copy
}
#pragma GCC visibility pop

enum { PAGEABLE, PINNED, ON_DEVICE };  // as CUDA numbers them

struct Block {
    size_t size;
    int type, device;
};

static auto &blocks = *new std::map<const char *, Block>;

static Block block_of(const void *pointer, size_t size = 1) {
    auto after = blocks.upper_bound((const char *)pointer);
    if (after == blocks.begin()) return {};
    auto [start, block] = *std::prev(after);
    return (const char *)pointer + size <= start + block.size ? block : Block{};
}

static int allocate(char **out, size_t size, int type) {
    Locked lock;
    if (int error = refuse_if_unsafe()) return error;
    *out = (char *)aligned_alloc(4096, (size + 4095) / 4096 * 4096);
    // New memory holds rubbish. Only its start does here, since touching a page takes time.
    memset(*out, 0xff, std::min<size_t>(size, 1 << 16));
    return blocks[*out] = {size, type, current_device()}, OK;
}

API int cudaMalloc(char **out, size_t size) { return allocate(out, size, ON_DEVICE); }
API int cudaHostAlloc(char **out, size_t size) { return allocate(out, size, PINNED); }
API int cuMemAlloc_v2(char **out, size_t size) { return has_context() ? cudaMalloc(out, size) : NO_CONTEXT; }

API int cudaFree(char *pointer) {
    Locked lock;
    if (int error = refuse_if_unsafe()) return error;
    if (!pointer) return OK;
    if (!blocks.count(pointer)) return INVALID_VALUE;
    synchronize_device(lock, blocks[pointer].device);
    forget_uses(pointer, blocks[pointer].size), blocks.erase(pointer);
    return free(pointer), OK;
}

API void standin_map(void *start, size_t size) {
    Locked lock;
    blocks[(char *)start] = {size, ON_DEVICE, current_device()};
}

API void standin_unmap(void *start) {
    Locked lock;
    auto found = blocks.find((char *)start);
    if (found == blocks.end()) return;
    check_free(start, found->second.size), blocks.erase(found);
}

API int standin_is_device_memory(const void *start, size_t size) {
    Locked lock;
    return block_of(start, size).type != PAGEABLE;
}

API int cuPointerGetAttribute(int *value, int attribute, char *pointer) {
    enum { ORDINAL = 9 };
    Locked lock;
    Block block = block_of(pointer);
    if (block.type == PAGEABLE) return INVALID_VALUE;
    return *value = attribute == ORDINAL ? block.device : block.type, OK;
}

struct Attributes {
    int type, device;
    void *on_device, *on_host;
};

API int cudaPointerGetAttributes(Attributes *out, char *pointer) {
    Locked lock;
    Block block = block_of(pointer);
    *out = {block.type, block.type ? block.device : -2, block.type ? pointer : nullptr,
            block.type == ON_DEVICE ? nullptr : pointer};
    return OK;
}

static std::shared_ptr<Work> brief(const char *name, std::function<void()> run) {
    auto work = std::make_shared<Work>();
    return work->name = name, work->run = run, work->is_brief = true, work;
}

// Pageable memory is read at once, and a copy to it makes the host wait.
API int cudaMemcpyAsync(char *to, const char *from, size_t size, int, void *handle) {
    Locked lock;
    Stream *stream = resolve(handle);
    bool is_staged = block_of(from).type == PAGEABLE, waits = block_of(to).type == PAGEABLE;
    auto work = brief("a copy", [=] { memmove(to, from, size); });
    if (is_staged)
        work->run = [=, staged = std::string(from, size)] { memcpy(to, staged.data(), size); };
    if (!is_staged) work->spans.push_back({from, size, false});
    if (!waits) work->spans.push_back({to, size, true});
    if (int error = submit(lock, stream, std::move(work))) return error;
    return waits ? synchronize_stream(lock, stream) : OK;
}

API void standin_catch_up(void *stream);

// Only ncclink uses the driver's form. With pageable memory CUDA may wait for the stream or may not,
// so this does the worst of both: it waits for earlier work, but not for the copy.
API int cuMemcpyAsync(char *to, const char *from, size_t size, void *stream) {
    bool to_device = standin_is_device_memory(to, size), from_device = standin_is_device_memory(from, size);
    standin_latest_copy_stream = stream;
    if (!to_device || !from_device) standin_catch_up(stream);
    if (to_device || !from_device) return cudaMemcpyAsync(to, from, size, 0, stream);
    auto work = std::make_shared<Work>();
    work->name = "a copy", work->spans = {{from, size, false}};
    work->run = [=] { usleep(500), memmove(to, from, size); };
    Locked lock;
    return submit(lock, resolve(stream), std::move(work));
}

API int cudaMemcpyPeerAsync(char *to, int, const char *from, int, size_t size, void *stream) {
    return cudaMemcpyAsync(to, from, size, 0, stream);
}

API int cudaMemcpy(char *to, const char *from, size_t size) {
    if (int error = cudaMemcpyAsync(to, from, size, 0, nullptr)) return error;
    Locked lock;
    bool stays_on_device = block_of(to).type == ON_DEVICE && block_of(from).type == ON_DEVICE;
    return stays_on_device ? OK : synchronize_stream(lock, resolve(nullptr));
}

API int cudaMemsetAsync(char *to, int value, size_t size, void *stream) {
    Locked lock;
    auto work = brief("a memset", [=] { memset(to, value, size); });
    work->spans = {{to, size, true}};
    return submit(lock, resolve(stream), std::move(work));
}

API int cudaMemset(char *to, int value, size_t size) { return cudaMemsetAsync(to, value, size, nullptr); }

SAME_AS(cudaMallocHost, cudaHostAlloc)
SAME_AS(cudaFreeHost, cudaFree)
SAME_AS(cuMemFree_v2, cudaFree)
