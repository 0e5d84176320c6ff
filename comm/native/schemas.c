/* The operators' schemas, and their kernels' side of the dispatcher's stack.
 *
 * Saved programs hold these names and arguments, so they can never change. Each operator has a twin
 * that also takes and returns an empty token, which a compiler sees as a dependency. */
#include "native.h"

static bool takes_tensor(const Row *row) { return row->input || row->output; }

/* A kernel owns its arguments, and reports failure by having torch throw through it. */
static void run_kernel(Operation operation, bool ordered, Value *stack) {
    const Row *row = &collectives[operation];
    Arguments a = {.operation = operation, .caller = row->name};
    const Value *next = stack;
    Tensor x = NULL, token = NULL, result = NULL;
    void *reduction = NULL;
    if (ordered) release_tensor((Tensor)*next++);
    if (takes_tensor(row)) x = (Tensor)*next++;
    void *group = (void *)*next++;
    torch.string_text(group, &a.group);
    a.size = *next++;
    if (rank_argument(row)) a.root = *next++;
    if (row->flow == TWO_PEERS) a.source = *next++;
    if (takes_dim(row)) a.dim = *next++;
    if (row->reduces) torch.string_text(reduction = (void *)*next, &a.reduction);

    int failed = (ordered && allocate_empty(a.caller, &token)) || execute(&a, x, &result);
    release_tensor(x);
    torch.delete_string(group);
    if (reduction) torch.delete_string(reduction);
    if (failed) {
        release_tensor(token);
        torch.check(false, row->name, __FILE__, __LINE__, thread_failure()->text);
    }
    if (ordered) *stack++ = (Value)token;
    if (result) *stack = (Value)result;
}

#define KERNELS(code, name, ...) \
    static void name##_plain(Value *stack, uint64_t arguments, uint64_t results) { \
        (void)arguments, (void)results, run_kernel(OP_##code, false, stack); \
    } \
    static void name##_ordered(Value *stack, uint64_t arguments, uint64_t results) { \
        (void)arguments, (void)results, run_kernel(OP_##code, true, stack); \
    }
COLLECTIVES(KERNELS)

#define PAIR(code, name, ...) {name##_plain, name##_ordered},
static Kernel *const kernels[][2] = {COLLECTIVES(PAIR)};

typedef struct { void *definitions, *cpu, *cuda, *any_device; } Libraries;

static int define(const Libraries *libraries, Operation operation, bool ordered) {
    static const char *const results[] = {"()", "Tensor", "(Tensor, Tensor)"};
    const Row *row = &collectives[operation];
    const char *rank = rank_argument(row);
    char name[64], schema[256];
    snprintf(name, sizeof name, ordered ? "_ordered_%s" : "%s", row->name);
    snprintf(schema, sizeof schema, "%s(%s%sstr group, int size%s%s%s%s%s) -> %s", name,
             ordered ? "Tensor token, " : "",
             row->input ? "Tensor x, " : row->output ? "Tensor like, " : "",
             rank ? ", int " : "", rank ? rank : "", row->flow == TWO_PEERS ? ", int src" : "",
             takes_dim(row) ? ", int dim" : "", row->reduces ? ", str op" : "",
             results[ordered + takes_tensor(row)]);
    TRY(torch.define(libraries->definitions, schema));
    Kernel *kernel = kernels[operation][ordered];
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
    for (int i = 0; i < OPERATIONS && !failed; i++)
        failed = define(&libraries, i, false) || define(&libraries, i, true);
    return failed ? torch_failed("ncclinkOpsRegister", "register the operators") : 0;
}
