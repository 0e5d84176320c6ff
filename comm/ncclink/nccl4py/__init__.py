"""Lends a communicator to nccl4py."""

from typing import Any as _Any

from .._base._errors import missing_package as _missing_package
from .._communicator import Communicator as _Communicator

try:
    import nccl.core as _core  # noqa: F401
except ImportError as _error:
    raise _missing_package("nccl4py", "nccl4py", "it with `pip install nccl4py`") from _error

from . import _lent

__all__ = ["as_communicator"]


def as_communicator(comm: _Communicator) -> _Any:
    """Lends `comm` as an `nccl.core.Communicator`, for one-sided calls and the device API.

    Its calls take our lock, get our checks and follow their arrays' stream, and
    `comm.synchronize()` covers them. `destroy` and `abort` release its resources and end the loan,
    `finalize` does nothing, and `revoke` and `suspend` are refused. What `split`, `shrink` and
    `grow` return is nccl4py's own.

    Closing it inside nccl4py's `group()` has the effect that it has in CuPy's `groupStart()`.
    """
    return _lent.lend(comm)
