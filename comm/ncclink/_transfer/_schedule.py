"""Which messages one rank sends and receives, and in what order.

All messages of all ranks have one order, and each rank makes its own in that order, one at a time.
So the first unfinished message always has both of its ends waiting for it, and nothing deadlocks,
although no rank knows more than its own. NCCL's groups could: it orders a group's calls itself.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

EVERYONE = -1  # as a receiver
_LARGEST_PACKED = 256 << 10  # above this, the two copies cost more than a call of its own
_MOST_PACKED = 64  # so that the receiver unpacks while the sender packs, and both in their caches
_LARGEST_ITEM = 16  # a piece of an array must hold whole elements
Index = tuple[int | slice, ...]


class Part(NamedTuple):
    """`size` bytes, from `start`, of `array[index]` in C order, once it is converted to `dtype`."""

    slot: Any  # names the array
    dtype: str
    size: int
    start: int = 0
    index: Index = ()  # type: ignore[assignment]
    offset: int | None = 0  # of `index` in a contiguous array, or None if it has gaps there


class Message(NamedTuple):
    sender: int
    receiver: int
    parts: list[Part]
    size: int
    is_packed: bool  # otherwise it is one large part


class Schedule:
    def __init__(self, bucket_bytes: int) -> None:
        half = bucket_bytes // 2
        self.half_bucket = max(half - half % _LARGEST_ITEM, _LARGEST_ITEM)
        # By sender and receiver. Both ends must list parts of the same sizes.
        self.routes = defaultdict[tuple[int, int], list[Part]](list)
        self.copies: list[tuple[Part, Part]] = []  # within this rank, after all else

    def messages(self, ranks: int) -> list[Message]:
        """All routes advance at one pace, and senders begin with different receivers."""
        placed = []
        for (sender, receiver), parts in self.routes.items():
            total, done = sum(part.size for part in parts), 0
            for message in self._cut(sender, receiver, parts):
                placed.append((done / total, (receiver - sender) % ranks, message))
                done += message.size
        placed.sort(key=lambda each: (each[0], each[1], each[2].sender, each[2].receiver))
        return [message for _, _, message in placed]

    def _cut(self, sender: int, receiver: int, parts: list[Part]) -> Iterator[Message]:
        largest = min(self.half_bucket, _LARGEST_PACKED)
        batch: list[Part] = []
        used = 0
        for part in parts:
            if part.size > largest:
                yield Message(sender, receiver, [part], part.size, False)
                continue
            if used + part.size > self.half_bucket or len(batch) == _MOST_PACKED:
                yield Message(sender, receiver, batch, used, True)
                batch, used = [], 0
            batch.append(part)
            used += part.size
        if batch:
            yield Message(sender, receiver, batch, used, True)
