"""What may be sent, and what may be written, for both `refs` and `weights`."""

import functools
import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from .._arrays._kind import Unreadable
from .._arrays._views import View, note_overwritten, usable_view, usable_views
from .._base import _adapters
from .._base._arguments import show
from ._agreement import Problems
from ._memory import overlaps, place_of, why_unwritable

_LIBRARIES = ("torch", "cupy", "numpy")
_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial, type)
_BYTES = frozenset(("int8", "uint8"))  # which torch also reports for its types of fewer bits


def _is_users_class(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in _LIBRARIES


def refuse_own_state(x: object) -> None:
    """A quantised tensor keeps its scale in an attribute, and its bytes mean nothing without it."""
    if not _is_users_class(type(x)):
        return
    state: Any = object.__getstate__(x)  # its `__dict__`, or that and its slots
    is_bookkeeping = _adapters.hooks_for(x).is_bookkeeping
    for attributes in state if isinstance(state, tuple) else (state,):
        for name, value in (attributes or {}).items():
            if not (value is None or isinstance(value, _CODE) or is_bookkeeping(name)):
                raise Unreadable(
                    f"is a {type(x).__name__} with state of its own ({name}), which would not "
                    "travel with it; pass plain arrays for its values and for that state"
                )


def faithful_view(x: object, device: int) -> View:
    """As `usable_view`, and it also refuses an array that is more than its bytes and its type."""
    view = usable_view(x, device)
    if view.kind.library is not None:
        refuse_own_state(x)
        if view.dtype in _BYTES and not (name := view.kind.type_name(x)).endswith(view.dtype):
            raise Unreadable(f"has the type {name}, which cannot travel; view it as {view.dtype}")
    return view


def faithful_views(arrays: list[Any], classes: Iterable[type], device: int) -> list[View]:
    """`faithful_view` of each, and far quicker for thousands. `classes` are theirs."""
    views, is_unusual = usable_views(arrays, device), any(map(_is_users_class, classes))
    for view in views:
        if is_unusual or view.item_size == 1:
            faithful_view(view.array, device)
    return views


def named_view(label: str, x: object, device: int, problems: Problems) -> View | None:
    """None if it has added a problem. For what is no array at all, it raises TypeError."""
    try:
        return faithful_view(x, device)
    except Unreadable as problem:
        problems.add(f"{label} {problem}", is_type_error=True)
    except ValueError as error:  # from a lazy module's parameter
        problems.add(f"{label}: {error}")
    return None


def add_no_array(label: str, x: object, problems: Problems) -> None:
    problems.add(f"{label} must be an array, not {show(x)}", is_type_error=True)


def check_destinations(
    views: Mapping[Any, View],
    read: Mapping[str, View],
    problems: Problems,
    place: Callable[[Any, View], object] = lambda _name, view: place_of(view),
) -> dict[Any, Any]:
    """Returns the ties: for each name whose `place` has several, the first of them.

    `read` has the arrays that must not be overwritten, by the words for them in a message.
    """
    sharing: dict[object, list[Any]] = {}
    for name, view in views.items():
        if reason := why_unwritable(view):
            problems.add(f"into[{name!r}] {reason}")
        sharing.setdefault(place(name, view), []).append(name)
    written = {f"into[{names[0]!r}]": views[names[0]] for names in sharing.values()}
    for label, other in overlaps(written, read):
        problems.add(f"{label} shares memory with {other}, and would overwrite it")
    return {name: names[0] for names in sharing.values() if len(names) > 1 for name in names}


class Overwritten:
    """Arrays that a call is about to write, and the copies that torch keeps of them.

    Those can appear while the arrays stay as they are, so no plan spares a call this check. It
    raises ValueError if the model would go on with its old values.
    """

    def __init__(self, names: Collection[Any], views: list[View]) -> None:
        self._views = views
        self._drops: list[Callable[[], None]] = []
        if "torch" in sys.modules and any(view.kind.library == "torch" for view in views):
            self._drops = _adapters.hooks_of("torch").outdated_copies(names, views)

    def note(self) -> None:
        """Call it once they are written, or may be."""
        note_overwritten(self._views)
        for drop in self._drops:
            drop()
