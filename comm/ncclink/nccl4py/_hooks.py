"""What the core asks about nccl4py's objects."""

import dataclasses
from typing import Any

import nccl.bindings.nccl
import nccl.core

from .._base._adapters import Hooks, Loan
from .._base._errors import ClosedError
from .._config._config import AnyConfig, CallConfig, Config
from .._config._use import from_other_library
from ._lent import LentCommunicator, require_shared_library


def view_config(obj: Any) -> AnyConfig | None:
    kinds: list[tuple[type[AnyConfig], Any, Any]] = [
        (Config, nccl.bindings.nccl.Config, nccl.core.NCCLConfig),
        (CallConfig, nccl.bindings.nccl.CollConfig, nccl.core.NCCLCollConfig),
    ]
    for ours, struct, dataclass in kinds:
        if isinstance(obj, struct):
            return ours.from_ptr(obj.ptr, owner=obj)
        if isinstance(obj, dataclass):  # it has no C struct, so this is a copy
            values = {each.name: getattr(obj, each.name) for each in dataclasses.fields(obj)}
            return from_other_library(ours, "nccl4py", values)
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
        return Loan(obj.ptr, tuning=obj._tuning)
    # Comparing addresses would miss a destroy() and an initialize() that got the same address.
    holder = obj._comm
    return Loan(obj.ptr, lambda: obj._comm is holder)


HOOKS = Hooks(view_config=view_config, lend_handle=lend_handle)
