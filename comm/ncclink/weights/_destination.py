"""The receivers' side: the arrays that are written in place."""

from collections.abc import Mapping
from typing import Any

from .._arrays._views import note_overwritten
from .._base import _adapters
from .._base._arguments import show
from .._transfer._agreement import Problems
from .._transfer._memory import outdated_copies, overlaps, place_of, why_unwritable
from ._descriptions import Wish
from ._holdings import Holdings


class Destination:
    def __init__(self, into: Any, device: int, problems: Problems) -> None:
        self._module = _adapters.hooks_for(into).module_state(into)
        self._extra_states: list[str] = []
        if self._module is not None:
            self._extra_states = list(filter(_adapters.is_extra_state, self._module.values))
            into = dict(self._module.values)
            for name in self._extra_states:
                del into[name]
        elif not isinstance(into, Mapping):
            raise TypeError(f"into must be a module, or a mapping of arrays, not {show(into)}")
        self._named, self.holdings = into, Holdings("into", device, problems)
        self.holdings.add(into)
        self._copies = outdated_copies(self.holdings.views.values())

    def form(self) -> object:
        """While this is equal, so is the wish."""
        return self.holdings.form(), self._extra_states

    def wish(self, problems: Problems) -> Wish:
        views, sharing = self.holdings.views, dict[object, list[str]]()
        for name, view in views.items():
            if reason := why_unwritable(view):
                problems.add(f"into[{name!r}] {reason}")
            place = place_of(view) if view.size else id(self._named[name])
            sharing.setdefault((place, self.holdings.shards.get(name)), []).append(name)
        for name, other in overlaps({names[0]: views[names[0]] for names in sharing.values()}, {}):
            problems.add(
                f"into[{name!r}] shares memory with into[{other!r}], and would overwrite it"
            )
        ties = {name: names[0] for names in sharing.values() if len(names) > 1 for name in names}
        describe = self.holdings.describe
        tensors = {name: describe(name, view.dtype, ties.get(name)) for name, view in views.items()}
        return Wish(tensors, self._extra_states)

    def note_overwritten(self) -> None:
        note_overwritten(self.holdings.views.values())
        for drop in self._copies:
            drop()
        sharded = [self._named[name] for name in self.holdings.shards]
        if sharded and (kind := _adapters.hooks_of("torch").array_kind(sharded[0])):
            kind.note_overwritten(sharded)

    def finish(self, extra_states: Mapping[str, Any]) -> None:
        if self._module is not None:
            self._module.load(extra_states)
