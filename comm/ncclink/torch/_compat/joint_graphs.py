"""The one autograd node that stands for a compiled graph, and its inputs and outputs."""

import inspect
import itertools
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from . import needed_for

_C: Any = torch._C
_SKIPPING = "compiling an op that only some of a graph's gradients need"


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _nodes_behind(start: Any) -> set[Any]:
    found, queue = set(), [start]
    while queue:
        if (node := queue.pop()) is not None and node not in found:
            found.add(node)
            queue += [each for each, _ in node.next_functions]
    return found


@needed_for(_SKIPPING)
def ends_of_this(tracer: Any) -> tuple[list[bool], list[bool]]:
    """While a backward pass is traced: which of the graph's outputs lead to the node that is
    running, and which of its inputs that node leads to.
    """
    node = _C._current_autograd_node()
    if node is not None and not hasattr(tracer, "ncclink_behind"):
        grad = inspect.unwrap(torch.autograd.grad).__code__
        calls = [frame.f_locals for frame in _frames() if frame.f_code is grad]
        # The graph's own backward pass is the one whose gradients are inputs of the graph.
        tangents = [each for each in tracer.graph.nodes if each.name.startswith("tangents_")]
        outputs = calls[-1]["outputs"] if calls else ()
        if not tangents or len(outputs) != len(tangents) or calls[-1]["grad_outputs"] is None:
            return [], []
        tracer.ncclink_behind = [_nodes_behind(each.grad_fn) for each in outputs]
        edges = map(torch.autograd.graph.get_gradient_edge, calls[-1]["inputs"])
        tracer.ncclink_inputs = [edge.node for edge in edges]
    if node is None:
        return [], []
    reached = _nodes_behind(node)
    outputs = [node in each for each in tracer.ncclink_behind]
    return outputs, [each in reached for each in tracer.ncclink_inputs]


def _is_wanted(node: Any) -> bool:
    """Whether the running backward pass asks for a gradient that this node leads to."""
    try:
        return bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # for a leaf that `autograd.grad` was asked for
        return True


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
def is_needed(outputs: list[bool], inputs: Sequence[bool]) -> bool:
    """From inside its backward pass: whether eager code would run a node with these ends."""
    ctx = _C._current_autograd_node()
    if (used := getattr(ctx, "ncclink_used", None)) is None:
        return True
    if len(used) == len(outputs) and not any(map(min, used, outputs)):
        return False
    nodes = [node for node, _ in ctx.next_functions if node is not None]
    return len(nodes) != len(inputs) or any(map(_is_wanted, itertools.compress(nodes, inputs)))
