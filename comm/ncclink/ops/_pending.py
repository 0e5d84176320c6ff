"""What an op returns with `async_op=True`, and `wait`."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._base._arguments import show
from .._base._errors import UnsupportedError
from ..torch._compat import compiler, derivatives, dispatcher
from ._autograd._gradients import call
from ._dispatch import _arguments, _group_names
from ._dispatch._operators import OPERATORS, Operator, pack


def _resolved(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_resolved(each) for each in value])
    return wait(value) if isinstance(value, Pending) else value


def _refuse_to_hide_a_gradient() -> None:
    """A compiler cannot tell a `Function` from any other block that records no gradient."""
    if is_dynamo_compiling() or derivatives.is_in_a_function():
        raise UnsupportedError(
            "wait: autograd cannot see a pending result that is passed to an autograd.Function, "
            "or in compiled code to a no_grad block; call ops.wait before that"
        )


class Pending:
    """The result of an op that may still be running. Using it as a tensor waits for it first."""

    __slots__ = ("_holder", "_rest", "_value")

    def __init__(self, value: Tensor, rest: tuple[Any, ...] | None, holder: object = None) -> None:
        self._value, self._rest = value, rest  # a ticket, until `_rest` is None
        self._holder = holder  # the group, which may be a temporary

    def wait(self) -> Tensor:
        records = isinstance(self._value, Tensor) and self._value.requires_grad
        if records and not torch.is_grad_enabled():
            _refuse_to_hide_a_gradient()
        if self._rest is not None:
            if is_dynamo_compiling():
                self._value = torch.ops.ncclink.wait.default(self._value, *self._rest)
            else:
                # This turns grad mode on too, so that a first look cannot lose the gradient.
                with torch.inference_mode(False) if records else nullcontext():
                    op = torch.ops.ncclink.wait.default
                    self._value = dispatcher.call_operator(op, self._value, *self._rest)
            self._rest = None
        return self._value

    def __repr__(self) -> str:
        return "<pending result of an op; pass it to ncclink.ops.wait>"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return function(*_resolved(args), **{k: _resolved(v) for k, v in (kwargs or {}).items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.wait(), name)


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Pending, *others: Any) -> Any:
        return getattr(self.wait(), name)(*_resolved(others))

    return method


_BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]
_OTHERS = "eq ne lt le gt ge neg abs invert getitem setitem len iter bool int float array"
_IN_PLACE = [f"i{each}" for each in _BINARY if each != "matmul"]
for _name in (*_BINARY, *(f"r{each}" for each in _BINARY), *_IN_PLACE, *_OTHERS.split()):
    setattr(Pending, f"__{_name}__", _forwarded(f"__{_name}__"))


@compiler.constant_under_dynamo
def _autocasts(name: str) -> bool:
    return dispatcher.autocasts(OPERATORS[name].op)


def start(operator: Operator, x: Tensor, others: tuple[Any, ...], dim: int = 0) -> Pending:
    x = _resolved(x)
    # A transform would batch a ticket, `linearize` would keep it, and other devices would move it.
    # A rule for autocast is the plain op's alone.
    is_elsewhere = isinstance(x, Tensor) and x.device.type not in ("cpu", "cuda")
    if is_elsewhere or derivatives.is_transformed() or _autocasts(operator.name):
        return Pending(_arguments.restore_dim(call(operator, x, others), dim), None)
    op, packed = torch.ops.ncclink.start.default, pack(operator, others)
    for_wait = pack(operator, others, dim) if dim else packed
    if is_dynamo_compiling():
        return Pending(op(x, *packed), (x.new_empty(0), x.shape, *for_wait))
    if not isinstance(x, torch.fx.Proxy):
        _arguments.check(operator, x, *others)
    ticket = dispatcher.call_operator(op, x, *packed)
    return Pending(ticket, (x.new_empty(0), x.shape, *for_wait), _group_names.holder_of(others[0]))


def wait(pending: Pending | Tensor) -> Tensor:
    """Returns the result of an op that had `async_op=True`. A tensor is returned as it is.

    On a GPU it makes the current stream wait, and not the host.

    `pending` is not a tensor. torch's functions and operators wait for it by themselves, but call
    this before you pass it to a module with hooks, an `autograd.Function` or a checkpoint, or
    return it from one. Ops start in program order, and hold no memory after the wait.

    Compiled code keeps matrix products, convolutions, attention and custom ops before the wait, but
    may move lighter work. There is no overlap on CPU tensors, in forward mode or inside a transform
    of `torch.func`. Backward does not overlap if an op that started later must go first, if a
    compiled graph ends before the wait, or if a checkpoint or your own backward could communicate
    in between.

    Calls in backward that belong to no op, such as those of a hook or of DDP, have no fixed order
    with an overlapped op. Beside them, wait at the same place on all ranks, and compile alike. If
    backward fails, abort the communicator, since only some ranks may have started an overlapped op.
    """
    if isinstance(pending, Tensor):
        return pending
    if not isinstance(pending, Pending):
        raise TypeError(f"wait: pass what an op returned with async_op=True, not {show(pending)}")
    return pending.wait()
