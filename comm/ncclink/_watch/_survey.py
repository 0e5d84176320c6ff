"""Gathers what all the ranks of a communicator say."""

from typing import NamedTuple

from .._handle._history import CUT_OFF, TIMED_OUT
from .._handle._records import Report
from ._directory import Directory
from ._history_client import Silence


class Survey(NamedTuple):
    """A rank that is in neither cannot be told."""

    reports: dict[int, Report]
    silent: dict[int, Silence]
    is_overdue: bool  # some rank has waited a whole timeout, so being behind is a fault


def take_survey(directory: Directory, timed_out: bool) -> Survey:
    outcomes = {directory.rank: directory.statement()} | directory.ask()
    reports = {
        rank: each.report
        for rank, each in outcomes.items()
        if not isinstance(each, Silence) and each.report
    }
    for rank, note in directory.heard().items():  # it may have stalled too, and then exited
        if rank not in reports and note.report and note.report.state in (TIMED_OUT, CUT_OFF):
            reports[rank] = note.report
    silent = {r: e for r, e in outcomes.items() if isinstance(e, Silence) and r not in reports}
    return Survey(reports, silent, timed_out or any(r.state == TIMED_OUT for r in reports.values()))
