"""Lets a timeout or Ctrl-C end a blocking call that waits inside NCCL for its peers to connect.

The call stays on its thread, because NCCL's groups belong to that, and another library may have one
open. A second thread watches, and revokes the communicator if the call has to end.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from .._handle._handle cimport Handle

import _thread
import contextlib
import os
import select
import signal
import time
from functools import partial

from .._base._waiting import SLICE, Deadline, start_thread
from .._bindings import _nccl, _newer
from .._bindings._devices import make_current
from ._blocked_calls import GRACE, is_possible
from ._closing import abort

cdef bytes RETURNED = b"\0"  # no signal has this number
cdef double LONGEST_POLL = 3600
# A revoke is for good, so a call that may only be slow first gets so many slices to end by itself.
# They are counted, since the clock also runs while the whole process is stopped.
_LAST_CHANCE = 10


def needs_guard(Handle handle not None) -> bool:
    """Whether a call can wait where our deadlines do not reach, and can be ended there."""
    can_end = _newer.has("ncclCommRevoke") or (handle.owned and is_possible())
    return can_end and handle.size > 1 and not _nccl.is_host()


@cython.final
cdef class Guard:
    """A `with` block around one call into NCCL, by the thread that has the handles' locks.

    Unless the call was stopped, it runs no Python code on that thread, so that Ctrl-C cannot come
    between the call and our record of it.
    """

    cdef list handles  # empty once the call has returned
    cdef str caller
    cdef object reader, writer, earlier_wakeup, timeout_error, revoking
    cdef int presses
    cdef bint is_watched, has_heard_return, was_stopped

    def __init__(self, handles: list[Handle], str caller) -> None:
        self.handles, self.caller = handles, caller

    def __enter__(self) -> None:
        cdef Handle handle
        try:
            self.reader, self.writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            _thread.start_new_thread(self._watch, ())  # `threading` is Python code
        except (OSError, RuntimeError):  # no descriptor or thread is to be had, as during exit
            self._close_pipe()
            return
        self.is_watched = True
        for handle in self.handles:
            handle.in_slow_call = True
        try:
            # Python cannot run a handler while NCCL has the thread, but it writes the signal here.
            self.earlier_wakeup = signal.set_wakeup_fd(self.writer)
        except ValueError:  # this is not the main thread, so Ctrl-C is not meant for it
            pass

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        cdef Handle handle
        if not self.is_watched:
            return
        handles, self.handles = self.handles, []
        for handle in handles:
            handle.in_slow_call = False
        if self.earlier_wakeup is not None:
            try:
                signal.set_wakeup_fd(self.earlier_wakeup)
            except (OSError, ValueError):  # its owner has closed it
                signal.set_wakeup_fd(-1)
        os.write(self.writer, RETURNED)
        if self.was_stopped:
            self._give_up(handles)

    def _give_up(self, list handles):
        cdef Handle handle
        error = self.timeout_error or KeyboardInterrupt()
        try:
            PyErr_CheckSignals()
        except BaseException as raised:
            error = raised
        try:
            for handle in handles:
                handle.mark_cut_short(self.caller, error)
                handle.stall_family("the work of one that shares its resources was stopped")
            errors = [handle.give_up(self.caller, error) for handle in handles]
            if self.revoking is not None and not all([handle.owned for handle in handles]):
                self.revoking.acquire(timeout=5 * GRACE)  # the owner may free the handle next
        finally:
            for handle in handles:
                if handle.is_draining:  # the watcher still has its share of the lock
                    handle.lock.disown()
        blaming = [each for each in errors if getattr(each, "missing", None)]
        raise (blaming or errors)[0] from None

    # The rest runs on the watching thread.

    def _watch(self):
        try:
            self._await_trouble()
            for _ in range(_LAST_CHANCE):
                if self.handles:
                    self._listen(SLICE)
            self._stop()
        finally:
            self._await_return()
            self._close_pipe()

    def _await_trouble(self):
        now = time.monotonic()
        limits = [max(each.timeout, each.excused_until - now) for each in self.handles]
        deadline = Deadline(self.caller, min(limits, default=0))
        # The program's own handler may only mean to finish the step, so that takes a second press.
        is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        try:
            while self.handles and self.presses < (1 if is_default else 2):
                self._listen(max(deadline.remaining(), SLICE))
                deadline.check("the other ranks to make the same call")
        except TimeoutError as error:
            self.timeout_error = error

    def _await_return(self):
        while not self.has_heard_return:
            self._listen(LONGEST_POLL)

    def _listen(self, double seconds):
        poller = select.poll()
        poller.register(self.reader, select.POLLIN)
        if not poller.poll(1000 * min(seconds, LONGEST_POLL)):
            return
        received = os.read(self.reader, 256)
        self.has_heard_return |= RETURNED in received
        self.presses += received.count(signal.SIGINT)
        signals = received.replace(RETURNED, b"")
        if signals and self.earlier_wakeup not in (None, -1):
            with contextlib.suppress(OSError):
                os.write(self.earlier_wakeup, signals)  # asyncio learns of its signals there

    def _close_pipe(self):
        if self.reader is not None:
            os.close(self.reader)
            os.close(self.writer)

    def _stop(self):
        cdef Handle handle
        can_revoke, revoking = _newer.has("ncclCommRevoke"), _thread.allocate_lock()
        # Another thread's abort or revoke may be ending the call already.
        handles = [handle for handle in self.handles if not (handle.closed or handle.revoked)]
        self.was_stopped = bool(handles)
        if not can_revoke:
            for handle in handles:
                start_thread(partial(abort, handle))
        elif handles:
            for handle in handles:  # before anything lets the calling thread run
                handle.revoked = handle.is_draining = True
                handle.lock.depth += 1  # so that nobody frees the handle under us
            with revoking:
                self.revoking = revoking
                self._revoke(handles)

    def _revoke(self, list handles):
        """In a group, for the reason that `_blocked_calls` gives."""
        cdef Handle handle
        _nccl.open_group()
        try:
            for handle in handles:
                make_current(handle.device)
                _newer.call_with_flags("ncclCommRevoke", handle.pointer, 0)
        finally:
            self._await_return()
            _nccl.close_group()
            for handle in handles:
                handle.is_draining = False
                handle.lock.release()
