"""One thread that reports work which has waited a minute, or its communicator's timeout.

On a GPU such a stall often shows in the user's own wait, where no deadline of ours reaches.
"""

import logging
import os
import threading
import time
import weakref
from dataclasses import dataclass

from .._base._errors import Error
from .._base._waiting import SLICE, start_thread
from .._bindings import _nccl
from .._handle._handle import Handle
from .._handle._history import CUT_OFF, TIMED_OUT
from ._leaving import giving_up
from ._stalls import investigate

_LOOKS_PER_TIMEOUT = 10
_LONGEST_NAP, _LONGEST_NAP_IF_FATAL = 5.0, 1.0
_WARNING_AFTER = 60.0
# A wait of ours that has the same limit speaks first. It needs longer to end a call inside NCCL.
_GRACE, _GRACE_IN_NCCL = 0.5, 3.0


@dataclass
class _Awaited:
    """A handle's calls up to `number`."""

    number: int
    since: float
    milestone: int | None = None
    is_warned_of: bool = False
    is_reported: bool = False


class _Watchdog:
    def __init__(self) -> None:
        self._watched: weakref.WeakKeyDictionary[Handle, _Awaited | None]
        self._watched = weakref.WeakKeyDictionary()
        self._changed = threading.Condition(threading.Lock())
        self._is_running = False
        self._next_look = 0.0

    def watch(self, handle: Handle) -> None:
        with self._changed:
            self._watched[handle] = None
            if not self._is_running:
                self._is_running = start_thread(self._run, "ncclink-watchdog") is not None
            elif time.monotonic() + _nap(handle) < self._next_look:
                self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                nap = min(map(_nap, self._open()), default=_LONGEST_NAP)
                self._next_look = time.monotonic() + nap
                self._changed.wait(nap)
            self._look_at_all()

    def _open(self) -> list[Handle]:
        return [h for ref in self._watched.keyrefs() if (h := ref()) is not None and not h.closed]

    def _look_at_all(self) -> None:
        for handle in self._open():
            try:
                # After a mismatch the program may hang in a wait of its own, and never hear of it.
                if handle.refusal is None or (
                    handle.on_stall and handle.referee and handle.referee.verdict
                ):
                    self._look(handle)
            except Error:  # a capture is in the way, or CUDA has failed, which the next call shows
                continue
            except Exception:
                logging.getLogger("ncclink").exception("the watchdog could not check on some work")

    def _look(self, handle: Handle) -> None:
        history, awaited = handle.history, self._watched[handle]
        if awaited is None or _is_over(handle, awaited):
            awaited = self._watched[handle] = None
            if history.finished < history.number:
                awaited = self._watched[handle] = _Awaited(history.number, time.monotonic())
                _is_over(handle, awaited)
        elif not awaited.is_reported:
            if handle.owned and (code := handle.poll_error()):
                awaited.is_reported = True
                _report(handle, str(_nccl.error_for(code, "work has failed")), CUT_OFF)
            elif _is_overdue(handle, awaited):
                awaited.is_reported = True
                _report(handle, f"work has not finished within {handle.timeout:g} s", TIMED_OUT)
            elif not awaited.is_warned_of and time.monotonic() > awaited.since + _WARNING_AFTER:
                awaited.is_warned_of = True
                _warn(handle)


def _warn(handle: Handle) -> None:
    if handle.timeout > _WARNING_AFTER:  # or else the timeout is about to speak
        opening = f"work has waited {_WARNING_AFTER:g} s, and its timeout is {handle.timeout:g} s"
        report = investigate(handle, opening, since=_WARNING_AFTER)
        logging.getLogger("ncclink").warning("%s", report)


def _is_overdue(handle: Handle, awaited: _Awaited) -> bool:
    if awaited.milestone is None and (handle.nonblocking or _nccl.is_host()):
        return False  # the call is still running, under a deadline of its own
    grace = _GRACE_IN_NCCL if awaited.milestone is None else _GRACE
    return time.monotonic() > max(awaited.since + handle.timeout, handle.excused_until) + grace


def _report(handle: Handle, opening: str, state: int) -> None:
    is_fatal = handle.on_stall is not None
    with giving_up(handle.directory if is_fatal else None, "an error of its watchdog"):
        if is_fatal:  # the others must hear that this rank ends because of the stall
            handle.history.set_state(state)
        logging.getLogger("ncclink").error("%s", investigate(handle, opening, state == TIMED_OUT))
    if handle.on_stall is not None:
        handle.on_stall()


def _nap(handle: Handle) -> float:
    longest = _LONGEST_NAP if handle.on_stall is None else _LONGEST_NAP_IF_FATAL
    return min(max(handle.timeout / _LOOKS_PER_TIMEOUT, SLICE), longest)


def _is_over(handle: Handle, awaited: _Awaited) -> bool:
    history = handle.history
    if history.finished >= awaited.number or history.number < awaited.number:
        return True
    if awaited.milestone is None:
        if history.returned < awaited.number:
            return False
        awaited.milestone, awaited.since = handle.work.seal(), time.monotonic()
    if handle.work.is_done(awaited.milestone):
        history.finish_up_to(awaited.number)
        return True
    return False


_watchdog = _Watchdog()
os.register_at_fork(after_in_child=lambda: _Watchdog.__init__(_watchdog))
watch = _watchdog.watch
