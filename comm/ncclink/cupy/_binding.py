"""CuPy's NCCL binding, imported so that it lands on our copy of NCCL."""

import contextlib
import importlib
from typing import Any

from .._base._errors import LibraryError
from .._bindings._library import library_info, nccl_called_by, require_same_nccl

# Ours first: CuPy takes a copy that is already loaded, and its own choice may be too old for torch.
with contextlib.suppress(LibraryError):
    library_info()

importlib.import_module("cupy.cuda.nccl")  # runs CuPy's own search for NCCL
try:
    nccl: Any = importlib.import_module("cupy_backends.cuda.libs.nccl")
except ImportError as error:
    raise LibraryError(
        f"CuPy finds no NCCL ({error}); install one (pip install nvidia-nccl-cu12, or -cu13), or "
        "without a GPU run the program with `ncclink host COMMAND`"
    ) from error


def require_shared_library(caller: str) -> None:
    require_same_nccl(caller, "CuPy", nccl_called_by(nccl.__file__))
