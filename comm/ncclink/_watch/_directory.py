"""Where a communicator's other ranks can be asked, and what this rank tells them.

Each rank brings a card to the meeting, and derives a child's cards from its parent's. After a split
it knows which cards may belong to the child, but not to which rank. It places them as it asks, and
as it is asked.

A process answers at a port on the network interface that NCCL uses, and only those that have a key.
The ranks get the keys at their meeting, and pass them on along a chain of waits.
"""

import collections
import contextlib
import json
import os
import threading
from collections.abc import Collection, Iterable, Iterator
from functools import partial

from .._handle._handle import Handle
from .._handle._history import ACTIVE, History
from ._cards import BLANK, NOWHERE, derive, listed
from ._history_client import PATIENCE, Silence
from ._history_server import KEY_BYTES, ServedHistory, set_meetings
from ._statements import Asker, Statement

_MOST_ENDED = 16
_AFTERMATH = 3.0  # after a stall, a rank needs a moment before it can be expected elsewhere
_FEW, _GLANCE = 2, 0.2  # so many ranks are sought nearby first, for so many seconds at a time
# Ended ones too, for a while: a rank that gave up first must not look dead to the others.
directories: list["Directory"] = []
_meetings: list[str] = []
_without_directory: dict[History, ServedHistory] = {}
os.register_at_fork(after_in_child=directories.clear)
os.register_at_fork(after_in_child=_meetings.clear)
os.register_at_fork(after_in_child=_without_directory.clear)


@contextlib.contextmanager
def waiting_in(caller: str) -> Iterator[None]:
    """Around a wait for other ranks that no history lists, so that it is not taken for lateness."""
    try:
        _meetings.append(caller)
        set_meetings(caller.encode())
        yield
    finally:
        with contextlib.suppress(ValueError):  # Ctrl-C came first
            _meetings.remove(caller)
        set_meetings("".join(_meetings[-1:]).encode())


def show_waits(handle: Handle) -> None:
    """Until it gets a directory, if ever: so that a wait in it is not taken for lateness either."""
    for history in list(_without_directory):
        if history.state != ACTIVE:
            _without_directory.pop(history, None)
    if handle.size > 1:
        card = NOWHERE + os.urandom(KEY_BYTES)
        _without_directory[handle.history] = ServedHistory(card * handle.size, handle.history)


