"""The ops as Python functions. None changes its input, and ranks are those of `group`."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._bindings._tables import Reduction
from ..torch._compat import dispatcher
from . import _pending
from ._autograd._gradients import call
from ._dispatch import _native
from ._dispatch._arguments import dense_tensor, plain_int, plain_sizes, restore_dim
from ._dispatch._errors import raise_real_error
from ._dispatch._group_names import Group, name_and_size, rank_in
from ._dispatch._operators import OPERATORS, Operator
from ._dispatch._roles import role_here

Sizes = list[int] | tuple[int, ...] | Tensor | None


def _begin(
    operator: Operator, x: Tensor, others: tuple[Any, ...], async_op: bool, dim: int = 0
) -> Tensor:
    """To a type checker a `Pending` is a tensor, since it can be used as one."""
    if async_op:
        return cast(Tensor, _pending.start(operator, x, others, dim))
    return restore_dim(call(operator, x, others), dim) if dim else call(operator, x, others)


def _run_with_role(operator: Operator, *arguments: Any) -> Tensor:
    if is_dynamo_compiling():
        return _begin(operator, *arguments)
    with role_here():
        return _begin(operator, *arguments)


def _run(name: str, x: Tensor, group: Group, later: tuple[Any, ...], async_op: bool) -> Tensor:
    operator = OPERATORS[name]
    return _run_with_role(operator, x, name_and_size(operator.caller, group) + later, async_op)


def _run_uneven(name: str, x: Tensor, others: tuple[Any, ...], dim: int, async_op: bool) -> Tensor:
    operator = OPERATORS[name]
    if dim:
        x = _pending.wait(x) if isinstance(x, _pending.Pending) else x
        if not isinstance(x, torch.fx.Proxy):
            axes = dense_tensor(operator.caller, "x", x).ndim
            if not -axes <= dim < axes:
                raise ValueError(f"{operator.caller}: dim={dim} is out of range for {axes} axes")
            dim %= axes  # `vmap` may add a last axis
        x = x.movedim(dim, 0)
    return _run_with_role(operator, x, others, async_op, dim)


def all_reduce(x: Tensor, group: Group, op: Reduction = "sum", *, async_op: bool = False) -> Tensor:
    """Reduces `x` over all ranks."""
    return _run("all_reduce", x, group, (op,), async_op)


def copy_to(x: Tensor, group: Group, *, async_op: bool = False) -> Tensor:
    """A copy of `x`, which all ranks have alike. Backward sums the ranks' gradients."""
    return _run("copy_to", x, group, (), async_op)


def reduce_from(x: Tensor, group: Group, *, async_op: bool = False) -> Tensor:
    """Sums `x` over all ranks, which then use it alike. Backward does not communicate."""
    return _run("reduce_from", x, group, (), async_op)


def broadcast(x: Tensor, group: Group, root: int = 0, *, async_op: bool = False) -> Tensor:
    """The root's `x`. Off the root, `x` gives only shape, type and device."""
    return _run("broadcast", x, group, (plain_int("broadcast", "root", root),), async_op)


def reduce(
    x: Tensor, group: Group, root: int = 0, op: Reduction = "sum", *, async_op: bool = False
) -> Tensor:
    """Reduces `x` onto the root. The others get zeros."""
    return _run("reduce", x, group, (plain_int("reduce", "root", root), op), async_op)


def all_gather(
    x: Tensor, group: Group, dim: int = 0, *, sizes: Sizes = None, async_op: bool = False
) -> Tensor:
    """Joins every rank's `x` along `dim`. `sizes` gives their lengths there, if those differ.

    A program that has `sizes` here is traced for one rank, and is refused on another.
    """
    dim = plain_int("all_gather", "dim", dim)
    if sizes is None:
        return _run("all_gather", x, group, (dim,), async_op)
    name, size = name_and_size("all_gather", group)
    others = name, size, rank_in("all_gather", name), plain_sizes("all_gather", "sizes", sizes)
    return _run_uneven("uneven_all_gather", x, others, dim, async_op)


def reduce_scatter(
    x: Tensor,
    group: Group,
    dim: int = 0,
    op: Reduction = "sum",
    *,
    sizes: Sizes = None,
    async_op: bool = False,
) -> Tensor:
    """Reduces `x`, cuts it along `dim` equally or into `sizes`, and gives each rank its part.

    With `sizes`, a traced program serves one rank only, as for `all_gather`.
    """
    caller = "reduce_scatter"
    dim = plain_int(caller, "dim", dim)
    if sizes is None:
        return _run(caller, x, group, (dim, op), async_op)
    name, size = name_and_size(caller, group)
    others = name, size, rank_in(caller, name), plain_sizes(caller, "sizes", sizes), op
    return _run_uneven("uneven_reduce_scatter", x, others, dim, async_op)


def all_to_all(
    x: Tensor,
    group: Group,
    *,
    send_sizes: Sizes = None,
    recv_sizes: Sizes = None,
    async_op: bool = False,
) -> Tensor:
    """Cuts `x` along dim 0, sends part i to rank i, and joins the parts that arrive.

    For uneven parts, pass both the lengths of those to send and of those to receive.
    """
    if send_sizes is None and recv_sizes is None:
        return _run("all_to_all", x, group, (), async_op)
    sent = plain_sizes("all_to_all", "send_sizes", send_sizes)
    received = plain_sizes("all_to_all", "recv_sizes", recv_sizes)
    return _run("uneven_all_to_all", x, group, (sent, received), async_op)


def gather(x: Tensor, group: Group, root: int = 0, *, async_op: bool = False) -> Tensor:
    """Joins every rank's `x` along dim 0 on the root. The others get zeros of that shape."""
    return _run("gather", x, group, (plain_int("gather", "root", root),), async_op)


def scatter(x: Tensor, group: Group, root: int = 0, *, async_op: bool = False) -> Tensor:
    """This rank's part of the root's `x`, cut along dim 0. Every `x` has the root's shape."""
    return _run("scatter", x, group, (plain_int("scatter", "root", root),), async_op)


def barrier(group: Group) -> None:
    """Blocks the host until every rank has called it."""
    operator, others = OPERATORS["barrier"], name_and_size("barrier", group)
    if is_dynamo_compiling():
        operator.op(*others)
        return
    _native.forget_failure()
    try:
        dispatcher.call_operator(operator.op, *others)
    except RuntimeError as error:
        raise_real_error(error, operator, None, others)


def send(x: Tensor, group: Group, peer: int, *, async_op: bool = False) -> Tensor:
    """Sends `x`, and returns a 0-d zero whose backward receives the gradient of `x`."""
    return _run("send", x, group, (plain_int("send", "peer", peer),), async_op)


def recv(like: Tensor, group: Group, peer: int, *, async_op: bool = False) -> Tensor:
    """Receives a tensor like `like`. If that requires grad, backward sends the gradient back.

    With `autograd.grad`, list `like` among the inputs. Traced code cannot create a tensor that
    requires grad, so create it outside.
    """
    return _run("recv", like, group, (plain_int("recv", "peer", peer),), async_op)


def sendrecv(x: Tensor, group: Group, dst: int, src: int, *, async_op: bool = False) -> Tensor:
    """Sends `x` to `dst`, and at the same time receives a tensor like it from `src`.

    It takes the place of `ncclink.group()`, in which ops cannot run. On a torch group without
    `device_id=`, all ranks must make the first one, and a peer cannot answer it with `send` or
    `recv`. A borrowed group has neither limit.
    """
    dst, src = plain_int("sendrecv", "dst", dst), plain_int("sendrecv", "src", src)
    return _run("sendrecv", x, group, (dst, src), async_op)
