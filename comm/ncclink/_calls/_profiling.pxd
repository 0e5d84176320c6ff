from cpython.dict cimport PyDict_GetItemWithError
from cpython.object cimport PyObject


cdef extern from "Python.h":
    PyObject* Py_False

cdef object switches, switch

cdef inline bint is_profiling() except -1:
    cdef PyObject* found = PyDict_GetItemWithError(switches, switch)
    return found != NULL and found != Py_False and is_switched_on()

cpdef bint is_switched_on() except -1
cdef object profiled(str caller, x)
