"""`box` and `unbox`: objects as the strings that the dispatcher carries."""

import secrets
from typing import Any

import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from .._base._arguments import show
from .._base._errors import Error
from .._communicator import Communicator
from ..torch._compat import groups
from ._dispatch import _group_names

_WORK = "boxed_work_"
_works: dict[str, dist.Work] = {}


def box(obj: Communicator | dist.ProcessGroup | dist.Work) -> str:
    """Returns a string that stands for `obj` in the dispatcher. For a group, that is its name.

    A `Work` is kept until it is unboxed, so its string can be unboxed only once.
    """
    if isinstance(obj, dist.Work):
        _works[name := _WORK + secrets.token_hex(8)] = obj
        return name
    if is_dynamo_compiling():
        return _group_names.name_and_size("box", obj)[0]
    if not isinstance(groups.real_group(obj), Communicator | dist.ProcessGroup):
        raise TypeError(
            f"box: obj must be a Communicator, a ProcessGroup or a Work, not {show(obj)}"
        )
    return _group_names.look_up("box", obj)[0]


def unbox(boxed: object) -> Any:
    """The object that `box`, or torch's own `.boxed()`, was given."""
    if isinstance(boxed, str):
        if not boxed.startswith(_WORK):
            return _group_names.find("unbox", boxed)
        work = _works.pop(boxed, None)
        if work is None:
            raise Error("unbox: this Work was unboxed already, or boxed in another process")
        return work
    types: dict[str | None, Any] = {"ProcessGroup": dist.ProcessGroup, "Work": dist.Work}
    found = types.get(groups.boxed_type(boxed))
    if found is None:
        raise TypeError(
            f"unbox: pass what ops.box or the .boxed() of a ProcessGroup or Work returned, not "
            f"{show(boxed)}"
        )
    return found.unbox(boxed)
