"""Decides which ranks are at fault for a stall, and says what is known of each.

A rank is healthy if it answers and is waiting for other ranks, or has given up waiting for them, or
is still making calls. Where the histories leave a doubt, nobody is blamed.

Waiting to create, shrink or close a communicator counts as waiting. Ranks that wait for each other
are reported as a circle, and nobody is blamed unless a minority is in another kind of call, or has
skipped the call and gone on to a barrier.
"""

import time
from dataclasses import dataclass, field

from .._handle._history import TIMED_OUT
from .._handle._records import Recorded
from .._rendezvous._setups import in_words
from ._cards import address_of
from ._directory import Directory
from ._following import Member, Trail
from ._going_on import claim_of, gone_on, may_be_cut_off
from ._history_client import PATIENCE, Silence
from ._leaving import departure_of
from ._statements import Asker, Statement
from ._survey import describe, peer_of, unfinished

_LOOKS = 3
_SHORTEST_WATCH, _LONGEST_WATCH = 0.1, 3.0  # seconds without a call, before a rank counts as idle
_MOST_LISTED = 8


@dataclass
class Verdict:
    call: Recorded | None = None
    missing: set[int] = field(default_factory=set)
    lines: list[str] = field(default_factory=list)
    has_cause: bool = False  # although it may be no rank that can be blamed


def _grouped(facts: dict[int, str]) -> list[str]:
    by_fact: dict[str, list[int]] = {}
    for rank, fact in sorted(facts.items()):
        by_fact.setdefault(fact, []).append(rank)
    return [f"{in_words(r, len(r))}{': each' * (len(r) > 1)} {fact}" for fact, r in by_fact.items()]


def _kind(made: Recorded) -> str:
    return made.call.name if peer_of(made) is None else "transfer"


