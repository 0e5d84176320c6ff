"""Runs an op's kernel without the dispatcher, where that would only pass the call on.

The dispatcher and Python's share of autograd would otherwise be most of an op's cost.
"""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t

from .._arrays._kind cimport ArrayKind
from .._bindings._operators cimport Tensor, bridge
from ._bypass cimport (
    Edge,
    borrow_edge,
    handle_of,
    is_grad_enabled,
    is_plain,
    needs_grad,
    new_anchor,
    wrap,
)

import weakref
from typing import Any

import torch

from .._base._adapters import hooks_of
from ..torch._compat import derivatives
from . import _names
from ._linking import whole_gradient


cdef extern from "Python.h":
    const char* PyUnicode_AsUTF8(object) except NULL
    bint PyUnicode_IS_ASCII(object)

cdef extern from *:
    """static _Thread_local void *being_recorded;"""
    void* being_recorded  # a `Link`; as an argument, torch would treat it as one more input

cdef enum:
    REDUCTION = 4  # its place, after the numbers
    KEPT_MIRRORS = 128

cdef ArrayKind tensors = hooks_of("torch").array_kind(torch.empty(0, device="cpu"))
cdef dict by_name = _names.by_name, by_id = _names.by_id


@cython.final
cdef class Kernel:
    """One operator's. `backward(others, shape, grad)` is its gradient. Where that is just another
    op, `mirror(others)` gives its kernel and arguments.
    """

    cdef int number
    cdef bytes places  # of each argument after the group
    cdef object backward, mirror, fail
    cdef dict mirrors

    def __init__(
        self, int number, later: tuple[str, ...], backward: Any, mirror: Any, fail: Any
    ) -> None:
        places = {"size": 0, "root": 1, "peer": 1, "dst": 1, "src": 2, "dim": 3, "op": REDUCTION}
        self.number, self.backward, self.mirror, self.fail = number, backward, mirror, fail
        self.mirrors = {}
        if places.keys() >= set(later):
            self.places = bytes([places[name] for name in ("size", *later)])

    def run_on(self, x: Any, group: object, tuple later not None) -> Any:
        """Like `run`, with the group itself for its name and size."""
        entry = by_id.get(<size_t><void*>group)
        return None if entry is None else self.launch(x, <tuple>entry.name_and_size + later, group)

    def run(self, x: Any, tuple others not None) -> Any:
        """Returns None if the call needs the dispatcher."""
        entry = by_name.get(others[0])
        return self.launch(x, others, None if entry is None else entry.group())

    cdef tuple mirror_of(self, tuple others):
        """`lru_cache` would cost as much as all the checks of the call."""
        mirror = self.mirrors.get(others, self)
        if mirror is self:
            if len(self.mirrors) >= KEPT_MIRRORS:
                self.mirrors.clear()
            mirror = self.mirrors[others] = self.mirror(others)
        return mirror

    cdef object launch(self, x, tuple others, holder):
        cdef int64_t[4] numbers = [0, 0, 0, 0]
        cdef int64_t number
        cdef const char* reduction = NULL
        cdef Tensor result = NULL
        cdef int failed, overflow, index = 0
        cdef unsigned char place
        if self.places is None or not is_plain(x):
            return None
        for place in self.places:
            index += 1
            value = others[index]
            if place != REDUCTION and type(value) is int:
                number = numbers[place] = PyLong_AsLongLongAndOverflow(value, &overflow)
                if overflow or not -(1 << 30) < number < (1 << 30):
                    return None
            elif place == REDUCTION and type(value) is str and PyUnicode_IS_ASCII(value):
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
        if not needs_grad(x):
            return y
        cdef Link link = Link.__new__(Link)
        link.kernel, link.others, link.shape = self, others, tensors.shape_of(x)
        link.result, link.holder = y, holder
        return link.record(x)


@cython.final
cdef class Link:
    """What an op's node in autograd's graph knows."""

    cdef Kernel kernel
    cdef tuple others, shape
    cdef object result, holder
    cdef object anchors  # a weak reference to their gradient, which can lead back to this node
    cdef Edge edge

    cdef object record(self, x):
        global being_recorded
        cdef void* outer = being_recorded  # a finalizer can make an op inside another
        being_recorded = <void*>self
        try:
            y = apply(x)
        finally:
            being_recorded = outer
        self.edge = borrow_edge(y)
        return y

    cdef object take_anchors(self):
        reference, self.anchors = self.anchors, None
        return None if reference is None else reference()

    def add_to_anchors(self, grad: Any) -> None:
        """The engine does not bring an anchor's gradient to the node, so its hook does."""
        if grad is not None:
            earlier = self.take_anchors()
            total = grad if earlier is None else grad + earlier
            self.anchors = weakref.ref(total)
            derivatives.keep_for_this_pass(total)


def _forward(ctx: Any, _x: Any) -> Any:
    if being_recorded == NULL:
        raise TypeError("NcclinkOp cannot be applied by hand; call the function in ncclink.ops")
    cdef Link link = <Link>being_recorded
    ctx.link = link
    result, link.result = link.result, None
    return result


def _backward(ctx: Any, grad: Any) -> Any:
    cdef Link link = <Link?>ctx.link
    if grad is None or link.anchors is not None:
        grad = whole_gradient(ctx, grad, link.take_anchors())
    if is_grad_enabled():  # the anchor of `_linking`, made so late that other passes do not pay
        anchor = new_anchor(ctx, link.edge, grad.device)
        anchor.register_hook(link.add_to_anchors)
        grad = grad + anchor.sum().to(grad)
    mirror = link.kernel.mirror_of(link.others) if link.shape else None
    result = None if mirror is None else (<Kernel>mirror[0]).launch(grad, mirror[1], link.holder)
    return link.kernel.backward(link.others, link.shape, grad) if result is None else result


cdef object apply = derivatives.function("NcclinkOp", _forward, _backward, None).apply
