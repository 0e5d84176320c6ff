"""Follows who waits for whom, across communicators, to the ranks that wait for nobody.

A rank may also wait for one that has made its call, but has queued it behind a call on another
communicator. Histories do not say in which order those came, so that is only a suspicion, and
counts only where it leads to a cause.
"""

import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

from .._handle._history import ACTIVE
from .._handle._records import Recorded
from .._rendezvous._addresses import Address
from ._cards import BLANK, address_of
from ._directory import Directory, directories
from ._statements import Asker, Statement
from ._survey import Survey, Wait, identity, unfinished


class Member(NamedTuple):
    """One rank of one communicator."""

    survey: Survey
    rank: int


class Step(NamedTuple):
    survey: Survey
    wait: Wait

    @property
    def member(self) -> Member:
        return Member(self.survey, self.wait.rank)


class Trail:
    """`since` is for how many seconds this rank has waited. A wait given up before that is over."""

    def __init__(self, directory: Directory, asker: Asker, since: float) -> None:
        self._asker, self._since = asker, since
        outcomes = directory.ask_with(asker) | {directory.rank: directory.statement()}
        self.home = Survey(directory.size, outcomes, directory.heard())
        self.own = Member(self.home, directory.rank)
        self.detours: dict[Member, Step] = {}  # the members that wait in another communicator
        self._members: dict[bytes, Member | None] = {}
        self._hosts: dict[Survey, dict[Address, list[int]]] = {}
        self._queues: dict[object, tuple[set[Member], list[tuple[Member, Recorded]]]] = {}
        self._learn(self.home)

    def _learn(self, survey: Survey) -> None:
        self._hosts[survey] = collections.defaultdict(list)
        for rank, statement in survey.statements.items():
            self._members[statement.card] = Member(survey, rank)
            self._hosts[survey][address_of(statement.card)].append(rank)

    def _visit(self, card: bytes) -> Member | None:
        """Surveys the communicator of this card, which this process need not belong to."""
        if card not in self._members:
            self._members[card] = None
            first = self._asker.ask_cards([card], wants_cards=True).get(card)
            if isinstance(first, Statement) and len((cards := first.cards())[0]) == first.size:
                placed, unplaced = cards
                others = {rank: each for rank, each in enumerate(placed) if rank != first.rank}
                outcomes = self._asker.ask_ranks(others, unplaced) | {first.rank: first}
                known = {*placed, *unplaced} - {BLANK}
                ours = next((each for each in directories[:] if each.card in known), None)
                self._learn(Survey(first.size, outcomes, ours.heard() if ours else {}))
        return self._members[card]

    def _elsewhere(self, member: Member) -> list[Member]:
        """Its process in other communicators. One that is several ranks has a thread for each."""
        statement = member.survey.answered.get(member.rank)
        if statement is None or len(self._hosts[member.survey][address_of(statement.card)]) > 1:
            return []
        return list(filter(None, map(self._visit, statement.elsewhere(self._since))))

    def may_wait_unseen(self, member: Member) -> bool:
        """Whether it has work in another communicator whose histories need not match up."""
        return any(
            survey.has_gaps(rank) and unfinished(survey.reports[rank])
            for survey, rank in self._elsewhere(member)
        )

    def rank_at_home(self, member: Member) -> int | None:
        if member.survey is self.home:
            return member.rank
        statement = member.survey.statements.get(member.rank)
        ranks = self._hosts[self.home].get(address_of(statement.card), []) if statement else []
        return ranks[0] if len(ranks) == 1 else None

    def steps(self, member: Member, up_to: float = math.inf) -> list[Step]:
        """What certainly holds it up: in its own communicator, or failing that in others."""
        survey, rank = member
        if rank in survey.unheard or survey.has_failed(rank):
            return []
        if waits := survey.waits(rank, up_to):
            return [Step(survey, wait) for wait in waits]
        if survey.has_left(rank) and not survey.gave_up(rank) and member != self.own:
            return []
        steps = [
            Step(other.survey, wait)
            for other in self._elsewhere(member)
            for wait in other.survey.waits(other.rank)
        ]
        if steps:
            self.detours.setdefault(member, steps[0])
        return steps

    def _ends_after(self, steps: Iterable[Step]) -> set[Member]:
        ends, seen, followed, queue = set(), set[Member](), set(), list(steps)
        while queue:
            survey, wait = queue.pop()
            if (survey, wait.ranks) not in followed:
                followed.add((survey, wait.ranks))
                for member in {Member(survey, rank) for rank in wait.ranks} - seen:
                    seen.add(member)
                    queue += (further := self.steps(member))
                    if not further:
                        ends.add(member)
        return ends

    def ends(self) -> set[Member]:
        """Those that this rank waits for, directly or not, and that wait for nobody.

        It is empty if the waits go round in a circle, and has this rank if nothing holds that up.
        """
        steps = self.steps(self.own)
        ends = self._ends_after(steps) if steps else {self.own}
        suspects = set(filter(self._may_be_queued, ends))
        unchecked = list(suspects)
        while unchecked:
            member = unchecked.pop()
            if causes := self._behind_queues(member) - suspects:
                ends = ends - {member} | causes
                fresh = set(filter(self._may_be_queued, causes))
                suspects |= fresh
                unchecked += fresh
        return ends

    def _may_be_queued(self, member: Member) -> bool:
        survey, rank = member
        return rank in survey.answered and (survey.gave_up(rank) or not survey.has_left(rank))

    def _answered_calls(self, member: Member, up_to: float) -> list[tuple[Member, Recorded]]:
        return [
            (each, made)
            for each, limit in [(member, up_to), *((e, math.inf) for e in self._elsewhere(member))]
            for made in each.survey.answered_calls(each.rank, limit)
        ]

    def _behind_queues(self, member: Member) -> set[Member]:
        """What holds up the ranks that have made its unfinished calls too, but only in a queue."""
        causes, seen, queue = set[Member](), set(), self._answered_calls(member, math.inf)
        while queue:
            (survey, rank), made = queue.pop()
            if (call := (survey, identity(made, rank))) not in seen:
                seen.add(call)
                if call not in self._queues:
                    self._queues[call] = self._look_into_queues(survey, rank, made)
                causes |= self._queues[call][0]
                queue += self._queues[call][1]
        return causes - {self.own}

    def _look_into_queues(
        self, survey: Survey, rank: int, made: Recorded
    ) -> tuple[set[Member], list[tuple[Member, Recorded]]]:
        stopped, steps, further = set(), [], []
        for other, number in survey.queued_matches(made, rank):
            member = Member(survey, other)
            if ahead := self.steps(member, number):
                steps += ahead
            elif survey.reports[other].state == ACTIVE or member == self.own:
                further += self._answered_calls(member, number)
            elif survey.gave_up(other) and (calls := self._answered_calls(member, number - 1)):
                further += calls
            elif not self.steps(member):
                stopped.add(member)  # so its call will never run
        distinct = {(m.survey, identity(each, m.rank)): (m, each) for m, each in further}
        return stopped | self._ends_after(steps), list(distinct.values())

    def circle(self) -> list[Step]:
        """Once `ends` was empty: waits of which each is for the process of the next."""
        path, member = list[Step](), self.own
        while (step := self.steps(member)[0]) not in path:
            path.append(step)
            member = Member(step.survey, min(step.wait.ranks))
        return path[path.index(step) :]
