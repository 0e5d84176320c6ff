"""One NCCL config and one NCCL communicator, shared safely between libraries."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from ._allocation import empty
from ._borrow import borrow
from ._communicator import Communicator
from ._config import Config
from ._errors import ClosedError, Error, LibraryError, NcclError, UnsupportedError
from ._group import group
from ._init import init
from ._library import library_info, unique_id
from ._paths import get_include, get_library_dir
from ._premultiplied import premul_sum

__version__ = "0.1.0"
__all__ = [
    "ClosedError",
    "Communicator",
    "Config",
    "Error",
    "LibraryError",
    "NcclError",
    "UnsupportedError",
    "borrow",
    "empty",
    "get_include",
    "get_library_dir",
    "group",
    "init",
    "library_info",
    "premul_sum",
    "unique_id",
]


def __getattr__(name: str) -> _ModuleType:
    if name in ("cupy", "nccl4py", "ops", "refs", "testing", "torch"):
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
