"""What every kind of meeting does: each rank brings an entry, and rank 0 makes an outcome of them.

An entry is a rank's card, followed by its setup. Only rank 0 sees the setups, so they add nothing
to the outcome when they agree, and a few lines when they do not.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._base._arguments import ID_BYTES
from .._base._waiting import Deadline
from .._bindings import _nccl
from . import CARD_BYTES
from ._setups import LONGEST_SETUP, compare

LONGEST_ENTRY = CARD_BYTES + LONGEST_SETUP
_LONGEST_TEXT = 1 << 15


class Outcome(NamedTuple):
    uid: bytes
    cards: bytes  # every rank's, in order
    conflict: str  # why the ranks cannot work together, if so; the id is then blank
    differences: tuple[str, ...]  # between their setups, one on each line

    def packed(self) -> bytes:
        text = "\0".join((self.conflict, *self.differences)).encode()
        return self.uid + self.cards + text[:_LONGEST_TEXT]


Meeting = Callable[[Deadline, bytes], Outcome]  # takes this rank's entry


def conclude(entries: Sequence[bytes]) -> Outcome:
    cards = b"".join(entry[:CARD_BYTES].ljust(CARD_BYTES, b"\0") for entry in entries)
    conflict, differences = compare([entry[CARD_BYTES:] for entry in entries])
    # An id that is never used leaks a socket and a thread.
    return Outcome(bytes(ID_BYTES) if conflict else _nccl.unique_id(), cards, conflict, differences)


def longest_outcome(size: int) -> int:
    return ID_BYTES + CARD_BYTES * size + _LONGEST_TEXT


def read_outcome(data: bytes, size: int) -> Outcome | None:
    """Returns None if `data` is too short to be one."""
    end = ID_BYTES + CARD_BYTES * size
    if len(data) < end:
        return None
    conflict, *differences = data[end:].decode(errors="replace").split("\0")
    return Outcome(data[:ID_BYTES], data[ID_BYTES:end], conflict, tuple(differences))
