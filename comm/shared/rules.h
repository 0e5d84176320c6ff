/* Refuses bad arguments before anything is sent. ops/_rules.py words the same refusals for
 * tracing, and a test compares the two. */
#include "native.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static int check_rank(const Arguments *a, const char *name, int64_t value) {
    if (value >= 0 && value < a->size) return 0;
    return fail(BAD_VALUE, "%s: %s=%" PRId64 " is out of range; the group has %d ranks, so pass 0 "
                           "to %d", a->caller, name, value, (int)a->size, (int)a->size - 1);
}

static int check_ranks(const Arguments *a, int rank) {
    if (a->operation == OP_SEND_RECV) {
        TRY(check_rank(a, "dst", a->root) || check_rank(a, "src", a->source));
        if ((a->root == rank) == (a->source == rank)) return 0;
        return fail(BAD_VALUE, "sendrecv: only one of dst=%d and src=%d is this rank itself; a "
                               "rank that sends to itself must receive from itself",
                    (int)a->root, (int)a->source);
    }
    if (a->operation != OP_SEND && a->operation != OP_RECV) return check_rank(a, "root", a->root);
    TRY(check_rank(a, "peer", a->root));
    if (a->root != rank) return 0;
    return fail(BAD_VALUE, "%s: peer=%d is this rank itself, and would wait forever; use sendrecv",
                a->caller, rank);
}

static const char *show_shape(const Layout *layout, char *text, size_t room) {
    size_t used = 0;
    text[0] = 0;
    for (int64_t i = 0; i < layout->dimensions && used < room; i++)
        used += snprintf(text + used, room - used, i ? ", %" PRId64 : "%" PRId64, layout->sizes[i]);
    if (layout->dimensions == 1) snprintf(text + used, room - used, ",");
    return text;
}

static int check_shape(Arguments *a) {
    const Layout *layout = &a->layout;
    char shape[400];
    int64_t axes = layout->dimensions ? layout->dimensions : 1;
    if (axes > MOST_DIMENSIONS)
        return fail(BAD_VALUE, "%s: x has more than %d dimensions; reshape it", a->caller,
                    MOST_DIMENSIONS);
    if (a->dim < -axes || a->dim >= axes)
        return fail(BAD_VALUE, "%s: dim=%" PRId64 " is out of range; x has shape (%s), so pass %d "
                               "to %d", a->caller, a->dim, show_shape(layout, shape, sizeof shape),
                    (int)-axes, (int)axes - 1);
    if (a->dim < 0) a->dim += axes;
    bool cuts = a->operation == OP_REDUCE_SCATTER || a->operation == OP_SCATTER ||
                a->operation == OP_ALL_TO_ALL;
    if (!cuts || (layout->dimensions && layout->sizes[a->dim] % a->size == 0)) return 0;
    return fail(BAD_VALUE, "%s: x has shape (%s), which cannot be cut into %d parts along dim %d; "
                           "make that dim a multiple of %d", a->caller,
                show_shape(layout, shape, sizeof shape), (int)a->size, (int)a->dim, (int)a->size);
}

static int read_reduction(const Arguments *a, const DType *dtype, int *op) {
    static const char *const names[] = {"sum", "prod", "max", "min", "avg"}; /* in NCCL's order */
    for (*op = 0; strcmp(names[*op], a->reduction) != 0;)
        if (++*op == LENGTH(names))
            return fail(BAD_VALUE, "%s: op='%s' is not a reduction; pass 'sum', 'prod', 'min', "
                                   "'max' or 'avg'", a->caller, a->reduction);
    const char *cure = NULL;
    if (dtype->family == OPAQUE) cure = "convert it to a 32-bit type";
    if (dtype->family == COMPLEX && *op != ncclSum && *op != ncclAvg) cure = "use 'sum' or 'avg'";
    if (dtype->family == BOOLEAN && *op == ncclAvg) cure = "convert it to a float type";
    if (cure)
        return fail(BAD_VALUE, "%s: NCCL cannot compute op='%s' for x of type %s; %s", a->caller,
                    a->reduction, dtype->name, cure);
    /* These keep every byte 0 or 1. */
    if (dtype->family == BOOLEAN) *op = *op == ncclSum || *op == ncclMax ? ncclMax : ncclMin;
    return 0;
}

bool reads_input(const Arguments *a, int rank) {
    if (a->operation == OP_BROADCAST || a->operation == OP_SCATTER) return a->root == rank;
    return a->operation != OP_RECV;
}

static int check_memory(const Arguments *a, const Member *member) {
    const char *name = a->operation == OP_RECV ? "like" : "x";
    if (a->layout.device_type == torch.cpu && !member->takes_host)
        return fail(BAD_VALUE, "%s: %s is in host memory, which NCCL cannot use; move it to device "
                               "%d, or use the host library (`ncclink host COMMAND`)", a->caller,
                    name, member->device);
    int device = a->layout.device_index;
    if (a->layout.device_type != torch.cpu && member->device >= 0 && device != member->device)
        return fail(BAD_VALUE, "%s: %s is on device %d, but the communicator is on device %d; move "
                               "it there", a->caller, name, device, member->device);
    int64_t elements = 0, stored = 0;
    torch.elements(a->x, &elements);
    if (!elements || !reads_input(a, member->rank)) return 0;
    if (torch.storage_bytes(a->x, &stored) == 0 && stored) return 0;
    return fail(BAD_VALUE, "%s: x holds no memory, as after a storage's resize_(0); pass a tensor "
                           "with storage", a->caller);
}

int check_arguments(Arguments *a, Member *member, Call *call) {
    if (find_name(a->group, member))
        return fail(UNKNOWN_NAME, "%s: no open group has the name '%s'; give one that name with "
                                  "ncclink.ops.register, or ncclinkOpsBind", a->caller, a->group);
    if (member->size != a->size)
        return fail(BAD_VALUE, "%s: the program was made for a group of %" PRId64 " ranks, but "
                               "'%s' has %d; register a group of that size, or trace again",
                    a->caller, a->size, a->group, member->size);
    TRY(check_ranks(a, member->rank));
    *call = (Call){.operation = a->operation, .root = a->root, .source = a->source};
    if (!a->x) return 0;
    TRY(check_shape(a));
    const DType *dtype = describe_dtype(a->layout.dtype);
    call->type = dtype->nccl_type;
    if (a->reduction) TRY(read_reduction(a, dtype, &call->op));
    return check_memory(a, member);
}
