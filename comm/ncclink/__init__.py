"""One NCCL config and one NCCL communicator, shared safely between libraries."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._arrays._allocation import empty
from ._base._errors import (
    ClosedError,
    Error,
    LibraryError,
    MismatchError,
    NcclError,
    StallError,
    UnsupportedError,
)
from ._base._paths import get_include, get_library_dir
from ._bindings._library import library_info
from ._bindings._nccl import unique_id
from ._calls._group import group
from ._calls._premultiplied import premul_sum
from ._calls._shared_stream import stream
from ._communicator import Communicator
from ._config._config import CallConfig, Config
from ._connect import borrow, init
from ._rendezvous._invitations import invite

__version__ = "0.1.0"
__all__ = [
    "CallConfig",
    "ClosedError",
    "Communicator",
    "Config",
    "Error",
    "LibraryError",
    "MismatchError",
    "NcclError",
    "StallError",
    "UnsupportedError",
    "borrow",
    "empty",
    "get_include",
    "get_library_dir",
    "group",
    "init",
    "invite",
    "library_info",
    "premul_sum",
    "stream",
    "unique_id",
]

if _TYPE_CHECKING:
    from . import cupy, nccl4py, ops, refs, testing, torch, weights  # noqa: F401


def __getattr__(name: str) -> _ModuleType:
    if name not in ("cupy", "nccl4py", "ops", "refs", "testing", "torch", "weights"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _import_module(f"{__name__}.{name}")
