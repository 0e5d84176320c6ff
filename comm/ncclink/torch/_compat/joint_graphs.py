"""The one autograd node that stands for a compiled graph, and the graph's outputs."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from . import needed_for

_C: Any = torch._C
_SKIPPING = "compiling an op that only some of a graph's outputs need"


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _nodes_behind(output: torch.Tensor) -> set[Any]:
    found, queue = set(), [output.grad_fn]
    while queue:
        if (node := queue.pop()) is not None and node not in found:
            found.add(node)
            queue += [each for each, _ in node.next_functions]
    return found


@needed_for(_SKIPPING)
def outputs_that_need_this(tracer: Any) -> list[bool]:
    """While a backward pass is traced: which of its outputs lead to the node that is running."""
    node = _C._current_autograd_node()
    if node is not None and not hasattr(tracer, "ncclink_behind"):
        grad = inspect.unwrap(torch.autograd.grad).__code__
        calls = [frame.f_locals for frame in _frames() if frame.f_code is grad]
        # The graph's own backward pass is the one whose gradients are inputs of the graph.
        tangents = [each for each in tracer.graph.nodes if each.name.startswith("tangents_")]
        outputs = calls[-1]["outputs"] if calls else ()
        if not tangents or len(outputs) != len(tangents) or calls[-1]["grad_outputs"] is None:
            return []
        tracer.ncclink_behind = [_nodes_behind(each) for each in outputs]
    return [] if node is None else [node in each for each in tracer.ncclink_behind]


@needed_for(_SKIPPING)
def watch_gradients() -> None:
    """From inside a compiled forward pass. torch hides, with zeros, which gradients are missing."""
    contexts = (
        frame.f_locals.get("ctx") for frame in _frames() if frame.f_code.co_name == "forward"
    )
    ctx: Any = next(
        (each for each in contexts if isinstance(each, torch.autograd.graph.Node)), None
    )
    if ctx is None or not type(ctx).__name__.startswith("CompiledFunction"):
        return
    if getattr(sys.modules.get("torch._dynamo.config"), "compiled_autograd", False):
        return  # which cannot take a hook on a missing gradient
    facts = ctx._forward_cls.metadata
    outputs = [each.output for each in facts.traced_tangents_descs]
    first = facts.num_mutated_inp_runtime_indices
    places = [
        first + each.idx if type(each).__name__ == "PlainAOTOutput" else -1 for each in outputs
    ]
    if bases := facts.num_intermediate_bases:  # of outputs that are views; they come last
        places[-bases:] = range(first + facts.num_outputs, first + facts.num_outputs + bases)
    ctx.ncclink_used = used = [True] * len(places)

    def note(grads: tuple[Any, ...]) -> None:
        used[:] = [place < 0 or grads[place] is not None for place in places]

    ctx.register_prehook(note)


@needed_for(_SKIPPING)
def is_any_used(outputs: list[bool]) -> bool:
    """From inside its backward pass."""
    used = getattr(_C._current_autograd_node(), "ncclink_used", ())
    return len(used) != len(outputs) or any(map(min, used, outputs))
