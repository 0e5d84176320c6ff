"""The derivatives of `start` and `wait`. The gradient of a ticket is the backward op's ticket.

Backward reaches the waits first, in the reverse of their order, but must issue its ops in the
reverse order of the starts. So the backward of a wait starts its op only if the op's turn has come.
Otherwise it passes the gradient to `_hold`, and the op runs when backward reaches its start.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...torch._compat import dispatcher
from .._dispatch import _arguments
from .._dispatch._operators import pack, unpack, waits_dim
from .._dispatch._roles import backward_of
from . import _gradients
from ._nodes import link
from ._order import Turn

_per_thread = threading.local()


def _call(name: str, *values: Any) -> Tensor:
    result: Tensor = getattr(torch.ops.ncclink, name).default(*values)
    return result


def record_start(name: str, x: Tensor, ticket: Tensor, packed: Sequence[Any]) -> Tensor:
    """`name` is "start" or "_hold"."""
    (operator, others), shape, dtype, device = unpack(*packed), x.shape, x.dtype, x.device
    turn = Turn(others[0], x.is_cuda) if name == "start" else None

    @dispatcher.hide_from_dynamo
    def transpose(grad: Tensor) -> Tensor:
        given = _arguments.result_shape(operator, shape, others)
        given = given if operator.collective.has_output else list(shape)
        like = torch.empty(0, dtype=dtype, device=device)
        mirrored = pack(*_gradients.transposed(operator, others))
        _per_thread.wait_issues = turn is not None and turn.take()
        try:
            with backward_of(turn):
                result = _call("wait", grad, like, given, *mirrored)
        finally:
            _per_thread.wait_issues = False
        return _gradients.after_transpose(operator, shape, result)

    def again(tangent: Tensor) -> Tensor:
        _gradients.require_linear(operator, others)
        return _call(name, tangent, *packed)

    return link(x, ticket, x, transpose, again, turn)


def record_wait(ticket: Tensor, y: Tensor, rest: Sequence[Any]) -> Tensor:
    _, shape, *packed = rest
    (operator, others), dim = unpack(*packed), waits_dim(*packed)
    # A held op starts only at its wait. A second derivative must order it by that moment.
    own = Turn(others[0], y.is_cuda) if getattr(_per_thread, "wait_issues", False) else None
    of_start: Any = getattr(ticket.grad_fn, "turn", None)  # None if that is in another graph
    may_go_ahead = of_start is not None and not of_start.is_followed_by_hidden_op()

    @dispatcher.hide_from_dynamo
    def transpose(grad: Tensor) -> Tensor:
        mirrored = pack(*_gradients.transposed(operator, others))
        grad = grad.movedim(dim, 0) if dim else grad
        grad = _gradients.before_transpose(operator, others, shape, grad)
        is_due = own.take() if own else may_go_ahead and of_start.take_ahead()
        with backward_of(own or of_start):
            return _call("start" if is_due else "_hold", grad, *mirrored)

    return link(ticket, y, y, transpose, lambda tangent: _call("wait", tangent, *rest), own)
