/* What the files of the operator library share. Functions that return an int give 0, or -1 with
 * the thread's failure set. */
#pragma once

#define _GNU_SOURCE
#include "rules.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define TRY(result) \
    do { \
        if (result) return -1; \
    } while (0)

Failure *thread_failure(void);
#define fail(...) refuse(thread_failure(), __VA_ARGS__)

/* ---- torch.c: torch's stable C interface ---- */

typedef uint64_t Value; /* an argument or a result on the dispatcher's stack */
typedef void Kernel(Value *stack, uint64_t arguments, uint64_t results);
#define TORCH_2_11 (2ull << 56 | 11ull << 48)

typedef struct {
    int32_t cpu, cuda, uint8;
    int (*open_definitions)(const char *, const char *, uint32_t, void **);
    int (*open_kernels)(const char *, const char *, const char *, uint32_t, void **);
    int (*define)(void *, const char *);
    int (*implement)(void *, const char *, Kernel *, uint64_t);
    int (*dispatch)(const char *, const char *, Value *, uint64_t);
    void (*check)(bool, const char *, const char *, uint32_t, const char *);
    int (*string_text)(void *, const char **);
    int (*delete_string)(void *);
    int (*new_list)(size_t, void **), (*delete_list)(void *), (*append)(void *, Value);
    int (*list_length)(void *, size_t *), (*list_item)(void *, size_t, Value *);
    int (*new_handle)(Tensor, Tensor *);
    int (*delete_tensor)(Tensor);
    int (*dimensions)(Tensor, int64_t *), (*elements)(Tensor, int64_t *);
    int (*storage_bytes)(Tensor, int64_t *);
    int (*sizes)(Tensor, int64_t **);
    int (*dtype)(Tensor, int32_t *), (*device_type)(Tensor, int32_t *);
    int (*device_index)(Tensor, int32_t *);
    int (*is_contiguous)(Tensor, bool *);
    int (*data)(Tensor, char **);
    size_t (*element_bytes)(int32_t);
    int (*empty)(int64_t, const int64_t *, const int64_t *, int32_t, int32_t, int32_t, Tensor *);
    int (*view)(Tensor, int64_t, const int64_t *, const int64_t *, int64_t, Tensor *);
    int (*copy)(Tensor, Tensor, int32_t);
    int (*zero)(Tensor);
    bool (*records_gradients)(void);
    void (*record_gradients)(bool);
    const char *(*last_exception)(void); /* NULL before 2.13 */
    /* NULL in a build without CUDA. */
    int (*current_stream)(int32_t, size_t *);
    int (*synchronize_stream)(size_t, int32_t);
    int (*enter_device)(int32_t, void **), (*leave_device)(void *);
} Torch;

extern Torch torch;

int find_torch(void);
void find_torch_cuda(void);
int torch_failed(const char *caller, const char *action);
const DType *describe_dtype(int32_t code); /* or NULL */
Tensor retain_tensor(Tensor tensor);
void release_tensor(Tensor tensor);

/* ---- names.c ---- */

int bind_name(const char *name, const Member *member);
void unbind_name(const char *name, size_t key);
void unbind_names_of(void *comm);
int find_name(const char *name, Member *member); /* sets no failure */

/* ---- direct.c and process_group.c: two ways to run a request ---- */

int bind_comm(const char *name, void *comm, void *nccl);
void unbind_comm(void *comm);
int run_on_process_group(const Member *member, Request *request);

/* ---- execute.c and schemas.c: the operators ---- */

typedef struct {
    int32_t dtype, device_type, device_index;
    int64_t dimensions, *sizes;
} Layout;

int allocate(const char *caller, const Layout *layout, Tensor *tensor);
int allocate_empty(const char *caller, Tensor *tensor);
int execute(Arguments *arguments, Tensor x, Tensor *result);
int run_operator(int number, Tensor x, const char *group, const int64_t *numbers,
                 const char *reduction, Tensor *result);
int register_operators(void);
