"""Each op's rules for its arguments, and the shape of its result, for any sizes.

`native/rules.c` refuses the same calls in the same words, and a test compares the two.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._base._arguments import integer, show
from ..torch._compat import compiler
from . import _names, _native

_REDUCTIONS = ("sum", "prod", "min", "max", "avg")
_NUMBERS = {
    *(torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
}
_JOINS, _CUTS = ("all_gather", "gather"), ("reduce_scatter", "scatter")


def plain_int(caller: str, name: str, value: Any) -> int:
    """The dispatcher would take True for 1."""
    return value if type(value) is int else integer(caller, name, value, -(2**63), 2**63 - 1)


def check(caller: str, arguments: Mapping[str, Any]) -> None:
    """`arguments` are named as in the op's schema. Its group need not be registered."""
    name, size, rank = arguments["group"], arguments["size"], None
    if (found := _native.find(name)) is not None:
        _names.check_size(caller, name, size, found[0])
        rank = found[1]
    _check_ranks(caller, arguments, size, rank)
    if caller == "barrier":
        return
    label = "like" if caller == "recv" else "x"
    x = arguments[label]
    if not isinstance(x, Tensor):
        raise TypeError(
            f"{caller}: {label} must be a torch tensor, not {show(x)}; a Communicator's own "
            "methods take other arrays"
        )
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        raise ValueError(f"{caller}: {label} is sparse, nested or quantized; pass a dense tensor")
    if hasattr(x, "to_local"):
        raise TypeError(f"{caller}: {label} is a DTensor; pass {label}.to_local()")
    _check_shape(caller, x, size, arguments.get("dim", 0))
    if "op" in arguments:
        _check_reduction(caller, x.dtype, arguments["op"])


def _check_ranks(caller: str, arguments: Mapping[str, Any], size: int, rank: int | None) -> None:
    cure = f"the group has {size} ranks, so pass 0 to {size - 1}"
    for name in ("root", "peer", "dst", "src"):
        if name in arguments:
            integer(caller, name, arguments[name], 0, size - 1, cure)
    if "peer" in arguments and arguments["peer"] == rank:
        raise ValueError(
            f"{caller}: peer={rank} is this rank itself, and would wait forever; use sendrecv"
        )
    if "dst" in arguments and (arguments["dst"] == rank) != (arguments["src"] == rank):
        raise ValueError(
            f"sendrecv: only one of dst={arguments['dst']} and src={arguments['src']} is this rank "
            "itself; a rank that sends to itself must receive from itself"
        )


def _show_shape(x: Tensor) -> str:
    """With the sizes of the example, where tracing has one."""
    return str(tuple(compiler.example_size(length) for length in x.shape))


def _check_shape(caller: str, x: Tensor, size: int, dim: int) -> None:
    axes = x.ndim or 1
    if not -axes <= dim < axes:
        raise ValueError(
            f"{caller}: dim={dim} is out of range; x has shape {_show_shape(x)}, so pass {-axes} "
            f"to {axes - 1}"
        )
    if caller in (*_CUTS, "all_to_all"):
        compiler.check_value(
            x.ndim > 0 and x.shape[dim] % size == 0,
            lambda: (
                f"{caller}: x has shape {_show_shape(x)}, which cannot be cut into {size} parts "
                f"along dim {dim % axes}; make that dim a multiple of {size}"
            ),
        )


def _check_reduction(caller: str, dtype: torch.dtype, op: object) -> None:
    if not isinstance(op, str) or op not in _REDUCTIONS:
        raise (ValueError if isinstance(op, str) else TypeError)(
            f"{caller}: op={show(op)} is not a reduction; pass 'sum', 'prod', 'min', 'max' or 'avg'"
        )
    if dtype.is_complex:
        cure = None if op in ("sum", "avg") else "use 'sum' or 'avg'"
    elif dtype == torch.bool:
        cure = "convert it to a float type" if op == "avg" else None
    else:
        cure = None if dtype in _NUMBERS else "convert it to a 32-bit type"
    if cure:
        name = str(dtype).removeprefix("torch.")
        raise ValueError(f"{caller}: NCCL cannot compute op={op!r} for x of type {name}; {cure}")


def fake_result(caller: str, arguments: Mapping[str, Any]) -> Tensor | None:
    """An empty tensor like the op's result. Its shape is the same on every rank."""
    check(caller, arguments)
    if caller == "barrier":
        return None
    x: Tensor = arguments["like" if caller == "recv" else "x"]
    shape, dim = [] if caller == "send" else list(x.shape), arguments.get("dim", 0)
    if caller in _JOINS:
        shape = shape or [1]
        shape[dim] *= arguments["size"]
    elif caller in _CUTS:
        shape[dim] //= arguments["size"]
    return x.new_empty(shape)
