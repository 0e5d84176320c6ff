"""What the core asks about nccl4py's objects."""

import dataclasses

import nccl.bindings.nccl
import nccl.core

from .._base._adapters import Hooks, Loan
from .._base._errors import ClosedError, UnsupportedError
from .._config._config import Config
from .._config._struct import FIELDS
from ._lent import LentCommunicator, require_shared_library

_UNSET = -(2**31)  # the value of nccl4py's DEFAULT enum members


def view_config(obj: object) -> Config | None:
    if isinstance(obj, nccl.bindings.nccl.Config):
        return Config.from_ptr(obj.ptr, owner=obj)
    if isinstance(obj, nccl.core.NCCLConfig):  # a dataclass with no C struct, so this is a copy
        values = {each.name: getattr(obj, each.name) for each in dataclasses.fields(obj)}
        values = {name: value for name, value in values.items() if value not in (None, _UNSET)}
        if unknown := sorted(values.keys() - FIELDS.keys()):
            raise UnsupportedError(
                f"nccl4py's config sets {', '.join(unknown)}, which ncclink does not know; leave "
                "it unset, or upgrade ncclink"
            )
        return Config(**values)
    return None


def lend_handle(obj: object, _device: int | None) -> Loan | None:
    if not isinstance(obj, nccl.core.Communicator):
        return None
    require_shared_library("borrow")
    if not obj.ptr:
        raise ClosedError(
            "borrow: the nccl4py communicator holds no handle: it was destroyed, is not ready "
            "yet, or comes from a split that left this rank out"
        )
    if isinstance(obj, LentCommunicator):
        return Loan(obj.ptr)
    # Comparing addresses would miss a destroy() and an initialize() that got the same address.
    holder = obj._comm
    return Loan(obj.ptr, lambda: obj._comm is holder)


HOOKS = Hooks(view_config=view_config, lend_handle=lend_handle)
