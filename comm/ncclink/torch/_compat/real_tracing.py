"""The tracers that run a function on real tensors, and so would communicate."""

import contextlib
import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import if_present, needed_for

_FX = if_present(lambda: vars(torch.fx._symbolic_trace)) or {}


def is_fx_tracing() -> bool:
    """Whether any thread may be tracing with `torch.fx`."""
    return _FX.get("CURRENT_PATCHER", True) is not None


class _Placeholders(TorchDispatchMode):
    """Answers one op with NaNs, or with zeros where its type has none."""

    def __init__(self, op: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._target = op

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not self._target or types:
            return op(*args, **(kwargs or {}))
        return filled_results(op, args, kwargs or {}, math.nan)


@needed_for("tracing or skipping an op")
def filled_results(op: Any, args: Any, kwargs: Any, value: float) -> Any:
    """Tensors like the results of `op`, which does not run."""

    def filled(fake: torch.Tensor) -> torch.Tensor:
        result = torch.empty_strided(
            fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device
        )
        return result.fill_(value if fake.is_floating_point() else 0)

    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        fakes = op(*args, **kwargs)
    return torch.utils._pytree.tree_map_only(torch.Tensor, filled, fakes)


@needed_for("tracing an op")
def _is_real() -> bool:
    return torch._guards.active_fake_mode() is None


def record(tracer: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """Calls `op` in such a way that `tracer` records it, and nothing runs it."""
    if not hasattr(tracer, "tensor_tracker"):  # `symbolic_trace` sees only calls that take a proxy
        return tracer.create_proxy("call_function", op, args, kwargs)
    mode = if_present(lambda: torch.fx.experimental.proxy_tensor.get_proxy_mode())
    is_early = mode is not None and mode.pre_dispatch  # where `keep_silent` is not asked
    with _Placeholders(op) if is_early and _is_real() else contextlib.nullcontext():
        return op(*args, **kwargs)


@needed_for("tracing an op")
def keep_silent(op: Any, library: Any) -> None:
    """Makes `make_fx` and `draft_export` record `op` without running it."""
    from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

    def dispatch(mode: Any, _op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        with _Placeholders(op) if not types and _is_real() else contextlib.nullcontext():
            return mode.__torch_dispatch__(op, types, args, kwargs)

    def only_fake(mode: Any, _op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        propagates, mode.propagate_real_tensors = mode.propagate_real_tensors, False
        try:
            return mode.__torch_dispatch__(op, types, args, kwargs)
        finally:
            mode.propagate_real_tensors = propagates

    torch.library.register_torch_dispatch(op, ProxyTorchDispatchMode, dispatch, lib=library)
    torch.library.register_torch_dispatch(
        op, torch._subclasses.FakeTensorMode, only_fake, lib=library
    )
