"""What ranks tell each other about their sources and destinations."""

from typing import Any, NamedTuple

from .._arrays._views import item_size
from .._transfer import _plain
from .._transfer._spec import Spec, read_spec
from ._boxes import Box


class Held(NamedTuple):
    """One rank's part of a tensor."""

    spec: Spec  # of the whole, as it travels unless a destination has `other_type`
    box: Box | None  # None if it has no elements
    is_buffer: bool  # replicas of those may differ, and DDP takes the first rank's
    tied_to: str | None  # in a destination, the first of the names that share its memory
    own_type: str | None = None  # in a source, if it is not the spec's
    other_type: str | None = None  # in a source, a second one that a destination may have


Holders = dict[int, Held]  # of one name, by rank


class Offer(NamedTuple):
    """All of a source, or the next batch of one that is read as it is sent."""

    tensors: dict[str, Held]
    data: dict[str, Any]  # extra state that is no array, encoded
    has_more: bool
    checks_replicas: bool = True


class Wish(NamedTuple):
    tensors: dict[str, Held] | None  # None for whatever comes, whole
    extra_states: list[str]  # which take whatever form they come in
    is_partial: bool = False  # whether it passes over the names that it does not have


def _read_tensors(sent: Any) -> dict[str, Held]:
    tensors, known = {}, dict[str, tuple[Spec, Box | None]]()
    for name, (sent_spec, sent_box, is_buffer, tied_to, own, other) in dict(sent).items():
        key = repr((sent_spec, sent_box))  # layers repeat
        if key not in known:
            spec = read_spec(sent_spec)
            box = None if sent_box is None else tuple((start, stop) for start, stop in sent_box)
            if spec is None or not (box is None or _fits(box, spec.shape)):
                raise ValueError("it describes a shard that cannot exist")
            known[key] = spec, box
        if type(name) is not str or (tied_to is not None and tied_to not in sent):
            raise ValueError("it has a name that makes no sense")
        if not ((own is None or item_size(own)) and (other is None or item_size(other))):
            raise ValueError("it has a type that does not exist")
        tensors[name] = Held(*known[key], bool(is_buffer), tied_to, own, other)
    return tensors


def _fits(box: Box, shape: tuple[int, ...]) -> bool:
    return all(
        type(start) is type(stop) is int and 0 <= start < stop <= length
        for (start, stop), length in zip(box, shape, strict=True)
    )


def read_offer(sent: Any) -> Offer:
    """May raise on a malformed message, so call it and `read_wish` through `Agreement.read`."""
    tensors, data, has_more, checks_replicas = sent
    for value in dict(data).values():
        _plain.decode(value)
    return Offer(_read_tensors(tensors), dict(data), bool(has_more), bool(checks_replicas))


def read_wish(sent: Any) -> Wish:
    tensors, extra_states, is_partial = sent
    wanted = None if tensors is None else _read_tensors(tensors)
    return Wish(wanted, list(map(str, extra_states)), bool(is_partial))
