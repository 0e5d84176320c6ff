"""The one autograd node that stands for a compiled graph, and its inputs and outputs."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from . import backward_passes, changed, frames, needed_for

_C: Any = torch._C
_SKIPPING = frames.COMPILED_GRADIENT


@needed_for(_SKIPPING)
def ends_of_this(tracer: Any) -> tuple[list[bool], list[bool]] | None:
    """While a graph's backward half is traced: which of the graph's outputs lead to the node that
    is running, and which of its inputs that node leads to.
    """
    node = _C._current_autograd_node()
    if node is None or (ends := frames.ends_of_traced_backward()) is None:
        return None
    if not hasattr(tracer, "ncclink_behind"):
        tracer.ncclink_behind = [backward_passes.nodes_behind([each]) for each in ends[0]]
    reached = backward_passes.nodes_behind([node])
    edges = map(torch.autograd.graph.get_gradient_edge, ends[1])
    outputs = [node in each for each in tracer.ncclink_behind]
    # No output leads to a node of an inner pass, such as a reentrant checkpoint makes.
    return (outputs, [edge.node in reached for edge in edges]) if any(outputs) else None


@needed_for(_SKIPPING)
def watch_gradients(ctx: Any) -> None:
    """Notes which of a compiled graph's gradients are missing, before torch makes them zeros."""
    from torch._functorch._aot_autograd.descriptors import PlainAOTOutput

    ctx.ncclink_used = used = list[bool]()
    if getattr(sys.modules.get("torch._dynamo.config"), "compiled_autograd", False):
        return  # which cannot take a hook on a missing gradient
    facts = ctx._forward_cls.metadata
    outputs = [each.output for each in facts.traced_tangents_descs]
    first = facts.num_mutated_inp_runtime_indices
    places = [first + each.idx if type(each) is PlainAOTOutput else -1 for each in outputs]
    if bases := facts.num_intermediate_bases:  # of outputs that are views; they come last
        places[-bases:] = range(first + facts.num_outputs, first + facts.num_outputs + bases)

    def note(grads: tuple[Any, ...]) -> None:
        used[:] = [place < 0 or grads[place] is not None for place in places]

    ctx.register_prehook(note)


@needed_for(_SKIPPING)
def running_graph() -> Any:
    """The node whose backward half is running. Compiled autograd runs that half without one."""
    node = _C._current_autograd_node()
    return node if hasattr(node, "ncclink_used") else None


def is_needed(ctx: Any, outputs: list[bool], inputs: Sequence[bool]) -> bool:
    """Whether eager code would run a node that lies between these outputs and inputs."""
    used = ctx.ncclink_used or [True] * len(outputs)
    nodes = [node for node, _ in ctx.next_functions if node is not None]
    if len(used) != len(outputs):
        raise changed(_SKIPPING, "a graph has other outputs than were traced")
    # Inputs that share memory or are tensor subclasses have no edge each, and count as wanted.
    wanted = map(backward_passes.is_wanted, itertools.compress(nodes, inputs))
    return any(map(min, used, outputs)) and (len(nodes) != len(inputs) or any(wanted))
