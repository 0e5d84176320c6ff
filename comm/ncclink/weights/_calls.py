"""`send` and `receive`."""

import collections
import contextlib
from collections.abc import Generator
from typing import Any, overload

from .._base._waiting import Timeout
from .._communicator import Communicator
from ._source import Rename
from ._sync import Progress, Sync

Tensors = Generator[tuple[str, Any], None, None]


def send(
    comm: Communicator,
    source: object,
    *,
    dtype: object = None,
    rename: Rename | None = None,
    check_replicas: bool = True,
    timeout: Timeout = None,
    progress: Progress | None = None,
) -> None:
    """Sends this rank's part of a model to the ranks that call `receive`, and waits for them.

    `source` is a module, a mapping, or an iterable of `(name, array)`, which is read as it is sent.
    The senders may hold shards, replicas or different layers. Replicas must be equal, and
    `check_replicas=False` saves reading them all to find out. Only a module's buffers may differ,
    as they do under DDP, and those come from the first rank. If a generator communicates, as
    `full_tensor()` does, every sender must yield the same tensors. `rename` gives each name's new
    one, or None to leave that tensor out.

    `dtype` converts floating-point values, except where the receiver's `into` keeps the source's
    type. Types of 8 bits or fewer are kept, and without `into` so are those of a module's buffers
    and extra state. `dtype` can also be a function that gives a type for each new name, or None to
    keep its own. That can convert 8-bit values too, but no wider integers.

    `timeout` limits each wait, and is by default the communicator's. `progress` is called with the
    bytes that this rank has moved and their total, which is None while the source is being read.
    """
    sync = Sync(comm, "send", timeout, progress)
    sync.send_from(source, dtype, rename, check_replicas)
    collections.deque(sync.run(), 0)


@overload
def receive(
    comm: Communicator,
    into: None = None,
    *,
    timeout: Timeout = None,
    progress: Progress | None = None,
) -> Tensors: ...
@overload
def receive(
    comm: Communicator,
    into: object,
    *,
    partial: bool = False,
    timeout: Timeout = None,
    progress: Progress | None = None,
) -> Any: ...
def receive(
    comm: Communicator,
    into: object = None,
    *,
    partial: bool = False,
    timeout: Timeout = None,
    progress: Progress | None = None,
) -> Any:
    """Receives what the other ranks `send`. `timeout` and `progress` are as there.

    `into` is a module or a mapping, with plain tensors or DTensors, and is written in place. With
    `partial`, the source may have other names too, which do not travel to this rank.

    Without `into` you get an iterator of `(name, array)`, whose whole arrays are yours to keep.
    They are of the sender's library, and on your GPU unless the sender's are on its CPU. The loop
    cannot use `comm`, and leaving it early raises on the other ranks.

    After an update, autograd refuses a backward pass that saved the old values, and what autocast,
    `parametrize.cached()` and FSDP2 had cached is dropped.
    """
    sync = Sync(comm, "receive", timeout, progress)
    sync.receive_into(into, partial)
    if into is None:
        return _one_at_a_time(sync)
    collections.deque(sync.run(), 0)
    return None


def _one_at_a_time(sync: Sync) -> Tensors:
    with contextlib.closing(sync.run()) as steps:
        for arrivals in steps:
            arrivals.reverse()
            while arrivals:
                yield arrivals.pop()
