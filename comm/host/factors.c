/* Pre-multiplied sums. An op's number is its place in its communicator's table, disguised so that
 * another communicator does not take it for its own. */
#include "host.h"

#include "readable.h"

enum { HOST_SCALAR = 1, MOST_FACTORS = 1 << 16 };

static int first_op(const Comm *comm) {
    return (int)((uintptr_t)comm->handle / 16 % 0x7ffe + 1) * MOST_FACTORS;
}

static Factor *factor_of(Comm *comm, int op) {
    size_t place = (size_t)op - first_op(comm);
    return place < comm->factor_count && comm->factors[place].present ? &comm->factors[place] : NULL;
}

/* Turns a call with such an op into a sum and its factor. */
ncclResult_t find_factor(Comm *comm, const char *caller, Signature *call, Factor *factor) {
    if (call->op >= 0 && call->op < ncclNumOps) return ncclSuccess;
    const Factor *found = factor_of(comm, call->op);
    if (!found) return fail(ncclInvalidArgument, "%s: unknown reduction %d", caller, call->op);
    call->op = ncclSum;
    *factor = *found;
    if (!call->count) return ncclSuccess;
    if (found->type != call->type)
        return fail(ncclInvalidArgument, "%s: the reduction was made for another type", caller);
    if (!found->address || address_is_readable(found->address)) return ncclSuccess;
    return fail(ncclInvalidArgument, "%s: the reduction's scalar is not in host memory", caller);
}

static ncclResult_t create(Comm *comm, int *op, const void *scalar, int type, int residence) {
    TRY(require(op, "the address for the reduction"));
    TRY(require(scalar, "the scalar"));
    TRY(comm_ready(comm));
    Factor factor = {true, type, residence == HOST_SCALAR ? NULL : scalar, {0}};
    if (residence == HOST_SCALAR) {
        if (type < 0 || type >= ncclNumTypes) return fail(ncclInternalError, "unknown type %d", type);
        memcpy(factor.value, scalar, type_bytes(type));
    }
    size_t place = 0;
    while (place < comm->factor_count && comm->factors[place].present) place++;
    if (place == comm->factor_count) {
        Factor *more = place < MOST_FACTORS ? realloc(comm->factors, (place + 1) * sizeof *more) : NULL;
        if (!more) return fail(ncclSystemError, "too many reductions");
        comm->factors = more;
        comm->factor_count++;
    }
    comm->factors[place] = factor;
    *op = first_op(comm) + place;
    return ncclSuccess;
}

EXPORT ncclResult_t ncclRedOpCreatePreMulSum(int *op, void *scalar, int type, int residence,
                                             ncclComm_t handle) {
    WITH_COMM("RedOpCreatePreMulSum", create(comm, op, scalar, type, residence));
}

static ncclResult_t destroy(Comm *comm, int op) {
    Factor *found = factor_of(comm, op);
    if (!found) return fail(ncclInvalidArgument, "reduction %d was not made on this communicator", op);
    found->present = false;
    return ncclSuccess;
}

EXPORT ncclResult_t ncclRedOpDestroy(int op, ncclComm_t handle) {
    WITH_COMM("RedOpDestroy", destroy(comm, op));
}
