"""The receivers' side: the arrays that are written in place."""

from collections.abc import Mapping
from typing import Any

from .._arrays._views import View
from .._base import _adapters
from .._base._arguments import show
from .._transfer._agreement import Problems
from .._transfer._checks import Overwritten, check_destinations
from .._transfer._memory import place_of
from ._descriptions import Wish
from ._holdings import Holdings


class Destination:
    def __init__(self, into: Any, is_partial: bool, device: int, problems: Problems) -> None:
        self._module = _adapters.hooks_for(into).module_state(into)
        self._is_partial, self._extra_states = is_partial, list[str]()
        if self._module is not None:
            self._extra_states = list(filter(_adapters.is_extra_state, self._module.values))
            into = dict(self._module.values)
            for name in self._extra_states:
                del into[name]
        elif not isinstance(into, Mapping):
            raise TypeError(f"into must be a module, or a mapping of arrays, not {show(into)}")
        self._named, self.holdings = into, Holdings("into", device, problems)
        self.holdings.add(into)
        views = self.holdings.views
        self._overwritten = Overwritten(views, [*views.values()])
        if self._module is not None and not problems.lines:
            self.holdings.add(stand_ins := self._module.stand_ins())
            self._named |= stand_ins

    def form(self) -> object:
        """While this is equal, so is the wish."""
        return self.holdings.form(), self._extra_states, self._is_partial

    def _place_of(self, name: str, view: View) -> object:
        """An empty shard has no address, and must be tied as the other ranks' shards are."""
        place = place_of(view) if view.size else id(self._named[name])
        return place, self.holdings.shards.get(name)

    def wish(self, problems: Problems) -> Wish:
        views = self.holdings.views
        ties = check_destinations(views, {}, problems, self._place_of)
        describe = self.holdings.describe
        tensors = {name: describe(name, view.dtype, ties.get(name)) for name, view in views.items()}
        return Wish(tensors, self._extra_states, self._is_partial)

    def note_overwritten(self) -> None:
        self._overwritten.note()
        sharded = [self._named[name] for name in self.holdings.shards]
        if sharded and (kind := _adapters.hooks_of("torch").array_kind(sharded[0])):
            kind.note_overwritten(sharded)

    def finish(self, extra_states: Mapping[str, Any]) -> None:
        if self._module is not None:
            own = {name: x for name, x in extra_states.items() if name in self._module.values}
            self._module.load(own)
