"""Each op's backward is its transpose, which gives the gradient of the sum of all ranks' losses.

Every one passes the incoming gradient to its collective, even where that reads only the shape:
a compiler may move whatever does not depend on it into the forward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._base._errors import UnsupportedError
from .._bindings._tables import COLLECTIVES, Collective
from . import _names
from ._operators import OPS, call


def remember(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.shape, ctx.others = inputs[0].shape, inputs[1:]
    ctx.group = _names.holder_of(inputs[1])  # which may be a temporary, such as `borrow(pg)`


def _later_arguments(collective: Collective) -> tuple[str, ...]:
    return *collective.ranks, *["dim"] * collective.takes_dim, *["op"] * collective.reduces


def backward_of(name: str) -> Callable[..., Any]:
    forward = COLLECTIVES[name]
    transpose = COLLECTIVES[forward.transpose]
    given, wanted = _later_arguments(forward), _later_arguments(transpose)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        group, size, *later = ctx.others
        values = {"op": "sum"} | dict(zip(given, later, strict=True))
        if values["op"] not in ("sum", "avg"):
            raise UnsupportedError(
                f"{name}: op={values['op']!r} has no gradient; detach the input, or use all_gather "
                "and reduce its result with torch"
            )
        if "dst" in values:
            values["dst"], values["src"] = values["src"], values["dst"]
        if values["op"] == "avg" and not transpose.reduces:
            grad = grad / size
        if not forward.has_output:  # which gave a 0-d zero
            grad = grad.expand(ctx.shape)
        grad = call(getattr(OPS, transpose.name), grad, group, size, *map(values.get, wanted))
        if not transpose.has_output:
            grad = grad.expand(ctx.shape)
        elif not ctx.shape:  # joining gave it an axis
            grad = grad.view(())
        return grad, *[None] * len(ctx.others)

    return backward
