"""Finds the handle of vLLM's `PyNcclCommunicator`, which many projects have a copy of."""

from typing import Any

from ._base import _arguments
from ._base._adapters import Hooks, Loan
from ._base._errors import ClosedError
from ._bindings import _linker
from ._bindings._library import require_same_nccl


def lend_handle(obj: Any, _device: int | None) -> Loan:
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


HOOKS = Hooks(lend_handle=lend_handle)
