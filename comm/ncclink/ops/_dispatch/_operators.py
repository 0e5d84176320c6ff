"""The operators of `shared/operators.h`, for Python."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._bindings._operators import register_operators
from ..._bindings._tables import BY_CODE
from . import _native


class Operator:
    """Its arguments are a tensor, the group's name and size, and then those named in `later`."""

    def __init__(self, number: int, facts: tuple[str, str, int, bool, bool, str]) -> None:
        self.number = number
        self.name, self.caller, code, is_uneven, takes_op, self.transpose = facts
        self.collective = collective = BY_CODE[code]
        self.lists: tuple[str, ...] = ()
        parts = ["dim"] * collective.takes_dim
        if is_uneven:
            self.lists = ("sizes",) if parts else ("send_sizes", "recv_sizes")
            parts = [*["rank"] * len(parts), *self.lists]
        self.later = (*collective.ranks, *parts, *["op"] * takes_op)
        self.op = getattr(torch.ops.ncclink, self.name).default

    def named(self, others: Sequence[Any]) -> dict[str, Any]:
        """`others` are the arguments after the tensor."""
        return dict(zip(("group", "size", *self.later), others, strict=True))


register_operators()
BY_NUMBER = [Operator(number, facts) for number, facts in enumerate(_native.list_operators())]
OPERATORS = {each.name: each for each in BY_NUMBER}


def pack(operator: Operator, others: Sequence[Any], dim: int = 0) -> tuple[Any, ...]:
    """Any operator's arguments in one form: its name, the group, the size, numbers and an op.

    An uneven op works along dim 0. A last number can tell `wait` to move that axis to `dim`.
    """
    numbers, op = [], ""
    for name, value in zip(operator.later, others[2:]):  # noqa: B905  (Dynamo lacks `strict`)
        if name == "op":
            op = value
        else:
            numbers += [len(value), *value] if name in operator.lists else [value]
    return operator.name, others[0], others[1], [*numbers, dim] if dim else numbers, op


def unpack(
    name: str, group: str, size: int, numbers: Sequence[Any], op: str
) -> tuple[Operator, tuple[Any, ...]]:
    operator, left, later = OPERATORS[name], list(numbers), list[Any]()
    for each in operator.later:
        if each in operator.lists:
            length = int(left.pop(0))
            later.append([left.pop(0) for _ in range(length)])
        else:
            later.append(op if each == "op" else int(left.pop(0)))
    return operator, (group, size, *later)


def waits_dim(*packed: Any) -> int:
    has_one = len(packed[3]) > len(pack(*unpack(*packed))[3])
    return int(packed[3][-1]) if has_one else 0
