"""Finds, in the ranks' reports, the call that stalled and the ranks that hold it up.

A rank that is behind may itself be waiting for another. So we follow who waits for whom, and blame
only the ranks at the end.
"""

from typing import NamedTuple

from .._handle._history import LEFT
from .._handle._records import PastCall, Recorded, Report
from ._survey import Survey

_OTHER_END = {"send": "recv", "recv": "send"}


class Verdict(NamedTuple):
    call: PastCall | None
    causes: dict[int, str]  # by rank
    untold: dict[int, str | None]  # with what is known of each
    is_outvoted: bool  # most ranks are in another call, so the fault is probably this rank's


def describe(call: PastCall, op: str | None = None) -> str:
    facts = [f"count={call.count}", f"type={call.dtype}"] * (call.dtype is not None)
    facts += [f"op={op}"] * (op is not None)
    if call.peer is not None:
        facts.append(f"{'peer' if call.name in _OTHER_END else 'root'}={call.peer}")
    return f"{call.name}({', '.join(facts)})"


def unfinished(report: Report) -> list[Recorded]:
    return [each for each in report.calls if each.call.number > report.finished]


def _peer(made: Recorded) -> int | None:
    """None for a collective."""
    return made.call.peer if made.call.name in _OTHER_END else None


def _answers(other: Report, made: Recorded, rank: int) -> int:
    """How many transfers like `made` that rank has answered."""
    return (other.received if made.call.name == "send" else other.sent).get(rank, 0)


def _meaning(made: Recorded) -> object:
    """A call that only moves bytes may take them as any type."""
    if _peer(made) is not None:
        return made.size
    return made.call.name, made.call.peer, made.size, made.op, made.op and made.call.dtype


