"""Activation checkpointing that never communicates twice."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from .._base._arguments import show
from ..torch._compat import compiler


def checkpoint_context(policy: Callable[..., Any] | Sequence[Any] | None = None) -> Any:
    """A `context_fn` for `checkpoint`, which saves the result of every op that communicates.

    `policy` decides for all other ops, as in `create_selective_checkpoint_contexts`: it is a
    function, or a list of the ops to save. By default they are recomputed.
    """
    if not callable(policy):
        if not isinstance(policy, list | tuple | set | None):
            raise TypeError(
                f"checkpoint_context: policy must be a function or a list, not {show(policy)}"
            )
        create_selective_checkpoint_contexts(list(policy or ()))  # torch checks the entries

    def decide(context: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        if compiler.is_communicating(op):
            return CheckpointPolicy.MUST_SAVE
        if callable(policy):
            return policy(context, op, *args, **kwargs)
        if policy and op in policy:
            return CheckpointPolicy.MUST_SAVE
        return CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(decide)
