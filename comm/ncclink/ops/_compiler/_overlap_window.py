"""Keeps the work between `start` and `wait` there.

To save a few bytes, Inductor would move the wait up to its start. So a wait's token comes from
`_after`, which takes the results of that work. Only heavy work counts, since the rest may be fused.
"""

from typing import Any

import torch
from torch.fx import Node

from ...torch._compat import compiler, dispatcher
from ._unused_gradients import define_token_operator, new_token


@dispatcher.hide_from_dynamo
def _after(_token: torch.Tensor, _results: list[torch.Tensor]) -> torch.Tensor:
    return new_token()


NAME = _after.__name__


def define_operator(library: torch.library.Library) -> None:
    define_token_operator(library, _after, "Tensor token, Tensor[] results")


def _is_heavy(target: Any) -> bool:
    from torch.utils.flop_counter import flop_registry

    if getattr(target, "overloadpacket", None) is None or compiler.is_communicating(target):
        return False
    return target.overloadpacket in flop_registry or target.namespace not in ("aten", "prims")


def _last_heavy_results(start: Node, end: Node) -> list[Node]:
    """Of the nodes between the two, those that no later heavy one needs anyway."""
    found: list[Node] = []
    needed, node = set[Node](), end.prev
    while node is not start and node.op != "placeholder":
        is_heavy = _is_heavy(node.target)
        if is_heavy and node not in needed:
            found += [each for each in (node, *node.users) if compiler.gives_a_tensor(each)][:1]
        if is_heavy or node in needed:
            needed.update(node.all_input_nodes)
        node = node.prev
    return found


def hold_open(tracer: Any, wait: Any) -> None:
    """For the twin of `wait` that was just traced, after `_after` with no results."""
    after = compiler.latest_call(tracer, getattr(torch.ops.ncclink, NAME).default)
    ticket = compiler.latest_call(tracer, wait).args[1]
    if ticket.op != "placeholder":  # or it began in another graph
        compiler.replace_argument(after, 1, _last_heavy_results(ticket, after))
