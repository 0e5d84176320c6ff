"""Each op's backward is its transpose, which gives the gradient of the sum of all ranks' losses.

Every one passes the incoming gradient to its collective, even where that reads only the shape:
a compiler may move whatever does not depend on it into the forward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._base._errors import UnsupportedError
from . import _names
from ._operators import OPS, call

Shape = Sequence[int]


def _linear(caller: str, op: str) -> str:
    if op not in ("sum", "avg"):
        raise UnsupportedError(
            f"{caller}: op={op!r} has no gradient; detach the input, or use all_gather and reduce "
            "its result with torch"
        )
    return op


def _all_reduce(grad: Tensor, _shape: Shape, group: str, size: int, op: str) -> Tensor:
    return call(OPS.all_reduce, grad, group, size, _linear("all_reduce", op))


def _broadcast(grad: Tensor, _shape: Shape, group: str, size: int, root: int) -> Tensor:
    return call(OPS.reduce, grad, group, size, root, "sum")


def _reduce(grad: Tensor, _shape: Shape, group: str, size: int, root: int, op: str) -> Tensor:
    divides = _linear("reduce", op) == "avg"
    return call(OPS.broadcast, grad / size if divides else grad, group, size, root)


def _all_gather(grad: Tensor, shape: Shape, group: str, size: int, dim: int) -> Tensor:
    return call(OPS.reduce_scatter, grad, group, size, dim, "sum").view(shape)


def _reduce_scatter(
    grad: Tensor, _shape: Shape, group: str, size: int, dim: int, op: str
) -> Tensor:
    divides = _linear("reduce_scatter", op) == "avg"
    return call(OPS.all_gather, grad / size if divides else grad, group, size, dim)


def _all_to_all(grad: Tensor, _shape: Shape, group: str, size: int) -> Tensor:
    return call(OPS.all_to_all, grad, group, size)


def _gather(grad: Tensor, shape: Shape, group: str, size: int, root: int) -> Tensor:
    return call(OPS.scatter, grad, group, size, root).view(shape)


def _scatter(grad: Tensor, _shape: Shape, group: str, size: int, root: int) -> Tensor:
    return call(OPS.gather, grad, group, size, root)


def _send(grad: Tensor, shape: Shape, group: str, size: int, peer: int) -> Tensor:
    return call(OPS.recv, grad.expand(shape), group, size, peer)


def _recv(grad: Tensor, shape: Shape, group: str, size: int, peer: int) -> Tensor:
    return call(OPS.send, grad, group, size, peer).expand(shape)


def _sendrecv(grad: Tensor, _shape: Shape, group: str, size: int, dst: int, src: int) -> Tensor:
    return call(OPS.sendrecv, grad, group, size, src, dst)


TRANSPOSES: dict[str, Callable[..., Tensor]] = {
    "all_reduce": _all_reduce,
    "broadcast": _broadcast,
    "reduce": _reduce,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "gather": _gather,
    "scatter": _scatter,
    "send": _send,
    "recv": _recv,
    "sendrecv": _sendrecv,
}


def remember(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.shape, ctx.others = inputs[0].shape, inputs[1:]
    ctx.group = _names.holder_of(inputs[1])  # which may be a temporary, such as `borrow(pg)`


def backward_of(name: str) -> Callable[..., Any]:
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return TRANSPOSES[name](grad, ctx.shape, *ctx.others), *[None] * len(ctx.others)

    return backward
