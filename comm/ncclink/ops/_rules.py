"""Checks an op's arguments where no kernel does, as while tracing, and gives its result's shape."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._base._arguments import integer, show
from .._bindings._tables import COLLECTIVES, not_a_reduction
from ..torch._compat import compiler
from . import _native


def plain_int(caller: str, name: str, value: Any) -> int:
    """The dispatcher would take True for 1."""
    return value if type(value) is int else _int64(caller, name, value)


def _int64(caller: str, name: str, value: Any) -> int:
    return integer(caller, name, value, -(2**63), 2**63 - 1, "pass a small number")


def _dense_tensor(caller: str, label: str, x: object) -> Tensor:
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


def check(caller: str, arguments: Mapping[str, Any]) -> Tensor | None:
    """Returns the op's tensor. `arguments` are named as in its schema."""
    collective = COLLECTIVES[caller]
    label = "x" if collective.has_input else "like"
    x = _dense_tensor(caller, label, arguments[label]) if label in arguments else None
    if not isinstance(op := arguments.get("op", ""), str):
        raise not_a_reduction(caller, op)
    root, source, *_ = [*(_int64(caller, n, arguments[n]) for n in collective.ranks), 0, 0]
    dim = _int64(caller, "dim", arguments.get("dim", 0))
    dtype = "" if x is None else str(x.dtype).removeprefix("torch.")
    shape = [] if x is None else [compiler.example_size(length) for length in x.shape]
    group, size, op = arguments["group"], arguments["size"], arguments.get("op")
    _native.check(collective.code, group, size, root, source, dim, op, dtype, shape)
    return x


def fake_result(caller: str, arguments: Mapping[str, Any]) -> Tensor | None:
    """An empty tensor like the op's result. Its shape is the same on every rank."""
    if (x := check(caller, arguments)) is None:
        return None
    collective, size, dim = COLLECTIVES[caller], arguments["size"], arguments.get("dim", 0)
    shape = list(x.shape) if collective.has_output else []
    if collective.cuts:
        compiler.assume(shape[dim] % size == 0)  # `check` saw only the example's sizes
    if collective.joins and not collective.cuts:
        shape = shape or [1]
        shape[dim] *= size
    elif collective.cuts and not collective.joins:
        shape[dim] //= size
    return x.new_empty(shape)
