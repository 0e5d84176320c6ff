"""The senders' side: a source, read all at once or a batch at a time."""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, ItemsView, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .._arrays._views import View
from .._base import _adapters
from .._base._arguments import show
from .._transfer import _plain
from .._transfer._agreement import Budget, Problems
from .._transfer._memory import overlaps
from ._conversions import Conversions
from ._descriptions import Offer
from ._holdings import Holdings, check_name
from ._planning import STEP_BYTES

Rename = Callable[[str], str | None]
_MOST_IN_A_BATCH = 4096
# These hold their values. Any other mapping may make each one when it is asked for.
_DICTS = (dict, OrderedDict)
_CONTAINERS = (*_DICTS, *(type(each().items()) for each in _DICTS), list, tuple)


class WithBuffers(NamedTuple):
    """A source that was made from a module. A generator may add to `buffers` as it goes."""

    source: object
    buffers: Collection[str]


def _pairs_in(source: Any) -> Iterator[Any]:
    if isinstance(source, Mapping):  # the `items` of a dict's subclass would skip `__getitem__`
        return ((name, source[name]) for name in source)
    pairs: Iterator[Any] = iter(source)
    return pairs


def _pair(item: Any) -> tuple[str, Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TypeError(
            f"source must give pairs of a name and an array, not {show(item)}; pass the module "
            "itself, or its named_parameters()"
        )
    check_name(item[0], "source")
    return item[0], item[1]


def _share_memory(named: Mapping[str, Any], device: int) -> bool:
    """It passes over what cannot be sent, since `rename` may yet leave that out."""
    holdings = Holdings("source", device, Problems())
    holdings.add(named)
    return any(overlaps(holdings.views, {}))


class Renaming:
    """Gives each tensor its new name, or None to leave it out."""

    def __init__(self, rename: Rename | None) -> None:
        if rename is not None and not callable(rename):
            raise TypeError(f"rename must be a function of the name, not {show(rename)}")
        self._rename, self._names = rename, set[str]()

    def __call__(self, old: str) -> str | None:
        name = old if self._rename is None else self._rename(old)
        if name is None:
            return None
        if not isinstance(name, str):
            raise TypeError(f"rename({old!r}) must return a str or None, not {show(name)}")
        if name in self._names:
            raise ValueError(f"source has two tensors that would both be called {name!r}")
        self._names.add(name)
        return name


class Source:
    def __init__(
        self, source: Any, dtype: object, rename: Rename | None, checks_replicas: bool
    ) -> None:
        self._conversions, self._checks_replicas = Conversions(dtype), checks_replicas
        self._renames, self._renaming = rename is not None, Renaming(rename)
        self._old_buffers: Collection[str] = ()
        self._buffers: set[str] = set()  # by their new names
        if isinstance(source, WithBuffers):
            source, self._old_buffers = source
        elif (state := _adapters.hooks_for(source).module_state(source)) is not None:
            source, self._old_buffers = state.values, state.buffers
        self._whole: Any = None
        self._stream: Iterator[Any] | None = None
        if isinstance(source, Mapping | ItemsView | list | tuple):
            self._whole = source
        elif isinstance(source, Iterable) and not hasattr(source, "shape"):
            self._stream = iter(source)
        else:
            raise TypeError(
                "source must be a module, a mapping or an iterable of (name, array), not "
                f"{show(source)}"
            )

    def _new_name(self, old: str) -> str | None:
        name = self._renaming(old)
        if name is not None and old in self._old_buffers:
            self._buffers.add(name)
        return name

    def read(self, device: int, problems: Problems) -> Holdings:
        """The next batch, which is empty once the source has ended."""
        holdings = Holdings("source", device, problems)
        if self._whole is not None:
            self._read_whole(holdings, device)
        self._read_stream(holdings, problems)
        holdings.buffers = self._buffers
        self._conversions.ask(holdings.views)
        return holdings

    def _read_whole(self, holdings: Holdings, device: int) -> None:
        source, self._whole = self._whole, None
        if type(source) in _DICTS and not self._renames:
            self._buffers = set(self._old_buffers)
            holdings.add(source)
            return
        pairs = [*map(_pair, _pairs_in(source))]
        if type(source) not in _CONTAINERS and _share_memory(dict(pairs), device):
            # It may have put each value where the last one was, so read it again as a stream.
            self._stream = _pairs_in(source)
            return
        renamed = ((self._new_name(old), x) for old, x in pairs)
        holdings.add({name: x for name, x in renamed if name is not None})

    def _read_stream(self, holdings: Holdings, problems: Problems) -> None:
        size = 0
        while self._stream is not None and not problems.lines:
            try:
                old, x = _pair(next(self._stream))
            except StopIteration:
                self._stream = None
                break
            if (name := self._new_name(old)) is not None:
                holdings.add({name: x})
                if view := holdings.views.get(name):
                    # By the whole tensor, so that ranks with its other shards end their batch too.
                    shape = holdings.shards[name][0] if name in holdings.shards else view.shape
                    size += math.prod(shape) * view.item_size
                    is_full = size > STEP_BYTES or len(holdings.views) >= _MOST_IN_A_BATCH
                    if is_full or view.kind.library is None:
                        break
                    holdings.views[name] = _copy_of(view)  # the source may reuse its memory
            x = view = None

    def form(self, holdings: Holdings) -> object:
        """While this is equal, so is the offer."""
        if holdings.data or self._stream is not None:
            return object()
        return holdings.form(), self._conversions.form(), self._checks_replicas

    def offer(self, holdings: Holdings, problems: Problems) -> Offer:
        budget, tensors, data = Budget(), {}, {}
        for name, view in holdings.views.items():
            held = holdings.describe(name, view.dtype)
            tensors[name] = self._conversions.apply(name, held, problems)
            budget.spend(len(name))
        for name, value in holdings.data.items():
            try:
                data[name] = budget.encode(value)
            except _plain.NotPlain as found:
                problems.add(
                    f"the extra state {name!r} holds {found}; only an array or plain data can be "
                    "sent, so leave it out with rename",
                    is_type_error=True,
                )
        return Offer(tensors, data, self._stream is not None, self._checks_replicas)


def _copy_of(view: View) -> View:
    copy = view.kind.empty(view.array, view.shape)
    view.kind.assign(copy, view.array)
    return View(copy)
