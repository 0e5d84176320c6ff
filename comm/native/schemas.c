/* The operators' schemas, and their kernels' side of the dispatcher's stack.
 *
 * Saved programs hold these names and arguments, so they can never change. Each operator has a twin
 * that also takes and returns an empty token, which a compiler sees as a dependency. */
#include "native.h"

#include <stdio.h>

/* (operation, name, tensor, later arguments, where those go: `r`oot, `s`ource, `d`im or `o`p) */
#define OPERATORS(X) \
    X(OP_ALL_REDUCE, all_reduce, "x", ", str op", "o") \
    X(OP_BROADCAST, broadcast, "x", ", int root", "r") \
    X(OP_REDUCE, reduce, "x", ", int root, str op", "ro") \
    X(OP_ALL_GATHER, all_gather, "x", ", int dim", "d") \
    X(OP_REDUCE_SCATTER, reduce_scatter, "x", ", int dim, str op", "do") \
    X(OP_ALL_TO_ALL, all_to_all, "x", "", "") \
    X(OP_GATHER, gather, "x", ", int root", "r") \
    X(OP_SCATTER, scatter, "x", ", int root", "r") \
    X(OP_SEND, send, "x", ", int peer", "r") \
    X(OP_RECV, recv, "like", ", int peer", "r") \
    X(OP_SEND_RECV, sendrecv, "x", ", int dst, int src", "rs") \
    X(OP_BARRIER, barrier, NULL, "", "")

typedef struct {
    const char *name, *tensor, *later_arguments, *places;
    Kernel *plain, *ordered;
} Operator;

static const Operator operators[OP_BARRIER + 1];

/* A kernel owns its arguments, and reports failure by having torch throw through it. */
static void run_kernel(Operation operation, bool ordered, Value *stack) {
    const Operator *operator = &operators[operation];
    Arguments a = {.operation = operation, .caller = operator->name};
    const Value *next = stack;
    Tensor token = NULL, result = NULL;
    void *reduction = NULL;
    if (ordered) release_tensor((Tensor)*next++);
    if (operator->tensor) a.x = (Tensor)*next++;
    void *group = (void *)*next++;
    torch.string_text(group, &a.group);
    a.size = *next++;
    for (const char *place = operator->places; *place; place++, next++) {
        if (*place == 'o') torch.string_text(reduction = (void *)*next, &a.reduction);
        else *(*place == 'r' ? &a.root : *place == 's' ? &a.source : &a.dim) = *next;
    }

    int failed = (ordered && allocate_empty(a.caller, &token)) || execute(&a, &result);
    release_tensor(a.x);
    torch.delete_string(group);
    if (reduction) torch.delete_string(reduction);
    if (failed) {
        release_tensor(token);
        torch.check(false, operator->name, __FILE__, __LINE__, thread_failure()->text);
    }
    if (ordered) *stack++ = (Value)token;
    if (result) *stack = (Value)result;
}

#define KERNELS(operation, name, ...) \
    static void name##_plain(Value *stack, uint64_t arguments, uint64_t results) { \
        (void)arguments, (void)results, run_kernel(operation, false, stack); \
    } \
    static void name##_ordered(Value *stack, uint64_t arguments, uint64_t results) { \
        (void)arguments, (void)results, run_kernel(operation, true, stack); \
    }
OPERATORS(KERNELS)

#define ROW(operation, name, ...) [operation] = {#name, __VA_ARGS__, name##_plain, name##_ordered},
static const Operator operators[] = {OPERATORS(ROW)};

typedef struct { void *definitions, *cpu, *cuda, *any_device; } Libraries;

static int define(const Libraries *libraries, const Operator *operator, bool ordered) {
    char name[64], tensor[32] = "", schema[256];
    snprintf(name, sizeof name, ordered ? "_ordered_%s" : "%s", operator->name);
    if (operator->tensor) snprintf(tensor, sizeof tensor, "Tensor %s, ", operator->tensor);
    static const char *const results[] = {"()", "Tensor", "(Tensor, Tensor)"};
    snprintf(schema, sizeof schema, "%s(%s%sstr group, int size%s) -> %s", name,
             ordered ? "Tensor token, " : "", tensor, operator->later_arguments,
             results[ordered + (operator->tensor != NULL)]);
    TRY(torch.define(libraries->definitions, schema));
    Kernel *kernel = ordered ? operator->ordered : operator->plain;
    if (!operator->tensor) return torch.implement(libraries->any_device, name, kernel, TORCH_2_11);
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
    for (size_t i = 0; i < LENGTH(operators) && !failed; i++)
        failed = define(&libraries, &operators[i], false) || define(&libraries, &operators[i], true);
    return failed ? torch_failed("ncclinkOpsRegister", "register the operators") : 0;
}
