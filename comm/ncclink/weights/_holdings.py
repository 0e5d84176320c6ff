"""Reads a rank's arrays, and describes them."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from .._arrays._kind import Unreadable
from .._arrays._views import View, layouts
from .._base import _adapters
from .._base._arguments import show
from .._transfer._agreement import Problems
from .._transfer._checks import add_no_array, faithful_views, named_view, refuse_own_state
from .._transfer._spec import Spec
from ._boxes import Box, count, whole
from ._descriptions import Held


def check_name(name: object, argument: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a name in {argument} must be a str, not {show(name)}")


class Holdings:
    """The arrays of a source or a destination, as they are now."""

    def __init__(self, argument: str, device: int, problems: Problems) -> None:
        self._argument, self._device, self._problems = argument, device, problems
        self.views: dict[str, View] = {}
        self.shards: dict[str, tuple[tuple[int, ...], Box | None]] = {}  # shape and box
        self.data: dict[str, Any] = {}
        self.buffers: Collection[str] = ()

    def add(self, named: Mapping[str, Any]) -> None:
        values, device, problems = [*named.values()], self._device, self._problems
        classes = {*map(type, values)}
        examples = (next(x for x in values if type(x) is cls) for cls in classes)
        sharded = {type(x) for x in examples if _adapters.hooks_for(x).is_sharded(x)}
        if not sharded:
            with contextlib.suppress(Unreadable, TypeError, ValueError):  # which the loop names
                self.views.update(zip(named, faithful_views(values, classes, device), strict=True))
                return
        for name, x in named.items():
            label = f"{self._argument}[{name!r}]"
            try:
                if type(x) in sharded:
                    refuse_own_state(x)
                    x, shape, box = _adapters.hooks_of("torch").shard_of(x)
                    self.shards[name] = shape, box
                if view := named_view(label, x, device, problems):
                    self.views[name] = view
            except Unreadable as problem:
                problems.add(f"{label} {problem}", is_type_error=True)
            except TypeError:
                if self._argument == "source" and _adapters.is_extra_state(name):
                    self.data[name] = x
                else:
                    add_no_array(label, x, problems)

    def form(self) -> object:
        """While this is equal, so is the description. It holds no array, and is cheap."""
        return list(self.views), layouts(self.views.values()), self.shards, self.buffers

    def describe(self, name: str, dtype: str, tied_to: str | None = None) -> Held:
        check_name(name, self._argument)
        view = self.views[name]
        shape, box = self.shards.get(name) or (view.shape, whole(view.shape))
        spec = Spec(dtype, shape, view.kind.library, view.on_host)
        return Held(
            spec, box if box is not None and count(box) else None, name in self.buffers, tied_to
        )
