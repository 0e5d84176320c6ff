"""The two halves of an op with `async_op=True`: the operators `start` and `wait`.

`start` runs the op on a side stream, from a copy of its input, and returns only a *ticket*: a
number in a CPU tensor. So no compiler or user ever has memory that is still being read or written.
Each half is the other's transpose: the gradient of a ticket is the ticket of the backward op.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._base._errors import Error
from ..torch._compat import compiler, derivatives, dispatcher
from . import _gradients, _names, _rules
from ._linking import link
from ._table import pack, unpack

_PACKED = "str name, str group, int size, SymInt[] numbers, str op"
ARGUMENTS = {
    "start": f"Tensor x, {_PACKED}",
    "wait": f"Tensor ticket, Tensor like, SymInt[] shape, {_PACKED}",  # like `x`, but empty
}
_numbers = itertools.count(1)
_per_thread = threading.local()


@dataclass
class _Running:
    """An op between its two halves.

    The side stream's tensors come from the memory of the stream that started it, and are held until
    a stream has waited. `record_stream` would keep them from reuse until the GPU had caught up.
    """

    tensors: list[Tensor] = field(default_factory=list)  # the last is the result
    end: Any = None  # an event


_running: dict[float, _Running] = {}  # by ticket


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """One for all groups, so that their ops stay in order. Its priority lets NCCL start at once."""
    return torch.cuda.Stream(device, priority=-1)


def _new_ticket(number: float) -> Tensor:
    return torch.full((1,), number, dtype=torch.float64, device="cpu")


def _abandon(number: float) -> None:
    for tensor in _running.pop(number, _Running()).tensors:
        if tensor.is_cuda:
            tensor.record_stream(_side_stream(tensor.device))


@dispatcher.hide_from_dynamo
def start(x: Tensor, *packed: Any) -> Tensor:
    operator, others = unpack(*packed)
    x, ticket = x.detach(), _new_ticket(number := next(_numbers))
    running = _running[number] = _Running()
    weakref.finalize(ticket.untyped_storage(), _abandon, number)
    if x.is_cuda:
        side = _side_stream(x.device)
        if operator.collective.has_input and x.untyped_storage().nbytes():
            running.tensors.append(x := x.clone(memory_format=torch.contiguous_format))
        running.tensors.append(
            result := x.new_empty(_rules.result_shape(operator, x.shape, others))
        )
        side.wait_stream(torch.cuda.current_stream(x.device))
        with torch.cuda.stream(side):
            result.copy_(_gradients.call(operator, x, others))
            running.end = side.record_event()
    else:
        running.tensors.append(_gradients.call(operator, x, others))
    if getattr(_per_thread, "is_gradient", False):  # which autograd may copy, to add or to stack it
        derivatives.keep_for_this_pass(ticket)
    return ticket


@dispatcher.hide_from_dynamo
def wait(ticket: Tensor, like: Tensor, shape: Sequence[int], *packed: Any) -> Tensor:
    if not (number := ticket.item()):  # the gradient of a ticket that nobody waited for
        return fake_wait(ticket, like, shape, *packed).zero_()
    if number not in _running:
        raise Error("wait: this op's result has been taken already, or is in another process")
    running = _running.pop(number)
    if running.end is not None:
        stream = torch.cuda.current_stream(running.tensors[-1].device)
        stream.wait_event(running.end)
        for tensor in running.tensors:
            tensor.record_stream(stream)  # which does nothing on the stream that started the op
    return running.tensors[-1]


def fake_start(x: Tensor, *packed: Any) -> Tensor:
    compiler.require_tracing()
    operator, others = unpack(*packed)
    _rules.fake_result(operator, x, others)
    return _new_ticket(0)


def fake_wait(_ticket: Tensor, like: Tensor, shape: Sequence[int], *packed: Any) -> Tensor:
    operator, others = unpack(*packed)
    return like.new_empty(_rules.result_shape(operator, shape, others))


def _call(name: str, *values: Any) -> Tensor:
    result: Tensor = getattr(torch.ops.ncclink, name).default(*values)
    return result


def record_start(x: Tensor, ticket: Tensor, packed: Sequence[Any], in_full: bool) -> Tensor:
    (operator, others), shape, dtype, device = unpack(*packed), x.shape, x.dtype, x.device

    @dispatcher.hide_from_dynamo
    def transpose(grad: Tensor) -> Tensor:
        given = _rules.result_shape(operator, shape, others)
        given = given if operator.collective.has_output else list(shape)
        like = torch.empty(0, dtype=dtype, device=device)
        result = _call("wait", grad, like, given, *pack(*_gradients.transposed(operator, others)))
        return _gradients.after_transpose(operator, shape, result)

    def again(tangent: Tensor) -> Tensor:
        _gradients.require_linear(operator, others)
        return _call("start", tangent, *packed)

    return link(x, ticket, x, transpose, again if in_full else None, _names.holder_of(others[0]))


def record_wait(ticket: Tensor, y: Tensor, rest: Sequence[Any], in_full: bool) -> Tensor:
    _, shape, *packed = rest
    operator, others = unpack(*packed)

    @dispatcher.hide_from_dynamo
    def transpose(grad: Tensor) -> Tensor:
        mirrored = pack(*_gradients.transposed(operator, others))
        grad = _gradients.before_transpose(operator, others, shape, grad)
        _per_thread.is_gradient = True
        try:
            return _call("start", grad, *mirrored)
        finally:
            _per_thread.is_gradient = False

    def again(tangent: Tensor) -> Tensor:
        return _call("wait", tangent, *rest)

    return link(ticket, y, y, transpose, again if in_full else None, _names.holder_of(others[0]))
