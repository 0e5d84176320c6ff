"""Checks an op's arguments where no kernel does, as while tracing, and gives its result's shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base._arguments import int64, list_of_sizes, show
from ..._bindings._tables import not_a_reduction
from ...torch._compat import compiler
from . import _native
from ._operators import Operator


def plain_int(caller: str, name: str, value: Any) -> int:
    """The dispatcher would take True for 1."""
    return value if type(value) is int else int64(caller, name, value)


def plain_sizes(caller: str, name: str, given: Any) -> list[Any]:
    listed = given if type(given) is list else list_of_sizes(caller, name, given)
    return [n if isinstance(n, torch.SymInt) else plain_int(caller, name, n) for n in listed]


def dense_tensor(caller: str, label: str, x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"{caller}: {label} must be a torch tensor, not {show(x)}; a Communicator's own "
            "methods take other arrays"
        )
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        raise ValueError(f"{caller}: {label} is sparse, nested or quantized; pass a dense tensor")
    if hasattr(x, "to_local"):
        raise TypeError(f"{caller}: {label} is a DTensor; pass {label}.to_local()")
    return x


def check(operator: Operator, x: object, *others: Any) -> None:
    caller, collective, arguments = operator.caller, operator.collective, operator.named(others)
    dtype, shape = "", []
    if collective.has_input or collective.has_output:
        x = dense_tensor(caller, "x" if collective.has_input else "like", x)
        dtype = str(x.dtype).removeprefix("torch.")
        shape = [compiler.example_size(length) for length in x.shape]
    if not isinstance(op := arguments.get("op", ""), str):
        raise not_a_reduction(caller, op)
    root, source, *_ = [*(int64(caller, n, arguments[n]) for n in collective.ranks), 0, 0]
    dim, rank = (int64(caller, name, arguments.get(name, 0)) for name in ("dim", "rank"))
    lists = [[compiler.example_size(n) for n in arguments[name]] for name in operator.lists]
    if lists and any(None in each for each in (*lists, shape[:1])):  # the kernel will check them
        lists, shape[:1] = [[0] * len(each) for each in lists], [0] * len(shape[:1])
    lists = [[int64(caller, "sizes", n) for n in each] for each in lists]
    place = operator.number, arguments["group"], arguments["size"], root, source, dim
    _native.check(*place, arguments.get("op"), dtype, shape, rank, lists)


def result_shape(operator: Operator, given: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """For an input of the `given` shape. Unless it is uneven, that is the same on every rank."""
    collective, arguments = operator.collective, operator.named(others)
    size, dim = arguments["size"], arguments.get("dim", 0)
    shape = list(given) if collective.has_output else []
    if operator.lists:
        sizes = arguments[operator.lists[-1]]
        shape[0] = sum(sizes) if collective.joins else sizes[arguments["rank"]]
    elif collective.joins and not collective.cuts:
        shape = shape or [1]
        shape[dim] *= size
    elif collective.cuts and not collective.joins:
        shape[dim] //= size
    return shape


def restore_dim(result: Tensor, dim: int) -> Tensor:
    """An uneven op works along dim 0."""
    return result.movedim(0, dim).contiguous() if dim else result


def fake_result(operator: Operator, x: Tensor, *others: Any) -> Tensor:
    check(operator, x, *others)
    # `check` saw only the example's sizes, so the same conditions go on the symbolic ones.
    arguments, cuts = operator.named(others), operator.collective.cuts
    for name in operator.lists:
        for length in arguments[name]:
            compiler.assume(length >= 0)
    if operator.lists:
        sizes = arguments[operator.lists[0]]
        compiler.assume(x.shape[0] == (sum(sizes) if cuts else sizes[arguments["rank"]]))
    elif cuts:
        compiler.assume(x.shape[arguments.get("dim", 0)] % arguments["size"] == 0)
    return x.new_empty(result_shape(operator, x.shape, others))
