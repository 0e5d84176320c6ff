"""Completes the futures of `Work.get_future_result` once their work has ended on the GPU.

torch's flight recorder asks for one at every asynchronous call, so one thread polls for them all.
It leaves completing them to a short-lived thread, because a future's callback may block.
"""

import atexit
import collections
import contextlib
import functools
import threading
import time
import weakref

import torch

from ..._base._errors import Error
from ..._base._waiting import SLICE, start_thread
from ..._bindings._cuda import Event
from ..._handle._handle import Handle
from ..._handle._history import TIMED_OUT
from .._compat.backends import work_result
from ._launcher import Batch, Launcher

Future = torch.futures.Future[int]
_awaited: list[tuple[Future, Launcher, Event, float]] = []
_finished: collections.deque[tuple[Future, str]] = collections.deque()
_has_work, _lock = threading.Event(), threading.Lock()
_reporters: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class _AfterExitHandlers:
    """Python ends a daemon thread by unwinding its stack, which aborts the process if the thread is
    in torch's C++ code. So ours must stop first, but only once no exit handler can need them.
    """

    def __del__(self) -> None:
        _lock.acquire(timeout=1)
        for thread in list(_reporters):
            thread.join(1)


atexit.register(id, _AfterExitHandlers())  # which drops its arguments after the last handler


def was_cut_short(handle: Handle) -> bool:
    """An abort lets the stream drain, so its events alone would report success."""
    return handle.aborted or handle.revoked or handle.failure is not None


def report_outcome(future: Future, seconds: float, batch: Batch) -> None:
    """For a batch that has started."""
    launcher = batch.launcher
    if batch.end is None or batch.failure or batch.end.is_captured:
        has_failed = batch.failure or was_cut_short(launcher.handle)
        future.set_result(work_result(_failure_of(launcher.handle) if has_failed else "SUCCESS"))
        return
    _awaited.append((future, launcher, batch.end, time.monotonic() + seconds))
    if not _has_work.is_set():
        _has_work.set()
    while _poller() is None and not future.done():  # Python starts no thread during its exit
        _poll()


def _failure_of(handle: Handle) -> str:
    return "TIMEOUT" if handle.history.state == TIMED_OUT else "COMM_ERROR"


def _outcome(launcher: Launcher, end: Event, limit: float) -> str | None:
    """It does not mark the communicator as failed: the watchdog would then stay silent."""
    handle = launcher.handle
    try:
        if end.is_done():
            return _failure_of(handle) if was_cut_short(handle) else "SUCCESS"
    except Error:
        return _failure_of(handle)
    if handle.is_closed() or handle.refusal is not None:  # which is for the user's call to raise
        return _failure_of(handle)
    if handle.poll_error():
        launcher.has_reported_error = True
        return "COMM_ERROR"
    return "TIMEOUT" if time.monotonic() > limit else None


def _report_finished() -> None:
    with contextlib.suppress(IndexError):
        while True:
            future, outcome = _finished.popleft()
            future.set_result(work_result(outcome))


def _poll() -> None:
    time.sleep(SLICE)
    with _lock:
        count, left = len(_awaited), []  # calls go on appending meanwhile
        for entry in _awaited[:count]:
            if outcome := _outcome(*entry[1:]):
                _finished.append((entry[0], outcome))
            else:
                left.append(entry)
        _awaited[:count] = left
        if _finished and (thread := start_thread(_report_finished, "ncclink-outcomes")):
            _reporters.add(thread)
            return
    _report_finished()


def _serve() -> None:
    while _has_work.wait():
        _poll()
        _has_work.clear()
        if _awaited or _finished:
            _has_work.set()


_poller = functools.cache(lambda: start_thread(_serve, "ncclink-outcomes"))
