"""`fetch`: the ranks agree on every name, shape and type, and then the data moves."""

import contextlib
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from typing import Any

from .._arrays._views import View
from .._base import _adapters
from .._base._arguments import integer
from .._base._errors import Error
from .._base._waiting import Timeout
from .._calls._channel import DEFAULT_BUCKET, Channel
from .._communicator import Communicator, open_handle
from .._transfer._agreement import Agreement, abridged
from .._transfer._checks import Overwritten
from .._transfer._moving import Transfer, Views
from .._transfer._packing import picked
from .._transfer._plans import PlanCache
from .._transfer._schedule import EVERYONE, Part, Schedule
from ._destinations import Destinations
from ._register import Entry, Register, register_of
from ._repeating import Arrays, Plan
from ._sharing import Name, Refs, by_name, in_form
from ._sources import Sources, Values

_AFTERMATH = (
    "the destination may be partly updated; abort the communicator, and fetch again on a new one"
)


class _Request:
    """One rank's arguments, checked."""

    def __init__(self, size: int, refs: object, to: Any, bucket_bytes: object) -> None:
        self.form, self.refs = by_name(refs)
        self.bucket_bytes = integer("fetch", "bucket_bytes", bucket_bytes, 1, 1 << 40)
        if to is None:
            to = range(size)
        elif not isinstance(to, Iterable) or isinstance(to, str):
            to = [to]
        self.receivers = sorted({integer("fetch", "to", rank, 0, size - 1) for rank in to})
        identities = [ref._id for ref in self.refs.values()]
        self.arguments = self.form, [*self.refs], identities, self.receivers, bucket_bytes

    def look_up(self, shared: Register, agreement: Agreement) -> None:
        self.identities = {name: ref._id for name, ref in self.refs.items()}
        self.entries: dict[str, Entry] = {}
        for name, identity in self.identities.items():
            if (entry := shared.entries.get(identity)) is not None:
                self.entries[identity] = entry
            else:
                problem = f"refs[{name!r}] was released, or never shared on this communicator"
                agreement.problems.add(problem)

    def terms(self) -> dict[str, Any]:
        """What must be the same on every rank. The order of a dict need not be."""
        names = sorted(f"{name!r} {identity}" for name, identity in self.identities.items())
        return {"to": self.receivers, "bucket_bytes": self.bucket_bytes, "refs": "\n".join(names)}


def _read_terms(sent: Any) -> dict[str, Any]:
    pairs = (line.rsplit(" ", 1) for line in str(sent["refs"]).split("\n") if line)
    return {"to": sent["to"], "bucket_bytes": sent["bucket_bytes"], "refs": dict(pairs)}


def _explain_disagreement(agreement: Agreement, request: _Request, size: int) -> Exception:
    heard = agreement.round(message=request.terms())
    first, *others = (agreement.read(r, _read_terms, heard.messages.get(r)) for r in range(size))
    lines = []
    for rank, other in enumerate(others, 1):
        for key in ("to", "bucket_bytes"):
            if other[key] != first[key]:
                lines.append(f"{key} is {first[key]} on rank 0, but {other[key]} on rank {rank}")
        for name in first["refs"] | other["refs"]:
            if name not in first["refs"] or name not in other["refs"]:
                has, lacks = (0, rank) if name in first["refs"] else (rank, 0)
                lines.append(f"refs has {name} on rank {has}, but not on rank {lacks}")
            elif first["refs"][name] != other["refs"][name]:
                lines.append(f"refs[{name}] is another reference on rank {rank} than on rank 0")
    agreement.round()  # a rank that failed meanwhile says so here
    return agreement.refusal(abridged(lines))


def _schedule(
    comm: Communicator,
    request: _Request,
    values: Values,
    views: Mapping[Any, View],
    copies: list[str],
) -> Schedule:
    """An array's slot is its identity, and that of a copy of one is its number."""
    schedule = Schedule(request.bucket_bytes)
    for identity in sorted(views):
        view, owner = views[identity], values.entries[identity].owner
        if not view.size or identity in values.same:
            continue
        others = [rank for rank in request.receivers if rank != owner]
        if others and len(others) == comm.size - 1:
            others = [EVERYONE]
        for rank in others:
            if rank in (comm.rank, EVERYONE) or owner == comm.rank:
                schedule.routes[owner, rank].append(Part(identity, view.dtype, view.size))
    for number, identity in enumerate(copies):
        if (view := views[identity]).size:
            part = Part(identity, view.dtype, view.size)
            schedule.copies.append((part, part._replace(slot=number)))
    return schedule


