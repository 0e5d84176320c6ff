"""`fetch`: the ranks agree on every name, shape and type, and then the data moves."""

from collections.abc import Iterable, MutableMapping
from typing import Any

from .._base._arguments import integer
from .._base._errors import Error
from .._calls._channel import DEFAULT_BUCKET, Channel
from .._communicator import Communicator, open_handle
from ._destinations import Destinations
from ._meeting import Meeting, Problems, abridged
from ._sharing import Entry, Name, Refs, Shared, by_name, in_form, shared_on
from ._sources import Sources, Values
from ._transfer import Transfer

_AFTERMATH = (
    "the destination may be partly updated; abort the communicator, and fetch again on a new one"
)
_LARGEST_ITEM = 16  # a piece of an array must hold whole elements


class _Request:
    """One rank's arguments, checked."""

    def __init__(
        self, comm: Communicator, shared: Shared, refs: object, to: Any, bucket_bytes: object
    ) -> None:
        self.form, self.refs = by_name(refs)
        self.identities = {name: ref._id for name, ref in self.refs.items()}
        size = integer("fetch", "bucket_bytes", bucket_bytes, 1, 1 << 40)
        self.bucket_bytes = max(size - size % _LARGEST_ITEM, _LARGEST_ITEM)
        if to is None:
            to = range(comm.size)
        elif not isinstance(to, Iterable) or isinstance(to, str):
            to = [to]
        self.receivers = sorted({integer("fetch", "to", rank, 0, comm.size - 1) for rank in to})
        self.entries: dict[str, Entry] = {}
        self.unknown: list[Name] = []
        for name, identity in self.identities.items():
            if (entry := shared.entries.get(identity)) is None:
                self.unknown.append(name)
            else:
                self.entries[identity] = entry

    def terms(self) -> dict[str, Any]:
        """What must be the same on every rank. The order of a dict need not be."""
        names = sorted(f"{name!r} {identity}" for name, identity in self.identities.items())
        return {"to": self.receivers, "bucket_bytes": self.bucket_bytes, "refs": "\n".join(names)}


def _read_terms(sent: Any) -> dict[str, Any]:
    pairs = (line.rsplit(" ", 1) for line in str(sent["refs"]).split("\n") if line)
    return {"to": sent["to"], "bucket_bytes": sent["bucket_bytes"], "refs": dict(pairs)}


def _explain_disagreement(meeting: Meeting, request: _Request, size: int) -> Exception:
    heard = meeting.hold(Problems(), message=request.terms())
    first, *others = (meeting.read(r, _read_terms, heard.messages.get(r)) for r in range(size))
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
    return meeting.refusal(abridged(lines))


def fetch(
    comm: Communicator,
    refs: Refs,
    into: object = None,
    to: int | Iterable[int] | None = None,
    bucket_bytes: int = DEFAULT_BUCKET,
) -> Any:
    """Returns the current values, in the form of `refs`, or None on a rank that `to` leaves out.

    Every rank of `comm` calls it, with the same `refs`, `to` and `bucket_bytes`. It waits for each
    array's current stream, and returns once this rank's part is complete.

    `into` is a module, or torch, CuPy or NumPy arrays in the form of `refs`, and is written in
    place. Without it you get new arrays of the owner's library, and the owner gets its own.
    """
    handle, problems = open_handle(comm, "fetch"), Problems()
    shared = shared_on(comm, handle)
    channel = Channel(handle, "fetch", shared.host_memory)
    meeting = Meeting(channel, handle, "fetch", _AFTERMATH)
    with channel, meeting.whole_call(problems):
        terms = news = None
        with problems.collected("fetch"):
            request = _Request(comm, shared, refs, to, bucket_bytes)
            for name in request.unknown:
                problems.add(f"refs[{name!r}] was released, or never shared on this communicator")
            sources = Sources(comm, request.identities, request.entries, problems)
            terms, news = request.terms(), sources.news()
        heard = meeting.hold(problems, terms, news)
        if not heard.agreed:
            raise _explain_disagreement(meeting, request, comm.size)

        values = Values(request.entries)
        for rank, sent in heard.messages.items():
            meeting.read(rank, lambda sent: values.update(rank, sent), sent)  # noqa: B023
        receives, needs_pieces = comm.rank in request.receivers, False
        with problems.collected("fetch"):
            destinations = Destinations(comm, values, sources, problems)
            if receives:
                destinations.choose(request.form, request.identities, into)
            transfer = Transfer(channel, comm, request.receivers, request.bucket_bytes)
            needs_pieces = transfer.prepare(
                values, sources.views | destinations.views, destinations.copies
            )
        heard = meeting.hold(problems, "second round", flag=needs_pieces)

        with meeting.in_step():
            if not heard.agreed:
                raise Error("fetch: the ranks are out of step")
            try:
                transfer.run(heard.any_flag)
            finally:
                destinations.note_overwritten()
        shared.host_memory = channel.host_memory
    if not receives:
        return None
    results = destinations.results
    if values.plain and request.form != "one" and isinstance(into, MutableMapping | list):
        for name in list(into) if isinstance(into, MutableMapping) else range(len(into)):
            if request.identities[name] in values.plain:
                into[name] = results[name]
    return in_form(request.form, results)
