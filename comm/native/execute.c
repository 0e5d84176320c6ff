/* Runs one operator: lays its input out as NCCL wants it, allocates the result, and calls the
 * group. */
#include "native.h"

typedef struct {
    Tensor x;
    Layout layout;
    Tensor plain, send_blocks, recv_blocks, view, result; /* made here, and freed in one place */
} Tensors;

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

static int zero(const char *caller, Tensor result) {
    return torch.zero(result) ? torch_failed(caller, "zero the result") : 0;
}

static int read_layout(const char *caller, Tensor x, Layout *layout) {
    if (torch.dtype(x, &layout->dtype) || torch.device_type(x, &layout->device_type) ||
        torch.device_index(x, &layout->device_index) || torch.dimensions(x, &layout->dimensions) ||
        torch.sizes(x, &layout->sizes))
        return torch_failed(caller, "describe x");
    return 0;
}

static int check_memory(const Arguments *a, const Member *member, const Tensors *t) {
    const Row *row = &collectives[a->operation];
    const char *name = row->input ? "x" : "like";
    if (t->layout.device_type == torch.cpu && !member->takes_host)
        return fail(BAD_VALUE, "%s: %s is in host memory, which NCCL cannot use; move it to device "
                               "%d, or use the host library (`ncclink host COMMAND`)", a->caller,
                    name, member->device);
    int device = t->layout.device_index;
    if (t->layout.device_type != torch.cpu && member->device >= 0 && device != member->device)
        return fail(BAD_VALUE, "%s: %s is on device %d, but the communicator is on device %d; move "
                               "it there", a->caller, name, device, member->device);
    int64_t elements = 0, stored = 0;
    torch.elements(t->x, &elements);
    if (!elements || !reads_input(row, a->root == member->rank)) return 0;
    if (torch.storage_bytes(t->x, &stored) == 0 && stored) return 0;
    return fail(BAD_VALUE, "%s: x holds no memory, as after a storage's resize_(0); pass a tensor "
                           "with storage", a->caller);
}

static int allocate_result(const Arguments *a, Layout layout, Tensor *result) {
    const Row *row = &collectives[a->operation];
    int64_t sizes[MOST_DIMENSIONS] = {1};
    if (layout.dimensions) memcpy(sizes, layout.sizes, layout.dimensions * sizeof *sizes);
    layout.sizes = sizes;
    if (a->sizes) sizes[0] = rows_in(row, a->sizes, OF_OUTPUT, a->size, a->rank);
    else if (result_grows(row)) sizes[a->dim] *= a->size, layout.dimensions += !layout.dimensions;
    else if (result_shrinks(row)) sizes[a->dim] /= a->size;
    if (!row->output) layout.dimensions = 0;
    return allocate(a->caller, &layout, result);
}

/* NCCL wants each rank's part in one block, but along a later dim the parts of `whole` interleave.
 * This makes `blocks`, and a view of `whole` with the same shape: (rank, row, rest). */
static int make_blocks(const Arguments *a, Tensor whole, int64_t rows, Tensor *blocks, Tensors *t) {
    int64_t elements = 0;
    torch.elements(whole, &elements);
    int64_t rest = elements / rows / a->size;
    int64_t sizes[] = {a->size, rows, rest}, strides[] = {rest, rest * a->size, 1};
    if (torch.view(whole, 3, sizes, strides, 0, &t->view)) return torch_failed(a->caller, "view x");
    Layout layout = t->layout;
    layout.dimensions = 3, layout.sizes = sizes;
    return allocate(a->caller, &layout, blocks);
}

static int find_stream(const char *caller, int device, Call *call) {
    find_torch_cuda();
    call->on_stream = true;
    if (!torch.current_stream) return fail(TORCH_FAILED, "%s: this torch has no CUDA", caller);
    return torch.current_stream(device, &call->stream) ? torch_failed(caller, "find the stream") : 0;
}

static size_t block_elements(const Arguments *a, size_t elements) {
    if (!a->sizes) return collectives[a->operation].input == EACH ? elements / a->size : elements;
    size_t in_a_row = 1;
    for (int64_t i = 1; i < a->dimensions; i++) in_a_row *= a->shape[i];
    return in_a_row;
}

static int move_data(const Arguments *a, const Member *member, Request *request, Tensors *t) {
    const char *caller = a->caller;
    const Row *row = &collectives[a->operation];
    bool is_root = a->root == member->rank;
    Call *call = &request->call;
    int64_t elements = 0, rows = 1;
    torch.elements(t->x, &elements);
    for (int64_t i = 0; i < a->dim && elements && a->size > 1; i++) rows *= t->layout.sizes[i];

    TRY(check_memory(a, member, t) || allocate_result(a, t->layout, &t->result));
    if (a->is_skipped) return zero(caller, t->result);
    if (operators[a->number].form == COPIES) return copy(caller, t->result, t->x);
    request->send = request->recv = t->result;
    if (reads_input(row, is_root)) {
        bool contiguous = false;
        torch.is_contiguous(t->x, &contiguous);
        if (!contiguous)
            TRY(allocate(caller, &t->layout, &t->plain) || copy(caller, t->plain, t->x));
        request->send = contiguous ? t->x : t->plain;
    }
    if (rows > 1 && result_shrinks(row)) {
        TRY(make_blocks(a, request->send, rows, &t->send_blocks, t));
        TRY(copy(caller, request->send = t->send_blocks, t->view));
    } else if (rows > 1) {
        TRY(make_blocks(a, t->result, rows, &t->recv_blocks, t));
        request->recv = t->recv_blocks;
    }

    if (torch.data(request->send, &call->send) || torch.data(request->recv, &call->recv))
        return torch_failed(caller, "give the address of x");
    call->count = block_elements(a, elements) * torch.element_bytes(t->layout.dtype) /
                  dtypes[call->type].itemsize;
    bool is_uneven = a->sizes; /* then only the shape of a row is the same on all ranks */
    call->shape = with_pairs(pack_shape(a->shape + is_uneven, a->dimensions - is_uneven), a->dtype);
    if (t->layout.device_type == torch.cuda) TRY(find_stream(caller, t->layout.device_index, call));
    TRY(member->run(member, request));

    if (t->recv_blocks) return copy(caller, t->view, t->recv_blocks);
    return writes_output(row, is_root) ? 0 : zero(caller, t->result);
}

int execute(Arguments *a, Tensor x, Tensor *result) {
    Member member;
    Request request = {.caller = a->caller, .number = a->number};
    Tensors t = {.x = x};
    if (find_name(a->group, &member)) return fail(UNKNOWN_NAME, UNKNOWN_GROUP, a->caller, a->group);
    if (x) {
        TRY(read_layout(a->caller, x, &t.layout));
        a->dtype = describe_dtype(t.layout.dtype);
        a->dimensions = t.layout.dimensions;
        a->shape = t.layout.sizes;
    }
    TRY(check_arguments(a, &member, &request.call, thread_failure()));
    if (!x && a->is_skipped) return 0;
    if (!x) {
        if (!member.takes_host) TRY(find_stream(a->caller, member.device, &request.call));
        return member.run(&member, &request);
    }
    int failed = move_data(a, &member, &request, &t);
    release_tensor(t.plain), release_tensor(t.view);
    release_tensor(t.send_blocks), release_tensor(t.recv_blocks);
    if (failed) release_tensor(t.result);
    else *result = t.result;
    return failed;
}
