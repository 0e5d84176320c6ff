"""Activation checkpointing that never communicates twice.

In eager code the results are kept here, as copies. torch's own store would notice an edit only by a
tensor's version, which compiled code does not change when it reuses a result's memory.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from .._base._arguments import show
from .._base._errors import Error
from ..torch._compat import compiler, dispatcher

_SAVING = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE, True)


@functools.cache
def _communicates(op: Any) -> bool:
    """torch's own ops on a group write to arguments that their schemas do not mark."""
    if compiler.is_communicating(op) or getattr(op, "namespace", "") == "c10d":
        return compiler.is_communicating(op)
    return any("c10d.ProcessGroup" in str(each.type) for each in dispatcher.arguments_of(op))


def _mapped(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, each) for each in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def _tensors(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _mapped(found.append, value)
    return found


class _Saved:
    """What one call returned, and what it left in the arguments that it writes."""

    def __init__(self, result: Any, written: list[torch.Tensor]) -> None:
        self._written = [each.clone() for each in written]
        self._places = [
            next((i for i, each in enumerate(written) if each is y), None) for y in _tensors(result)
        ]
        self._result = _mapped(torch.clone, result)

    def replay(self, written: list[torch.Tensor]) -> Any:
        for target, value in zip(written, self._written, strict=True):
            target.copy_(value)
        places = iter(self._places)
        return _mapped(
            lambda y: y.clone() if (place := next(places)) is None else written[place], self._result
        )


class _Replaying:
    """Goes in front of one of torch's two modes."""

    saved: dict[object, _Saved]
    is_forward: bool
    is_saved_by_policy: list[bool]  # for the latest op

    def __enter__(self) -> Any:
        self._turns = collections.Counter[object]()
        return super().__enter__()  # type: ignore[misc]

    def _key(self, op: Any, args: Any) -> object:
        if op.name() in ("ncclink::wait", "ncclink::_ordered_wait"):
            ticket = args["_ordered_" in op.name()]
            if type(ticket) is torch.Tensor:
                return op, ticket.item()  # a `Pending` keeps its result, and may not ask again
        self._turns[op] += 1
        return op, self._turns[op]

    @dispatcher.hide_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _communicates(op) or compiler.current_tracer() is not None:
            self.is_saved_by_policy[0] = False
            result = super().__torch_dispatch__(op, types, args, kwargs)  # type: ignore[misc]
            # Compiled code runs without grad mode.
            if self.is_forward and self.is_saved_by_policy[0] and not torch.is_grad_enabled():
                return result if dispatcher.returns_alias(op) else _mapped(torch.clone, result)
            return result
        key, written = self._key(op, args), _tensors(dispatcher.written_by(op, args, kwargs))
        if self.is_forward:
            result = op(*args, **kwargs)
            self.saved[key] = _Saved(result, written)
            return result
        if key not in self.saved:
            raise Error(
                f"{op}: the checkpoint's second pass makes a call that its first did not; both "
                "must run the same code, and be compiled alike"
            )
        return self.saved[key].replay(written)


@functools.cache
def _replaying(mode: type) -> type:
    return type(mode.__name__, (_Replaying, mode), {})


def checkpoint_context(policy: Callable[..., Any] | Sequence[Any] | None = None) -> Any:
    """A `context_fn` for `checkpoint`, which saves the result of every op that communicates.

    `policy` decides for all other ops, as in `create_selective_checkpoint_contexts`: it is a
    function, or a list of the ops to save. By default they are recomputed.

    It also saves any op of your own that takes a boxed torch group, as from `pg.boxed()`. Without
    it, an eager checkpoint communicates again when a rank first needs a saved tensor, and a
    compiled one does not.
    """
    if not callable(policy):
        if not isinstance(policy, list | tuple | set | None):
            raise TypeError(
                f"checkpoint_context: policy must be a function or a list, not {show(policy)}"
            )
        create_selective_checkpoint_contexts(list(policy or ()))  # torch checks the entries

    def decide(context: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _communicates(op):
            return CheckpointPolicy.MUST_SAVE
        if callable(policy):
            choice = policy(context, op, *args, **kwargs)
        else:
            is_listed = bool(policy and op in policy)
            choice = CheckpointPolicy.MUST_SAVE if is_listed else CheckpointPolicy.PREFER_RECOMPUTE
        is_saved_by_policy[0] = choice in _SAVING
        return choice

    saved: dict[object, _Saved] = {}
    modes, is_saved_by_policy = create_selective_checkpoint_contexts(decide), [False]
    for mode in modes:
        mode.__class__ = _replaying(mode.__class__)
        mode.saved, mode.is_saved_by_policy = saved, is_saved_by_policy
        mode.is_forward = mode is modes[0]
    return modes
