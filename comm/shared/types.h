/* The one list of element types, and the one list of reductions. */
#pragma once

#include "failure.h"
#include "nccl_abi.h"

/* NCCL has no arithmetic for an OPAQUE type, so that can only be moved, as bytes. */
typedef enum { NUMBER, COMPLEX, BOOLEAN, OPAQUE } Family;

typedef struct {
    const char *name; /* as in torch and NumPy */
    Family family;
    int nccl_type;
    size_t itemsize, parts; /* the bytes, and NCCL's elements, in one of ours */
    unsigned code, lanes;   /* DLPack's */
} DType;

#define OWN_TYPE(nccl_type, name, bytes, code) \
    [nccl_type] = {name, NUMBER, nccl_type, bytes, 1, code, 1}

/* NCCL's own types come first, so their codes are their places. */
static const DType dtypes[] = {
    OWN_TYPE(ncclInt8, "int8", 1, 0),          OWN_TYPE(ncclUint8, "uint8", 1, 1),
    OWN_TYPE(ncclInt32, "int32", 4, 0),        OWN_TYPE(ncclUint32, "uint32", 4, 1),
    OWN_TYPE(ncclInt64, "int64", 8, 0),        OWN_TYPE(ncclUint64, "uint64", 8, 1),
    OWN_TYPE(ncclFloat16, "float16", 2, 2),    OWN_TYPE(ncclFloat32, "float32", 4, 2),
    OWN_TYPE(ncclFloat64, "float64", 8, 2),    OWN_TYPE(ncclBfloat16, "bfloat16", 2, 4),
    OWN_TYPE(ncclFloat8e4m3, "float8_e4m3fn", 1, 10),
    OWN_TYPE(ncclFloat8e5m2, "float8_e5m2", 1, 12),
    {"complex32", COMPLEX, ncclFloat16, 4, 2, 5, 1},
    {"complex64", COMPLEX, ncclFloat32, 8, 2, 5, 1},
    {"complex128", COMPLEX, ncclFloat64, 16, 2, 5, 1},
    {"bool", BOOLEAN, ncclUint8, 1, 1, 6, 1},
    {"int16", OPAQUE, ncclUint8, 2, 2, 0, 1},
    {"uint16", OPAQUE, ncclUint8, 2, 2, 1, 1},
    {"float8_e4m3fnuz", OPAQUE, ncclUint8, 1, 1, 11, 1},
    {"float8_e5m2fnuz", OPAQUE, ncclUint8, 1, 1, 13, 1},
    {"float8_e8m0fnu", OPAQUE, ncclUint8, 1, 1, 14, 1},
    {"float4_e2m1fn_x2", OPAQUE, ncclUint8, 1, 1, 17, 2},
};
enum { DTYPES = sizeof dtypes / sizeof *dtypes, HAS_FLOAT8 = 22403 /* the first such NCCL */ };

static const char *const reductions[ncclNumOps] = {"sum", "prod", "max", "min", "avg"};
#define REDUCTION_CURE "pass 'sum', 'prod', 'min', 'max' or 'avg'"

/* Refuses a reduction that NCCL cannot compute for this type, or gives the one that stands for it. */
static inline int fit_reduction(const char *caller, const DType *dtype, int *op, Failure *failure) {
    const char *cure = NULL;
    if (dtype->family == OPAQUE) cure = "convert it to a 32-bit type";
    if (dtype->family == COMPLEX && *op != ncclSum && *op != ncclAvg) cure = "use 'sum' or 'avg'";
    if (dtype->family == BOOLEAN && *op == ncclAvg) cure = "convert it to a float type";
    if (dtype->family == NUMBER && dtype->nccl_type <= ncclUint8 && *op == ncclAvg)
        cure = "it would overflow in the sum, so convert it to int32";
    if (cure)
        return refuse(failure, BAD_VALUE, "%s: NCCL cannot compute op='%s' for x of type %s; %s",
                      caller, reductions[*op], dtype->name, cure);
    /* These keep every byte 0 or 1. */
    if (dtype->family == BOOLEAN) *op = *op == ncclSum || *op == ncclMax ? ncclMax : ncclMin;
    return 0;
}
