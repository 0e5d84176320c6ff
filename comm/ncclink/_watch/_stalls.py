"""Turns a timeout, a peer's failure or Ctrl-C into a report that names the call and the ranks."""

import contextlib
import time
from typing import cast

from .._base._errors import Error, LostPeerError, NcclError, StallError
from .._base._waiting import SLICE, seconds_waited
from .._bindings._nccl import INVALID_USAGE, REMOTE_ERROR
from .._handle._handle import RECOVERY, Handle, advice_after
from .._handle._history import CUT_OFF, TIMED_OUT, read_report
from ._diagnosis import Verdict, diagnose
from ._history_client import PATIENCE
from ._leaving import giving_up, still_waiting
from ._survey import describe, unfinished

_HASTY = 0.7  # seconds of patience after Ctrl-C
_LATELY = 10.0  # for a wait of unknown length: so long another rank's stall may still explain it
_NOTE = "ncclink was waiting"


def _investigate(
    handle: Handle, since: float, is_overdue: bool, patience: float = PATIENCE
) -> Verdict | None:
    """None if the other ranks cannot be asked."""
    with contextlib.suppress(OSError):  # such as a lack of descriptors
        return handle.directory and diagnose(handle.directory, since, is_overdue, patience)
    return None


def _report(handle: Handle, verdict: Verdict | None, is_stuck: bool) -> tuple[str, str | None]:
    """The text, and the name of the call."""
    own = read_report(handle.history.report(), handle.size)
    assert own is not None
    calls = unfinished(own)
    if verdict is None:
        made = next(reversed(calls), None)
        lines = ["a peer may have died or made another call, but which cannot be told from here"]
    else:
        made = verdict.call
        lines = verdict.lines or [
            "every rank has made it, so the cause cannot be told; look for a stuck kernel, a "
            "network fault, or other long work on its stream"
        ]
    if made is not None:
        state = f"is held up in its call {made.call.number}, {describe(made.call)}:"
    elif calls or is_stuck:
        state = "is held up in work that is not in its history:"
    else:
        lines = verdict.lines if verdict else []
        state = "has no unfinished call" + (", but:" if lines else "")
    if (directory := handle.directory) is not None and directory.differences and lines:
        whose = "of the communicator that this one comes from " * directory.is_child
        heading = f"the ranks {whose}were set up differently:"
        lines = [*lines, heading, *(f"  {line}" for line in directory.differences)]
    return "\n  ".join([f"rank {handle.rank} {state}", *lines]), made and made.call.name


def _as_error(
    handle: Handle, opening: str, verdict: Verdict | None, kind: type[StallError]
) -> StallError:
    text, call = _report(handle, verdict, True)
    stall = kind(f"{opening}; {text}")
    stall.call, stall.missing = call, None if verdict is None else tuple(sorted(verdict.missing))
    return stall


def investigate(
    handle: Handle, opening: str, is_overdue: bool = True, since: float | None = None
) -> StallError:
    verdict = _investigate(handle, handle.timeout if since is None else since, is_overdue)
    return _as_error(handle, opening, verdict, StallError)


def _catch_up(handle: Handle) -> None:
    """Lets the history know which work is done. Like the watchdog, it needs no lock."""
    history, end = handle.history, time.monotonic() + SLICE
    number = history.returned
    with contextlib.suppress(Error):  # a capture is in the way, or CUDA has failed
        if handle.refusal is None and history.finished < number:
            milestone = handle.work.seal()
            while not handle.work.is_done(milestone):
                if time.monotonic() > end:
                    return
                time.sleep(SLICE / 10)
            history.finish_up_to(number)


def current_report(handle: Handle, patience: float = PATIENCE) -> str:
    _catch_up(handle)
    return _report(handle, _investigate(handle, _LATELY, True, patience), False)[0]


def _note_interruption(handle: Handle, interruption: KeyboardInterrupt) -> None:
    if not any(str(note).startswith(_NOTE) for note in getattr(interruption, "__notes__", ())):
        note = _NOTE
        with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C does without the report
            note += f"; {current_report(handle, _HASTY)}"
        interruption.add_note(note)


def explain(handle: Handle, error: BaseException) -> BaseException:
    """The error to raise in place of `error`, which has ended a wait on the handle."""
    if isinstance(error, KeyboardInterrupt):
        _note_interruption(handle, error)
        return error
    if handle.referee is not None:
        with still_waiting(handle.directory):
            if mismatch := handle.referee.explain(error):
                return cast(BaseException, mismatch)
    if type(error) is TimeoutError:
        handle.history.set_state(TIMED_OUT)
        with giving_up(handle.directory, StallError.__name__):
            return investigate(handle, str(error), since=seconds_waited(error))
    if type(error) is NcclError and error.code in (REMOTE_ERROR, INVALID_USAGE):
        handle.history.set_state(CUT_OFF)
        with giving_up(handle.directory, NcclError.__name__):
            verdict = _investigate(handle, _LATELY, False)
        if verdict and (verdict.missing or (verdict.has_cause and error.code == REMOTE_ERROR)):
            lost = _as_error(handle, str(error), verdict, LostPeerError)
            if handle.failure is not None and (advice := advice_after(error)) != RECOVERY:
                lost.args = (f"{lost}\n  {advice}",)
            assert isinstance(lost, LostPeerError)
            lost.code = error.code
            return lost
    return error
