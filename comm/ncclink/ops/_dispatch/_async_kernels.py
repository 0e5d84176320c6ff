"""The two halves of an op with `async_op=True`: the operators `start` and `wait`.

`start` runs the op on a side stream, from a copy of its input, and returns only a *ticket*: a
number in a CPU tensor. So no compiler or user ever has memory that is still being read or written.
`_hold` is a `start` that leaves the op for `wait` to run; see `_autograd/_async_gradients.py`.
"""

import functools
import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._base._errors import Error
from ...torch._compat import backward_passes, dispatcher
from . import _arguments, _direct
from ._operators import unpack, waits_dim

_PACKED = "str name, str group, int size, SymInt[] numbers, str op"
_numbers = itertools.count(1)


@dataclass
class _Running:
    """An op between its two halves.

    The side stream's tensors come from the memory of the stream that started it, and are held until
    a stream has waited. `record_stream` would keep them from reuse until the GPU had caught up.
    """

    tensors: list[Tensor] = field(default_factory=list)  # the last is the result
    end: Any = None  # an event
    is_held: bool = False  # then the one tensor is the input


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
def start(x: Tensor, *packed: Any, is_held: bool = False) -> Tensor:
    operator, others = unpack(*packed)
    x, ticket = x.detach(), _new_ticket(number := next(_numbers))
    running = _running[number] = _Running(is_held=is_held)
    weakref.finalize(ticket.untyped_storage(), _abandon, number)
    if is_held:
        running.tensors.append(x.clone())
        running.end = torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None
    elif x.is_cuda:
        side = _side_stream(x.device)
        if operator.collective.has_input and x.untyped_storage().nbytes():
            running.tensors.append(x := x.clone(memory_format=torch.contiguous_format))
        running.tensors.append(
            result := x.new_empty(_arguments.result_shape(operator, x.shape, others))
        )
        side.wait_stream(torch.cuda.current_stream(x.device))
        with torch.cuda.stream(side):
            result.copy_(_direct.call(operator, x, others))
            running.end = side.record_event()
    else:
        running.tensors.append(_direct.call(operator, x, others))
    # Autograd may copy this ticket and drop it, which must not count as abandoning the op.
    if backward_passes.current_pass() >= 0:
        backward_passes.call_at_end([ticket].clear)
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
    result = running.tensors[-1]
    if running.is_held:
        operator, others = unpack(*packed)
        result = _direct.call(operator, result, others)
    return _arguments.restore_dim(result, waits_dim(*packed))


def fake_start(x: Tensor, *packed: Any) -> Tensor:
    operator, others = unpack(*packed)
    _arguments.fake_result(operator, x, *others)
    return _new_ticket(0)


def fake_wait(_ticket: Tensor, like: Tensor, shape: Sequence[int], *packed: Any) -> Tensor:
    operator, others = unpack(*packed)
    result = like.new_empty(_arguments.result_shape(operator, shape, others))
    return _arguments.restore_dim(result, waits_dim(*packed))


# Of each operator: its arguments, its kernel and its fake kernel. `like` is like `x`, but empty.
HALVES: dict[str, tuple[str, Any, Any]] = {
    "start": (f"Tensor x, {_PACKED}", start, fake_start),
    "_hold": (f"Tensor x, {_PACKED}", functools.partial(start, is_held=True), fake_start),
    "wait": (f"Tensor ticket, Tensor like, SymInt[] shape, {_PACKED}", wait, fake_wait),
}
