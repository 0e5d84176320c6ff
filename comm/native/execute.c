/* Runs one operator: lays its input out as NCCL wants it, allocates the result, and calls the
 * group. */
#include "native.h"

#include <string.h>

/* Every tensor that a call makes, so that one place frees them. */
typedef struct {
    Tensor plain, send_blocks, recv_blocks, view, result;
} Made;

int allocate(const char *caller, const Layout *layout, Tensor *tensor) {
    int64_t strides[MOST_DIMENSIONS], stride = 1;
    for (int64_t i = layout->dimensions; i--;) {
        strides[i] = stride;
        stride *= layout->sizes[i] ? layout->sizes[i] : 1;
    }
    if (torch.empty(layout->dimensions, layout->sizes, strides, layout->dtype, layout->device_type,
                    layout->device_index, tensor) == 0)
        return 0;
    return torch_failed(caller, "allocate a tensor");
}

int allocate_empty(const char *caller, Tensor *tensor) {
    int64_t none = 0;
    return allocate(caller, &(Layout){torch.uint8, torch.cpu, -1, 1, &none}, tensor);
}

static int copy(const char *caller, Tensor to, Tensor from) {
    return torch.copy(to, from, 0) ? torch_failed(caller, "copy a tensor") : 0;
}

static int read_layout(const char *caller, Tensor x, Layout *layout) {
    if (torch.dtype(x, &layout->dtype) || torch.device_type(x, &layout->device_type) ||
        torch.device_index(x, &layout->device_index) || torch.dimensions(x, &layout->dimensions) ||
        torch.sizes(x, &layout->sizes))
        return torch_failed(caller, "describe x");
    return 0;
}

static bool joins(Operation operation) {
    return operation == OP_ALL_GATHER || operation == OP_GATHER;
}

static bool cuts(Operation operation) {
    return operation == OP_REDUCE_SCATTER || operation == OP_SCATTER;
}

static int allocate_result(const Arguments *a, Tensor *result) {
    int64_t sizes[MOST_DIMENSIONS] = {1};
    Layout layout = a->layout;
    if (layout.dimensions) memcpy(sizes, layout.sizes, layout.dimensions * sizeof *sizes);
    layout.sizes = sizes;
    if (joins(a->operation)) sizes[a->dim] *= a->size, layout.dimensions += !layout.dimensions;
    if (cuts(a->operation)) sizes[a->dim] /= a->size;
    if (a->operation == OP_SEND) layout.dimensions = 0;
    return allocate(a->caller, &layout, result);
}

/* NCCL wants each rank's part in one block, but along a later dim the parts of `whole` interleave.
 * This makes `blocks`, and a `view` of `whole` with the same shape: (rank, row, rest). */
static int make_blocks(const Arguments *a, Tensor whole, int64_t rows, Tensor *blocks, Tensor *view) {
    int64_t elements = 0;
    torch.elements(whole, &elements);
    int64_t rest = elements / rows / a->size;
    int64_t sizes[] = {a->size, rows, rest}, strides[] = {rest, rest * a->size, 1};
    if (torch.view(whole, 3, sizes, strides, 0, view)) return torch_failed(a->caller, "view x");
    Layout layout = a->layout;
    layout.dimensions = 3, layout.sizes = sizes;
    return allocate(a->caller, &layout, blocks);
}

static int find_stream(const char *caller, int device, Call *call) {
    find_torch_cuda();
    call->on_stream = true;
    if (!torch.current_stream) return fail(TORCH_FAILED, "%s: this torch has no CUDA", caller);
    return torch.current_stream(device, &call->stream) ? torch_failed(caller, "find the stream") : 0;
}

static int move_data(const Arguments *a, const Member *member, Request *request, Made *made) {
    const char *caller = a->caller;
    Call *call = &request->call;
    int64_t elements = 0, rows = 1;
    torch.elements(a->x, &elements);
    for (int64_t i = 0; i < a->dim && elements && a->size > 1; i++) rows *= a->layout.sizes[i];

    TRY(allocate_result(a, &made->result));
    request->send = request->recv = made->result;
    if (reads_input(a, member->rank)) {
        bool contiguous = false;
        torch.is_contiguous(a->x, &contiguous);
        if (!contiguous)
            TRY(allocate(caller, &a->layout, &made->plain) || copy(caller, made->plain, a->x));
        request->send = contiguous ? a->x : made->plain;
    }
    if (rows > 1 && cuts(a->operation)) {
        TRY(make_blocks(a, request->send, rows, &made->send_blocks, &made->view));
        TRY(copy(caller, request->send = made->send_blocks, made->view));
    } else if (rows > 1) {
        TRY(make_blocks(a, made->result, rows, &made->recv_blocks, &made->view));
        request->recv = made->recv_blocks;
    }

    if (torch.data(request->send, &call->send) || torch.data(request->recv, &call->recv))
        return torch_failed(caller, "give the address of x");
    call->count = 1; /* for a moment, so that block_bytes gives the size of NCCL's element */
    call->count = elements * torch.element_bytes(a->layout.dtype) / block_bytes(call);
    if (cuts(a->operation) || a->operation == OP_ALL_TO_ALL) call->count /= a->size;
    if (a->layout.device_type == torch.cuda) TRY(find_stream(caller, a->layout.device_index, call));
    TRY(member->run(member, request));

    if (made->recv_blocks) return copy(caller, made->view, made->recv_blocks);
    bool only_root_gets = a->operation == OP_REDUCE || a->operation == OP_GATHER;
    bool got_nothing = a->operation == OP_SEND || (only_root_gets && a->root != member->rank);
    return got_nothing && torch.zero(made->result) ? torch_failed(caller, "zero the result") : 0;
}

int execute(Arguments *a, Tensor *result) {
    Member member;
    Request request = {.caller = a->caller};
    if (a->x) TRY(read_layout(a->caller, a->x, &a->layout));
    TRY(check_arguments(a, &member, &request.call));
    if (!a->x) {
        if (!member.takes_host) TRY(find_stream(a->caller, member.device, &request.call));
        return member.run(&member, &request);
    }
    Made made = {0};
    int failed = move_data(a, &member, &request, &made);
    release_tensor(made.plain), release_tensor(made.view);
    release_tensor(made.send_blocks), release_tensor(made.recv_blocks);
    if (failed) release_tensor(made.result);
    else *result = made.result;
    return failed;
}
