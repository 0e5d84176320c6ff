"""The comparison of ops on torch's own process groups, borrowed or not.

Only ops are entered in such a group's ledger. A rank may answer one with a call of torch's, or of
the borrowed communicator, so each entry also has the number of those that came before it. Once two
ranks differ in that, they are no longer compared. torch counts no transfer on a GPU, so ops that
send or receive there are left out.

The comparison begins once all ranks have run an op on the group. `ops.barrier` compares there, but
closing the group only reports what is already known.
"""

import hashlib
import weakref
from typing import Any

import torch

from .._handle._handle import Handle
from .._handle._history import LEFT, History
from .._watch._cards import BLANK
from .._watch._introductions import through_store
from .._watch._referee import Referee, compare_in_background
from ._backend._versions import ours_behind
from ._compat import groups

_by_group: weakref.WeakKeyDictionary[Any, dict[str, "GroupReferee"]] = weakref.WeakKeyDictionary()


class GroupReferee(Referee):
    """For the backend that a group has for one type of device. It holds the group weakly."""

    def __init__(self, group: Any, device_type: str, backend: Any) -> None:
        self._history = History(group.size(), group.rank())
        super().__init__(self._history.ledger, None)
        self._group, self._device_type = weakref.ref(group), device_type
        self.takes_transfers = device_type == "cpu"
        self.ledger.set_era(0)
        self.ledger.mute()
        self._backend: Any = backend
        self._calls_before = self._own_calls = 0  # as torch counts them
        self._has_met = False
        weakref.finalize(group, self._end).atexit = False

    def _end(self) -> None:
        """The backend must be freed with its group, and not later on a thread of ours."""
        self._backend = None
        self._history.set_state(LEFT)

    def take_on(self, handle: Handle) -> None:
        """For a handle that is borrowed from the group."""
        handle.referee, handle.history.ledger = self, self.ledger
        self.handles.add(handle)
        if self.verdict is not None:
            handle.mark_mismatched(self.error, self.verdict)

    def _count_calls(self) -> int:
        if (count := groups.count_calls(self._backend)) is None:
            self.ledger.note_gap()
        return count or 0

    def before_op(self, caller: str) -> None:
        self.require_agreement(caller)
        self._calls_before = self._count_calls()
        self.ledger.set_unseen(self._calls_before - self._own_calls)

    def note_op_through_torch(self) -> None:
        """Before the op is entered, since a captured one has not run."""
        if self._device_type == "cuda" and torch.cuda.is_current_stream_capturing():
            self.ledger.note_gap()
        self._own_calls += self._count_calls() - self._calls_before

    def raise_if_cause(self, caller: str) -> None:
        """For an op that torch has failed, perhaps because a peer has left over a difference."""
        self.inquire()
        self.require_agreement(caller)

    def after_op(self) -> None:
        if self._has_met or (group := self._group()) is None:
            return
        self._has_met, name = True, f"ops/{self._device_type}"
        if (store := group.get_group_store()) is not None:
            self.directory = through_store(store, name, self._history, group.size(), group.rank())
            compare_in_background(self)

    def is_active(self) -> bool:
        if (group := self._group()) is None or groups.was_destroyed(group):
            self._history.set_state(LEFT)
        return super().is_active()

    def is_ready(self) -> bool:
        """A store can still have the cards of a destroyed group of the same name. So the era is a
        hash of all cards, and a group that has ended keeps its last one.
        """
        if self.directory and self.is_active() and BLANK not in (cards := self.directory.cards()):
            digest = hashlib.sha256(b"".join(cards)).digest()
            self.ledger.set_era(int.from_bytes(digest[:8]) | 1)
        return self.ledger.era != 0


def referee_of(group: Any, device_type: str) -> GroupReferee | None:
    referees = _by_group.setdefault(group, {})
    if device_type not in referees and group.size() > 1:
        backend = groups.backend_on(group, torch.device(device_type))
        if backend is not None:
            referees.setdefault(device_type, GroupReferee(group, device_type, backend))
    return referees.get(device_type)


def all_of(group: Any) -> list[GroupReferee]:
    """Also those that have seen no op yet, since all ranks must count the same barriers."""
    device_types = (each for each in ("cpu", "cuda") if ours_behind(group, each) is None)
    return [referee for each in device_types if (referee := referee_of(group, each))]
