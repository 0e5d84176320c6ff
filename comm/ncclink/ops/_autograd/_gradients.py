"""Calls an op, and records its derivatives.

Each op's backward is its transpose, which gives the gradient of the sum of all ranks' losses. Every
one passes the incoming gradient to its collective, even where that reads only the shape: a compiler
may move whatever does not depend on it into the forward pass.
"""

from functools import partial
from typing import Any, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._base._errors import UnsupportedError
from ...torch._compat import dispatcher
from .._dispatch import _direct
from .._dispatch._operators import OPERATORS, Operator
from .._dispatch._roles import backward_of
from ._nodes import link
from ._order import Turn, note_op

Others = tuple[Any, ...]  # an op's arguments after its tensor
_MIRRORED = {"dst": "src", "src": "dst", "send_sizes": "recv_sizes", "recv_sizes": "send_sizes"}


def call(operator: Operator, x: Tensor, others: Others) -> Tensor:
    if is_dynamo_compiling():
        return cast(Tensor, operator.op(x, *others))
    note_op(x)
    return _direct.call(operator, x, others, record)


@dispatcher.hide_from_dynamo
def record(operator: Operator, x: Tensor, y: Tensor, others: Others) -> Tensor:
    """Gives the result `y` its derivatives, whether or not the call took the dispatcher."""
    turn = Turn(others[0], x.is_cuda)

    def again(tangent: Tensor) -> Tensor:
        require_linear(operator, others)
        return call(operator, tangent, others)

    return link(x, y, x, partial(_backward, operator, others, x.shape, turn), again, turn)


def require_linear(operator: Operator, others: Others) -> str:
    """Returns the reduction."""
    op: str = others[-1] if "op" in operator.later else "sum"
    if op not in ("sum", "avg"):
        raise UnsupportedError(
            f"{operator.caller}: op={op!r} has no gradient; detach the input, or use all_gather "
            "and reduce its result with torch"
        )
    return op


def transposed(operator: Operator, others: Others) -> tuple[Operator, Others]:
    op, transpose = require_linear(operator, others), OPERATORS[operator.transpose]
    values = operator.named(others) | {"op": op}
    return transpose, (*others[:2], *(values[_MIRRORED.get(n, n)] for n in transpose.later))


def before_transpose(operator: Operator, others: Others, shape: Any, grad: Tensor) -> Tensor:
    """`shape` is that of the op's input."""
    if others[-1] == "avg" and operator.transpose != operator.name:
        return grad / others[1]  # type: ignore[no-any-return]
    return grad if operator.collective.has_output else grad.expand(shape)  # of a 0-d zero


def after_transpose(operator: Operator, shape: Any, grad: Tensor) -> Tensor:
    if not operator.collective.has_input:
        return grad.expand(shape)
    return grad if shape else grad.view(())  # joining gave it an axis


@dispatcher.hide_from_dynamo
def _backward(operator: Operator, others: Others, shape: Any, turn: Turn, grad: Tensor) -> Tensor:
    transpose, mirrored = transposed(operator, others)
    turn.take()
    with backward_of(turn):
        grad = call(transpose, before_transpose(operator, others, shape, grad), mirrored)
    return after_transpose(operator, shape, grad)
