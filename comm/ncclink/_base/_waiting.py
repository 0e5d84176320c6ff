"""Deadlines, and the helper thread that makes a blocking NCCL call interruptible."""

import contextlib
import datetime
import numbers
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ._arguments import show

DEFAULT_TIMEOUT = 600.0
SLICE = 0.05  # another thread may take the signal, so the main one must wake up by itself
_SPIN_SECONDS = 300e-6
_LONGEST_NAP = 0.02

Timeout = float | datetime.timedelta | None
T = TypeVar("T")


class Deadline:
    """The time limit of one call, shared by all its waits."""

    def __init__(self, caller: str, timeout: Timeout, default: float = DEFAULT_TIMEOUT) -> None:
        self.caller = caller
        self.seconds = default if timeout is None else _seconds(caller, timeout)
        self._start = time.monotonic()

    def remaining(self) -> float:
        return self._start + self.seconds - time.monotonic()

    def check(self, awaited: str) -> None:
        if self.remaining() <= 0:
            raise self._expired(awaited)

    def _expired(self, awaited: str) -> TimeoutError:
        error = TimeoutError(
            f"{self.caller}: timed out after {self.seconds:g} s waiting for {awaited}"
        )
        vars(error)["_seconds"] = self.seconds
        return error

    def pause(self, awaited: str) -> None:
        """One turn of a polling loop. It adds about a twentieth to the time already waited."""
        self.check(awaited)
        waited = time.monotonic() - self._start
        if waited < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 20, _LONGEST_NAP))


def seconds_waited(error: TimeoutError) -> float | None:
    """None unless a `Deadline` raised it."""
    return vars(error).get("_seconds")


def _seconds(caller: str, timeout: object) -> float:
    if isinstance(timeout, datetime.timedelta):
        timeout = timeout.total_seconds()
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"{caller}: timeout must be seconds or a timedelta, not {show(timeout)}")
    if not float(timeout) >= 0:
        raise ValueError(f"{caller}: timeout={timeout} is not valid; pass 0 or more seconds")
    return float(timeout)


def start_thread(
    body: Callable[[], object], name: str = "ncclink-helper"
) -> threading.Thread | None:
    """Starts a thread that never delays exit. Returns None once Python refuses new threads."""
    if sys.is_finalizing():
        return None
    thread = threading.Thread(target=body, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def run_on_helper(
    work: Callable[[threading.Event], T],
    deadline: Deadline,
    awaited: str,
    discard: Callable[[T], object] = lambda _: None,
) -> T:
    """Returns `work(abandoned)`, or raises on timeout or Ctrl-C.

    In that case `abandoned` is set, and a result that still arrives goes to `discard`. `work` runs
    exactly once, wherever the interruption falls, since it may have a lock or a handle to release.
    """
    finished, abandoned = threading.Event(), threading.Event()
    # Whoever pops from one of these owns what it held.
    unstarted, results, errors = [work], list[T](), list[BaseException]()

    def body() -> None:
        with contextlib.suppress(IndexError):
            claimed = unstarted.pop()
            try:
                results.append(claimed(abandoned))
            except BaseException as error:
                errors.append(error)
            finished.set()
        if abandoned.is_set():
            with contextlib.suppress(IndexError):
                discard(results.pop())

    try:
        thread = start_thread(body)
        if thread is None:
            body()
        while not finished.wait(SLICE):
            deadline.check(awaited)
        if thread is not None:
            thread.join()
        if not errors:
            return results[0]
    except BaseException:
        abandoned.set()
        if unstarted or results:
            start_thread(body)
        raise
    raise errors.pop()
