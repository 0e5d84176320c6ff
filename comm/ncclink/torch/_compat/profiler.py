"""Shows our calls in torch's profiler. Where torch has changed, they are only missing there."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..._base._waiting import start_thread
from . import if_present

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
def profiled_as_async(name: str, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """torch's backends mark their events as asynchronous, and its tests demand that of ours.

    Python can only do so by ending the event on another thread. That would charge later kernels to
    it, so it is done only in a program that does not use CUDA.
    """
    enter = if_present(lambda: _C._autograd._record_function_with_args_enter)
    end = if_present(lambda: _C._autograd._record_function_with_args_exit)
    if torch.cuda.is_initialized() or not (enter and end):
        with profiled(name, tensors):
            yield
        return
    record = enter(f"ncclink:{name}", *tensors)
    try:
        yield
    finally:
        if thread := start_thread(lambda: end(record)):
            thread.join()
