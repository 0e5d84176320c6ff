"""Calling operators, and giving them kernels. A plain call works even if all of this is gone."""

import ctypes
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from ..._base._errors import UnsupportedError
from . import Function, changed, if_present, needed_for, real_tracing, tensors

_C: Any = torch._C
Kernel = Callable[..., Any]


def call_operator(op: Any, *args: Any, **kwargs: Any) -> Any:
    """`op(...)`, except under the tracers that would run it."""
    if real_tracing.is_jit_tracing():
        raise UnsupportedError(f"{op}: torch.jit.trace would communicate; use torch.export")
    if (tracer := real_tracing.fx_tracer()) is not None:
        return real_tracing.record(tracer, op, args, kwargs)
    return op(*args, **kwargs)


class Bypass(NamedTuple):
    """What it takes to run a kernel without the dispatcher."""

    wrap: int  # the address of the function that makes a Python object of a C++ tensor
    member: int  # where that object has the C++ tensor
    keys: int  # where that one's implementation has its dispatch keys
    observers: tuple[Callable[[], object], ...]  # each is true while something needs the dispatcher
    switches: tuple[tuple[dict[str, Any], str, object], ...]  # globals, and their values otherwise


def find_bypass() -> Bypass | None:
    def find() -> Bypass | None:
        wrap = getattr(ctypes.CDLL(_C.__file__), "_Z16THPVariable_WrapRKN2at10TensorBaseE")  # noqa: B009
        probes = [plain := torch.empty(0, dtype=torch.complex64, device="cpu"), plain.conj()]
        keys = [_C._dispatch_keys(each).raw_repr() for each in probes]
        words = [(ctypes.c_uint64 * 23).from_address(each._cdata) for each in probes]
        places = [i for i, pair in enumerate(zip(*words, strict=True)) if list(pair) == keys]
        observers = (
            _C._len_torch_dispatch_stack,
            _C._is_torch_function_mode_enabled,
            _C._are_functorch_transforms_active,
            real_tracing.is_jit_tracing,
        )
        switches = (*real_tracing.FX_SWITCH, None), (vars(forward_ad), "_current_level", -1)
        if len(places) != 1 or not has_ordinary_keys(probes[0]):
            return None
        address = ctypes.cast(wrap, ctypes.c_void_p).value or 0
        member = shortcuts and shortcuts.member_offset
        return Bypass(address, member, 8 * places[0], observers, switches) if member else None

    shortcuts = tensors.find_shortcuts()
    return if_present(find)


def has_ordinary_keys(x: torch.Tensor) -> bool:
    """Whether it is dense, on a CPU or a GPU, and no lazy view or wrapper of any kind."""
    names = set(re.findall(r"\w+", str(_C._dispatch_keys(x)))) - {"DispatchKeySet"}
    return all(re.fullmatch(r"(Autograd|Autocast)?(CPU|CUDA)|ADInplaceOrView", n) for n in names)


@needed_for("reading an operator's schema")
def schema_of(op: Any) -> Any:
    return op._schema


def arguments_of(op: Any) -> Sequence[Any]:
    """Empty for a higher-order operator, which has no schema."""
    return schema_of(op).arguments if hasattr(op, "overloadpacket") else ()


def returns_alias(op: Any) -> bool:
    return hasattr(op, "overloadpacket") and any(r.alias_info for r in schema_of(op).returns)


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(arguments_of(op))
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def hide_from_dynamo(function: Function) -> Function:
    """For a kernel: Dynamo would otherwise compile it when uncompiled code calls its op."""

    def skip_its_frames() -> Function:
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function

    # The public way imports Dynamo, which takes seconds.
    return if_present(skip_its_frames) or torch.compiler.disable(function)


def kernel_below(op: Any, key: str) -> Kernel | None:
    """A kernel that passes the call on. Like those below, it takes the key set first."""
    below = if_present(lambda: _C._dispatch_keyset_full_after(getattr(_C.DispatchKey, key)))
    return below and (lambda keys, *arguments: op.redispatch(keys & below, *arguments))


def kernel_past_autograd(op: Any) -> Kernel:
    def make() -> Kernel:
        below, after = _C._AutoDispatchBelowAutograd, _C._after_autograd_keyset

        def kernel(keys: Any, *values: Any) -> Any:
            with below():
                return op.redispatch(keys & after, *values)

        return kernel

    def refuse(*_: Any) -> None:
        raise changed(f"the operator {op}", "no call gets past autograd")

    proceed = kernel_below(op, "AutogradOther")
    return if_present(make) or (torch.no_grad()(proceed) if proceed else refuse)
