"""Meets in a key-value store.

A store can hold what an earlier call, or an earlier run, left under the same name. So rank 0
announces a fresh round, each rank answers it with a fresh token, and the id comes back beside that
token. Nothing stale can carry either.
"""

import secrets
from typing import Any

from .._base._arguments import show
from .._base._waiting import Deadline
from .._bindings import _nccl
from . import PROTOCOL

_TOKEN_BYTES = 16


class StoreMeeting:
    def __init__(self, caller: str, store: Any, size: int, rank: int, name: str) -> None:
        if not all(callable(getattr(store, method, None)) for method in ("set", "get")):
            raise TypeError(
                f"{caller}: store must have set and get methods, as a torch.distributed.Store "
                f"does, not be {show(store)}"
            )
        if not isinstance(name, str):
            raise TypeError(f"{caller}: name must be a str, not {show(name)}")
        self._store, self._size, self._rank = store, size, rank
        self._prefix, self._terms = f"ncclink/{name}/", f"{size} (protocol version {PROTOCOL})"

    def __call__(self, deadline: Deadline, card: bytes) -> bytes:
        return self._lead(deadline, card) if self._rank == 0 else self._follow(deadline, card)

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

    def _lead(self, deadline: Deadline, card: bytes) -> bytes:
        this_round = secrets.token_bytes(_TOKEN_BYTES) + self._terms.encode()
        self._write("round", this_round)
        peers = range(1, self._size)
        missing = list(peers)
        while missing := [p for p in missing if not self._read(f"here/{p}").startswith(this_round)]:
            self._check_alone("round", this_round, b"", deadline)
            deadline.pause(f"ranks {missing[:20]} of {self._size} to reach the store")
        answers = [self._read(f"here/{peer}")[len(this_round) :] for peer in peers]
        uid = _nccl.unique_id()  # only now: an id that is never used leaks a socket and a thread
        cards = card + b"".join(answer[_TOKEN_BYTES:] for answer in answers)
        self._write("cards", cards)  # no later round can end before all have read these
        for peer, answer in zip(peers, answers, strict=True):
            self._write(f"id/{peer}", answer[:_TOKEN_BYTES] + uid)
        return uid + cards

    def _follow(self, deadline: Deadline, card: bytes) -> bytes:
        token, place = secrets.token_bytes(_TOKEN_BYTES), f"here/{self._rank}"
        self._write(f"id/{self._rank}", b"-")  # so that a get without check does not wait for it
        answered = b""
        while True:
            # In this order: rank 0 hands out one round's id before it announces the next round.
            this_round = self._read("round")
            reply = self._read(f"id/{self._rank}")
            if reply.startswith(token):
                return reply[_TOKEN_BYTES:] + self._read("cards")
            terms = this_round[_TOKEN_BYTES:].decode(errors="replace")
            agrees = terms == self._terms
            if agrees and this_round != answered:
                self._write(place, this_round + token + card)
                answered = this_round
            elif agrees:
                self._check_alone(place, this_round + token + card, this_round, deadline)
            other = f" (rank 0 last announced size={terms}, and this rank has size={self._terms})"
            deadline.pause(
                f"all {self._size} ranks to reach the store" + other * bool(terms and not agrees)
            )

    def _check_alone(self, key: str, own: bytes, this_round: bytes, deadline: Deadline) -> None:
        if (found := self._read(key)) != own and found and found.startswith(this_round):
            raise ValueError(
                f"{deadline.caller}: two processes claim to be rank {self._rank} under one name in "
                "this store; give each its own rank, and each meeting its own name"
            )
