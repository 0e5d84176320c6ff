"""What a rank says about itself, and how to get that from the ranks of a communicator."""

import contextlib
import itertools
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from .._handle._history import read_report
from .._handle._records import Report
from .._rendezvous._addresses import Address
from ._cards import BLANK, NOWHERE, address_of, listed
from ._history_client import PATIENCE, Silence, ask_all
from ._history_server import HEAD, KEY_BYTES, WAIT, question


class Statement:
    """One rank's report and remarks, and where else its process waits."""

    calls: int  # how many its process has made, on any communicator
    rank: int
    size: int
    card: bytes

    def __init__(self, data: bytes) -> None:
        self.calls, self.rank, self.size, *lengths, self.card = HEAD.unpack_from(data)
        ends = list(itertools.accumulate(lengths, initial=HEAD.size))
        self.is_whole = ends[-1] == len(data) and 0 <= self.rank < self.size
        parts = (data[start:end] for start, end in itertools.pairwise(ends))
        self.excerpt = next(parts)  # of its ledger, and only in an answer
        self.data, self._remarks, self._waits, meeting, self._placed, self._unplaced = parts
        self._meeting = meeting.decode(errors="replace")  # a call such as `init`, or nothing

    @staticmethod
    def read(data: bytes) -> "Statement | None":
        statement = Statement(data) if len(data) >= HEAD.size else None
        return statement if statement and statement.is_whole else None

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

    def cards(self) -> tuple[list[bytes], list[bytes]]:
        """Those that it knows by rank, and the unplaced ones. Empty unless they were asked for."""
        return listed(self._placed), listed(self._unplaced)

    def elsewhere(self, seconds: float) -> list[bytes]:
        """Its process's cards where it may be waiting too, or gave up within so many seconds."""
        return [card for ago, card in self._other_waits() if ago <= seconds and address_of(card)[1]]

    @property
    def hidden_wait(self) -> str:
        """Where its process waits for ranks that nobody can ask, or nothing."""
        is_hidden = any(card.startswith(NOWHERE) for _, card in self._other_waits())
        return self._meeting or "another communicator" * is_hidden

    def _other_waits(self) -> Iterator[tuple[float, bytes]]:
        return WAIT.iter_unpack(self._waits[: len(self._waits) // WAIT.size * WAIT.size])


class Asker:
    """Remembers which processes were silent, so that it waits for each only once."""

    def __init__(self, patience: float = PATIENCE) -> None:
        self.patience = patience
        self._silent: dict[Address, Silence] = {}

    def ask_cards(
        self,
        cards: Collection[bytes],
        own: bytes = b"",
        until: Collection[int] = (),
        wants_cards: bool = False,
    ) -> dict[bytes, Statement | Silence]:
        """Leaves out a card that its process does not know. Ends once the ranks `until` spoke."""
        outcomes: dict[bytes, Statement | Silence] = {}
        questions, awaited = {}, set(until)
        for card in cards:
            if (address := address_of(card)) in self._silent:
                outcomes[card] = self._silent[address]
            else:
                questions[card] = address, question(card[-KEY_BYTES:], own, wants_cards)
        with contextlib.closing(ask_all(questions, self.patience)) as arriving:
            for card, outcome in arriving:
                if isinstance(outcome, Silence):
                    outcomes[card] = self._silent[questions[card][0]] = outcome
                elif (statement := Statement.read(outcome)) is not None:
                    outcomes[card] = statement
                    awaited.discard(statement.rank)
                    if until and not awaited:
                        break
        return outcomes

    def ask_ranks(
        self, cards: Mapping[int, bytes], unplaced: Sequence[bytes], own: bytes = b""
    ) -> dict[int, Statement | Silence]:
        """Asks the ranks of `cards`. Those whose card is blank are sought among `unplaced`."""
        placed = {card: rank for rank, card in cards.items() if card != BLANK}
        sought = {rank for rank, card in cards.items() if card == BLANK}
        guesses = [card for card in unplaced if sought and card != BLANK and card not in placed]
        heard = self.ask_cards([*placed, *guesses], own, until=cards.keys())
        outcomes = {rank: heard[card] for card, rank in placed.items() if card in heard}
        silences = []
        for outcome in filter(None, map(heard.get, guesses)):
            if isinstance(outcome, Silence):
                silences.append(outcome)
            else:
                outcomes[outcome.rank] = outcome
        sought -= outcomes.keys()
        if 0 < len(sought) <= len(silences) and BLANK not in unplaced:  # so they are among those
            kinds = {Silence.UNREACHABLE} & set(silences) or set(silences)
            outcomes |= dict.fromkeys(
                sought, Silence.UNEXPLAINED if len(kinds) > 1 else kinds.pop()
            )
        return outcomes
