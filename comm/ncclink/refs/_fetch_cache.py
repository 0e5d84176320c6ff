"""Caches the plan of the last fetch, for reuse while names, shapes and types are unchanged."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._arrays._views import View, layouts, usable_views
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
        self.views = usable_views(self.arrays, device)
        self.form = into is None, list(given), is_own, layouts(self.views)


class Repeatable(NamedTuple):
    """The cached plan. It keeps no array alive, since it only holds their indices in `Arrays`."""

    terms: object  # the same on all ranks, for one fetch
    arguments: object
    owned: list[Ref]
    form: object
    written: list[int]
    results: dict[Name, int]
    transfer: Transfer  # its slots are such indices too


def places_among(
    arrays: Arrays,
    sources: Mapping[Any, View],
    targets: Mapping[Any, View],
    results: Mapping[Name, Any],
) -> tuple[dict[Any, int], dict[Any, int], dict[Name, int]]:
    """Their indices in `arrays`. A new array has none, so its fetch raises KeyError here."""
    found = {id(x): place for place, x in enumerate(arrays.arrays)}
    return (
        {slot: found[id(view.array)] for slot, view in sources.items()},
        {slot: found[id(view.array)] for slot, view in targets.items()},
        {name: found[id(x)] for name, x in results.items()},
    )
