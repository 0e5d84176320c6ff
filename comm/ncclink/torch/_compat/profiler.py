"""Shows our calls in torch's profiler. Where torch has changed, they are only missing there."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..._base._waiting import start_thread
from . import if_present
from .backends import TAKES_BACKENDS

_C: Any = torch._C


def switch() -> tuple[dict[str, Any], str]:
    """A table, and the key that is True there while a profiler runs."""
    return vars(torch.autograd.profiler), "_is_profiler_enabled"


@contextlib.contextmanager
def profiled(name: str, arrays: Sequence[object]) -> Iterator[None]:
    tensors = [each for each in arrays if isinstance(each, torch.Tensor)]
    record = if_present(lambda: _C._profiler._RecordFunctionFast(f"ncclink:{name}", tensors))
    with record or torch.profiler.record_function(f"ncclink:{name}"):
        yield


@contextlib.contextmanager
def _ended_elsewhere(name: str, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    autograd = _C._autograd
    record = autograd._record_function_with_args_enter(f"ncclink:{name}", *tensors)
    try:
        yield
    finally:
        if thread := start_thread(lambda: autograd._record_function_with_args_exit(record)):
            thread.join()


def profiled_as_work(
    name: str, tensors: Sequence[torch.Tensor], is_on: bool
) -> contextlib.AbstractContextManager[None]:
    """torch's backends mark their events as asynchronous. Python can only do so by ending one on
    another thread, which would also charge later kernels to it, and which an older torch loses.
    """
    if not is_on:
        return contextlib.nullcontext()
    can_mark = TAKES_BACKENDS and if_present(
        lambda: (
            _C._autograd._record_function_with_args_enter
            and _C._autograd._record_function_with_args_exit
        )
    )
    is_marked = can_mark and not torch.cuda.is_initialized()
    return _ended_elsewhere(name, tensors) if is_marked else profiled(name, tensors)
