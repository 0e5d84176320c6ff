"""What a rank says about itself, and how to get that from the ranks of a communicator."""

import contextlib
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from .._handle._history import read_report
from .._handle._records import Report
from ._cards import BLANK, address_of, listed
from ._history_client import PATIENCE, Silence, ask_all
from ._history_server import HEAD, KEY_BYTES, question


class Statement:
    """One rank's report and remarks. Its whereabouts are empty unless they were asked for."""

    def __init__(self, data: bytes) -> None:
        self.rank: int
        self.size: int
        self.card: bytes
        self.rank, self.size, *lengths, self.card = HEAD.unpack_from(data)
        ends = list(itertools.accumulate(lengths, initial=HEAD.size))
        if ends[-1] != len(data) or not 0 <= self.rank < self.size:
            raise ValueError("not a statement")
        self.data, self._remarks, *self._whereabouts = (
            data[start:end] for start, end in itertools.pairwise(ends)
        )

    @staticmethod
    def read(data: bytes) -> "Statement | None":
        try:
            return Statement(data) if len(data) >= HEAD.size else None
        except ValueError:
            return None

    @cached_property
    def report(self) -> Report | None:
        """`data`, decoded."""
        return read_report(self.data, self.size)

    @cached_property
    def remarks(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._remarks or b"{}"))
        except (ValueError, TypeError, RecursionError):
            return {}

    @property
    def placed(self) -> list[bytes]:
        """The cards that it knows, by rank."""
        return listed(self._whereabouts[0])

    @property
    def unplaced(self) -> list[bytes]:
        """Cards among which those of the other ranks lie."""
        return listed(self._whereabouts[1])

    @property
    def elsewhere(self) -> list[bytes]:
        """Its process's cards in the other communicators where it may be waiting."""
        return listed(self._whereabouts[2])

    @property
    def meetings(self) -> str:
        """The calls, such as `init`, in which its process waits for ranks that we cannot know."""
        return self._whereabouts[3].decode(errors="replace")


def ask_cards(
    cards: Collection[bytes],
    own: bytes = b"",
    patience: float = PATIENCE,
    whereabouts: bool = False,
    until: Collection[int] = (),
) -> dict[bytes, Statement | Silence]:
    """Leaves out the cards that their process does not know. Ends once the ranks `until` spoke."""
    questions = {
        card: (address_of(card), question(card[-KEY_BYTES:], own, whereabouts)) for card in cards
    }
    outcomes: dict[bytes, Statement | Silence] = {}
    awaited = set(until)
    with contextlib.closing(ask_all(questions, patience)) as arriving:
        for card, outcome in arriving:
            if isinstance(outcome, Silence):
                outcomes[card] = outcome
            elif (statement := Statement.read(outcome)) is not None:
                outcomes[card] = statement
                awaited.discard(statement.rank)
                if until and not awaited:
                    break
    return outcomes


def ask_ranks(
    cards: Mapping[int, bytes], unplaced: Sequence[bytes], own: bytes, patience: float
) -> dict[int, Statement | Silence]:
    """Asks the ranks of `cards`. Those whose card is blank are sought among `unplaced`."""
    placed = {card: rank for rank, card in cards.items() if card != BLANK}
    sought = {rank for rank, card in cards.items() if card == BLANK}
    guesses = [card for card in unplaced if card != BLANK and card not in placed] if sought else []
    heard = ask_cards([*placed, *guesses], own, patience, until=cards.keys())
    outcomes = {rank: heard[card] for card, rank in placed.items() if card in heard}
    silences = []
    for outcome in filter(None, map(heard.get, guesses)):
        if isinstance(outcome, Silence):
            silences.append(outcome)
        else:
            outcomes[outcome.rank] = outcome
    sought -= outcomes.keys()
    if sought and len(sought) <= len(silences) and BLANK not in unplaced:  # so they are among those
        if Silence.UNREACHABLE in silences:
            silences = [Silence.UNREACHABLE]
        outcomes |= dict.fromkeys(
            sought, silences[0] if len(set(silences)) == 1 else Silence.UNEXPLAINED
        )
    return outcomes
