"""Meets in a key-value store.

A store can hold what an earlier call, or an earlier run, left under the same name. So rank 0
announces a fresh round, each rank answers it with a fresh token, and that token comes back once the
outcome is there. Nothing stale can carry either.

Whoever reaches a store can read it. So ranks that have a secret learn only rank 0's address there,
and meet over TCP.
"""

import contextlib
import itertools
import re
import secrets
from typing import Any

from .._base._arguments import show
from .._base._waiting import Deadline
from . import PROTOCOL, _tcp
from ._addresses import Address, reserve
from ._hello import DEFAULT_NAME, Hello
from ._outcome import LONGEST_ENTRY, Outcome, conclude, read_outcome
from ._secrets import VARIABLE

_TOKEN_BYTES = 16
_SECONDS_TO_READ_A_CONFLICT = 10
_MOST_NAMED = 20
_ELSEWHERE = f"a meeting with {VARIABLE}, at "


class StoreMeeting:
    def __init__(
        self, caller: str, store: Any, size: int, rank: int, name: str, secret: bytes = b""
    ) -> None:
        if not all(callable(getattr(store, method, None)) for method in ("set", "get")):
            raise TypeError(
                f"{caller}: store must have set and get methods, as a torch.distributed.Store "
                f"does, not be {show(store)}"
            )
        if not isinstance(name, str):
            raise TypeError(f"{caller}: name must be a str, not {show(name)}")
        self._store, self._size, self._rank, self._secret = store, size, rank, secret
        self._prefix, self._terms = f"ncclink/{name}/", f"size={size} (protocol version {PROTOCOL})"

    def __call__(self, deadline: Deadline, entry: bytes) -> Outcome:
        if self._secret and self._size > 1:
            return self._meet_elsewhere(deadline, entry)
        return self._lead(deadline, entry) if self._rank == 0 else self._follow(deadline, entry)

    def _write(self, key: str, value: bytes) -> None:
        self._store.set(self._prefix + key, value)

    def _read(self, key: str) -> bytes:
        """Returns b"" for a missing key: torch's get would wait for it, past our deadline."""
        key = self._prefix + key
        if hasattr(self._store, "check") and not self._store.check([key]):
            return b""
        try:
            return bytes(self._store.get(key) or b"")
        except KeyError:
            return b""

    def _announce(self, terms: str) -> bytes:
        this_round = secrets.token_bytes(_TOKEN_BYTES) + terms.encode()
        self._write("round", this_round)
        return this_round

    def _lead(self, deadline: Deadline, entry: bytes) -> Outcome:
        this_round, peers = self._announce(self._terms), range(1, self._size)
        self._await_answers(this_round, deadline)
        answers = [self._read(f"here/{peer}")[len(this_round) :] for peer in peers]
        tokens = {peer: each[:_TOKEN_BYTES] for peer, each in zip(peers, answers, strict=True)}
        outcome = conclude([entry, *(each[_TOKEN_BYTES:][:LONGEST_ENTRY] for each in answers)])
        self._write("outcome", outcome.packed())  # no later round can end before all have read it
        for peer, token in tokens.items():
            self._write(f"done/{peer}", token)
        if outcome.conflict:  # this rank is about to raise, and the store may end with it
            briefly = Deadline(deadline.caller, _SECONDS_TO_READ_A_CONFLICT)
            with contextlib.suppress(TimeoutError):
                for peer, token in tokens.items():
                    while self._read(f"done/{peer}") == token:
                        briefly.pause("the others")
        return outcome

    def _await_answers(self, this_round: bytes, deadline: Deadline) -> None:
        """Each turn reads only as far as the first rank that is missing, however many there are."""

        def is_missing(peer: int) -> bool:
            return not self._read(f"here/{peer}").startswith(this_round)

        first = 1
        while first := next(filter(is_missing, range(first, self._size)), 0):
            self._check_alone("round", this_round, b"", deadline)
            if deadline.remaining() <= 0:
                others = filter(is_missing, range(first + 1, self._size))
                missing = [first, *itertools.islice(others, _MOST_NAMED - 1)]
                deadline.check(f"ranks {missing} of {self._size} to reach the store")
            with contextlib.suppress(TimeoutError):  # the next turn says who is missing
                deadline.pause("")

    def _follow(self, deadline: Deadline, entry: bytes) -> Outcome:
        token, answered = secrets.token_bytes(_TOKEN_BYTES), b""
        place, done = f"here/{self._rank}", f"done/{self._rank}"
        while True:
            # In this order: rank 0 hands out one round's outcome before it announces the next.
            this_round = self._read("round")
            is_done = answered and self._read(done) == token
            if is_done and (outcome := read_outcome(self._read("outcome"), self._size)):
                if outcome.conflict:
                    self._write(done, b"-")
                return outcome
            terms = this_round[_TOKEN_BYTES:].decode(errors="replace")
            agrees = terms == self._terms
            if agrees and this_round != answered:
                self._write(done, b"-")  # so that a get without check does not wait for it
                self._write(place, this_round + token + entry)
                answered = this_round
            elif agrees:
                self._check_alone(place, this_round + token + entry, this_round, deadline)
            other = f" (rank 0 last announced {terms}, and this rank has {self._terms})"
            deadline.pause(
                f"all {self._size} ranks to reach the store" + other * bool(terms and not agrees)
            )

    def _meet_elsewhere(self, deadline: Deadline, entry: bytes) -> Outcome:
        hello = Hello(self._size, self._rank, DEFAULT_NAME, {})
        if self._rank:
            return _tcp.follow(lambda: self._locate(deadline), hello, self._secret, deadline, entry)
        master, reserved = reserve(None, deadline)
        try:
            self._announce(f"{_ELSEWHERE}{master[0]}:{master[1]}")
            return _tcp.meet_at_reserved(reserved, master, hello, self._secret, deadline, entry)
        finally:
            for each in reserved:
                each.close()
            self._announce("")  # the port may soon be another program's

    def _locate(self, deadline: Deadline) -> Address:
        while True:
            terms = self._read("round")[_TOKEN_BYTES:].decode(errors="replace")
            if match := re.fullmatch(rf"{_ELSEWHERE}([\da-f.:]+):(\d{{1,5}})", terms):
                return match[1], int(match[2])
            other = f" (it last announced a meeting without {VARIABLE}, which this rank has)"
            deadline.pause("rank 0 to reach the store" + other * bool(terms))

    def _check_alone(self, key: str, own: bytes, this_round: bytes, deadline: Deadline) -> None:
        if (found := self._read(key)) != own and found and found.startswith(this_round):
            raise ValueError(
                f"{deadline.caller}: two processes claim to be rank {self._rank} under one name in "
                "this store; give each its own rank, and each meeting its own name"
            )
