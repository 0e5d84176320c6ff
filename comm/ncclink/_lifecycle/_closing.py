"""Ending handles: close, abort, and those that a failed or abandoned call leaves behind."""

import atexit
import contextlib
import math
import os
import sys
import threading
from collections.abc import Callable
from functools import partial

from .._base._errors import ClosedError, Error, NcclError, warn
from .._base._waiting import Deadline, Timeout, run_on_helper, start_thread
from .._bindings import _nccl
from .._bindings._devices import make_current
from .._bindings._nccl import IN_PROGRESS
from .._bindings._operators import unbind_communicator
from .._calls._group import is_any_group_open, launch_foreign_groups, refuse_inside_group
from .._handle._handle import Handle, open_handles
from .._watch._directory import waiting_in
from .._watch._leaving import announce_exception
from ._blocked_calls import GRACE, evict, is_possible, resume_alone

# Closed ranks, whose handles end with that of their communicator's last rank in this process.
_closed_early: dict[object, list[Handle]] = {}
_unfinished_aborts: list[threading.Event] = []
os.register_at_fork(after_in_child=_unfinished_aborts.clear)
# A finalizer that ends one communicator must still see the work of the others.
_open_at_exit: list[Handle] = []
atexit.register(lambda: _open_at_exit.extend(open_handles()))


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


def _discard_unfinished(handle: Handle) -> None:
    """The children of calls that failed. The parent points into them, so it must be freed first."""
    while handle.unfinished_slots:
        discard(handle.unfinished_slots.pop().take())


def abort_unseen(handle: Handle | None) -> None:
    if handle is not None and handle.mark_aborted():
        discard(handle.pointer)


def _let_go(handle: Handle) -> None:
    """For when NCCL has freed the handle."""
    _discard_unfinished(handle)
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
    if (referee := handle.referee) is None:
        return _close(handle, deadline)
    try:
        _close(handle, deadline)
    except (Error, TimeoutError) as error:
        if (mismatch := referee.explain(error)) is None:
            raise
        abort(handle)
        raise mismatch from None
    referee.raise_if_unreported("close")
    return None


def _close(handle: Handle, deadline: Deadline) -> None:
    if handle.failure is not None:  # destroying a failed communicator frees nothing
        return abort(handle)
    if handle.lock.is_mine():
        raise Error("close: this thread is inside a call on the communicator; use abort()")
    if handle.is_known_elsewhere() and not handle.closed:
        launch_foreign_groups()  # or their end would use the freed handle
    try:
        with handle.turn(deadline):
            handle.synchronize(deadline)
            if handle.referee is not None:
                handle.referee.begin_close()
            if not handle.mark_closed("is closed"):
                handle.require_open("close")
            _nccl.announce_host_close(handle.pointer)
            _closed_early.setdefault(_kin(handle), []).append(handle)
    except ClosedError:
        if handle.aborted:  # by another thread, so the work that we waited for never finished
            raise
        return None
    except NcclError:
        abort(handle)
        raise
    announce_exception(handle.directory, sys.exception())
    if any(_kin(other) == _kin(handle) and other.rank != handle.rank for other in open_handles()):
        unbind_communicator(handle.pointer)
        return _compare_last_calls(handle, None)  # a wait would keep the others from closing
    ranks = _closed_early.pop(_kin(handle), [])
    awaited = "the other ranks to close; all must close their communicators, in the same order"
    if _would_delay_exit():
        start_thread(partial(_destroy, ranks, None, threading.Event()))
        return None
    with waiting_in("close"):
        work = partial(_destroy, ranks, deadline if threading.main_thread().is_alive() else None)
        return run_on_helper(work, deadline, _holder(handle) + awaited)


def _compare_last_calls(
    handle: Handle, deadline: Deadline | None, give_up: Callable[[], bool] = lambda: False
) -> None:
    if handle.referee is not None:
        handle.referee.compare_with_all(deadline, give_up)
        handle.referee.require_agreement("close")


def _kin(handle: Handle) -> object:
    """Equal for the ranks of one communicator that can share a group."""
    return handle.origin, handle.nonblocking


