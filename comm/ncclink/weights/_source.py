"""The senders' side: a source, read all at once or a batch at a time."""

import math
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping
from typing import Any

from .._arrays._views import View, item_size
from .._base import _adapters
from .._base._arguments import show
from .._transfer import _plain
from .._transfer._agreement import Budget, Problems
from ._descriptions import Offer
from ._holdings import Holdings, check_name
from ._planning import STEP_BYTES

Rename = Callable[[str], str | None]
_MOST_IN_A_BATCH = 4096


def _is_floating(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat")) and not dtype.endswith("_x2")  # which is packed


def _dtype_name(dtype: Any) -> str | None:
    """From torch's, NumPy's or CuPy's type, or its name."""
    if dtype is None:
        return None
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if not (item_size(name) and _is_floating(name)):
        raise TypeError(
            f"dtype must be a floating-point type, such as torch.bfloat16, not {str(dtype)[:80]}"
        )
    return name


def _pair(item: Any) -> tuple[str, Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TypeError(
            f"source must give pairs of a name and an array, not {show(item)}; pass the module "
            "itself, or its named_parameters()"
        )
    check_name(item[0], "source")
    return item[0], item[1]


class Source:
    def __init__(self, source: Any, dtype: object, rename: Rename | None) -> None:
        if rename is not None and not callable(rename):
            raise TypeError(f"rename must be a function of the name, not {show(rename)}")
        self._dtype, self._rename, self._names = _dtype_name(dtype), rename, set[str]()
        self._buffers: set[str] = set()
        self._whole: Mapping[str, Any] = {}
        self._stream: Iterator[Any] | None = None
        if (state := _adapters.hooks_for(source).module_state(source)) is not None:
            source, self._buffers = state.values, state.buffers
        if isinstance(source, Mapping) and rename is None:
            self._whole = source
        elif isinstance(source, Mapping | ItemsView | list | tuple):
            pairs = map(_pair, source.items() if isinstance(source, Mapping) else source)
            renamed = [(old, self._new_name(old), x) for old, x in pairs]
            self._whole = {name: x for _, name, x in renamed if name is not None}
            self._buffers = {name for old, name, _ in renamed if name and old in self._buffers}
        elif isinstance(source, Iterable) and not hasattr(source, "shape"):
            self._stream = iter(source)
        else:
            raise TypeError(
                "source must be a module, a mapping or an iterable of (name, array), not "
                f"{show(source)}"
            )
        self.is_stream = self._stream is not None

    def _new_name(self, old: str) -> str | None:
        name = old if self._rename is None else self._rename(old)
        if name is None:
            return None
        if not isinstance(name, str):
            raise TypeError(f"rename({old!r}) must return a str or None, not {show(name)}")
        if name in self._names:
            raise ValueError(f"source has two tensors that would both be called {name!r}")
        self._names.add(name)
        return name

    def read(self, device: int, problems: Problems) -> Holdings:
        """The next batch, which is empty once the source has ended."""
        holdings = Holdings("source", device, problems)
        holdings.add(self._whole)
        holdings.buffers, self._whole = self._buffers, {}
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
        return holdings

    def form(self, holdings: Holdings) -> object:
        """While this is equal, so is the offer."""
        return object() if holdings.data else (holdings.form(), self._dtype)

    def offer(self, holdings: Holdings, problems: Problems) -> Offer:
        budget, tensors, data = Budget(), {}, {}
        for name, view in holdings.views.items():
            dtype = self._dtype if self._dtype and _is_floating(view.dtype) else view.dtype
            tensors[name] = holdings.describe(name, dtype)
            budget.spend(len(name))
            if dtype != view.dtype and view.kind.library is None:
                problems.add(
                    f"source[{name!r}] is no torch, CuPy or NumPy array, so it keeps its type"
                )
            elif dtype != view.dtype:
                _adapters.hooks_of(str(view.kind.library)).dtype_named(dtype)  # which it may lack
        for name, value in holdings.data.items():
            try:
                data[name] = budget.encode(value)
            except _plain.NotPlain as found:
                problems.add(
                    f"the extra state {name!r} holds {found}; only an array or plain data can be "
                    "sent, so leave it out with rename",
                    is_type_error=True,
                )
        return Offer(tensors, data, self._stream is not None)


def _copy_of(view: View) -> View:
    copy = view.kind.empty(view.array, view.shape)
    view.kind.assign(copy, view.array)
    return View(copy)