class _Inquiry:
    def __init__(self, survey: Survey, size: int) -> None:
        self.reports, self.silent, self.is_overdue = survey
        self.unheard = set(range(size)) - self.reports.keys()
        self._fewest = min(each.collectives for each in self.reports.values())
        self._last = {rank for rank, r in self.reports.items() if r.collectives == self._fewest}

    def first_unanswered(self, report: Report) -> tuple[Recorded | None, set[int]]:
        """Its first call that some ranks have not made, and those ranks."""
        for made in unfinished(report):
            peer = _peer(made)
            if peer is None and made.turn > self._fewest and report.rank not in self._last:
                return made, self._last
            if peer in self.reports and made.turn > _answers(self.reports[peer], made, report.rank):
                return made, {peer}
        return None, set()

    def follows_a_lost_call(self, made: Recorded, rank: int) -> bool:
        """Whether the first unanswered call is older still, and no longer in the history."""
        peer, own = _peer(made), self.reports[rank]
        answered = self._fewest if peer is None else _answers(self.reports[peer], made, rank)
        return made.turn > answered + 1 and own.calls[0].call.number > own.finished + 1

    def needs_unheard(self, report: Report) -> tuple[Recorded | None, set[int]]:
        """Its latest call that needs a rank with no report, and all such ranks."""
        calls = [m for m in unfinished(report) if _peer(m) is None or _peer(m) in self.unheard]
        if not calls or not self.unheard:
            return None, set()
        peers = {_peer(made) for made in calls}
        return calls[-1], self.unheard if None in peers else self.unheard & peers

    def first_disputed(self, own: Report) -> tuple[Recorded | None, dict[int, str]]:
        """The first call in whose place some ranks made another, and what they made."""
        ours = {
            (m.call.name if _peer(m) is not None else None, _peer(m), m.turn): m
            for m in unfinished(own)
        }
        disputes: dict[Recorded, dict[int, str]] = {}
        for rank, other in self.reports.items():
            for theirs in () if own.has_gaps or other.has_gaps else other.calls:
                if _peer(theirs) in (None, own.rank):
                    place = (
                        _OTHER_END.get(theirs.call.name),
                        None if _peer(theirs) is None else rank,
                    )
                    made = ours.get((*place, theirs.turn))
                    if made is not None and _meaning(made) != _meaning(theirs):
                        text = f"made another call, {describe(theirs.call, theirs.op)}"
                        disputes.setdefault(made, {})[rank] = text
        first = min(disputes, key=lambda made: made.call.number, default=None)
        return first, {} if first is None else disputes[first]

    def ends_of_the_chain(self, own: Report) -> set[int]:
        """The ranks that `own` waits for, directly or through others, and that wait for nobody."""
        ends, seen, queue, followed = set(), {own.rank}, [own], set()
        while queue:
            report = queue.pop()
            awaited = self.first_unanswered(report)[1], self.needs_unheard(report)[1]
            if not any(awaited):
                ends.add(report.rank)
            for ranks in awaited:
                if ranks is self._last or ranks is self.unheard:  # many share these
                    if id(ranks) in followed:
                        continue
                    followed.add(id(ranks))
                ends |= ranks & self.unheard
                queue += [self.reports[rank] for rank in ranks - seen - self.unheard]
                seen |= ranks
        return ends - {own.rank}

    def odd_ones_out(self, own: Report) -> set[int]:
        """Where ranks wait for each other in a circle, the nearest that are in another call."""
        stuck, nearest = self.first_unanswered(own)
        odd, seen, queue = set(), {own.rank, *nearest}, list(nearest)
        while queue and stuck is not None:
            made, awaited = self.first_unanswered(self.reports[rank := queue.pop()])
            if made is None or made.call.name != stuck.call.name:
                odd.add(rank)
            else:
                queue += awaited - seen
                seen |= awaited
        return odd or nearest

    def fate(self, rank: int) -> str | None:
        """Why a rank has not made a call, or None if that cannot be told."""
        if rank in self.unheard:
            return self.silent[rank].value if rank in self.silent else None
        report = self.reports[rank]
        if report.state == LEFT:
            return "has closed or aborted the communicator, or failed"
        if report.has_gaps or not self.is_overdue:
            return None
        if not report.calls:
            return "is behind, and has made no call yet"
        latest = report.calls[-1]
        verb = "is in another call," if self.first_unanswered(report)[1] else "is behind, after"
        return f"{verb} {describe(latest.call, latest.op)}"

    def fates(self, ranks: set[int]) -> dict[int, str]:
        return {rank: fate for rank in ranks if (fate := self.fate(rank))}


def diagnose(rank: int, size: int, survey: Survey) -> Verdict:
    inquiry, own = _Inquiry(survey, size), survey.reports[rank]
    disputed, causes = inquiry.first_disputed(own)
    unanswered, _ = inquiry.first_unanswered(own)
    ends = inquiry.ends_of_the_chain(own)
    if disputed is not None:  # whoever is behind after that may only be waiting for its end
        ends &= inquiry.unheard
    is_outvoted, cleared = 2 * len(causes) > size, set()
    peers = {_peer(made) for made in unfinished(own)}
    if None not in peers and (causes or inquiry.fates(ends - inquiry.unheard)):
        cleared = ends & inquiry.unheard  # a peer in a transfer may have done its part, and exited
    causes |= inquiry.fates(ends - cleared)
    if not causes and not ends:  # they wait for each other, or all have made the call
        left = {
            other
            for other, report in survey.reports.items()
            if report.state == LEFT and other != rank and peers & {None, other}
        }
        odd = inquiry.odd_ones_out(own)
        causes, is_outvoted = inquiry.fates(odd or left), 2 * len(odd) > size
    made = disputed or unanswered or inquiry.needs_unheard(own)[0] or latest_unfinished(own)
    if made is not None and made is unanswered and inquiry.follows_a_lost_call(made, rank):
        made = None
    untold = {other: inquiry.fate(other) for other in sorted(ends - causes.keys())}
    return Verdict(made.call if made else None, causes, untold, is_outvoted)


def latest_unfinished(report: Report) -> Recorded | None:
    return next(reversed(unfinished(report)), None)
