"""Finds the handle of raft-dask's `nccl` object."""

import ctypes
import sys
from typing import Any

from ._base._adapters import Hooks, Loan
from ._base._errors import ClosedError
from ._bindings._library import nccl_called_by, require_same_nccl

_MODULE = "raft_dask.common.nccl"


class _Fields(ctypes.Structure):
    """What follows Python's own header in that object."""

    _fields_ = (("place", ctypes.c_size_t), ("size", ctypes.c_int), ("rank", ctypes.c_int))


def _was_never_initialised(obj: Any) -> bool:
    """Until `init`, the handle is whatever `malloc` left there, and using it would crash.

    The only sign is a size of 0, which no method shows. So this reads the object's memory: only if
    it has the length that we know, and trusting it only if the first field is what it should be.
    """
    start, known = object.__basicsize__, sys.modules[_MODULE].nccl.__basicsize__
    if known != start + ctypes.sizeof(_Fields):
        return False
    fields = _Fields.from_address(id(obj) + start)
    return bool(fields.place == obj.get_comm() and not fields.size)


def lend_handle(obj: Any, _device: int | None) -> Loan | None:
    module = sys.modules.get(_MODULE)
    if module is None or not isinstance(obj, module.nccl):
        return None
    require_same_nccl("borrow", "raft-dask", nccl_called_by(str(module.__file__)))
    place = obj.get_comm()  # where the handle is stored, or 0 once it is destroyed
    address = ctypes.c_size_t.from_address(place).value if place else 0
    if not address or _was_never_initialised(obj):
        raise ClosedError(
            "borrow: this raft-dask communicator has no handle: it was destroyed, or its init "
            "has not succeeded"
        )
    return Loan(address, lambda: bool(obj.get_comm()))


HOOKS = Hooks(lend_handle=lend_handle)
