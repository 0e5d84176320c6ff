"""Makes compiled code skip the backward of an op that no wanted gradient goes through.

Eager code never reaches such an op, whereas a compiled graph runs all of its backward, on zeros.
Where that could matter, the graph's first token comes from `_watch`, and the op's from `_gate`. A
closed gate marks its token, and a twin with a marked token gives zeros without communicating.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch._compat import compiler, dispatcher, joint_graphs
from ._native import SKIP_BYTES


def new_token(marked: bool = False) -> Tensor:
    token = torch.empty(SKIP_BYTES * marked, dtype=torch.uint8, device="cpu")
    return token.resize_(0) if marked else token


def is_marked(token: Tensor) -> bool:
    return token.untyped_storage().nbytes() == SKIP_BYTES


@dispatcher.hide_from_dynamo
def _watch() -> Tensor:
    joint_graphs.watch_gradients()
    return new_token()


@dispatcher.hide_from_dynamo
def _gate(_token: Tensor, outputs: list[bool], inputs: Sequence[bool] = ()) -> Tensor:
    return new_token(not joint_graphs.is_needed(outputs, inputs))


def _operator(kernel: Callable[..., Tensor]) -> Any:
    return getattr(torch.ops.ncclink, kernel.__name__).default


def define_token_operator(
    library: torch.library.Library, kernel: Callable[..., Tensor], arguments: str
) -> None:
    """An op of the kernel's name, which returns only a token."""
    library.define(f"{kernel.__name__}({arguments}) -> Tensor")
    op = _operator(kernel)
    library.impl(op, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, lambda *_: new_token(), lib=library)
    compiler.prepare_for_tracing(op, None, library)


def define_operators(library: torch.library.Library) -> None:
    define_token_operator(library, _watch, "")
    define_token_operator(library, _gate, "Tensor token, bool[] outputs, bool[] inputs=[]")


def gated(tracer: Any, proceed: Callable[..., Tensor], token: Tensor) -> Tensor:
    """The token for the op that is being traced."""
    outputs, inputs = joint_graphs.ends_of_this(tracer)
    if all(outputs + inputs) or not any(outputs) or tracer.ncclink_first_token is None:
        return token
    first, gate = tracer.ncclink_first_token, _operator(_gate)
    first.target, first.args, first.kwargs = _operator(_watch), (), {}
    compiler.pin_latest_call(tracer, first.target, False)
    token = proceed(gate, token, outputs, inputs)
    compiler.pin_latest_call(tracer, gate, True)
    return token
