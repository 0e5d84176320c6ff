"""The receivers' side of a fetch: where each value goes."""

from collections.abc import Mapping
from typing import Any

from .._arrays._kind import Unreadable
from .._arrays._views import View
from .._base import _adapters
from .._base._arguments import show
from .._communicator import Communicator
from ._meeting import Problems
from ._sharing import Name
from ._sources import Sources, Values, place_of, usable_view
from ._spec import Spec


def _by_name(form: str, into: Any) -> Mapping[Any, Any]:
    """For a list of references, a module means its `parameters()`."""
    tensors: dict[str, Any] | None = _adapters.ask("module_tensors", into, form == "dict")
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
        self._places: dict[object, tuple[Name, str]] = {}

    def choose(self, form: str, identities: Mapping[Name, str], into: object) -> None:
        """Changes nothing that the caller can see."""
        values, own = self._values, self._sources.objects
        given = None if into is None else _by_name(form, into)
        for name in given or ():
            if name not in identities:
                self._problems.add(f"into has {name!r}, but refs does not")
        for name, identity in identities.items():
            spec, moved = values.specs.get(identity), values.same.get(identity, identity)
            if spec is None:
                self._choose_plain(name, identity, given)
            elif given is None:
                is_own = identity in own
                self.results[name] = own[identity] if is_own else self._allocate(name, moved, spec)
            elif name not in given:
                self._problems.add(f"refs has {name!r}, but into does not")
            else:
                array = self.results[name] = given[name]
                if identity not in own or own[identity] is not array:
                    self._fill(name, moved, spec, array)

    def _choose_plain(self, name: Name, identity: str, given: Mapping[Any, Any] | None) -> None:
        if identity not in self._values.plain:
            self._problems.add(f"the owner of refs[{name!r}] did not describe it")
        elif given is not None and hasattr(given.get(name), "shape"):
            self._problems.add(f"refs[{name!r}] is plain data, but into has an array for it")
        else:
            self.results[name] = self._sources.objects.get(identity, self._values.plain[identity])

    def _allocate(self, name: Name, moved: str, spec: Spec) -> Any:
        if moved not in self.views:
            if spec.library is None:
                raise ValueError(f"refs[{name!r}] is no torch, CuPy or NumPy array; pass into=")
            device = None if spec.on_host else self._comm.device
            try:
                array = _adapters.hooks_of(spec.library).allocate(spec.shape, spec.dtype, device)
            except ImportError as error:
                raise ValueError(
                    f"refs[{name!r}] is a {spec.library} array, which cannot be made here "
                    f"({error}); pass into="
                ) from error
            self.views[moved] = usable_view(array, self._comm)
        return self.views[moved].array

    def _fill(self, name: Name, moved: str, spec: Spec, array: object) -> None:
        add = self._problems.add
        try:
            view = usable_view(array, self._comm)
        except Unreadable as problem:
            return add(f"into[{name!r}] {problem}", is_type_error=True)
        except TypeError:
            return add(f"into[{name!r}] must be an array, not {show(array)}", is_type_error=True)
        if view.dtype != spec.dtype or view.shape != spec.shape:
            return add(f"{name!r} is {spec}, but into has {view.dtype} of shape {view.shape}")
        place = place_of(view)
        earlier = self._places.get(place)
        if earlier is not None:
            if earlier[1] != moved and view.size:
                add(f"into ties {name!r} to {earlier[0]!r}, but their values are not tied")
            return None
        self._places[place] = name, moved
        source = self._sources.places.get(place)
        if source is not None:
            if source != moved and view.size:
                add(f"into[{name!r}] is the value of another reference, which it would overwrite")
            return None
        if view.read_only:
            return add(f"into[{name!r}] is read-only")
        if not view.is_plain and _repeats_elements(view):
            return add(f"into[{name!r}] is an expanded view, whose elements share memory")
        if moved in self.views or moved in self._sources.views:
            self.copies.append((moved, view))
        else:
            self.views[moved] = view
        return None

    def note_overwritten(self) -> None:
        views = [*self.views.values(), *(copy for _, copy in self.copies)]
        for kind in {view.kind for view in views}:
            kind.note_overwritten([view.array for view in views if view.kind is kind])


def _repeats_elements(view: View) -> bool:
    pairs = zip(view.shape, view.kind.strides(view.array), strict=True)
    return any(length > 1 and stride == 0 for length, stride in pairs)
