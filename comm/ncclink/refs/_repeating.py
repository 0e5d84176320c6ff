"""The plan of a fetch, in a form that serves again while its arrays keep their layout."""

import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._arrays._views import View, layouts
from .._transfer._checks import faithful_views
from .._transfer._moving import Transfer
from ._destinations import given_by_name
from ._ref import Ref
from ._sharing import Name


class Arrays:
    """The values that one rank owns, and its destinations, as they are now."""

    def __init__(self, owned: list[Ref], form: str, into: object, device: int) -> None:
        # Only a value in a module can have been replaced. Skipping the call for the others saves
        # time when there are thousands.
        self.arrays = [ref.local_value() if ref._source else ref._value for ref in owned]
        given = {} if into is None else given_by_name(form, into)
        is_own = len(given) == len(owned) and all(map(operator.is_, given.values(), self.arrays))
        self.arrays += [] if is_own else given.values()
        self.views = faithful_views(self.arrays, {*map(type, self.arrays)}, device)
        self.form = into is None, list(given), is_own, layouts(self.views)

    @functools.cached_property
    def _places(self) -> dict[int, int]:
        return {id(x): place for place, x in enumerate(self.arrays)}

    def place_of(self, array: object) -> int:
        """Its index in `arrays`. A new array has none, so its fetch raises KeyError here."""
        return self._places[id(array)]

    def places_of(self, views: Mapping[Any, View]) -> dict[Any, int]:
        return {key: self.place_of(view.array) for key, view in views.items()}


class Plan(NamedTuple):
    """In the place of each array, it has that array's index in `Arrays`."""

    arguments: object
    owned: list[Name]
    form: object
    written: dict[Name, int]
    results: dict[Name, int]
    transfer: Transfer  # its slots are such indices too
