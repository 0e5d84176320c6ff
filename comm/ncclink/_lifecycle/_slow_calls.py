"""Makes a slow NCCL call on a handle: under its lock, and on a helper thread.

NCCL cannot interrupt such a call, so this is what lets the caller time out. The helper disposes of
a late result. NCCL's groups belong to a thread, so one that the helper leaves open never affects
the user's.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

from .._base._errors import Error, NcclError, is_unexplained
from .._base._waiting import Deadline, run_on_helper
from .._bindings import _nccl
from .._bindings._devices import make_current
from .._calls._group import refuse_inside_group
from .._handle._handle import Handle, lost_a_peer
from .._handle._history import STEPS
from ._closing import poll

_T = TypeVar("_T")
_stops_at_start = threading.local()


def manage(
    handle: Handle,
    deadline: Deadline,
    awaited: str,
    work: Callable[[], _T],
    *,
    any_state: bool = False,
    discard: Callable[[_T], object] = lambda _: None,
    first: Callable[[], object] | None = None,
) -> _T:
    """Runs `work`. It goes on after a timeout, since only an abort or a revoke ends NCCL's wait.

    With `any_state`, the handle may have failed, or be suspended. `first` runs before the lock is
    taken, once nothing can refuse the call.
    """
    caller = deadline.caller
    refuse_inside_group(caller)
    if handle.lock.is_mine():
        raise Error(f"{caller}: this thread is inside a call on the communicator")

    def locked(_abandoned: threading.Event) -> _T:
        if not turn.take_over():
            raise Error(f"{caller}: it was given up before it began")
        try:
            handle.in_slow_call, _stops_at_start.count = True, stops
            make_current(handle.device)
            result = work()
            handle.history.end_step()
            return result
        except NcclError as error:
            if not handle.is_closed() and _nccl.async_state(handle.pointer) != _nccl.SUCCESS:
                handle.mark_failed(error)
            elif handle.refusal is None and not lost_a_peer(error):
                handle.history.retract()
            raise
        finally:
            handle.in_slow_call = False
            handle.lock.release()

    if first is not None:
        first()
    stops = handle.stops
    with handle.turn(deadline, any_state) as turn:
        if not any_state:
            handle.settle(caller)
        try:
            return run_on_helper(locked, deadline, awaited, discard)
        except BaseException as error:
            has_failed = handle.failure is not None or lost_a_peer(error)
            if caller in STEPS and (is_unexplained(error) or has_failed):
                raise handle.give_up(caller, error) from error.__cause__
            if is_unexplained(error):
                handle.mark_cut_short(caller, error)
            raise


def was_ended(handle: Handle) -> Callable[[], bool]:
    """For `work` that polls: whether an abort, a revoke or a shrink now wants the lock."""
    stops = _stops_at_start.count
    return lambda: handle.is_closed() or handle.stops != stops


def finish(handle: Handle, caller: str, result: int) -> None:
    """Checks a call that `work` made, and waits until a nonblocking communicator has ended it."""
    _nccl.check(result, caller)
    poll(handle.pointer, caller, was_ended(handle))
