"""The receivers' side of a fetch: where each value goes."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

from .._arrays._kind import Unreadable
from .._arrays._views import View
from .._base import _adapters
from .._base._arguments import show
from .._communicator import Communicator
from .._transfer._agreement import Problems
from .._transfer._checks import add_no_array, check_destinations, named_view
from .._transfer._memory import new_view, place_of
from .._transfer._spec import Spec
from ._sharing import Name
from ._sources import Sources, Values


def given_by_name(form: str, into: Any) -> Mapping[Any, Any]:
    """For a list of references, a module means its `parameters()`."""
    tensors = _adapters.hooks_for(into).module_tensors(into, form == "dict")
    if tensors is not None and form != "one":
        if form == "dict":
            return tensors
        return dict(enumerate({id(tensor): tensor for tensor in tensors.values()}.values()))
    if form == "one":
        return {0: into}
    if form == "dict" and isinstance(into, Mapping):
        return into
    if form == "list" and isinstance(into, list | tuple):
        return dict(enumerate(into))
    raise TypeError(f"refs is a {form}, so into must be a {form} or a module, not {show(into)}")


class Destinations:
    def __init__(
        self, comm: Communicator, values: Values, sources: Sources, problems: Problems
    ) -> None:
        self._comm, self._values, self._sources, self._problems = comm, values, sources, problems
        self.views: dict[str, View] = {}  # where each array that is moved arrives
        self.copies: list[tuple[str, View]] = []  # filled from there, or from the owner's value
        self.results: dict[Name, Any] = {}
        self.extra_states: dict[Name, Any] = {}  # the modules that take them
        self.filled: dict[Name, View] = {}  # the arrays of `into` that are written

    def choose(self, form: str, identities: Mapping[Name, str], into: object) -> None:
        """Changes nothing that the caller can see."""
        values, own = self._values, self._sources.objects
        given = None if into is None else given_by_name(form, into)
        if given is not None and form == "dict":
            given = self._match_module(into, given, identities)
        for name in given or ():
            if name not in identities:
                self._problems.add(f"into has {name!r}, but refs does not")
        for name, identity in identities.items():
            spec, moved = values.specs.get(identity), values.same.get(identity, identity)
            if spec is None:
                self._choose_plain(name, identity, given)
            elif given is None or (name not in given and _adapters.is_extra_state(name)):
                is_own = identity in own
                self.results[name] = own[identity] if is_own else self._allocate(name, moved, spec)
            elif name not in given:
                self._problems.add(f"refs has {name!r}, but into does not")
            else:
                array = self.results[name] = given[name]
                if identity not in own or own[identity] is not array:
                    self._admit(name, moved, spec, array)
        self._fill(identities)

    def _match_module(
        self, into: object, given: Mapping[Any, Any], identities: Mapping[Name, str]
    ) -> Mapping[Any, Any]:
        """A module's tensors under the owner's names, which may name other wrappers."""
        extra: dict[Any, Any] | None = _adapters.hooks_for(into).extra_states(into)
        if extra is None:
            return given
        if not identities.keys() >= given.keys():
            entries = self._values.entries
            theirs = {entries[i].bare_names.get(str(n), n): n for n, i in identities.items()}
            bare = _adapters.hooks_of("torch").bare_names(into, [*given, *extra])
            key = {name: theirs.get(each, name) for name, each in bare.items()}
            for name, count in Counter(key.values()).items():
                if count > 1:
                    self._problems.add(f"into has two tensors that refs would call {name!r}")
            given, extra = ({key[n]: x for n, x in each.items()} for each in (given, extra))
        self.extra_states = {name: part for name, part in extra.items() if name in identities}
        for name, part in extra.items():
            if name not in identities and part.get_extra_state() is not None:
                self._problems.add(f"into has the extra state {name!r}, but refs does not")
        for name in identities:
            if _adapters.is_extra_state(name) and name not in extra and name not in given:
                self._problems.add(f"refs has the extra state {name!r}, but into does not")
        return given

    def _choose_plain(self, name: Name, identity: str, given: Mapping[Any, Any] | None) -> None:
        if identity not in self._values.plain:
            self._problems.add(f"the owner of refs[{name!r}] did not describe it")
        elif given is not None and hasattr(given.get(name), "shape"):
            self._problems.add(f"refs[{name!r}] is plain data, but into has an array for it")
        else:
            self.results[name] = self._sources.objects.get(identity, self._values.plain[identity])

    def _allocate(self, name: Name, moved: str, spec: Spec) -> Any:
        if moved not in self.views:
            try:
                self.views[moved] = new_view(spec, self._comm.device)
            except Unreadable as problem:
                raise ValueError(f"refs[{name!r}] {problem}") from problem.__cause__
        return self.views[moved].array

    def _admit(self, name: Name, moved: str, spec: Spec, array: object) -> None:
        add, label = self._problems.add, f"into[{name!r}]"
        try:
            view = named_view(label, array, self._comm.device, self._problems)
        except TypeError:
            return add_no_array(label, array, self._problems)
        if view is None:
            return None
        if view.dtype != spec.dtype or view.shape != spec.shape:
            return add(f"{name!r} is {spec}, but into has {view.dtype} of shape {view.shape}")
        if (source := self._sources.places.get(place_of(view))) is None:
            self.filled[name] = view
        elif source != moved and view.size:
            add(f"{label} is the value of another reference, which it would overwrite")
        return None

    def _fill(self, identities: Mapping[Name, str]) -> None:
        own, same = self._sources.views, self._values.same
        read = {f"the value of refs[{n!r}]": own[i] for n, i in identities.items() if i in own}
        ties = check_destinations(self.filled, read, self._problems)
        moved = {name: same.get(identities[name], identities[name]) for name in self.filled}
        for name, view in self.filled.items():
            if (first := ties.get(name, name)) != name:
                if moved[first] != moved[name] and view.size:
                    self._problems.add(
                        f"into ties {name!r} to {first!r}, but their values are not tied"
                    )
            elif moved[name] in self.views or moved[name] in own:
                self.copies.append((moved[name], view))
            else:
                self.views[moved[name]] = view

    def set_extra_states(self, identities: Mapping[Name, str]) -> None:
        for name, part in self.extra_states.items():
            held = self._values.entries[identities[name]].own_ref()
            if held is None:
                part.set_extra_state(self.results[name])
            elif held._source is None or held._source.holder() is not part:
                part.set_extra_state(copy.deepcopy(self.results[name]))
