"""Each communicator's record of what was shared on it, and of which ranks still refer to it.

The owner keeps a value alive for the other ranks. A rank that has dropped its last reference says
so in its next `share` or `fetch`, which all ranks make together, so nothing runs in the background.
"""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._transfer._agreement import Agreement
from .._transfer._spec import Spec
from ._ref import Ref, announced, remote_ref


class Entry(NamedTuple):
    owner: int
    spec: Spec | None  # as it was when shared
    bare_names: dict[str, str]  # from `of_module`, for its names that name a wrapper
    in_use: "weakref.ref[Any] | None" = None  # the owner's `Ref`, and elsewhere its `Hold`

    def own_ref(self) -> Ref | None:
        found = self.in_use and self.in_use()
        return found if isinstance(found, Ref) else None


class Register:
    """It lives until the communicator closes."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self._lent: dict[str, tuple[Ref, int]] = {}  # with a bit for each rank that may hold it
        self._dropped: list[str] = []  # any thread's garbage collection appends to it

    def add(self, identity: str, entry: Entry, rank: int, size: int) -> Ref:
        """For a reference that every rank has just been given."""
        own, dropped = announced(identity) if entry.owner == rank else None, self._dropped
        ref = own or remote_ref(identity, entry.owner, entry.spec)
        ref._owner = entry.owner
        in_use = weakref.ref(own or ref._hold, lambda _: dropped.append(identity))
        self.entries[identity] = entry._replace(in_use=in_use)
        if own is not None and size > 1:
            self._lent[identity] = own, (1 << size) - 1 - (1 << rank)
        return ref

    def release(self, identities: Iterable[str]) -> None:
        for identity in identities:
            self._lent.pop(identity, None)
            if self.entries.pop(identity, None) is not None:
                self._dropped.append(identity)

    def has_news(self) -> bool:
        return bool(self._dropped)

    def exchange_news(self, agreement: Agreement, is_last: bool = False) -> None:
        """A round, which every rank makes if any `has_news`."""
        dropped, gone = self._dropped[:], []
        for identity in dropped:
            entry = self.entries.get(identity)
            if entry is None or not (entry.in_use and entry.in_use()):  # or it was shared again
                self.entries.pop(identity, None)
                gone.append(identity)
        heard = agreement.round(message=gone or None, is_last=is_last)
        del self._dropped[: len(dropped)]
        for rank, sent in heard.messages.items():
            for identity in agreement.read(rank, lambda sent: [*map(str, sent)], sent):
                if identity in self._lent:
                    self._note_dropped(identity, rank)

    def _note_dropped(self, identity: str, rank: int) -> None:
        ref, holders = self._lent[identity]
        if holders := holders & ~(1 << rank):
            self._lent[identity] = ref, holders
        else:  # no fetch can name it now, unless the owner shares it again
            del self._lent[identity]
            self.entries.pop(identity, None)


def register_of(agreement: Agreement) -> Register:
    register: Register = agreement.kept.refs or Register()
    agreement.kept.refs = register
    return register
