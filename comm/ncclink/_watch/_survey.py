"""What all the ranks of one communicator say, and whom each of them waits for there."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .._handle._history import ACTIVE, CUT_OFF, LEFT, TIMED_OUT
from .._handle._records import PastCall, Recorded, Report
from ._going_on import claim_of
from ._history_client import Silence
from ._introductions import BORROWED
from ._leaving import departure_of
from ._statements import Statement

_OTHER_END = {"send": "recv", "recv": "send"}


class Wait(NamedTuple):
    """A rank's call, and ranks that have not made theirs. Many waits share one set."""

    rank: int
    made: Recorded
    ranks: frozenset[int]


def describe(call: PastCall, op: str | None = None) -> str:
    facts = [f"count={call.count}", f"type={call.dtype}"] * (call.dtype is not None)
    facts += [f"op={op}"] * (op is not None)
    if call.peer is not None:
        facts.append(f"{'peer' if call.name in _OTHER_END else 'root'}={call.peer}")
    return f"{call.name}({', '.join(facts)})"


def unfinished(report: Report) -> list[Recorded]:
    """A rank learns only now and then that work is done, so some of these may be."""
    return [each for each in report.calls if each.call.number > report.finished]


def peer_of(made: Recorded) -> int | None:
    """None for a collective."""
    return made.call.peer if made.call.name in _OTHER_END else None


def _place(made: Recorded) -> tuple[str | None, int | None, int]:
    return made.call.name if made.call.name in _OTHER_END else None, peer_of(made), made.turn


def _matching_place(made: Recorded, rank: int) -> tuple[str | None, int | None, int]:
    """Where another rank's history has the call that matches this one of `rank`'s."""
    return _OTHER_END.get(made.call.name), None if peer_of(made) is None else rank, made.turn


def identity(made: Recorded, rank: int) -> object:
    """A collective is the same call for all its ranks."""
    return made.turn if peer_of(made) is None else (rank, made)


def _meaning(made: Recorded) -> object:
    """A call that only moves bytes may take them as any type."""
    if peer_of(made) is not None:
        return made.size
    return made.call.name, made.call.peer, made.size, made.op, made.op and made.call.dtype


