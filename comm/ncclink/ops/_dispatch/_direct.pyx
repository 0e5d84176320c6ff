"""Calls an op's kernel directly where torch's dispatcher would only pass the call on.

The dispatcher would otherwise be most of an op's cost. A profiler, a mode, a tracer or an unusual
tensor needs it, and so gets it.

The call goes through torch's stable C interface, or before torch 2.14 through one C++ function. If
that is missing, every op takes the dispatcher, and `tests/ops/test_eager.py` fails.
"""

from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.ref cimport Py_DECREF, PyObject
from libc.stdint cimport int64_t

from ..._bindings._operators cimport Tensor, bridge
from ..._calls._profiling cimport is_profiling

from typing import Any

import torch

from ...torch._compat import direct_calls, dispatcher
from . import _native
from ._errors import raise_real_error


cdef extern from "Python.h":
    const char* PyUnicode_AsUTF8(object) except NULL
    bint PyUnicode_IS_ASCII(object)

ctypedef int (*FromPython)(object, Tensor*) noexcept
ctypedef int (*ToPython)(Tensor, void*, PyObject**) noexcept
ctypedef object (*Wrap)(Tensor)

cdef size_t from_python, to_python, member_offset, wrap
from_python, to_python, member_offset, wrap = direct_calls.find_conversions()
cdef object PlainTensor = torch.Tensor, Parameter = torch.nn.Parameter
cdef object is_grad_enabled = torch.is_grad_enabled
# Where `bridge.run` takes each argument that is a number.
cdef dict PLACES = {"size": 0, "root": 1, "peer": 1, "dst": 1, "src": 2, "dim": 3}


cdef Tensor handle_of(x) noexcept:
    """A new handle, for the caller to release."""
    cdef Tensor handle = NULL
    if not from_python:
        return bridge.retain(<Tensor>(<char*><void*>x + member_offset))
    (<FromPython>from_python)(x, &handle)
    return handle


cdef object tensor_of(Tensor handle):
    cdef PyObject* tensor = NULL
    if not to_python:
        return (<Wrap>wrap)(handle)
    if (<ToPython>to_python)(handle, NULL, &tensor):
        raise MemoryError("torch could not make the result of an op a Python object")
    result = <object>tensor
    Py_DECREF(result)  # torch's reference is now ours
    return result


cdef object run_kernel(operator, x, tuple others):
    """Returns None, without running it, for arguments that the dispatcher should judge."""
    cdef int64_t[4] numbers = [0, 0, 0, 0]
    cdef int64_t number
    cdef const char* reduction = NULL
    cdef int failed, overflow, index = 0, code = operator.number
    for name in ("size",) + <tuple>operator.later:
        index += 1
        value = others[index]
        if type(value) is int and name in PLACES:
            number = PyLong_AsLongLongAndOverflow(value, &overflow)
            if overflow or not -(1 << 30) < number < (1 << 30):
                return None
            numbers[<int>PLACES[name]] = number
        elif type(value) is str and name == "op" and PyUnicode_IS_ASCII(value):
            reduction = PyUnicode_AsUTF8(value)
        else:
            return None
    cdef const char* group = PyUnicode_AsUTF8(others[0])
    cdef Tensor given = handle_of(x), result = NULL
    if given == NULL:
        return None
    with nogil:
        failed = bridge.run(code, given, group, numbers, reduction, &result)
    bridge.release(given)
    if failed:
        raise_real_error(None, operator, x, others)
    try:
        return tensor_of(result)
    finally:
        bridge.release(result)


def call(operator: Any, x: Any, tuple others not None, record: Any = None) -> torch.Tensor:
    """`record` is the rule that the dispatcher applies to a result that needs a gradient."""
    cdef bint is_plain = type(x) is PlainTensor or type(x) is Parameter
    if is_plain and (to_python or wrap) and not direct_calls.needs_dispatcher(operator.op, x):
        if not is_profiling() and (y := run_kernel(operator, x, others)) is not None:
            return record(operator, x, y, others) if x.requires_grad and is_grad_enabled() else y
    _native.forget_failure()
    try:
        return dispatcher.call_operator(operator.op, x, *others)
    except RuntimeError as error:
        raise_real_error(error, operator, x, others)
