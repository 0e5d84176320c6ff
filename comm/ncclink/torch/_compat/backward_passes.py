"""The backward pass that is running, and the order in which autograd's engine runs its nodes."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from . import changed, dispatcher, frames, if_present, needed_for

_C: Any = torch._C
_GRADIENTS, _THREADS = "the gradient of an op", "the gradient of ops from several threads"
_FIRST = 1 << 63  # a leaf's node has a number above this, and so runs as soon as it can


@dispatcher.hide_from_dynamo
@needed_for(_GRADIENTS)
def current_pass() -> int:
    """A number that grows from pass to pass, or -1 outside one."""
    return int(_C._current_graph_task_id())


# The same, for a caller that can do without it.
pass_or_none = if_present(lambda: _C._current_graph_task_id) or (lambda: None)


@dispatcher.hide_from_dynamo
def stay_on_calling_thread() -> None:
    """torch would run a GPU's nodes on a thread of its own, in a race with the CPU's nodes."""
    # In the middle of a pass, the switch would itself spread the nodes over two threads.
    if torch.autograd.is_multithreading_enabled() and current_pass() < 0:
        torch.autograd.set_multithreading_enabled(False)


@needed_for(_GRADIENTS)
def is_wanted(node: Any) -> bool:
    """Whether the running pass asks for a gradient at this node, or beyond it."""
    try:
        return node is not None and bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # for a leaf that `autograd.grad` was asked for
        return True


@dispatcher.hide_from_dynamo
def will_run(node: Any) -> bool:
    return is_wanted(node) and any(is_wanted(each) for each, _ in node.next_functions)


@needed_for("the gradient of an op with async_op=True, or of ops from several threads")
def call_at_end(function: Any) -> None:
    """`function` is held until the running pass ends, and called unless that fails."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def nodes_behind(starts: Iterable[Any]) -> set[Any]:
    """The nodes that backward can reach from these tensors, edges or nodes."""
    found, queue = set(), [getattr(each, "grad_fn", getattr(each, "node", each)) for each in starts]
    while queue:
        if (node := queue.pop()) is not None and node not in found:
            found.add(node)
            queue += [each for each, _ in node.next_functions]
    return found


@needed_for("a second derivative through an op")
def run_just_before(node: Any, other: Any) -> None:
    """For a `node` that leads only to `other`."""
    node._set_sequence_nr(other._sequence_nr())


_renumbered: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by pass


@dispatcher.hide_from_dynamo
@needed_for(_THREADS)
def run_last(node: Any, place: int, highest_place: int) -> None:
    """Makes `node`, which is not ready yet, wait until nothing else can run. Among nodes that wait
    in this way, the one with the highest `place` goes first.

    Each thread numbers its nodes from 0, so the others must first make room below them. All move
    up by the same amount, which keeps the order of those that are queued, and move back at the end.
    """
    if current_pass() not in _renumbered:
        graphs = map(nodes_behind, frames.roots_of_backward_passes())
        if (graph := next((each for each in graphs if node in each), None)) is None:
            raise changed(_THREADS, "the outputs of a backward pass cannot be found")
        numbers = {each: each._sequence_nr() for each in graph}

        def renumber(offset: int = 0) -> None:
            for each, number in numbers.items():
                each._set_sequence_nr(number + offset if number < _FIRST else number)

        renumber(highest_place + 1)
        call_at_end(_renumbered.setdefault(current_pass(), renumber))
    node._set_sequence_nr(place)
