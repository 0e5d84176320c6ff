"""Puts the result of a linear function in autograd's graph, for every way of differentiating.

A gradient can be constant on one rank and not on another. Its own gradient would then communicate
on some ranks only. So each result has an *anchor*, an empty second output. Adding its sum to a
gradient changes no value, and makes every rank differentiate both ops again.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..torch._compat import derivatives

Linear: TypeAlias = Callable[[Tensor], Tensor]
cdef object is_grad_enabled = torch.is_grad_enabled
cdef object hooks_in_force = derivatives.hooks_in_force


cdef object nothing_of(x):
    """An empty tensor that depends on `x`."""
    return x.unsqueeze(0)[:0].reshape(0).clone()


def _forward(ctx: Any, x: Any, tuple facts not None) -> Any:
    outputs, ctx.facts = facts
    ctx.to_save, ctx.materialize_grads = (outputs[1],), False
    if facts[1][1] is not None:
        ctx.save_for_forward(outputs[1])
    return outputs


def whole_gradient(ctx: Any, grad: Tensor | None, anchors: Tensor | None) -> Tensor:
    """With the anchor's added, it is a batch when the peers' is, and has the same ops behind it."""
    grad = derivatives.zeros_like_output(ctx) if grad is None else grad
    return grad if anchors is None else grad + anchors.sum().to(grad)


def _backward(ctx: Any, grad: Any, anchors: Any) -> Any:
    transpose, again, _holder = ctx.facts
    grad = whole_gradient(ctx, grad, anchors)
    if is_grad_enabled() or (again is not None and derivatives.has_tangents()):
        grad = grad + ctx.saved_tensors[0].sum().to(grad)
    return transpose(grad), None


def _jvp(ctx: Any, tangent: Any, _facts: None) -> Any:
    with derivatives.outer_tangents():
        (anchor,) = ctx.saved_tensors
        result = ctx.facts[1](tangent + anchor.sum().to(tangent))
        return result, nothing_of(result).to(anchor)


cdef object apply = derivatives.function("NcclinkOp", _forward, _backward, _jvp).apply


def link(
    x: Tensor, y: Tensor, like: Tensor, transpose: Linear, again: Linear | None, holder: object
) -> Tensor:
    """Makes `y` a function of `x`. Backward runs on the device of `like`, and keeps `holder`.

    `again` is the function itself. It is None where there can be no tangent and no transform.
    """
    anchor = like.new_empty(0) if again is None else nothing_of(y).to(like)
    facts = (y, anchor), (transpose, again, holder)
    if again is not None and derivatives.is_in_transform():
        with derivatives.single_level():
            return apply(x, facts)[0]
    if hooks_in_force(True) is None:
        return apply(x, facts)[0]
    # A checkpoint would otherwise recompute as far as each op, only to get its anchor.
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, _as_it_is):
        return apply(x, facts)[0]


def _as_it_is(saved: Any) -> Any:
    return saved
