"""Suspends and resumes a borrowed handle, where the library that owns it has methods for that."""

import contextlib
import weakref

from .._base._adapters import Pausing
from .._base._errors import Error, NcclError
from .._base._waiting import Deadline, run_on_helper
from .._bindings import _nccl, _newer
from .._handle._handle import Handle
from ._blocked_calls import is_suspended
from ._slow_calls import finish, manage

_owners: weakref.WeakKeyDictionary[Handle, Pausing] = weakref.WeakKeyDictionary()


def note(handle: Handle, owner: Pausing) -> None:
    _owners[handle] = owner
    _catch_up(handle)


def can_pause(handle: Handle) -> bool:
    return handle in _owners


def _catch_up(handle: Handle) -> None:
    """Only NCCL knows what an earlier borrower did, or a program that called the owner itself."""
    if _newer.has("ncclCommMemStats"):
        with contextlib.suppress(NcclError):
            handle.mark_suspended(is_suspended(handle))


def pause(handle: Handle, deadline: Deadline, suspends: bool) -> None:
    caller, owner, was_suspended = deadline.caller, _owners[handle], handle.suspended
    with handle.turn(deadline, any_state=True):
        _catch_up(handle)
    if suspends or not handle.suspended:
        handle.require_open(caller)
    if not suspends and not handle.suspended:
        if was_suspended:  # the owner has resumed it already
            return
        raise Error("resume: the communicator is not suspended")
    if (gpu := handle.gpu) is not None:  # NCCL would wait for this too, where nothing can end it
        run_on_helper(lambda _abandoned: gpu.synchronize(), deadline, "the device's work to end")
    owner.await_peers(deadline)

    def work() -> None:
        try:
            owner.switch(suspends)
        except RuntimeError:  # torch also raises where a nonblocking NCCL answers "in progress"
            handle.require_unclosed(caller)
            finish(handle, caller, _nccl.SUCCESS)
            if is_suspended(handle) != suspends:
                raise
        handle.mark_suspended(suspends)

    # The peers are on their way in, so this rank must follow even if its time has just run out.
    manage(handle, Deadline(caller, handle.timeout), "NCCL", work, any_state=True)
