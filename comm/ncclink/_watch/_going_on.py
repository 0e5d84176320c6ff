"""Sees to it that only one part of a job goes on after a fault.

Before it shrinks, a rank first claims that it goes on without some others, then tells them, and
last reads what they have claimed. Of two ranks that exclude each other, one therefore sees the
other's claim, and is refused. Ranks that cannot be told may do as they like, so the part that goes
on must outnumber them.
"""

import hashlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

from .._base._errors import Error
from .._base._waiting import Deadline
from .._handle._history import LEFT
from ._directory import Directory, directories
from ._history_client import PATIENCE, Silence
from ._statements import Asker, Statement

_TOPIC = "without"
_START_AGAIN = "call abort(), and come back through join() or a new communicator"


class Claim(NamedTuple):
    """It lapses in each communicator that its rank goes on using."""

    without: list[int]
    after: int  # the number of its latest call
    # After a fault it leaves those ranks in all its communicators. For each, by a mark of its card
    # there, this has the number of its latest call, and how many were collectives.
    marks: dict[str, tuple[int, int]]


def _mark(card: bytes) -> str:
    return hashlib.sha256(card).hexdigest()[:16]


def _progress(statement: Statement) -> tuple[int, int]:
    report = statement.report
    return (report.calls[-1].call.number, report.collectives) if report and report.calls else (0, 0)


def claim_of(statement: Statement) -> Claim | None:
    try:
        without, after, marks = statement.remarks[_TOPIC]
        claim = Claim(
            [rank for rank in map(int, without) if 0 <= rank < statement.size],
            int(after),
            {mark: (int(number), int(count)) for mark, (number, count) in dict(marks).items()},
        )
    except (KeyError, TypeError, ValueError):
        return None
    return claim if _progress(statement)[0] <= claim.after else None


def _outnumber(ranks: Collection[int], others: Collection[int]) -> bool:
    """In a tie the lowest rank decides, so this never holds both ways."""
    return not others or (len(ranks), -min(ranks)) > (len(others), -min(others))


def _unreachable(outcomes: Mapping[int, Statement | Silence]) -> list[int]:
    return [rank for rank, each in outcomes.items() if each is Silence.UNREACHABLE]


def may_be_cut_off(
    directory: Directory, ours: Collection[int], unreachable: Collection[int], asker: Asker
) -> bool:
    """A small communicator's majority may be a minority of the job, so the largest counts too."""
    if not unreachable or not _outnumber(ours, unreachable):
        return bool(unreachable)
    in_use = [
        each
        for each in directories[:]
        if each.served.history.state != LEFT and _TOPIC not in each.remarks
    ]
    largest = max(in_use, key=lambda each: each.size, default=directory)
    if largest.size <= directory.size:
        return False
    outcomes = largest.ask_with(asker)
    answered = [rank for rank, each in outcomes.items() if isinstance(each, Statement)]
    return not _outnumber([largest.rank, *answered], _unreachable(outcomes))


def _collectives_done(directory: Directory) -> int:
    """How many collectives every rank has certainly made. One with a root can end sooner."""
    own = directory.statement().report
    done = [each for each in own.calls if each.call.number <= own.finished] if own else []
    return max((each.turn for each in done if each.call.peer is None), default=0)


def gone_on(directory: Directory, answers: Mapping[int, Statement]) -> tuple[set[int], bool]:
    """The ranks that go on without this one, and whether a process of unknown rank does too."""
    ranks, marks = set(), dict[str, tuple[int, int]]()
    latest = {each: each.heard() for each in directories[:]}
    latest[directory] = directory.heard() | dict(answers)
    for each, statements in latest.items():
        for rank, statement in statements.items():
            if (claim := claim_of(statement)) is not None and each.rank in claim.without:
                marks |= claim.marks
                if each is directory:
                    ranks.add(rank)
    if not marks:
        return ranks, False
    done, cards = _collectives_done(directory), directory.cards()
    last_calls = {mark: number for mark, (number, count) in marks.items() if count >= done}
    for rank, card in enumerate(cards):
        newest = latest[directory].get(rank)
        if last_calls.get(_mark(card), -1) >= (_progress(newest)[0] if newest else 0):
            ranks.add(rank)
    unplaced = set(directory.unplaced) - set(cards)
    return ranks - {directory.rank}, any(_mark(card) in last_calls for card in unplaced)


def claim_to_go_on(
    directory: Directory | None, without: list[int], after_fault: bool, deadline: Deadline
) -> None:
    """Raises if other ranks go on without this one, or might."""
    if directory is None:
        return
    earlier, number = directory.remarks.get(_TOPIC), directory.served.history.number
    marks = {_mark(e.card): _progress(e.statement()) for e in directories[:] if after_fault}
    directory.publish(_TOPIC, Claim(without, number, marks))
    if not after_fault:  # ranks may part ways on purpose
        return
    asker = Asker(min(PATIENCE, deadline.remaining() / 2))
    try:
        _check_claim(directory, without, asker)
    except BaseException as error:
        directory.publish(_TOPIC, earlier)
        if isinstance(error, Error):
            directory.ask_with(asker, without)  # which takes the claim back
        raise


def _check_claim(directory: Directory, without: list[int], asker: Asker) -> None:
    outcomes = directory.ask_with(asker, without)
    # The server reads in order, so after this it has every claim that came while we were stopped.
    asker.ask_cards([directory.card])
    statements = {rank: each for rank, each in outcomes.items() if isinstance(each, Statement)}
    rivals, is_unplaced = gone_on(directory, statements)
    rivals &= set(without)
    if rivals or (is_unplaced and len(statements) < len(without)):
        who = f"rank {min(rivals)} has" if rivals else "other ranks have"
        raise Error(
            f"shrink: {who} gone on without this rank, which would now start a second job; "
            + _START_AGAIN
        )
    staying = set(range(directory.size)) - set(without)
    if may_be_cut_off(directory, staying, _unreachable(outcomes), asker):
        raise Error(
            "shrink: the ranks that cannot be reached may be the larger part of the job, and be "
            f"going on by themselves; {_START_AGAIN}"
        )
