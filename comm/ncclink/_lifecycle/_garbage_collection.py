"""Frees the handle of a communicator that was collected while it was open.

Ranks collect in no agreed order, so each handle is freed by a thread of its own, which nobody waits
for, and by an abort, which needs no peer.

A handle leaks if other code may still use it. That is so after calls through a loan to CuPy or
nccl4py, and if its pointer was taken, a call was captured, or it shares resources.
"""

import _thread
import atexit
import contextlib
import math
import os
import threading

from .._base._errors import Error
from .._base._waiting import Deadline
from .._bindings import _nccl
from .._bindings._devices import make_current
from .._handle._handle import Handle
from ._blocked_calls import GRACE
from ._closing import abort, is_busy, poll

_being_freed: set[Handle] = set()
os.register_at_fork(after_in_child=_being_freed.clear)


def free_dropped(handle: Handle) -> bool:
    """Returns whether it will be freed."""
    if handle.is_known_elsewhere() or handle.has_shared or handle.work.was_captured:
        return False  # an abort would stop whatever still uses it
    # `Thread.start` takes locks that the code which set off the collection may be holding.
    return threading.main_thread().is_alive() and bool(_thread.start_new_thread(_free, (handle,)))


def _free(handle: Handle) -> None:
    # An abort would leave wrong values in unfinished work, and nobody is left to be told of that.
    endless = Deadline("close", math.inf)
    while handle.refusal is None and is_busy(handle):
        endless.pause("issued work")
    _being_freed.add(handle)
    try:
        if threading.main_thread().is_alive():
            make_current(handle.device)
            with contextlib.suppress(Error):
                handle.require_open("close")
                # Data can still be on its way to a peer, after the work on the stream has ended.
                _nccl.check(_nccl.finalize(handle.pointer), "close")
                poll(handle.pointer, "close", lambda: False)
            abort(handle)
    finally:
        _being_freed.discard(handle)


@atexit.register
def _await_threads() -> None:
    """CUDA is about to shut down, which NCCL must not be in the middle of using."""
    grace = Deadline("exit", GRACE)
    with contextlib.suppress(TimeoutError):
        while _being_freed:
            grace.pause("NCCL")