class _Fetch:
    def __init__(
        self, comm: Communicator, agreement: Agreement, channel: Channel, into: Any
    ) -> None:
        self._comm, self._agreement, self._channel, self._into = comm, agreement, channel, into
        self._shared, self._cache = register_of(agreement), PlanCache[Plan](agreement, "fetch")
        self.has_written = False

    def _read_arrays(self, request: _Request, owned: list[Name]) -> Arrays:
        into = self._into if self._comm.rank in request.receivers else None
        return Arrays(
            [*map(request.refs.__getitem__, owned)], request.form, into, self._comm.device
        )

    def _move(
        self,
        transfer: Transfer | None,
        sources: Views,
        targets: Views,
        names: Collection[Name],
        written: list[View],
    ) -> None:
        """`written` has the arrays of `into` with those `names`."""
        agreement, needs_pieces = self._agreement, False
        if transfer is not None:
            with agreement.problems.collected("fetch"):
                overwritten = Overwritten(names, written)
                needs_pieces = transfer.prepare(self._channel, sources, targets)
        heard = agreement.round("ready", flag=needs_pieces)
        agreement.is_awaited = False
        with agreement.in_step():
            if transfer is None or not heard.agreed:
                raise Error("fetch: the ranks are out of step")
            try:
                transfer.run(self._channel, sources, targets, heard.any_flag)
            finally:
                overwritten.note()
        self.has_written = bool(written)

    def repeat(self, request: _Request | None) -> dict[Name, Any] | None:
        """Returns the results, or None unless every rank is doing what it did last."""
        plan, fits = self._cache.latest, False
        if request is not None and plan is not None and plan.arguments == request.arguments:
            with contextlib.suppress(Exception):  # the full checks will name it
                arrays = self._read_arrays(request, plan.owned)
                fits = arrays.form == plan.form
        if self._cache.agree(fits, flag=self._shared.has_news()).any_flag:
            self._shared.exchange_news(self._agreement)
        if (plan := self._cache.latest) is None:
            return None
        views = arrays.views
        written = [views[place] for place in plan.written.values()]
        self._move(plan.transfer, views, views, plan.written, written)
        return picked(plan.results, arrays.arrays)

    def afresh(self, request: _Request) -> dict[Name, Any]:
        comm, agreement, into = self._comm, self._agreement, self._into
        terms = news = transfer = None
        with agreement.problems.collected("fetch"):
            request.look_up(self._shared, agreement)
            owned = Sources(comm, request.identities, request.entries, agreement.problems)
            terms, news = request.terms(), owned.news()
        heard = agreement.round(terms, news)
        if not heard.agreed:
            raise _explain_disagreement(agreement, request, comm.size)

        values = Values(request.entries)
        for rank, sent in heard.messages.items():
            agreement.read(rank, lambda sent: values.update(rank, sent), sent)  # noqa: B023
        chosen, sources = Destinations(comm, values, owned, agreement.problems), owned.views
        targets: dict[Any, View] = {}
        with agreement.problems.collected("fetch"):
            if comm.rank in request.receivers:
                chosen.choose(request.form, request.identities, into)
            copied = [identity for identity, _ in chosen.copies]
            schedule = _schedule(comm, request, values, sources | chosen.views, copied)
            sources = sources | {
                each: chosen.views[each] for each in copied if each in chosen.views
            }
            targets = chosen.views | dict(enumerate(view for _, view in chosen.copies))
            if not agreement.problems.lines:
                transfer = Transfer(schedule, comm.rank, comm.size)
        self._move(transfer, sources, targets, chosen.filled, [*chosen.filled.values()])

        chosen.set_extra_states(request.identities)
        if chosen.results and request.form != "one" and isinstance(into, MutableMapping | list):
            for name in list(into) if isinstance(into, Mapping) else range(len(into)):
                if request.identities[name] in values.plain:
                    into[name] = chosen.results[name]
        if transfer is not None and not chosen.extra_states and not values.plain:
            own = [name for name, each in request.identities.items() if each in owned.objects]
            with contextlib.suppress(KeyError, TypeError):
                arrays = self._read_arrays(request, own)
                slots = [arrays.places_of(each) for each in (sources, targets, chosen.filled)]
                results = {name: arrays.place_of(x) for name, x in chosen.results.items()}
                transfer.renumber(slots[0], slots[1])
                plan = Plan(request.arguments, own, arrays.form, slots[2], results, transfer)
                self._cache.keep(plan, heard.digest)
        return chosen.results


def fetch(
    comm: Communicator,
    refs: Refs,
    into: object = None,
    to: int | Iterable[int] | None = None,
    bucket_bytes: int = DEFAULT_BUCKET,
    *,
    timeout: Timeout = None,
) -> Any:
    """Returns the current values, in the form of `refs`, or None on a rank that `to` leaves out.

    Every rank of `comm` calls it, with the same `refs`, `to` and `bucket_bytes`. It waits for each
    array's current stream, and returns once this rank's part is complete. `timeout` limits each
    wait, and is by default the communicator's. `bucket_bytes` is the size of the buffer through
    which small and strided arrays pass.

    `into` is a module, or torch, CuPy or NumPy arrays in the form of `refs`, and is written in
    place. Without it you get new arrays of the owner's library, and the owner gets its own.

    Names, shapes and types must match exactly, and a module must still have each shared name and
    tie. Addresses and strides do not change. A module may be under `torch.compile`, DDP or a
    checkpoint wrapper. Its extra state moves too, and then its `load_state_dict` post-hooks run. A
    list of references fills its `parameters()` in order. Two destinations may share memory only if
    they are the same view of it, and their values are tied. Plain data needs no place in `into`.

    Use the `Communicator` object that you shared on. One call can mix several owners. Calls pair up
    in the order in which each rank makes them, so threads need an order of their own, or a
    communicator each.
    """
    agreement, request = Agreement(open_handle(comm, "fetch"), comm, "fetch", timeout), None
    agreement.aftermath = _AFTERMATH
    with agreement.turn() as channel, agreement.whole_call():
        with agreement.problems.collected("fetch"):
            request = _Request(comm.size, refs, to, bucket_bytes)
        call = _Fetch(comm, agreement, channel, into)
        results = call.repeat(request)
        assert request is not None  # or that would have raised
        if results is None:
            results = call.afresh(request)
    if call.has_written:
        _adapters.hooks_for(into).after_loading(into)
    return in_form(request.form, results) if comm.rank in request.receivers else None
