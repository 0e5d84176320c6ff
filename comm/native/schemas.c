/* The operators' schemas, and their kernels' side of the dispatcher's stack.
 *
 * Saved programs hold these names and arguments, so they can never change. Each operator has a twin
 * that also takes and returns an empty token, which a compiler sees as a dependency. */
#include "native.h"

#include <stdlib.h>

static bool takes_tensor(const Row *row) { return row->input || row->output; }

static Arguments arguments_of(int number) {
    const Operator *operator = &operators[number];
    return (Arguments){.number = number, .operation = operator->operation,
                       .caller = caller_of(operator)};
}

int run_operator(int number, Tensor x, const char *group, const int64_t *numbers,
                 const char *reduction, Tensor *result) {
    Arguments a = arguments_of(number);
    a.group = group, a.reduction = reduction;
    a.size = numbers[0], a.root = numbers[1], a.source = numbers[2], a.dim = numbers[3];
    bool was_recording = torch.records_gradients();
    torch.record_gradients(false);
    int failed = execute(&a, x, result);
    torch.record_gradients(was_recording);
    return failed;
}

/* Consumes the one or two lists at `lists`. */
static int read_sizes(Arguments *a, const Value *lists, bool has_two) {
    void *both[] = {(void *)lists[0], (void *)lists[has_two]};
    size_t lengths[2] = {0, 0};
    torch.list_length(both[0], &lengths[0]), torch.list_length(both[1], &lengths[1]);
    Value *next = (Value *)(a->sizes = malloc((lengths[0] + lengths[1] + 1) * sizeof *a->sizes));
    for (int side = 0; side < 2 && next; side++) {
        a->lengths[side] = lengths[side];
        for (size_t i = 0; i < lengths[side]; i++) torch.list_item(both[side], i, next++);
    }
    for (int side = 0; side <= has_two; side++) torch.delete_list(both[side]);
    return a->sizes ? 0 : fail(OUT_OF_MEMORY, "%s: there is no memory for the sizes", a->caller);
}

/* A kernel owns its arguments, and reports failure by having torch throw through it. */
static void run_kernel(int number, bool ordered, Value *stack) {
    const Operator *operator = &operators[number];
    const Row *row = &collectives[operator->operation];
    Arguments a = arguments_of(number);
    int failed = 0;
    const Value *next = stack;
    Tensor x = NULL, token = NULL, result = NULL;
    void *reduction = NULL;
    if (ordered) {
        int64_t bytes = 0;
        torch.storage_bytes((Tensor)*next, &bytes);
        a.is_skipped = bytes == SKIP_BYTES;
        release_tensor((Tensor)*next++);
    }
    if (takes_tensor(row)) x = (Tensor)*next++;
    void *group = (void *)*next++;
    torch.string_text(group, &a.group);
    a.size = *next++;
    if (rank_argument(row)) a.root = *next++;
    if (row->flow == TWO_PEERS) a.source = *next++;
    if (operator->form == UNEVEN) {
        if (!takes_two_lists(row)) a.rank = *next++;
        failed = read_sizes(&a, next, takes_two_lists(row));
        next += 1 + takes_two_lists(row);
    } else if (takes_dim(row)) {
        a.dim = *next++;
    }
    if (takes_reduction(operator)) torch.string_text(reduction = (void *)*next, &a.reduction);

    failed = failed || (ordered && allocate_empty(a.caller, &token)) || execute(&a, x, &result);
    free(a.sizes);
    release_tensor(x);
    torch.delete_string(group);
    if (reduction) torch.delete_string(reduction);
    if (failed) {
        release_tensor(token);
        torch.check(false, a.caller, __FILE__, __LINE__, thread_failure()->text);
    }
    if (ordered) *stack++ = (Value)token;
    if (result) *stack = (Value)result;
}

#define KERNELS(name, ...) \
    static void name##_plain(Value *stack, uint64_t arguments, uint64_t results) { \
        (void)arguments, (void)results, run_kernel(OPERATOR_##name, false, stack); \
    } \
    static void name##_ordered(Value *stack, uint64_t arguments, uint64_t results) { \
        (void)arguments, (void)results, run_kernel(OPERATOR_##name, true, stack); \
    }
#define KERNELS_OF_ROW(code, name, ...) KERNELS(name)
COLLECTIVES(KERNELS_OF_ROW) OTHER_OPERATORS(KERNELS)

#define PAIR(name, ...) {name##_plain, name##_ordered},
#define PAIR_OF_ROW(code, name, ...) PAIR(name)
static Kernel *const kernels[][2] = {COLLECTIVES(PAIR_OF_ROW) OTHER_OPERATORS(PAIR)};

typedef struct { void *definitions, *cpu, *cuda, *any_device; } Libraries;

static int define(const Libraries *libraries, int number, bool ordered) {
    static const char *const results[] = {"()", "Tensor", "(Tensor, Tensor)"};
    const Operator *operator = &operators[number];
    const Row *row = &collectives[operator->operation];
    const char *rank = rank_argument(row), *parts = takes_dim(row) ? ", int dim" : "";
    if (operator->form == UNEVEN)
        parts = takes_two_lists(row) ? ", SymInt[] send_sizes, SymInt[] recv_sizes"
                                     : ", int rank, SymInt[] sizes";
    char name[64], schema[256];
    snprintf(name, sizeof name, ordered ? "_ordered_%s" : "%s", operator->name);
    snprintf(schema, sizeof schema, "%s(%s%sstr group, int size%s%s%s%s%s) -> %s", name,
             ordered ? "Tensor token, " : "",
             row->input ? "Tensor x, " : row->output ? "Tensor like, " : "",
             rank ? ", int " : "", rank ? rank : "", row->flow == TWO_PEERS ? ", int src" : "",
             parts, takes_reduction(operator) ? ", str op" : "",
             results[ordered + takes_tensor(row)]);
    TRY(torch.define(libraries->definitions, schema));
    Kernel *kernel = kernels[number][ordered];
    if (!takes_tensor(row)) return torch.implement(libraries->any_device, name, kernel, TORCH_2_11);
    /* Other kinds of tensor have no plain memory. LazyTensor's own fallback brings it here. */
    return torch.implement(libraries->cpu, name, kernel, TORCH_2_11) ||
           torch.implement(libraries->cuda, name, kernel, TORCH_2_11);
}

int register_operators(void) {
    Libraries libraries; /* never deleted, since that would unregister everything */
    const char *space = "ncclink", *any = "CompositeExplicitAutograd";
    int failed = torch.open_definitions(space, __FILE__, __LINE__, &libraries.definitions) ||
                 torch.open_kernels(space, "CPU", __FILE__, __LINE__, &libraries.cpu) ||
                 torch.open_kernels(space, "CUDA", __FILE__, __LINE__, &libraries.cuda) ||
                 torch.open_kernels(space, any, __FILE__, __LINE__, &libraries.any_device);
    for (int i = 0; i < OPERATORS && !failed; i++)
        failed = define(&libraries, i, false) || define(&libraries, i, true);
    return failed ? torch_failed("ncclinkOpsRegister", "register the operators") : 0;
}
