"""Finds the handle of vLLM's `PyNcclCommunicator`, which many projects have a copy of."""

from typing import Any

from . import _arguments, _linker
from ._adapters import Loan
from ._errors import ClosedError
from ._library import require_same_nccl


def lend_handle(obj: Any) -> Loan | None:
    if not any(cls.__name__ == "PyNcclCommunicator" for cls in type(obj).__mro__):
        return None
    # Not `disabled`: some copies set that between calls.
    if not obj.available:
        raise ClosedError(
            "borrow: this PyNcclCommunicator has no handle: it was destroyed, has a single rank, "
            "is turned off, or could not load NCCL; create a Communicator instead"
        )
    require_same_nccl("borrow", "vLLM", _linker.provider(obj.nccl.lib._handle, "ncclAllReduce"))
    handle = obj.comm

    def is_alive() -> bool | str:
        if not obj.available or obj.comm is not handle:
            return False
        return "vLLM has suspended the communicator" if getattr(obj, "_suspended", False) else True

    return Loan(_arguments.address("borrow", handle), is_alive)
