"""One push, on the first rank: it checks the tensors that arrive, and sends them on in requests."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..._arrays._views import View
from ..._base._waiting import Deadline
from ..._bindings import _nccl
from ..._transfer._spec import Spec, facts_of
from .._descriptions import Held
from ._comparing import Comparison, Knowledge, Tie
from ._engine import Running
from ._layers import Layer, Layers
from ._servers import Servers
from ._translation import Translation

REQUEST_BYTES = 512 << 20  # a layer that is larger has a request to itself


class Options(NamedTuple):
    running: Running
    partial: bool
    version: str


class Delivery:
    def __init__(
        self,
        servers: Servers,
        knowledge: Knowledge,
        options: Options,
        translation: Translation | None,
        offer: Mapping[str, Held] | None,
        deadline: Deadline,
    ) -> None:
        """`offer` is None for a generator, whose tensors can be checked only as they come."""
        self._servers, self._knowledge, self._options = servers, knowledge, options
        self._translation, self._is_checked = translation, offer is not None
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._request, self._size = dict[str, View](), 0
        self._has_written = False
        specs = {name: held.spec for name, held in (offer or {}).items()}
        if translation is not None and offer is not None:
            specs = translation.outline(offer)
        self._check_types(specs)
        servers.survey(deadline)
        servers.require_awake(deadline)
        comparison = self._comparison = Comparison(servers, knowledge, options.partial, deadline)
        is_tied = comparison.is_tied
        if is_tied is None:
            is_tied = translation is not None and translation.form.is_tied
        self._tie = Tie(is_tied, comparison.has_head)
        if offer is not None:
            self._tie.expect(specs)
            self._shapes = {
                name: spec.shape for name, spec in specs.items() if self._tie.sends(name)
            }
            comparison.check_some(self._shapes)
            comparison.check_all_have_come(self._shapes)
        self._layers = Layers(comparison.needed if offer is None else self._shapes)

    def _check_types(self, specs: Mapping[str, Spec]) -> None:
        types = self._servers.engines[0].types
        for name, spec in specs.items():
            if spec.dtype not in types:
                raise TypeError(
                    f"push: the server cannot take {name!r} as {spec.dtype}; convert it, or leave "
                    "it out with rename"
                )
            if spec.library == "numpy" and not _nccl.is_host():
                raise TypeError(f"push: {name!r} is a NumPy array; pass a torch or CuPy one")

    def take(self, arrivals: list[tuple[str, Any]], deadline: Deadline) -> None:
        """Empties `arrivals`, so that no tensor lives longer than it must."""
        arrivals.reverse()
        while arrivals:
            if self._translation is None:
                self._add([arrivals.pop()], deadline)
            else:
                self._add(self._translation.add(*arrivals.pop()), deadline)

    def _add(self, tensors: Iterable[tuple[str, Any]], deadline: Deadline) -> None:
        for name, x in tensors:
            view = View(x)
            self._tie.see(name, view)
            for layer in self._layers.add(name, view) if self._tie.sends(name) else ():
                self._check(layer)
                self._queue(layer, deadline)
                if self._size >= REQUEST_BYTES:
                    self._send(None, deadline)

    def _check(self, layer: Layer) -> None:
        if not self._is_checked:
            shapes = {name: view.shape for name, view in layer.items()}
            self._check_types({name: Spec(*facts_of(view)) for name, view in layer.items()})
            self._comparison.check_some(shapes)
            self._shapes |= shapes

    def _queue(self, layer: Layer, deadline: Deadline) -> None:
        size = sum(view.size for view in layer.values())
        if self._request and self._size + size > REQUEST_BYTES:
            self._send(None, deadline)
        self._request |= layer
        self._size += size
        layer.clear()

    def _send(self, version: str | None, deadline: Deadline) -> None:
        request, self._request, self._size = self._request, {}, 0
        self._has_written = True
        self._servers.update(request, self._options.running, version, deadline)

    def finish(self, deadline: Deadline) -> None:
        if self._translation is not None:
            self._add(self._translation.rest(), deadline)
        last = self._layers.rest()
        for layer in last:
            self._check(layer)
        self._tie.check_settled()
        if not self._is_checked:
            self._comparison.check_all_have_come(self._shapes)
        for layer in last:
            self._queue(layer, deadline)
        self._send(self._options.version, deadline)
        self._knowledge.note_success(self._shapes, self._options.partial)

    def note_failure(self, error: BaseException) -> None:
        if self._has_written and self._servers.is_mixed:
            self._knowledge.note_failure(self._shapes, self._is_checked, error)