class Directory:
    """`cards` has one for each rank. A blank one may be among `unplaced`, if that has any."""

    def __init__(
        self, history: History, rank: int, cards: list[bytes], unplaced: Iterable[bytes] = ()
    ) -> None:
        self.rank, self.size, self.card = rank, len(cards), cards[rank]
        self.served = ServedHistory(b"".join(cards), history)
        _without_directory.pop(history, None)
        # For a wait that has just failed. It runs no Python code, so Ctrl-C cannot come between.
        self.linger = partial(self.served.count_as_waiting, _AFTERMATH)
        self.set_unplaced(unplaced)
        # Every rank was at the meeting and has a card. All ranks come to the same answer.
        self.is_complete = False
        self.is_child = False
        self.children = collections.Counter[object]()  # a borrowed group's, over all its loans
        self.differences: tuple[str, ...] = ()  # harmless ones, which the meeting found
        self.remarks: dict[str, object] = {}
        self._publishing = threading.RLock()
        directories.append(self)
        ended = [each for each in directories if each.served.history.state != ACTIVE]
        for each in ended[:-_MOST_ENDED]:
            with contextlib.suppress(ValueError):  # another thread was first
                directories.remove(each)

    @staticmethod
    def from_meeting(
        handle: Handle, cards: bytes, differences: tuple[str, ...] = ()
    ) -> "Directory | None":
        """None if this rank could not listen. A single rank needs no card."""
        each = listed(cards)
        if each[handle.rank] == BLANK:
            if handle.size > 1:
                return None
            each = [BLANK[:-KEY_BYTES] + os.urandom(KEY_BYTES)]
        directory = Directory(handle.history, handle.rank, each)
        directory.is_complete, directory.differences = BLANK not in each, differences
        return directory

    def for_child(
        self, child: Handle, occasion: object, without: Collection[int] | None
    ) -> "Directory":
        """`without` lists our ranks that the child lacks, and is None if we cannot know."""
        ours = self.cards()
        known = set(ours)
        unplaced = [card for card in self.unplaced if card == BLANK or card not in known]
        if BLANK not in known:
            unplaced = []
        if without is None:
            after, before = ours[self.rank + 1 :], ours[: self.rank]
            others = [card for card in after + before if card != BLANK or not unplaced]
            # The nearest first, on both sides, since the child's neighbours tend to be those.
            nearest = [card for pair in zip(others, others[::-1], strict=True) for card in pair]
            cards, unplaced = [BLANK] * child.size, nearest[: len(others)] + unplaced
            cards[child.rank] = self.card
        else:
            lacking = set(without)
            cards = [card for rank, card in enumerate(ours) if rank not in lacking]
            newcomers = [BLANK] * (child.size - len(cards))  # who introduce themselves
            cards, unplaced = cards + newcomers, unplaced and unplaced + newcomers[:1]
        cards, unplaced = ([derive(card, occasion) for card in each] for each in (cards, unplaced))
        directory = Directory(child.history, child.rank, cards, unplaced)
        directory.is_complete = self.is_complete and (without is None or bool(without))
        directory.differences, directory.is_child = self.differences, True
        return directory

    def set_unplaced(self, cards: Iterable[bytes]) -> None:
        self.unplaced = list(cards)
        self.served.set_unplaced(b"".join(self.unplaced))

    def cards(self) -> list[bytes]:
        return [self.served.card(rank) for rank in range(self.size)]

    def publish(self, topic: str, value: object) -> None:
        """From now on this rank's statements have the remark. It must be short, and fit JSON."""
        with self._publishing:
            self.remarks[topic] = value
            self.served.set_remarks(json.dumps(self.remarks).encode())

    def statement(self) -> Statement:
        return Statement(self.served.statement())

    def heard(self) -> dict[int, Statement]:
        """The statement that each rank left with its latest question. It may have exited since."""
        notes = filter(None, map(Statement.read, self.served.notes()))
        return {note.rank: note for note in notes}

    def ask(
        self, ranks: Iterable[int] | None = None, patience: float = PATIENCE
    ) -> dict[int, Statement | Silence]:
        """Swaps statements with `ranks`, by default all. Leaves out those that cannot be asked."""
        return self.ask_with(Asker(patience), ranks)

    def ask_with(
        self, asker: Asker, ranks: Iterable[int] | None = None
    ) -> dict[int, Statement | Silence]:
        wanted = set(range(self.size) if ranks is None else ranks) - {self.rank}
        own = self.served.statement()
        self._seek_nearby({rank for rank in wanted if self.served.card(rank) == BLANK}, own)
        cards = {rank: self.served.card(rank) for rank in wanted}
        unplaced = []
        if BLANK in cards.values():
            known = set(self.cards()) - {BLANK}
            unplaced = [card for card in self.unplaced if card not in known]
        outcomes = asker.ask_ranks(cards, unplaced, own)
        self._place(outcomes.values())
        return {
            rank: each
            for rank, each in outcomes.items()
            if rank in wanted and (isinstance(each, Silence) or each.size == self.size)
        }

    def _seek_nearby(self, sought: set[int], own: bytes) -> None:
        """So that finding a neighbour seldom means asking all the parent's ranks."""
        start, count = 0, 2 * _FEW
        while 0 < len(sought) <= _FEW and start + 2 * count < len(self.unplaced):
            guesses = [card for card in self.unplaced[start : start + count] if card != BLANK]
            self._place(Asker(_GLANCE).ask_cards(guesses, own, until=sought).values())
            sought = {rank for rank in sought if self.served.card(rank) == BLANK}
            start, count = start + count, 2 * count

    def _place(self, outcomes: Iterable[Statement | Silence]) -> None:
        for each in outcomes:
            if isinstance(each, Statement) and each.size == self.size:
                self.served.place(each.rank, each.card)