class _Inquiry:
    """One look at all the ranks. Being behind is a fault only once a wait `is_overdue`."""

    def __init__(self, directory: Directory, asker: Asker, since: float, is_overdue: bool) -> None:
        self._directory, self._asker, self._rank = directory, asker, directory.rank
        self._trail = Trail(directory, asker, since)
        self._home = self._trail.home
        self._is_overdue = is_overdue or any(
            report.state == TIMED_OUT for report in self._home.reports.values()
        )
        self._facts: dict[int, str] = {}  # by rank
        self._untold: set[int] = set()
        self._behind: dict[int, Statement] = {}  # blamed only for that
        self._verdict = Verdict()
        self._decide()

    def _decide(self) -> None:
        home, rank, verdict = self._home, self._rank, self._verdict
        calls = unfinished(home.reports[rank])
        disputed, disputes = home.first_disputed(rank)
        verdict.call = disputed or home.stuck_call(rank) or next(reversed(calls), None)
        if verdict.call and not disputed and home.follows_a_lost_call(verdict.call, rank):
            verdict.call = None
        if disputed is not None:  # whoever is behind after that may only be waiting for its end
            self._weigh_dispute(disputed, disputes)
            ends = {Member(home, other) for other in home.unheard if peer_of(disputed) is None}
        elif not calls:
            ends = {Member(home, other) for other in home.silent.keys() & home.unheard}
            ends |= {Member(home, other) for other in home.reports if home.has_left(other)}
        elif not (ends := self._trail.ends()):
            self._weigh_circle()
        self._weigh_ends(ends - {self._trail.own}, all(peer_of(m) is not None for m in calls))
        self._heed_other_parts()

    def _weigh_dispute(self, disputed: Recorded, disputes: dict[int, str]) -> None:
        self._facts |= disputes
        is_collective = peer_of(disputed) is None
        self._vote(set(disputes), self._home.size - len(disputes) if is_collective else 1)

    def _vote(self, odd: set[int], like_us: int) -> None:
        if len(odd) < like_us:
            self._verdict.missing |= odd
        elif len(odd) > like_us:
            self._verdict.lines.append(
                "most ranks are in another call, so this rank is the odd one out"
            )

    def _weigh_circle(self) -> None:
        """Each rank of a circle waits, so only a majority or a barrier can tell which is wrong."""
        trail, home, circle = self._trail, self._home, self._trail.circle()
        self._verdict.has_cause = True
        self._verdict.lines.append("the ranks wait for each other in a circle:")
        for step, following in zip(circle, circle[1:] + circle[:1], strict=True):
            where = "" if step.survey is home else "another communicator, in "
            self._verdict.lines.append(
                f"  {self._name(step.member)} waits for {self._name(following.member)} in {where}"
                + describe(step.wait.made.call, step.wait.made.op)
            )
        del self._verdict.lines[1 + _MOST_LISTED :]
        stuck = home.stuck_call(self._rank)
        if stuck is None or not self._is_overdue:
            return
        calls = {rank: made for rank in home.reports if (made := home.stuck_call(rank))}
        odd = {rank for rank, made in calls.items() if _kind(made) != _kind(stuck)}
        like_us = len(calls) - len(odd)
        if all(step.survey is home for step in circle):
            if not any(map(home.has_gaps, calls)):
                self._facts |= {r: f"is in another call, {describe(calls[r].call)}" for r in odd}
                self._vote(odd, like_us)
        elif stuck.call.name != "barrier":  # by calling that, a rank says that it is done
            done = {
                member.rank
                for member, step in trail.detours.items()
                if member.survey is home
                and step.wait.made.call.name == "barrier"
                and not home.has_gaps(member.rank)
            }
            if len(done) <= like_us:
                self._facts |= dict.fromkeys(done, "has skipped the call, and gone on to a barrier")
                self._verdict.missing |= done
        trail.detours.clear()

    def _weigh_ends(self, ends: set[Member], only_transfers: bool) -> None:
        home = self._home
        fates = {member: self._fate(member) for member in ends}
        has_living_cause = any(
            is_fault and m.rank in m.survey.reports for m, (_, is_fault) in fates.items()
        )
        for member, (fact, is_fault) in sorted(fates.items(), key=lambda item: item[0].rank):
            survey, rank = member.survey, self._trail.rank_at_home(member)
            if member.rank in survey.unheard and survey is not home and is_fault:
                # Its card may be unknown there. Whoever is silent here cannot go on in any case.
                for other in home.silent:
                    known, is_gone = self._fate(Member(home, other))
                    self._facts[other] = known or ""
                    self._verdict.missing |= {other} if is_gone else set()
                if home.silent:
                    continue
            if rank is None:
                self._verdict.lines.append(f"{self._name(member)} {fact or 'cannot be judged'}")
                self._verdict.has_cause |= bool(fact)
            elif fact is None:
                self._untold.add(rank)
            elif rank != self._rank and rank not in self._verdict.missing:
                self._facts[rank] = fact if survey is home else f"{fact} (in another communicator)"
                # The peer of a transfer may have done its part, and exited.
                is_dead = member.rank in survey.unheard and home.silent.get(rank) is Silence.DEAD
                if is_fault and not (is_dead and only_transfers and has_living_cause):
                    self._verdict.missing.add(rank)
                    if member.rank in survey.answered and not survey.has_left(member.rank):
                        self._behind[rank] = survey.answered[member.rank]

    def _fate(self, member: Member) -> tuple[str | None, bool]:
        """Why it has not made a call, if that can be told, and whether that is its own fault."""
        survey, rank = member
        if rank in survey.unheard:
            silence = survey.silent.get(rank)
            if silence not in (None, Silence.DEAD) and self._asker.patience < PATIENCE:
                return "has not answered so far", False
            return silence and silence.value, silence is not None
        statement, report = survey.statements[rank], survey.reports[rank]
        departure = departure_of(statement)
        if survey.gave_up(rank):
            return "gave up waiting" + (f", with {departure.how}" if departure else ""), False
        if departure is not None:
            return f"has left by an exception, {departure.how}", True
        if survey.has_left(rank):
            return "has closed or aborted the communicator, or failed", True
        if statement.hidden_wait:
            return f"waits in {statement.hidden_wait}, for ranks that cannot be told", False
        if survey.has_gaps(rank) or not self._is_overdue or self._trail.may_wait_unseen(member):
            return None, False
        if not report.calls:
            return "is behind, and has made no call yet", True
        return f"is behind, after {describe(report.calls[-1].call, report.calls[-1].op)}", True

    def _heed_other_parts(self) -> None:
        """So that all the survivors go on together, and nobody else does."""
        home, verdict = self._home, self._verdict
        rivals, is_unplaced = gone_on(self._directory, home.answered)
        unreachable = [r for r in home.unheard if home.silent.get(r) is Silence.UNREACHABLE]
        if rivals or (is_unplaced and home.unheard):
            verdict.missing, verdict.lines, verdict.has_cause = set(), [], True
            self._facts |= dict.fromkeys(rivals or home.unheard, "has gone on without this rank")
            return
        is_sure = self._asker.patience >= PATIENCE
        if is_sure and may_be_cut_off(self._directory, home.answered, unreachable, self._asker):
            verdict.missing = set()
            verdict.lines.append("too few ranks are within reach, so this one may be cut off")
            return
        for rank, statement in home.answered.items():
            if rank != self._rank and (claim := claim_of(statement)) and claim.marks:
                for other in set(claim.without) - verdict.missing:
                    self._facts[other] = f"was left out by rank {rank}, which has called shrink"
                    verdict.missing.add(other)
                for other in claim.without:
                    self._behind.pop(other, None)

    def _name(self, member: Member) -> str:
        if (rank := self._trail.rank_at_home(member)) is not None:
            return f"rank {rank}"
        statement = member.survey.statements.get(member.rank)
        host = f" on {address_of(statement.card)[0]}" if statement else ""
        return f"rank {member.rank} of another communicator ({member.survey.size} ranks){host}"

    def moved(self, seconds: float) -> set[int]:
        """The ranks that are blamed for being behind, but have changed after so many seconds."""
        behind = {each.card: rank for rank, each in self._behind.items()}
        if not (behind and self._verdict.missing):
            return set()
        time.sleep(seconds)
        latest = self._asker.ask_cards(behind)
        return {
            rank
            for card, rank in behind.items()
            if not isinstance(now := latest.get(card), Statement)
            or now.calls != self._behind[rank].calls
            or now.hidden_wait
        }

    def conclude(self, moving: set[int]) -> Verdict:
        verdict, trail = self._verdict, self._trail
        verdict.missing -= moving
        self._facts |= {r: f"{self._facts[r]}, but is still making calls" for r in moving}
        verdict.has_cause |= bool(self._facts)
        detours = {
            rank: f"waits in another communicator, in {describe(step.wait.made.call)}"
            for member, step in trail.detours.items()
            if step.survey is not self._home
            and (rank := trail.rank_at_home(member)) is not None
            and rank not in self._facts
        }
        verdict.lines = (verdict.lines + _grouped(self._facts))[: 2 * _MOST_LISTED]
        departed = {
            rank: self._fate(Member(self._home, rank))[0] or ""
            for rank, statement in self._home.statements.items()
            if rank != self._rank and rank not in self._facts and departure_of(statement)
        }
        if untold := sorted(self._untold - self._facts.keys()):
            who = in_words(untold, len(untold))
            verdict.lines.append(f"whether the cause is {who} cannot be told")
        if verdict.lines:
            verdict.lines += (_grouped(detours) + _grouped(departed))[:_MOST_LISTED]
        return verdict


def diagnose(
    directory: Directory, since: float, is_overdue: bool, patience: float = PATIENCE
) -> Verdict:
    """This rank has waited for `since` seconds. With less patience, the verdict is a sketch."""
    asker, moving = Asker(patience), set[int]()
    watch = min(max(since / 10, _SHORTEST_WATCH), _LONGEST_WATCH)
    for _ in range(_LOOKS):  # the ranks answer at different moments
        inquiry = _Inquiry(directory, asker, since, is_overdue)
        if patience < PATIENCE or not (moving := inquiry.moved(watch)):
            break
    return inquiry.conclude(moving)
