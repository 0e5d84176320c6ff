"""Ends a `_coalescing_manager` block that an exception has left, which torch does not.

torch lists the group in a table during the block, and only collects a listed group's collectives.
After an exception the entry would stay, and every later all-reduce would be dropped silently.
"""

import functools
from typing import Any

from . import changed, frames, needed_for
from .backends import NAME
from .dispatcher import hide_from_dynamo, never_inlined
from .groups import world


class _Collected(list[Any]):
    block: frames.Block


class _Table(dict[Any, Any]):
    """Stands in for torch's table, and differs from it only for our groups."""

    @never_inlined
    def setdefault(self, group: Any, calls: Any = None) -> Any:
        if group not in self and NAME in world().pg_backend_config.get(group, ""):
            calls = _Collected(calls)
            calls.block = frames.coalescing_block()
        return super().setdefault(group, calls)

    @hide_from_dynamo
    def __contains__(self, group: object) -> bool:
        calls = self.get(group)
        if type(calls) is _Collected and not calls.block.is_running():
            del self[group]
            return False
        return calls is not None


@functools.cache
@needed_for(frames.BACKEND)
def forget_abandoned_blocks() -> None:
    world()._pg_coalesce_state = table = _Table(world().pg_coalesce_state)
    if world().pg_coalesce_state is not table:
        raise changed(frames.BACKEND, "pg_coalesce_state has moved")
