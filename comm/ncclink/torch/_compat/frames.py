"""All that ncclink reads from torch's stack frames, because torch does not pass it on.

A function is recognised by its module and its name, so a wrapper around it changes nothing.
"""

import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from . import changed, needed_for

BACKEND, LENDING = 'the "ncclink" backend', "as_process_group"
COMPILED_GRADIENT = "the gradient of a compiled op"
C10D = "torch.distributed.distributed_c10d"


def _stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """From the innermost frame outwards."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _frame_of(module: str, name: str) -> FrameType | None:
    """The innermost call of that function on this thread."""
    if module not in sys.modules:
        return None
    operator.attrgetter(name)(sys.modules[module])  # raises if torch has renamed the function
    named = (each for each in _stack(sys._getframe(1)) if each.f_code.co_qualname == name)
    return next((each for each in named if each.f_globals.get("__name__") == module), None)


def _variable(frame: FrameType | None, name: str, feature: str = BACKEND) -> Any:
    if frame is None or name not in frame.f_locals:
        raise changed(feature, f"its caller has no {name}")
    return frame.f_locals[name]


@needed_for(LENDING)
def is_inside(module: str, name: str) -> bool:
    return _frame_of(module, name) is not None


@needed_for(BACKEND)
def argument_of_new_group(name: str) -> Any:
    return _variable(_frame_of(C10D, "_new_process_group_helper"), name)


class Block(NamedTuple):
    """A part of the program whose calls start together. An exception ends it unannounced."""

    is_running: Callable[[], bool]
    length: int | None = None  # its number of calls, if that is known


@needed_for(BACKEND)
def batch_isend_irecv_block() -> Block | None:
    if (frame := _frame_of(C10D, "batch_isend_irecv")) is None:
        return None
    length = len(_variable(frame, "p2p_op_list"))
    return Block(lambda: _frame_of(C10D, "batch_isend_irecv") is frame, length)


@needed_for(BACKEND)
def coalescing_block() -> Block:
    """The `with _coalescing_manager()` that begins now. Its generator has no frame once it ends."""
    if (frame := _frame_of(C10D, "_coalescing_manager")) is None:
        return Block(lambda: True)  # the caller ends the batch by itself
    generator = weakref.ref(_variable(frame.f_back, "self").gen)  # in contextlib's `__enter__`
    return Block(lambda: getattr(generator(), "gi_frame", None) is not None)


def fx_tracer() -> Any:
    """That of this thread's `symbolic_trace` or `make_fx`, or None."""
    owners = (each.f_locals.get("self") for each in _stack() if each.f_code.co_name == "trace")
    return next((each for each in owners if isinstance(each, torch.fx.Tracer)), None)


def roots_of_backward_passes() -> Iterator[Any]:
    """The outputs from which each running pass has started, on any thread."""
    for innermost in sys._current_frames().values():
        for frame in _stack(innermost):
            if frame.f_globals is vars(torch.autograd.graph) and "t_outputs" in frame.f_locals:
                yield frame.f_locals["t_outputs"]


@needed_for(COMPILED_GRADIENT)
def ends_of_traced_backward() -> tuple[Any, Any] | None:
    """The outputs and inputs of the graph whose backward half a compiler is tracing.

    It is None where the traced program takes a gradient itself, or only its loss has one.
    """
    from torch._functorch._aot_autograd.graph_capture_wrappers import create_joint

    # Frames from outside torch are skipped, since they could be wrappers around `grad`.
    stack = [each for each in _stack() if each.f_globals.get("__name__", "").startswith("torch.")]
    for frame, caller in itertools.pairwise(stack):
        if frame.f_globals is vars(torch.autograd) and caller.f_globals is create_joint.__globals__:
            names = "outputs", "inputs", "grad_outputs"
            outputs, inputs, grads = (_variable(frame, name, COMPILED_GRADIENT) for name in names)
            return None if grads is None else (outputs, inputs)
    if torch.fx.traceback.get_current_meta().get("in_grad_fn"):  # set only in such a half
        raise changed(COMPILED_GRADIENT, "create_joint does not call autograd.grad")
    return None


def compiled_node() -> Any:
    """The one autograd node that stands for the compiled graph whose forward half is running."""
    contexts = (each.f_locals.get("ctx") for each in _stack() if each.f_code.co_name == "forward")
    node = next((each for each in contexts if isinstance(each, torch.autograd.graph.Node)), None)
    if not type(node).__name__.startswith("CompiledFunction"):
        raise changed(COMPILED_GRADIENT, "no CompiledFunction runs the graph")
    return node
