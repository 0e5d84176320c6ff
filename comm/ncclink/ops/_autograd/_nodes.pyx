"""Puts an op's result in autograd's graph. This one rule serves every way of differentiating.

An op adds two nodes. `NcclinkOp` communicates, and has a second, empty output, its *anchor*. A
gradient can be constant on one rank and not on another, and its own gradient would then communicate
on some ranks only. Adding the anchor's sum to the gradient changes no value, but makes every rank
differentiate both ops again.

`NcclinkResult` comes after it, and only passes the gradient on. It holds the user's hooks, which a
pass through the anchor must not call, and it is the last chance to postpone the op (`_order.pyx`).
It also keeps the anchor alive, which the first node cannot do without a cycle.
"""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...torch._compat import backward_passes, derivatives
from ._order import Turn

Linear: TypeAlias = Callable[[Tensor], Tensor]
cdef object is_grad_enabled = torch.is_grad_enabled


cdef object nothing_of(x):
    """An empty tensor that depends on `x`."""
    return x.unsqueeze(0)[:0].reshape(0).clone()


cdef object anchored(x, anchor):
    """A GPU op's ticket is on the CPU, and needs no anchor: its wait has added one to the data."""
    return x + anchor.sum().to(x) if x.is_cpu == anchor.is_cpu else x


def _op_forward(ctx: Any, _x: Any, tuple facts not None) -> Any:
    outputs, ctx.transpose, ctx.again, ctx.turn = facts
    ctx.materialize_grads = False
    if ctx.again is None:  # saving is slow, and a checkpoint would recompute the op to get it back
        ctx.anchor = weakref.ref(outputs[1])
    else:
        ctx.save_for_backward(outputs[1])
        ctx.save_for_forward(outputs[1])
    if ctx.turn is not None:
        ctx.turn.belongs_to(ctx)
    return outputs


def _op_backward(ctx: Any, grad: Any, anchors: Any) -> Any:
    if grad is None:
        grad = derivatives.zeros_like_output(ctx)
    if anchors is not None:  # under `vmap`, this makes the gradient a batch on every rank
        grad = anchored(grad, anchors)
    if ctx.again is not None and (is_grad_enabled() or derivatives.has_tangents()):
        grad = anchored(grad, ctx.saved_tensors[0])
    elif is_grad_enabled():
        # A later pass may arrive through the anchor alone, so that way needs a second node too.
        with derivatives.below_transforms():
            anchor = ctx.anchor()
            second = apply_result(anchor, ((anchor.detach(),), ctx.turn, anchor))[0]
        backward_passes.run_just_before(second.grad_fn, anchor.grad_fn)
        grad = anchored(grad, second)
    return ctx.transpose(grad), None


def _op_jvp(ctx: Any, tangent: Any, _facts: None) -> Any:
    with derivatives.outer_tangents():
        (anchor,) = ctx.saved_tensors
        result = ctx.again(anchored(tangent, anchor))
        return result, nothing_of(result).to(anchor)


def _result_forward(ctx: Any, _y: Any, tuple facts not None) -> Any:
    outputs, ctx.turn, ctx.anchor = facts
    return outputs


def _result_backward(ctx: Any, grad: Any, _empty: Any = None) -> Any:
    if ctx.turn is not None:
        ctx.turn.postpone_if_early()
    return grad, None


def _result_jvp(_ctx: Any, tangent: Any, _facts: None) -> Any:
    return tangent


cdef object apply_op = derivatives.function("NcclinkOp", _op_forward, _op_backward, _op_jvp).apply
cdef object apply_result = derivatives.function(
    "NcclinkResult", _result_forward, _result_backward, _result_jvp
).apply


cdef object add_nodes(x, y, like, transpose, again, turn):
    anchor = like.new_empty(0) if again is None else nothing_of(y).to(like)
    inner = apply_op(x, ((y.detach(), anchor), transpose, again, turn))[0]
    # A node whose only output is a ticket, which is on the CPU, could run on another thread.
    is_ticket = again is None and y.is_cpu and not like.is_cpu
    return apply_result(inner, ((y, like.new_empty(0)) if is_ticket else (y,), turn, anchor))[0]


def link(
    x: Tensor, y: Tensor, like: Tensor, transpose: Linear, again: Linear, turn: Turn | None
) -> Tensor:
    """Records that `y` came from `x`. Backward runs on the device of `like`.

    `transpose` gives the gradient. `again` applies the op to a tangent, and the nodes get None for
    it unless forward mode or a transform is on.
    """
    if derivatives.is_transformed():
        with derivatives.single_level() if derivatives.is_in_transform() else nullcontext():
            return add_nodes(x, y, like, transpose, again, turn)
    return add_nodes(x, y, like, transpose, None, turn)
