"""Ending handles: close, abort, and those that a failed or abandoned call leaves behind."""

import math
import threading
from collections.abc import Callable

from . import _nccl
from ._devices import make_current
from ._errors import ClosedError, Error, NcclError, warn
from ._group import refuse_inside_group
from ._handle import Handle
from ._native import unbind_communicator
from ._nccl import IN_PROGRESS
from ._waiting import Deadline, Timeout, run_on_helper, start_thread

_ABORT_GRACE = 1.0


def poll(pointer: int, caller: str, give_up: Callable[[], bool]) -> bool:
    """Waits on a helper thread until NCCL's call ends. Returns whether it had to wait."""
    endless = Deadline(caller, math.inf)
    waited = False
    while (state := _nccl.async_state(pointer)) == IN_PROGRESS:
        endless.pause("NCCL")
        if give_up():
            raise ClosedError(f"{caller}: the communicator was aborted or revoked")
        waited = True
    _nccl.check(state, caller)
    return waited


def discard(pointer: int) -> None:
    if pointer:
        _nccl.abort(pointer)


def discard_unfinished(handle: Handle) -> None:
    """The children of calls that nobody waited for. NCCL must have ended those calls."""
    while handle.unfinished_slots:
        discard(handle.unfinished_slots.pop().take())


def abort_unseen(handle: Handle | None) -> None:
    if handle is not None and handle.mark_aborted():
        discard(handle.pointer)


def _let_go(handle: Handle) -> None:
    """For when NCCL has freed the handle."""
    for registration in handle.registrations[:]:
        registration._forget()
    handle.work.forget()
    handle.lock.release()


def _holder(handle: Handle) -> str:
    if not handle.work.was_captured:
        return ""
    return "the CUDA graphs that captured this communicator to be destroyed, or else for "


def close(handle: Handle, timeout: Timeout) -> None:
    deadline = Deadline("close", timeout, handle.timeout)
    refuse_inside_group("close")
    if handle.failure is not None:  # destroying a failed communicator frees nothing
        return abort(handle)
    if handle.lock.is_mine():
        raise Error("close: this thread is inside a call on the communicator; use abort()")

    def destroy(abandoned: threading.Event) -> None:
        try:
            unbind_communicator(handle.pointer)
            make_current(handle.device)
            _nccl.limit_host_waits(handle.pointer, 0)
            for registration in handle.registrations[::-1]:
                registration._deregister("close")
            _nccl.check(_nccl.finalize(handle.pointer), "close")
            poll(handle.pointer, "close", abandoned.is_set)
            _nccl.check(_nccl.destroy(handle.pointer), "close")
        except BaseException:
            _nccl.close_group()  # a failed destroy can leave NCCL's own open
            handle.stall_family()
            discard(handle.pointer)
            raise
        finally:
            _let_go(handle)

    try:
        handle.acquire("close", deadline)
        try:
            handle.synchronize(deadline)
            if not handle.mark_closed("is closed"):
                handle.require_open("close")
        except BaseException:
            handle.lock.release()
            raise
    except ClosedError:
        if handle.aborted:  # by another thread, so the work that we waited for never finished
            raise
        return None
    except NcclError:
        abort(handle)
        raise
    handle.lock.disown()
    awaited = "the other ranks to close; all must close their communicators, in the same order"
    return run_on_helper(destroy, deadline, _holder(handle) + awaited)


def abort(handle: Handle) -> None:
    if not handle.mark_aborted():
        return
    _nccl.cancel_host_waits(handle.pointer)

    def free(_abandoned: object = None) -> None:
        try:
            unbind_communicator(handle.pointer)
            make_current(handle.device)
        finally:  # a broken CUDA context is a common reason to abort
            result = _nccl.abort(handle.pointer)
            discard_unfinished(handle)
            _let_go(handle)
        _nccl.check(result, "abort")

    def free_later() -> None:
        handle.lock.acquire(lambda: None)
        free()

    # Threads that poll see the mark and leave. One that is inside NCCL must come out first.
    if handle.lock.is_mine():
        start_thread(free_later)
        return
    grace = Deadline("abort", _ABORT_GRACE)
    try:
        handle.lock.acquire(lambda: grace.check("another thread"))
    except BaseException as error:
        start_thread(free_later)
        if not isinstance(error, TimeoutError):
            raise
        warn(
            "abort: another thread is waiting inside NCCL, so the handle is freed only when it "
            "returns; a communicator with blocking=False can always be aborted",
            RuntimeWarning,
        )
        return
    handle.lock.disown()
    run_on_helper(free, Deadline("abort", None), _holder(handle) + "NCCL")
