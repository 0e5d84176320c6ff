"""What a torch before 2.16 expects of a group that has no backend behind it."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import frames, needed_for
from .dispatcher import hide_from_dynamo
from .lent_groups import NamedGroup

_C: Any = torch._C
_Class = TypeVar("_Class", bound=type)


class GroupAsBackend(NamedGroup):
    """Has the members that torch's own group would take from its backends."""

    supports_time_estimate = supports_splitting = supports_shrinking = False
    _description = "undefined"

    def get_group_store(self) -> object:
        return self.store

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        # torch 2.15 attaches its flight recorder, which needs a real backend, to a group with any.
        name = "_maybe_attach_flight_recorder"
        if hasattr(dist.distributed_c10d, name) and frames.is_inside(frames.C10D, name):
            return []
        return list(map(torch.device, self.device_types()))

    def _get_backend(self, _device: object) -> Any:
        return self

    def _has_hooks(self) -> bool:
        return False

    def _start_coalescing(self, _device: object) -> None:
        self.start_coalescing()

    def _end_coalescing(self, _device: object) -> Any:
        return self.end_coalescing()


def with_short_forms(cls: _Class) -> _Class:
    """A group also has forms such as `allreduce(tensor, op)`, which our overrides would hide.

    They go to torch's own binding, which calls back with lists and options.
    """

    def add(name: str, long_form: Any) -> None:
        def choose_form(self: Any, *arguments: Any, **keywords: Any) -> Any:
            is_long = all(
                isinstance(each, list | tuple) or hasattr(each, "asyncOp") for each in arguments
            )
            if is_long and keywords.keys() <= {"opts"}:
                return long_form(self, *arguments, **keywords)
            return getattr(NamedGroup, name)(self, *arguments, **keywords)

        setattr(cls, name, hide_from_dynamo(choose_form))

    for name in "allreduce broadcast reduce allgather reduce_scatter gather scatter".split():  # noqa: SIM905
        add(name, getattr(cls, name))
    return cls


@needed_for("DDP's join")
def readable_by_join(work: Any) -> Any:
    """DDP's `join` reads a result from C++, where this torch has none for a Python `Work`."""
    if frames.is_inside("torch.distributed.algorithms.join", "Join.notify_join_context"):
        return _C._distributed_c10d._create_work_from_future(work.get_future())
    return work
