"""Suspends a borrowed communicator through torch's own methods.

Those hold the GIL while NCCL waits for the other ranks, so neither a deadline nor Ctrl-C could end
the wait. The ranks therefore meet in the group's store first, where one can still give up.
"""

import weakref
from typing import Any

import torch

from .._base._errors import Error, UnsupportedError
from .._base._waiting import Deadline
from .._watch._directory import waiting_in
from ._compat import groups

_GO, _OFF = "go", "off"
_maybe_suspended: weakref.WeakSet[Any] = weakref.WeakSet()  # torch may have resumed them since


def require_resumed(caller: str, group: Any) -> None:
    """For ops that run through torch's calls, which would use the memory that NCCL has freed."""
    if group in _maybe_suspended:
        backend: Any = groups.backend_on(group, torch.device("cuda"))
        if backend.memory_stats()["suspended"]:
            raise Error(f"{caller}: the group is suspended; call ncclink.borrow(group).resume()")
        _maybe_suspended.discard(group)


class GroupPausing:
    def __init__(self, group: Any, backend: Any, store: Any) -> None:
        self._group, self._backend, self._store = weakref.ref(group), backend, store

    def switch(self, suspends: bool) -> None:
        if suspends and (group := self._group()) is not None:
            _maybe_suspended.add(group)
        self._backend.suspend() if suspends else self._backend.resume()

    def await_peers(self, deadline: Deadline) -> None:
        if not hasattr(self._backend, "suspend"):
            raise UnsupportedError(
                f"{deadline.caller}: torch {torch.__version__} cannot suspend its groups; upgrade "
                "torch, or use the backend 'ncclink'"
            )
        store, key = self._store, f"ncclink/{deadline.caller}/{self._backend.size()}"
        with waiting_in(deadline.caller):
            while True:  # a round that another rank has called off is followed by the next
                number = int(store.compare_set(key, "", "0"))
                try:
                    verdict = self._attend(f"{key}/{number}", deadline)
                finally:
                    store.compare_set(key, str(number), str(number + 1))
                if verdict == _GO:
                    return

    def _attend(self, name: str, deadline: Deadline) -> str:
        """The round's verdict is written once: by the last rank to come, or the first to leave."""
        store, verdict = self._store, f"{name}/verdict"
        try:
            if store.add(name, 1) == self._backend.size():
                store.compare_set(verdict, "", _GO)
            while not store.check([verdict]):
                deadline.pause(f"every rank to call {deadline.caller} on its borrowed communicator")
        except BaseException as error:
            is_too_late = store.compare_set(verdict, "", _OFF).decode() == _GO
            if not (is_too_late and isinstance(error, TimeoutError)):
                raise
        return str(store.get(verdict).decode())
