"""Turns a timeout, or a peer's failure, into an error that names the call and the ranks."""

from .._base._errors import LostPeerError, NcclError, StallError
from .._bindings._nccl import INVALID_USAGE, REMOTE_ERROR
from .._handle._handle import Handle
from .._handle._history import CUT_OFF, TIMED_OUT, read_report
from ._diagnosis import Verdict, describe, diagnose, latest_unfinished
from ._survey import take_survey

_MOST_LISTED = 8


def _listed(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _MOST_LISTED} more" * (len(ranks) > _MOST_LISTED)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MOST_LISTED]))}{more}"


def _findings(verdict: Verdict) -> list[str]:
    by_cause: dict[str, list[int]] = {}
    for rank, cause in sorted(verdict.causes.items()):
        by_cause.setdefault(cause, []).append(rank)
    lines = [
        f"{_listed(ranks)}{': each' * (len(ranks) > 1)} {cause}"
        for cause, ranks in by_cause.items()
    ]
    if verdict.is_outvoted:
        lines.insert(0, "most ranks are in another call, so this rank is the odd one out")
    if verdict.untold:
        known = ", or ".join(sorted(set(filter(None, verdict.untold.values()))))
        lines.append(
            f"whether the cause is {_listed(list(verdict.untold))} cannot be told"
            + f", although it {known}" * bool(known)
        )
    return lines[:_MOST_LISTED] or [
        "every rank has made it, so the cause cannot be told; look for a stuck kernel, a network "
        "fault, or other long work on its stream"
    ]


def investigate(
    handle: Handle, opening: str, timed_out: bool = True, kind: type[StallError] = StallError
) -> StallError:
    data = handle.history.report()
    own = read_report(data, handle.size)
    assert own is not None
    made = latest_unfinished(own)
    call, missing = made and made.call, None
    lines = ["a peer may have died or made another call, but which cannot be told from here"]
    if handle.directory is not None:
        try:
            survey = take_survey(handle.directory, timed_out)
        except OSError as error:
            lines[0] += f" ({error})"
        else:
            verdict = diagnose(handle.rank, handle.size, survey)
            call, lines = verdict.call, _findings(verdict)
            missing = () if verdict.is_outvoted else tuple(sorted(verdict.causes))
    stuck = "work that is not in its history"
    if call is not None:
        stuck = f"its call {call.number}, {describe(call)}"
    stall = kind("\n  ".join([f"{opening}; rank {handle.rank} is held up in {stuck}:", *lines]))
    stall.call, stall.missing = call and call.name, missing
    return stall


def explain(handle: Handle, error: BaseException) -> BaseException:
    """The error to raise in place of `error`, which has left the handle unusable."""
    if type(error) is TimeoutError:
        handle.history.set_state(TIMED_OUT)
        return investigate(handle, str(error))
    if type(error) is NcclError and error.code in (REMOTE_ERROR, INVALID_USAGE):
        handle.history.set_state(CUT_OFF)
        stall = investigate(handle, str(error), False, LostPeerError)
        if stall.missing and isinstance(stall, LostPeerError):
            stall.code = error.code
            return stall
    return error
