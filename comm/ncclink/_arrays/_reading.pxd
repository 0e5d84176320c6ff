from ._kind cimport Array, ArrayKind

cdef enum Use:
    SHAPE_ONLY, INPUT, OUTPUT, OUTPUT_BELOW_AUTOGRAD

cdef ArrayKind kind_of(str caller, str name, x)
cdef ArrayKind read_array(str caller, str name, x, Use use, int device, Array* array)
