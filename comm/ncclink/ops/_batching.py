"""`vmap`: one collective for the whole batch."""

from typing import Any

from torch import Tensor

from ._gradients import call
from ._table import Operator


def batched(
    operator: Operator, info: Any, dims: tuple[Any, ...], x: Tensor, *others: Any
) -> tuple[Tensor, int]:
    """The batch goes last on every rank, where no op cuts or joins."""
    arguments, collective = operator.named(others), operator.collective
    x = x.movedim(dims[0], -1)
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
    y = call(operator, x, tuple(arguments.values()))
    # The zero of `send` is batched too, so that its gradient is.
    return (y, y.ndim - 1) if collective.has_output else (y.expand(info.batch_size), 0)
