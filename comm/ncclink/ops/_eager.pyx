"""Runs an op's kernel without the dispatcher, where that would only pass the call on.

The dispatcher and Python's share of autograd would otherwise be most of an op's cost.
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t

from .._bindings._operators cimport Tensor, bridge
from .._calls._profiling cimport is_profiling

from typing import Any

import torch

from ..torch._compat import dispatcher
from . import _names
from ._linking import link_unobserved


cdef extern from "Python.h":
    const char* PyUnicode_AsUTF8(object) except NULL

ctypedef object (*Wrap)(Tensor)
cdef Wrap wrap
cdef size_t member_offset, keys_offset
cdef tuple observers, switches
cdef object is_grad_enabled = torch.is_grad_enabled
cdef object PlainTensor = torch.Tensor, Parameter = torch.nn.Parameter
cdef dict entries = _names.by_name
cdef dict is_ordinary = {}  # by a tensor's dispatch keys

if (found := dispatcher.find_bypass()) is not None:
    wrap, member_offset, keys_offset = <Wrap><size_t>found.wrap, found.member, found.keys
    observers, switches = found.observers, found.switches


cdef inline Tensor handle_of(x) noexcept:
    return <Tensor>(<char*><void*>x + member_offset)


cdef bint is_plain(x) except -1:
    if wrap == NULL or (type(x) is not PlainTensor and type(x) is not Parameter) or is_profiling():
        return False
    for is_observing in observers:
        if is_observing():
            return False
    for namespace, name, quiet in switches:
        if (<dict>namespace).get(name, True) != quiet:
            return False
    keys = (<uint64_t*>((<char**>handle_of(x))[0] + keys_offset))[0]
    answer = is_ordinary.get(keys)
    if answer is None:
        answer = is_ordinary[keys] = dispatcher.has_ordinary_keys(x)
    return answer


@cython.final
cdef class Kernel:
    """One operator's. `backward(others, shape, grad)` is its gradient. Where that is just another
    op, `mirror(others)` gives its kernel and arguments.
    """

    cdef int number
    cdef list places  # of each argument after the group, among the numbers; -1 for the reduction
    cdef object backward, mirror, fail

    def __init__(
        self, int number, later: tuple[str, ...], backward: Any, mirror: Any, fail: Any
    ) -> None:
        places = {"size": 0, "root": 1, "peer": 1, "dst": 1, "src": 2, "dim": 3, "op": -1}
        self.number, self.backward, self.mirror, self.fail = number, backward, mirror, fail
        if places.keys() >= set(later):
            self.places = [places[name] for name in ("size", *later)]

    def run(self, x: Any, tuple others not None) -> Any:
        """Returns None if the call needs the dispatcher."""
        cdef int64_t[4] numbers = [0, 0, 0, 0]
        cdef const char* reduction = NULL
        cdef Tensor result = NULL
        cdef int place, failed
        if self.places is None or not is_plain(x):
            return None
        for index in range(len(self.places)):
            place, value = self.places[index], others[index + 1]
            if place >= 0 and type(value) is int and -(1 << 30) < value < (1 << 30):
                numbers[place] = value
            elif place < 0 and type(value) is str and value.isascii():
                reduction = PyUnicode_AsUTF8(value)
            else:
                return None
        cdef const char* group = PyUnicode_AsUTF8(others[0])
        cdef Tensor given = handle_of(x)
        with nogil:
            failed = bridge.run(self.number, given, group, numbers, reduction, &result)
        if failed:
            self.fail(x, others)
        try:
            y = wrap(result)
        finally:
            bridge.release(result)
        if not (x.requires_grad and is_grad_enabled()):
            return y
        cdef Transpose transpose = Transpose.__new__(Transpose)
        transpose.kernel, transpose.others, transpose.shape = self, others, x.shape
        entry = entries.get(others[0])
        return link_unobserved(x, y, transpose, None if entry is None else entry.group())


@cython.final
cdef class Transpose:
    cdef Kernel kernel
    cdef tuple others
    cdef object shape

    def __call__(self, grad: object) -> Any:
        mirror = self.kernel.mirror(self.others) if self.shape else None
        result = None if mirror is None else (<Kernel>mirror[0]).run(grad, mirror[1])
        return self.kernel.backward(self.others, self.shape, grad) if result is None else result
