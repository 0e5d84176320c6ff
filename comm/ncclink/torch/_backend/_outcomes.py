"""Completes the futures of `Work.get_future_result` once their work has ended on the GPU.

torch's flight recorder asks for one at every call. So each request completes the finished futures
of its group, and one thread for the whole process completes those that no request follows.
"""

import atexit
import functools
import threading
import time

import torch

from ..._base._errors import Error
from ..._base._waiting import SLICE, start_thread
from ..._bindings._cuda import Event
from ..._handle._handle import Handle
from ..._handle._history import TIMED_OUT
from .._compat.backends import bare_future, work_result
from ._launcher import Batch, Launcher

_busy: set[Launcher] = set()
_has_work, _lock = threading.Event(), threading.RLock()  # a future's callback may make a call
# Python ends a daemon thread by unwinding its stack, which aborts the process if the thread is in
# torch's C++ code. So the exit takes the lock for good.
atexit.register(_lock.acquire, timeout=5)


def was_cut_short(handle: Handle) -> bool:
    """An abort lets the stream drain, so its events alone would report success."""
    return handle.aborted or handle.failure is not None


def future_outcome(batch: Batch, seconds: float) -> torch.futures.Future[int]:
    future: torch.futures.Future[int] = bare_future()
    launcher = batch.launcher
    if batch.end is None or batch.failure or batch.end.is_captured:
        has_failed = batch.failure or was_cut_short(launcher.handle)
        future.set_result(work_result(_failure_of(launcher.handle) if has_failed else "SUCCESS"))
        return future
    with _lock:
        _complete_finished(launcher)
        launcher.awaited.append((future, batch.end, time.monotonic() + seconds))
        if launcher not in _busy:
            _start_serving()
            _has_work.set()
            _busy.add(launcher)
    return future


def _failure_of(handle: Handle) -> str:
    return "TIMEOUT" if handle.history.state == TIMED_OUT else "COMM_ERROR"


def _outcome(launcher: Launcher, end: Event, limit: float) -> str | None:
    """It leaves the communicator as it is, or the watchdog would take a failure to be noticed."""
    handle = launcher.handle
    try:
        if end.is_done():
            return _failure_of(handle) if was_cut_short(handle) else "SUCCESS"
        handle.require_open("get_future_result")
    except Error:
        return _failure_of(handle)
    if handle.poll_error():
        launcher.has_reported_error = True
        return "COMM_ERROR"
    return "TIMEOUT" if time.monotonic() > limit else None


def _complete_finished(launcher: Launcher) -> None:
    awaited = launcher.awaited
    while awaited and (outcome := _outcome(launcher, *awaited[0][1:])):
        awaited.popleft()[0].set_result(work_result(outcome))


def _complete_all() -> None:
    for launcher in list(_busy):
        _complete_finished(launcher)
        if not launcher.awaited:
            _busy.remove(launcher)
    if not _busy:
        _has_work.clear()


def _serve() -> None:
    while _has_work.wait():
        time.sleep(SLICE)
        with _lock:
            _complete_all()


_start_serving = functools.cache(lambda: start_thread(_serve, "ncclink-outcomes"))
