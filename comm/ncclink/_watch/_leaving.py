"""Tells the other ranks why this one has left a communicator, since it may soon have exited.

Of an exception it tells the type and the line, but not the message.
"""

import atexit
import contextlib
import math
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple

from .._base._errors import MismatchError, StallError
from .._handle._history import ACTIVE, LEFT
from ._directory import Directory, directories
from ._statements import Statement

_TOPIC = "left"
_PATIENCE = 1.0  # for a rank that is silent; it is enough for one packet to be lost
_NOT_THE_USERS = ("ncclink", "torch", "contextlib", "threading", "concurrent")


class Departure(NamedTuple):
    how: str  # such as "ValueError at train.py:12"
    gave_up: bool  # it left because of other ranks
    may_have_waited: bool


def departure_of(statement: Statement) -> Departure | None:
    match statement.remarks.get(_TOPIC):
        case [str(how), bool(gave_up), bool(may_have_waited)]:
            return Departure(how, gave_up, may_have_waited)
    return None


def _at(innermost_first: Iterable[tuple[FrameType, int]]) -> str:
    for frame, line in innermost_first:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS:
            return f" at {frame.f_code.co_filename}:{line}"
    return ""


def _publish(directory: Directory, departure: Departure) -> bool:
    """The first reason is the true one."""
    is_first = _TOPIC not in directory.remarks
    if is_first:
        directory.publish(_TOPIC, departure)
    return is_first


@contextlib.contextmanager
def still_waiting(directory: Directory | None) -> Iterator[None]:
    """Around what follows a failed wait, so that other communicators do not find this rank idle."""
    if directory is None:
        yield
        return
    try:
        directory.served.count_as_waiting(math.inf)
        yield
    finally:
        directory.linger()


def giving_up(directory: Directory | None, how: str) -> contextlib.AbstractContextManager[None]:
    """The same, where other ranks are known to be the reason. `how` names an error or a call."""
    if directory is not None:
        _publish(directory, Departure(how + _at(traceback.walk_stack(sys._getframe())), True, True))
    return still_waiting(directory)


def announce_exception(
    directory: Directory | None, error: BaseException | None, patience: float = _PATIENCE
) -> None:
    """For a communicator that ends while `error` is being raised or handled."""
    if directory is None or directory.size == 1 or error is None:
        return
    place = _at(reversed(list(traceback.walk_tb(error.__traceback__))))
    gave_up = isinstance(error, StallError | MismatchError)
    may_have_waited = gave_up or isinstance(error, KeyboardInterrupt)
    if _publish(directory, Departure(type(error).__name__ + place, gave_up, may_have_waited)):
        with contextlib.suppress(OSError):
            directory.ask(patience=patience)


@atexit.register
def _announce_uncaught_exception() -> None:
    error, end = getattr(sys, "last_value", None), time.monotonic() + _PATIENCE
    if error is None or hasattr(sys, "ps1"):  # at a prompt, the program went on after it
        return
    for directory in directories[:]:
        if directory.served.history.state == ACTIVE:
            directory.served.history.set_state(LEFT)
            announce_exception(directory, error, max(end - time.monotonic(), 0.1))