class Survey:
    """`notes` are earlier statements, which speak for ranks that have left and then gone silent."""

    def __init__(
        self, size: int, outcomes: Mapping[int, Statement | Silence], notes: Mapping[int, Statement]
    ) -> None:
        self.size = size
        self.answered = {
            rank: each
            for rank, each in outcomes.items()
            if isinstance(each, Statement) and each.size == size and each.report
        }
        self.statements = {rank: note for rank, note in notes.items() if self._is_last_word(note)}
        self.statements |= self.answered
        self.reports = {rank: each.report for rank, each in self.statements.items() if each.report}
        self.silent = {rank: each for rank, each in outcomes.items() if isinstance(each, Silence)}
        self.unheard = frozenset(range(size)).difference(self.reports)
        self._fewest = min((each.collectives for each in self.reports.values()), default=0)
        self._last = frozenset(r for r, e in self.reports.items() if e.collectives == self._fewest)
        self._places: dict[int, dict[object, Recorded]] = {}
        self._queues: dict[object, tuple[list[Wait], dict[object, tuple[int, Recorded]]]] = {}

    def _is_last_word(self, note: Statement) -> bool:
        if note.report is None:
            return False
        if note.report.state == LEFT and BORROWED in note.remarks:  # only the loan may have ended
            return departure_of(note) is not None
        return note.report.state != ACTIVE or self._goes_on(note)

    @staticmethod
    def _goes_on(statement: Statement) -> bool:
        claim = claim_of(statement)
        return claim is not None and bool(claim.marks)

    def gave_up(self, rank: int) -> bool:
        """Whether it has stopped because of other ranks."""
        statement = self.statements[rank]
        departure = departure_of(statement)
        if self.reports[rank].state in (TIMED_OUT, CUT_OFF) or self._goes_on(statement):
            return True
        return departure is not None and departure.gave_up

    def has_failed(self, rank: int) -> bool:
        """Whether an exception of its own ended it, so that its unfinished calls mean nothing."""
        departure = departure_of(self.statements[rank])
        return departure is not None and not departure.may_have_waited

    def has_left(self, rank: int) -> bool:
        """A borrowed communicator's end says nothing of its owner's."""
        statement = self.statements[rank]
        is_ended = self.reports[rank].state == LEFT and BORROWED not in statement.remarks
        return is_ended or departure_of(statement) is not None

    def has_gaps(self, rank: int) -> bool:
        return self.reports[rank].has_gaps or BORROWED in self.statements[rank].remarks

    def _answers(self, made: Recorded, rank: int) -> int:
        """How many calls like `made` the ranks that we have heard from have answered."""
        if (peer := peer_of(made)) is None:
            return self._fewest
        if (other := self.reports.get(peer)) is None:
            return made.turn
        return (other.received if made.call.name == "send" else other.sent).get(rank, 0)

    def unanswered(self, rank: int) -> Wait | None:
        """Its first call that some ranks have not made."""
        for made in unfinished(self.reports[rank]):
            if made.turn > self._answers(made, rank):
                peer = peer_of(made)
                return Wait(rank, made, self._last if peer is None else frozenset([peer]))
        return None

    def follows_a_lost_call(self, made: Recorded, rank: int) -> bool:
        """Whether the first unanswered call is older still, and no longer in the history."""
        own = self.reports[rank]
        is_later = made.turn > self._answers(made, rank) + 1
        return is_later and own.calls[0].call.number > own.finished + 1

    def _needing_unheard(self, rank: int, up_to: float) -> Wait | None:
        """Its latest call that needs a rank with no report, and all such ranks."""
        calls = [
            made
            for made in (unfinished(self.reports[rank]) if self.unheard else ())
            if made.call.number <= up_to
            and (peer_of(made) is None or peer_of(made) in self.unheard)
        ]
        peers = {peer_of(made) for made in calls}
        if not calls:
            return None
        return Wait(rank, calls[-1], self.unheard if None in peers else self.unheard & peers)

    def waits(self, rank: int, up_to: float = math.inf) -> list[Wait]:
        """What holds up its calls, up to the one with that number. They may be other ranks'."""
        return self._own_waits(rank, up_to) or [
            wait for made in self.answered_calls(rank, up_to) for wait in self._ahead_of(made, rank)
        ]

    def stuck_call(self, rank: int) -> Recorded | None:
        """The call for which it waits, if that can be told."""
        if waits := self._own_waits(rank, math.inf):
            return waits[0].made
        calls = sorted(self.answered_calls(rank, math.inf))
        return next((made for made in calls if self._ahead_of(made, rank)), None)

    def _ahead_of(self, made: Recorded, rank: int) -> list[Wait]:
        """For a call that all its ranks have made: the waits behind which they have queued it."""
        waits, queue = [], {identity(made, rank): (rank, made)}
        seen = set(queue)
        while queue:
            call, (rank, made) = queue.popitem()
            if call not in self._queues:
                ahead, further = dict[frozenset[int], Wait](), {}
                for other, number in self.queued_matches(made, rank):
                    if not self.has_failed(other):
                        ahead |= {each.ranks: each for each in self._own_waits(other, number)}
                        for each in self.answered_calls(other, number):
                            further[identity(each, other)] = other, each
                self._queues[call] = list(ahead.values()), further
            waits += self._queues[call][0]
            queue |= {key: each for key, each in self._queues[call][1].items() if key not in seen}
            seen |= queue.keys()
        return waits

    def _own_waits(self, rank: int, up_to: float) -> list[Wait]:
        found = self.unanswered(rank), self._needing_unheard(rank, up_to)
        return [wait for wait in found if wait and wait.made.call.number <= up_to]

    def answered_calls(self, rank: int, up_to: float) -> list[Recorded]:
        """For each peer, and for collectives, its latest unfinished call that all have made."""
        latest = {
            _place(made)[:2]: made
            for made in unfinished(self.reports[rank])
            if made.call.number <= up_to and made.turn <= self._answers(made, rank)
        }
        return list(latest.values())

    def queued_matches(self, made: Recorded, rank: int) -> Iterator[tuple[int, int]]:
        """The ranks whose matching call is unfinished too, and that call's number."""
        peer = peer_of(made)
        for other in self.reports.keys() if peer is None else self.reports.keys() & {peer}:
            if other not in self._places:
                self._places[other] = {_place(m): m for m in unfinished(self.reports[other])}
            if match := self._places[other].get(_matching_place(made, rank)):
                yield other, match.call.number

    def first_disputed(self, rank: int) -> tuple[Recorded | None, dict[int, str]]:
        """Its first call in whose place some ranks made another, and what they made."""
        ours = {_place(made): made for made in unfinished(self.reports[rank])}
        disputes: dict[Recorded, dict[int, str]] = {}
        for other, report in self.reports.items() if ours and not self.has_gaps(rank) else ():
            for theirs in () if self.has_gaps(other) else report.calls:
                if peer_of(theirs) in (None, rank):
                    made = ours.get(_matching_place(theirs, other))
                    if made is not None and _meaning(made) != _meaning(theirs):
                        text = f"made another call, {describe(theirs.call, theirs.op)}"
                        disputes.setdefault(made, {})[other] = text
        first = min(disputes, key=lambda made: made.call.number, default=None)
        return first, {} if first is None else disputes[first]
