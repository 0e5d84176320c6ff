"""A history as Python sees it."""

from typing import NamedTuple


class PastCall(NamedTuple):
    """One entry of `Communicator.history`. `count` and `dtype` are as NCCL got them."""

    number: int
    name: str
    count: int  # type: ignore[assignment]
    dtype: str | None
    peer: int | None

    @property
    def root(self) -> int | None:
        """Another name for `peer`."""
        return self.peer


class Recorded(NamedTuple):
    call: PastCall
    turn: int
    size: int  # in bytes
    op: str | None


class Report(NamedTuple):
    """What a rank tells the others after a stall."""

    rank: int
    state: int
    has_gaps: bool
    collectives: int
    finished: int
    sent: dict[int, int]
    received: dict[int, int]
    calls: list[Recorded]
