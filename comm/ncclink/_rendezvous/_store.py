"""Passes a unique id from rank 0 to the others through a key-value store.

A store can hold what an earlier call, or an earlier run, left under the same name. So rank 0
announces a fresh round, each rank answers it with a fresh token, and the id comes back beside that
token. Nothing stale can carry either.
"""

import secrets
from typing import Any

from .._base._arguments import show
from .._base._waiting import Deadline
from .._bindings import _nccl

_TOKEN_BYTES = 16


class StoreExchange:
    def __init__(self, caller: str, store: Any, size: int, rank: int, name: str) -> None:
        if not all(callable(getattr(store, method, None)) for method in ("set", "get")):
            raise TypeError(
                f"{caller}: store must have set and get methods, as a torch.distributed.Store "
                f"does, not be {show(store)}"
            )
        if not isinstance(name, str):
            raise TypeError(f"{caller}: name must be a str, not {show(name)}")
        self._store, self._size, self._rank = store, size, rank
        self._prefix = f"ncclink/{name}/"

    def __call__(self, deadline: Deadline) -> bytes:
        return self._lead(deadline) if self._rank == 0 else self._follow(deadline)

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

    def _lead(self, deadline: Deadline) -> bytes:
        this_round = secrets.token_bytes(_TOKEN_BYTES) + b"%d" % self._size
        self._write("round", this_round)
        peers = range(1, self._size)
        missing = list(peers)
        while missing := [p for p in missing if not self._read(f"here/{p}").startswith(this_round)]:
            deadline.pause(f"ranks {missing[:20]} of {self._size} to reach the store")
        uid = _nccl.unique_id()  # only now: an id that is never used leaks a socket and a thread
        for peer in peers:
            self._write(f"id/{peer}", self._read(f"here/{peer}")[-_TOKEN_BYTES:] + uid)
        return uid

    def _follow(self, deadline: Deadline) -> bytes:
        token = secrets.token_bytes(_TOKEN_BYTES)
        self._write(f"id/{self._rank}", b"-")  # so that a get without check does not wait for it
        answered = b""
        while True:
            # In this order: rank 0 hands out one round's id before it announces the next round.
            this_round = self._read("round")
            reply = self._read(f"id/{self._rank}")
            if reply.startswith(token):
                return reply[_TOKEN_BYTES:]
            size = this_round[_TOKEN_BYTES:].decode(errors="replace")
            agrees = size == str(self._size)
            if agrees and this_round != answered:
                self._write(f"here/{self._rank}", this_round + token)
                answered = this_round
            deadline.pause(
                f"all {self._size} ranks to reach the store"
                + ("" if agrees or not size else f" (rank 0 last announced size={size})")
            )
