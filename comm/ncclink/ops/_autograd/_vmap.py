"""`vmap`: one collective for the whole batch."""

from typing import Any

import torch
from torch import Tensor

from .._dispatch._operators import Operator, pack, unpack, waits_dim
from ._gradients import Others, call


def _with_batch_last(
    operator: Operator, x: Tensor, axis: int, others: Others
) -> tuple[Tensor, Others]:
    """Moves the batch to the last axis, which no op cuts or joins, and which all ranks agree on."""
    arguments, collective = operator.named(others), operator.collective
    x = x.movedim(axis, -1)
    if x.ndim == 1 and collective.cuts | bool(operator.lists):
        raise ValueError(f"{operator.caller}: x has no axis to cut or join; give it one")
    if x.ndim == 1 and collective.joins:
        x = x.unsqueeze(0)
    if "dim" in arguments:
        axes, dim = x.ndim - 1, arguments["dim"]
        if not -axes <= dim < axes:
            raise ValueError(
                f"{operator.caller}: dim={dim} is out of range; pass {-axes} to {axes - 1}"
            )
        arguments["dim"] = dim % axes
    return x, tuple(arguments.values())


def _result(operator: Operator, info: Any, y: Tensor) -> tuple[Tensor, int]:
    # The zero of `send` is batched too, so that its gradient is.
    return (y, y.ndim - 1) if operator.collective.has_output else (y.expand(info.batch_size), 0)


def batched(
    operator: Operator, info: Any, dims: tuple[Any, ...], x: Tensor, *others: Any
) -> tuple[Tensor, int]:
    return _result(operator, info, call(operator, *_with_batch_last(operator, x, dims[0], others)))


def batched_start(op: Any, info: Any, dims: Any, x: Tensor, *packed: Any) -> tuple[Tensor, int]:
    """For `start` or `_hold`. Every member of the batch gets the one ticket."""
    operator, others = unpack(*packed)
    x, others = _with_batch_last(operator, x, dims[0], others)
    return op(x, *pack(operator, others)).expand(info.batch_size, 1), 0


def batched_wait(
    info: Any, dims: tuple[Any, ...], tickets: Tensor, like: Tensor, shape: Any, *packed: Any
) -> tuple[Tensor, int]:
    operator, others = unpack(*packed)
    x = torch.empty(info.batch_size, *shape, device="meta")
    x, others = _with_batch_last(operator, x, 0, others)
    packed = pack(operator, others, waits_dim(*packed))
    y = torch.ops.ncclink.wait(tickets.select(dims[0], 0), like, x.shape, *packed)
    return _result(operator, info, y)
