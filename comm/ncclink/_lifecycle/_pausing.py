"""Revoke, suspend and resume, and the memory statistics that go with them."""

import threading
import time
from functools import partial
from typing import NamedTuple

from .._base._errors import Error, UnsupportedError
from .._base._waiting import SLICE, Deadline, Timeout, run_on_helper
from .._bindings import _nccl, _newer
from .._bindings._devices import make_current
from .._calls._group import refuse_inside_group
from .._handle._handle import Handle
from .._watch._leaving import giving_up
from . import _owners
from ._blocked_calls import GRACE, draining, evict
from ._closing import abort, poll
from ._slow_calls import finish, manage

START_AGAIN = "call abort(), and create a new communicator"
_SUSPEND_MEMORY = 1
_SUSPENDABLE, _IS_SUSPENDED, _PERSISTENT, _TOTAL = range(4)


class MemoryStats(NamedTuple):
    total: int
    persistent: int
    suspendable: int
    suspended: bool


def _begin(handle: Handle, caller: str, function: str, timeout: Timeout) -> Deadline:
    deadline = Deadline(caller, timeout, handle.timeout)
    _newer.require(caller, function)
    refuse_inside_group(caller)
    if not handle.owned and (caller == "revoke" or not _owners.can_pause(handle)):
        raise UnsupportedError(
            f"{caller}: the library that owns this communicator would not know, and would go on "
            "using it; create one with ncclink"
            + ("" if caller == "revoke" else ", or borrow a torch NCCL group without split_share")
        )
    return deadline


def revoke_now(handle: Handle, caller: str) -> None:
    """For a helper thread that has the lock. NCCL allows one revoke, so only an abort ends it."""
    if not handle.revoked:
        handle.mark_stopped(caller, revoked=True)
        with draining(handle):
            _nccl.check(_newer.call_with_flags("ncclCommRevoke", handle.pointer, 0), caller)
            poll(handle.pointer, caller, handle.is_closed)


def revoke(handle: Handle, timeout: Timeout) -> None:
    deadline = _begin(handle, "revoke", "ncclCommRevoke", timeout)
    if handle.suspended:
        handle.require_open("revoke")
    if not handle.revoked:
        work, first = partial(revoke_now, handle, "revoke"), partial(stop_work, handle, deadline)
        with giving_up(handle.directory, "revoke"):
            manage(handle, deadline, "NCCL to stop its work", work, any_state=True, first=first)


def stop_work(handle: Handle, deadline: Deadline) -> None:
    """Makes other threads leave their waits, so that the lock comes free."""
    handle.stops += 1
    handle.mark_stopped(deadline.caller)
    handle.stall_family("the work of one that shares its resources was stopped")
    _nccl.stop_host_waits(handle.pointer)
    grace, stops = Deadline(deadline.caller, GRACE), handle.stops
    while handle.in_slow_call and handle.stops == stops:  # a later stop takes over from this one
        if handle.is_draining:
            deadline.pause("NCCL to stop its work")
            grace = Deadline(deadline.caller, GRACE)
        elif grace.remaining() > 0:
            time.sleep(SLICE / 10)
        else:
            return _revoke_under_waiter(handle, deadline)


def _revoke_under_waiter(handle: Handle, deadline: Deadline) -> None:
    caller = deadline.caller
    if handle.revoked or not _newer.has("ncclCommRevoke"):
        raise UnsupportedError(
            f"{caller}: an earlier call is still waiting inside NCCL, which can only recover from "
            f"that once, from version 2.28.7; {START_AGAIN}"
        )

    def stop() -> None:
        if not handle.is_closed() and not handle.revoked:
            handle.mark_stopped(caller, revoked=True)
            _newer.call_with_flags("ncclCommRevoke", handle.pointer, 0)

    def work(_abandoned: threading.Event) -> None:
        make_current(handle.device)
        result = evict(handle, stop)
        try:
            handle.require_unclosed(caller)
            _nccl.check(result, caller)
            poll(handle.pointer, caller, handle.is_closed)
        finally:
            handle.lock.release()

    run_on_helper(work, deadline, "an earlier call to leave NCCL")


def suspend(handle: Handle, timeout: Timeout) -> None:
    deadline = _begin(handle, "suspend", "ncclCommSuspend", timeout)
    # NCCL goes on listing the memory of a relative that was closed, and would give it back again.
    if handle.shares_resources() or (handle.has_shared and not _nccl.is_host()):
        raise UnsupportedError(
            "suspend: NCCL cannot suspend communicators that share resources, or once did; create "
            "the parent without split_share and shrink_share"
        )
    handle.synchronize(deadline)
    if not handle.owned:
        return _owners.pause(handle, deadline, True)

    def work() -> None:
        handle.has_suspended = True
        handle.history.begin_step("suspend")
        result = _newer.call_with_flags("ncclCommSuspend", handle.pointer, _SUSPEND_MEMORY)
        finish(handle, "suspend", result)
        handle.mark_suspended(True)

    manage(handle, deadline, "every rank to call suspend", work)


def resume(handle: Handle, timeout: Timeout, caller: str = "resume") -> None:
    deadline = _begin(handle, caller, "ncclCommResume", timeout)
    if not handle.owned:
        return _owners.pause(handle, deadline, False)

    def work() -> None:
        if not handle.suspended:
            handle.require_open("resume")
            raise Error("resume: the communicator is not suspended")
        handle.history.begin_step("resume")
        finish(handle, "resume", _newer.call_with_flags("ncclCommResume", handle.pointer, 0))
        handle.mark_suspended(False)

    manage(handle, deadline, f"every rank to call {caller}", work, any_state=True)


def resume_to_close(handle: Handle, timeout: Timeout) -> None:
    """NCCL cannot free memory that it has given back."""
    if handle.is_all_local:  # a resume would wait for the ranks that are closed next
        abort(handle)
    else:
        resume(handle, timeout, "close")


def memory_stats(handle: Handle) -> MemoryStats:
    caller = "memory_stats"
    _newer.require(caller, "ncclCommMemStats")
    with handle.turn(Deadline(caller, handle.timeout), any_state=True):
        if not handle.suspended:
            handle.require_open(caller)
            handle.settle(caller)
        total, persistent, suspendable, suspended = (
            _newer.memory_statistic(caller, handle.pointer, which)
            for which in (_TOTAL, _PERSISTENT, _SUSPENDABLE, _IS_SUSPENDED)
        )
    return MemoryStats(total, persistent, suspendable, bool(suspended))
