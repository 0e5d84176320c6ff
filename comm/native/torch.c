/* Finds torch's stable C interface at run time, so that the build needs no torch and one binary
 * serves every version. */
#include "native.h"

#include <dlfcn.h>
#include <pthread.h>

Torch torch;

typedef struct { void *slot; const char *name; } Symbol;

static const Symbol required[] = {
    {&torch.open_definitions, "aoti_torch_library_init_fragment"},
    {&torch.open_kernels, "aoti_torch_library_init_impl"},
    {&torch.define, "aoti_torch_library_def"},
    {&torch.implement, "torch_library_impl"},
    {&torch.dispatch, "torch_call_dispatcher"},
    {&torch.check, "aoti_torch_check"},
    {&torch.string_text, "torch_string_c_str"},
    {&torch.delete_string, "torch_delete_string"},
    {&torch.new_list, "torch_new_list_reserve_size"},
    {&torch.delete_list, "torch_delete_list"},
    {&torch.append, "torch_list_push_back"},
    {&torch.list_length, "torch_list_size"},
    {&torch.list_item, "torch_list_get_item"},
    {&torch.new_handle, "aoti_torch_new_tensor_handle"},
    {&torch.delete_tensor, "aoti_torch_delete_tensor_object"},
    {&torch.dimensions, "aoti_torch_get_dim"},
    {&torch.elements, "aoti_torch_get_numel"},
    {&torch.storage_bytes, "aoti_torch_get_storage_size"},
    {&torch.sizes, "aoti_torch_get_sizes"},
    {&torch.dtype, "aoti_torch_get_dtype"},
    {&torch.device_type, "aoti_torch_get_device_type"},
    {&torch.device_index, "aoti_torch_get_device_index"},
    {&torch.is_contiguous, "aoti_torch_is_contiguous"},
    {&torch.data, "torch_get_const_data_ptr"},
    {&torch.element_bytes, "aoti_torch_dtype_element_size"},
    {&torch.empty, "aoti_torch_empty_strided"},
    {&torch.view, "aoti_torch__reinterpret_tensor"},
    {&torch.copy, "aoti_torch_copy_"},
    {&torch.zero, "aoti_torch_zero_"},
    {&torch.records_gradients, "aoti_torch_grad_mode_is_enabled"},
    {&torch.record_gradients, "aoti_torch_grad_mode_set_enabled"},
};

static const Symbol in_cuda_builds[] = {
    {&torch.current_stream, "aoti_torch_get_current_cuda_stream"},
    {&torch.synchronize_stream, "torch_cuda_stream_synchronize"},
    {&torch.enter_device, "aoti_torch_create_cuda_guard"},
    {&torch.leave_device, "aoti_torch_delete_cuda_guard"},
};

static const DType *dtypes_by_code[128];

/* Python loads torch privately, and a program may have linked it statically. */
static void *find(const char *file, const char *name) {
    void *library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
    return dlsym(library ? library : RTLD_DEFAULT, name);
}

static const char *bind_symbols(const char *file, const Symbol *symbols, size_t count) {
    for (size_t i = 0; i < count; i++) {
        void *function = find(file, symbols[i].name);
        if (!function) return symbols[i].name;
        memcpy(symbols[i].slot, &function, sizeof function);
    }
    return NULL;
}

static int32_t constant(const char *kind, const char *name) {
    char symbol[64];
    snprintf(symbol, sizeof symbol, "aoti_torch_%s_%s", kind, name);
    int32_t (*function)(void) = find("libtorch_cpu.so", symbol);
    return function ? function() : -1;
}

int find_torch(void) {
    const char *missing = bind_symbols("libtorch_cpu.so", required, LENGTH(required));
    if (missing)
        return fail(TORCH_FAILED, "ncclink's operators need libtorch 2.11 or newer in the process, "
                                  "and found no %s; load torch first", missing);
    torch.last_exception = find("libtorch_cpu.so", "torch_exception_get_what_without_backtrace");
    torch.cpu = constant("device_type", "cpu");
    torch.cuda = constant("device_type", "cuda");
    torch.uint8 = constant("dtype", "uint8");
    for (size_t i = 0; i < DTYPES; i++) {
        uint32_t code = constant("dtype", dtypes[i].name);
        if (code < LENGTH(dtypes_by_code)) dtypes_by_code[code] = &dtypes[i];
    }
    return 0;
}

static void bind_cuda(void) {
    if (bind_symbols("libtorch_cuda.so", in_cuda_builds, LENGTH(in_cuda_builds)))
        torch.current_stream = NULL;
}

/* Put off until a CUDA call comes, since a program may load that half of torch late. */
void find_torch_cuda(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, bind_cuda);
}

int torch_failed(const char *caller, const char *action) {
    const char *reason = torch.last_exception ? torch.last_exception() : "it has logged why";
    /* torch's C interface gives every error the same code, so only its text tells this one. */
    FailureKind kind = strstr(reason, "out of memory") ? OUT_OF_MEMORY : TORCH_FAILED;
    return fail(kind, "%s: torch could not %s: %s", caller, action, reason);
}

const DType *describe_dtype(int32_t code) {
    return (uint32_t)code < LENGTH(dtypes_by_code) ? dtypes_by_code[code] : NULL;
}

Tensor retain_tensor(Tensor tensor) {
    Tensor copy = NULL;
    if (tensor) torch.new_handle(tensor, &copy);
    return copy;
}

void release_tensor(Tensor tensor) {
    if (tensor) torch.delete_tensor(tensor);
}
