"""Enters a lent group in torch's tables, although it may be no part of the default group."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..._base._errors import UnsupportedError
from . import frames, needed_for
from .backends import NAME, OurGroup
from .checkpoints import refuse_lone_saves
from .groups import world

_C: Any = torch._C
_serial_numbers = itertools.count()


class _OwnNumbering(dict[int, int]):
    """Maps "global" ranks to group ranks, so that `src` and `dst` mean the group's own ranks.

    `get_rank` looks up this process's rank in the default group here, which would silently give
    another rank's number. It gets the right one instead.
    """

    def __init__(self, size: int, rank: int) -> None:
        super().__init__({each: each for each in range(size)})
        self._rank = rank

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or frames.is_inside(frames.C10D, "get_rank")

    def __getitem__(self, key: int) -> int:
        return self._rank if frames.is_inside(frames.C10D, "get_rank") else super().__getitem__(key)


class NamedGroup(OurGroup):
    """A group that keeps its own name. Before 2.14, one with a store cannot be subclassed."""

    _name, has_own_numbering = "", False

    def getGroupName(self) -> str:
        """Every form of `DeviceMesh.from_group` asks for it, so that is refused here."""
        if (
            self.has_own_numbering
            and frames.is_inside("torch.distributed.device_mesh", "DeviceMesh.from_group")
            and dist.get_rank() != self.rank()
        ):
            raise UnsupportedError(
                "a DeviceMesh places a process by its rank in the default group, which differs "
                "from its rank in this communicator; pass ranks= to as_process_group"
            )
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name


@needed_for(frames.LENDING)
def enter(group: Any, devices: Sequence[str], ranks: Sequence[int] | None) -> Any:
    """Does what `new_group` does, in all tables but that of the names."""
    name, tables = f"ncclink_{next(_serial_numbers)}", world()
    group._set_group_name(name)
    group.has_own_numbering = ranks is None
    places = {rank: place for place, rank in enumerate(ranks or ())}
    entries = [
        (tables.pg_map, (dist.Backend(NAME), dist.HashStore())),  # type: ignore[attr-defined]
        (tables.pg_backend_config, ",".join(f"{device}:{NAME}" for device in devices)),
        (tables.pg_to_tag, f"ptd:{name}"),
        (tables.pg_group_ranks, places or _OwnNumbering(group.size(), group.rank())),
    ]
    tags, register = tables.tags_to_pg, _C._distributed_c10d._register_process_group
    for table, value in entries:  # only now, so that a missing table leaves the others as they were
        table[group] = value
    tags.setdefault(f"ptd:{name}", []).append(group)
    register(name, group)
    refuse_lone_saves()
    return group


@needed_for(frames.LENDING)
def enter_name(group: Any) -> Any:
    if group in world().pg_map:
        world().pg_names.setdefault(group, group.group_name)
    return group
