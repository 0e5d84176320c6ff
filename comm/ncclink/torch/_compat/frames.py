"""What torch tells only through the local variables of its own functions."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from . import changed, needed_for

_COMPILED_GRADIENT = "the gradient of a compiled op"


def _stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """From the innermost frame outwards."""
    frame = frame or sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def fx_tracer() -> Any:
    """That of this thread's `symbolic_trace` or `make_fx`, or None."""
    owners = (each.f_locals.get("self") for each in _stack() if each.f_code.co_name == "trace")
    return next((each for each in owners if isinstance(each, torch.fx.Tracer)), None)


@needed_for(_COMPILED_GRADIENT)
def ends_of_traced_backward() -> tuple[Any, Any] | None:
    """The outputs and inputs of the graph whose backward half a compiler is tracing.

    It is None where the traced program takes a gradient itself.
    """
    from torch._functorch._aot_autograd.graph_capture_wrappers import create_joint

    # Frames from outside torch are skipped, since they could be wrappers around `grad`.
    stack = [each for each in _stack() if each.f_globals.get("__name__", "").startswith("torch.")]
    for frame, caller in zip(stack, stack[1:]):  # noqa: B905, RUF007
        if frame.f_globals is vars(torch.autograd) and caller.f_globals is create_joint.__globals__:
            given = frame.f_locals
            if not {"outputs", "inputs", "grad_outputs"} <= given.keys():
                raise changed(_COMPILED_GRADIENT, "autograd.grad has other arguments")
            return None if given["grad_outputs"] is None else (given["outputs"], given["inputs"])
    return None


def roots_of_backward_passes() -> Iterator[Any]:
    """The outputs from which each running pass has started, on any thread."""
    for innermost in sys._current_frames().values():
        for frame in _stack(innermost):
            if frame.f_globals is vars(torch.autograd.graph) and "t_outputs" in frame.f_locals:
                yield frame.f_locals["t_outputs"]


def compiled_node() -> Any:
    """The one autograd node that stands for the compiled graph whose forward half is running."""
    contexts = (each.f_locals.get("ctx") for each in _stack() if each.f_code.co_name == "forward")
    node = next((each for each in contexts if isinstance(each, torch.autograd.graph.Node)), None)
    if not type(node).__name__.startswith("CompiledFunction"):
        raise changed(_COMPILED_GRADIENT, "no CompiledFunction runs the graph")
    return node
