"""One NCCL config and one NCCL communicator, shared safely between libraries."""

import sys as _sys
from importlib import import_module as _import_module
from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._arrays._allocation import empty
from ._base._errors import ClosedError, Error, LibraryError, NcclError, StallError, UnsupportedError
from ._base._paths import get_include, get_library_dir
from ._bindings._library import library_info
from ._bindings._nccl import unique_id
from ._calls._group import group
from ._calls._premultiplied import premul_sum
from ._calls._shared_stream import stream
from ._communicator import Communicator
from ._config._config import Config
from ._connect import borrow, init

__version__ = "0.1.0"
__all__ = [
    "ClosedError",
    "Communicator",
    "Config",
    "Error",
    "LibraryError",
    "NcclError",
    "StallError",
    "UnsupportedError",
    "borrow",
    "empty",
    "get_include",
    "get_library_dir",
    "group",
    "init",
    "library_info",
    "premul_sum",
    "stream",
    "unique_id",
]

# Pickles of `effective()`, `library_info()`, `memory_stats()` and `premul_sum` name these modules.
for _path in (
    "_config._effective",
    "_bindings._library",
    "_lifecycle._pausing",
    "_calls._premultiplied",
):
    _sys.modules[f"ncclink.{_path.partition('.')[2]}"] = _sys.modules[f"ncclink.{_path}"]

if _TYPE_CHECKING:
    from . import cupy, nccl4py, ops, refs, testing, torch, weights  # noqa: F401


def __getattr__(name: str) -> _ModuleType:
    if name not in ("cupy", "nccl4py", "ops", "refs", "testing", "torch", "weights"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return _import_module(f"{__name__}.{name}")
    except ImportError as error:
        import opcode

        # `hasattr` needs an AttributeError, but `ncclink.torch` promises an ImportError. No class
        # can be both, so the caller's instruction decides.
        caller = _sys._getframe(1)
        if opcode.opname[caller.f_code.co_code[caller.f_lasti]].startswith("LOAD_"):
            raise
        raise AttributeError(str(error)) from error
