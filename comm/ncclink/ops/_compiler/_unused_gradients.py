"""Makes compiled code skip the backward of an op that no wanted gradient goes through.

Eager code never reaches such an op, whereas a compiled graph runs all of its backward, on zeros.
So the graph's first token comes from `_watch`, which notes the gradients that the graph later gets,
and gives the graph its turn in backward. Each backward op takes its token from `_gate`.
A closed gate marks the token, and a twin then gives zeros without communicating.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...torch._compat import compiler, dispatcher, frames, joint_graphs
from .._autograd._order import Turn
from .._dispatch._native import SKIP_BYTES


def new_token(marked: bool = False, device: torch.device | None = None) -> Tensor:
    token = torch.empty(SKIP_BYTES * marked, dtype=torch.uint8, device=device or "cpu")
    return token.resize_(0) if marked else token


def is_marked(token: Tensor) -> bool:
    return token.untyped_storage().nbytes() == SKIP_BYTES


@dispatcher.hide_from_dynamo
def _watch(device: torch.device | None = None) -> Tensor:
    node, token = frames.compiled_node(), new_token(device=device)
    node.ncclink_turn = Turn(None, token.is_cuda)
    node.ncclink_turn.belongs_to(node)
    joint_graphs.watch_gradients(node)
    return token


@dispatcher.hide_from_dynamo
def _gate(_token: Tensor, outputs: list[bool], inputs: Sequence[bool] = ()) -> Tensor:
    if (node := joint_graphs.running_graph()) is None:
        return new_token()
    node.ncclink_turn.take()
    return new_token(not joint_graphs.is_needed(node, outputs, inputs))


def _operator(kernel: Callable[..., Tensor]) -> Any:
    return getattr(torch.ops.ncclink, kernel.__name__).default


def define_token_operator(
    library: torch.library.Library, kernel: Callable[..., Tensor], arguments: str
) -> None:
    """An op of the kernel's name, which returns only a token."""
    library.define(f"{kernel.__name__}({arguments}) -> Tensor")
    op = _operator(kernel)
    library.impl(op, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, lambda *_, device=None: new_token(device=device), lib=library)
    compiler.prepare_for_tracing(op, None, library)


def define_operators(library: torch.library.Library) -> None:
    define_token_operator(library, _watch, "*, Device? device=None")
    define_token_operator(library, _gate, "Tensor token, bool[] outputs, bool[] inputs=[]")


def gated(tracer: Any, proceed: Callable[..., Tensor], token: Tensor) -> Tensor:
    """The token for the op that is being traced."""
    first, gate = tracer.ncclink_first_token, _operator(_gate)
    if first is None or (ends := joint_graphs.ends_of_this(tracer)) is None:
        return token
    first.target, first.args = _operator(_watch), ()
    first.kwargs = {"device": first.kwargs["device"]}
    compiler.pin_latest_call(tracer, first.target, False)
    token = proceed(gate, token, *ends)
    compiler.pin_latest_call(tracer, gate, True)
    return token
