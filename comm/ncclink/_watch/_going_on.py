"""Sees to it that only one part of a job goes on after a fault.

Before it shrinks, a rank first claims that it goes on without some others, then tells them, and
last reads what they have claimed. Of two ranks that exclude each other, one therefore sees the
other's claim, and is refused. Ranks that cannot be told may do as they like, so the part that goes
on must outnumber them.
"""

import hashlib
from collections.abc import Collection, Iterable
from typing import NamedTuple

from .._base._errors import Error
from .._base._waiting import Deadline
from ._directory import Directory, directories
from ._history_client import PATIENCE, Silence
from ._statements import Asker, Statement

_TOPIC = "without"
_START_AGAIN = "call abort(), and come back through join() or a new communicator"


class Claim(NamedTuple):
    without: list[int]
    after: int  # the number of its latest call; one that goes on using the parent claims nothing
    # After a fault it leaves those ranks in all its communicators. These stand for its cards there.
    marks: list[str]


def _mark(card: bytes) -> str:
    return hashlib.sha256(card).hexdigest()[:16]


def claim_of(statement: Statement) -> Claim | None:
    match statement.remarks.get(_TOPIC):
        case [list(without), int(after), list(marks)] if statement.report is not None:
            if all(each.call.number <= after for each in statement.report.calls[-1:]):
                return Claim(
                    [rank for rank in without if rank in range(statement.size)], after, marks
                )
    return None


def outnumber(ranks: Collection[int], others: Collection[int]) -> bool:
    """In a tie the lowest rank decides, so this never holds both ways."""
    return not others or (len(ranks), -min(ranks)) > (len(others), -min(others))


def gone_on(directory: Directory, statements: Iterable[Statement]) -> tuple[set[int], bool]:
    """The ranks that go on without this one, and whether a process of unknown rank does too."""
    ranks, marks = set(), set[str]()
    heard = [(each, note) for each in directories[:] for note in each.heard().values()]
    for each, statement in [*heard, *((directory, statement) for statement in statements)]:
        if (claim := claim_of(statement)) is not None and each.rank in claim.without:
            marks.update(map(str, claim.marks))
            if each is directory:
                ranks.add(statement.rank)
    if not marks:
        return ranks, False
    cards = directory.cards()
    ranks |= {rank for rank, card in enumerate(cards) if _mark(card) in marks}
    is_unplaced = any(_mark(card) in marks for card in set(directory.unplaced) - set(cards))
    return ranks - {directory.rank}, is_unplaced


def claim_to_go_on(
    directory: Directory | None, without: list[int], after_fault: bool, deadline: Deadline
) -> None:
    """Raises if other ranks go on without this one, or might."""
    if directory is None:
        return
    earlier, number = directory.remarks.get(_TOPIC), directory.served.history.number
    marks = [_mark(each.card) for each in directories[:] if after_fault]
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
    statements = [each for each in outcomes.values() if isinstance(each, Statement)]
    rivals, is_unplaced = gone_on(directory, statements)
    rivals &= set(without)
    if rivals or (is_unplaced and len(statements) < len(without)):
        who = f"rank {min(rivals)} has" if rivals else "other ranks have"
        raise Error(
            f"shrink: {who} gone on without this rank, which would now start a second job; "
            + _START_AGAIN
        )
    unreachable = [rank for rank, each in outcomes.items() if each is Silence.UNREACHABLE]
    staying = set(range(directory.size)) - set(without)
    if not outnumber(staying, unreachable):
        raise Error(
            f"shrink: {len(unreachable)} of the excluded ranks cannot be reached, and may be going "
            f"on by themselves, which the {len(staying)} here must then not do; {_START_AGAIN}"
        )