def _destroy(ranks: list[Handle], deadline: Deadline | None, abandoned: threading.Event) -> None:
    """One thread must finalize the ranks in one group, or the first may wait for the others."""
    for handle in ranks:
        handle.lock.acquire(lambda: None)
    alive = ranks[:]
    try:
        for handle in ranks:
            unbind_communicator(handle.pointer)
            make_current(handle.device)
            _nccl.limit_host_waits(handle.pointer, 0)
            for registration in handle.registrations[::-1]:
                registration._deregister("close")
        for handle in ranks[-1:]:  # the others did so when they closed
            _compare_last_calls(handle, deadline, abandoned.is_set)
        if len(ranks) > 1:
            _nccl.open_group()
        for handle in ranks:
            _nccl.check(_nccl.finalize(handle.pointer), "close")
        if len(ranks) > 1:
            _nccl.check(_nccl.close_group(), "close")
        for handle in ranks:
            poll(handle.pointer, "close", abandoned.is_set)
        for handle in ranks:
            make_current(handle.device)
            _nccl.check(_nccl.destroy(handle.pointer), "close")
            alive.remove(handle)
    except BaseException:
        _nccl.close_group()  # ours, or NCCL's own, which a failed destroy can leave open
        for handle in alive:
            handle.stall_family()
            discard(handle.pointer)
        raise
    finally:
        for handle in ranks:
            _let_go(handle)


def abort(handle: Handle) -> None:
    if not handle.mark_aborted():
        return
    try:
        announce_exception(handle.directory, sys.exception())
    finally:
        for each in (*_closed_early.pop(_kin(handle), []), handle):
            each.stall_family()
            _abort(each)


def _abort(handle: Handle) -> None:
    _nccl.cancel_host_waits(handle.pointer)
    if handle.is_known_elsewhere():
        launch_foreign_groups()
    freed = threading.Event()

    def end() -> int:
        resume_alone(handle)
        return _nccl.abort(handle.pointer)

    def free(end: Callable[[], int], _abandoned: object = None) -> None:
        try:
            unbind_communicator(handle.pointer)
            make_current(handle.device)
        finally:  # a broken CUDA context is a common reason to abort
            result = end()
            _let_go(handle)
            freed.set()
        _nccl.check(result, "abort")

    def free_later() -> None:
        handle.lock.acquire(lambda: None)
        free(end)

    # Threads that poll see the mark and leave. One that is inside NCCL must come out first.
    if handle.lock.is_mine() or _would_delay_exit():
        start_thread(free_later)
        return
    grace, way = Deadline("abort", GRACE), end
    try:
        handle.lock.acquire(lambda: grace.check("another thread"))
        handle.lock.disown()
    except BaseException as error:
        if handle.lock.is_mine():  # Ctrl-C came just after it was taken
            handle.lock.release()
        # A thread in an open group holds the lock without waiting for anything.
        is_stuck = handle.in_slow_call or not is_any_group_open()
        if isinstance(error, TimeoutError) and is_stuck and is_possible():
            way = partial(evict, handle, partial(_nccl.abort, handle.pointer))
        else:
            start_thread(free_later)
            if not isinstance(error, TimeoutError):
                raise
            warn(
                "abort: another thread is waiting inside NCCL, so the handle is freed only when "
                "it returns; a communicator with blocking=False can always be aborted",
                RuntimeWarning,
            )
            return
    with contextlib.suppress(TimeoutError):
        run_on_helper(partial(free, way), Deadline("abort", GRACE), "NCCL")
    _await_aborts(freed, _holder(handle) + "NCCL")


def _await_aborts(latest: threading.Event, awaited: str) -> None:
    """Freeing waits for all the GPU's work, some of which may only end with a later abort."""
    deadline, pending = Deadline("abort", None), [latest]
    while _unfinished_aborts:
        pending.append(_unfinished_aborts.pop())
    while not all(each.is_set() for each in pending):
        if any(
            not each.owned or each.work.was_captured or is_busy(each) for each in open_handles()
        ):
            return _unfinished_aborts.extend(each for each in pending if not each.is_set())
        deadline.pause(awaited)


def _would_delay_exit() -> bool:
    """Whether the program is ending, while another communicator's work stays on the GPU."""
    if threading.main_thread().is_alive():
        return False
    grace = Deadline("exit", GRACE)
    try:
        while any(map(is_busy, open_handles())):
            grace.pause("issued work")
    except TimeoutError:
        return True
    return False


def is_busy(handle: Handle) -> bool:
    try:
        return not handle.work.is_done(handle.work.seal())
    except Error:
        return True
