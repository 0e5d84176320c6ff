"""The owners' side of a fetch: what each value is now."""

from collections.abc import Mapping
from typing import Any

from .._arrays._views import View
from .._communicator import Communicator
from .._transfer import _plain
from .._transfer._agreement import Budget, Problems
from .._transfer._checks import named_view
from .._transfer._memory import place_of
from .._transfer._spec import Spec, facts_of, read_spec
from ._register import Entry
from ._sharing import Name


class Sources:
    """The values that this rank owns."""

    def __init__(
        self,
        comm: Communicator,
        identities: Mapping[Name, str],
        entries: Mapping[str, Entry],
        problems: Problems,
    ) -> None:
        self.objects: dict[str, Any] = {}
        self.views: dict[str, View] = {}
        self._changed: dict[str, object] = {}
        self._plain: dict[str, object] = {}
        self._same: dict[str, str] = {}
        self.places: dict[object, str] = {}
        self._budget = Budget()
        for name, identity in identities.items():
            entry = entries.get(identity)
            if entry is None or entry.owner != comm.rank or identity in self.objects:
                continue
            if (held := entry.own_ref()) is None:
                problems.add(f"refs[{name!r}] was released by its owner")
                continue
            value = self.objects[identity] = held.local_value()
            try:
                view = named_view(f"refs[{name!r}]", value, comm.device, problems)
            except TypeError:
                self._add_plain(name, identity, value, problems)
                continue
            if view is None:
                continue
            self.views[identity] = view
            if (facts := facts_of(view)) != entry.spec:
                self._changed[identity] = facts
            if (first := self.places.setdefault(place_of(view), identity)) != identity:
                self._same[identity] = first

    def _add_plain(self, name: Name, identity: str, value: object, problems: Problems) -> None:
        try:
            self._plain[identity] = self._budget.encode(value)
        except _plain.NotPlain as found:
            problems.add(
                f"refs[{name!r}] holds {found}; only an array, or plain data (numbers, strings, "
                "bytes, and lists and dicts of them) of Python's own types, can be fetched",
                is_type_error=True,
            )

    def news(self) -> object:
        """What the others cannot know from when the values were shared. Usually nothing."""
        parts = self._changed, self._plain, self._same
        return parts if any(parts) else None


class Values:
    """What every rank knows about each value, once the owners have spoken."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = entries
        self.specs: dict[str, Spec] = {i: e.spec for i, e in entries.items() if e.spec is not None}
        self.plain: dict[str, Any] = {}
        self.same: dict[str, str] = {}  # from an array to the one that is moved in its place

    def update(self, rank: int, news: Any) -> None:
        """May raise on a malformed message, so call it through `Agreement.read`."""
        changed, plain, same = map(dict, news)
        for identity in (*changed, *plain, *same, *same.values()):
            if self.entries[identity].owner != rank:
                raise ValueError("it describes another rank's value")
        for identity, sent in changed.items():
            if (spec := read_spec(sent)) is None:
                raise ValueError("it describes no array")
            self.specs[identity] = spec
        for identity, sent in plain.items():
            self.plain[identity] = _plain.decode(sent)
            self.specs.pop(identity, None)
        for identity, first in same.items():
            if first in same or self.specs[identity][:2] != self.specs[first][:2]:
                raise ValueError("it ties arrays that differ")
            self.same[identity] = first
