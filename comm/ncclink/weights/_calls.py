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
    timeout: Timeout = None,
    progress: Progress | None = None,
) -> None:
    """Sends this rank's part of a model to the ranks that call `receive`, and waits for them.

    `source` is a module, a mapping, or an iterable of `(name, array)`, which is read as it is sent.
    The senders may hold shards, replicas or different layers. `dtype` converts floating-point
    values. `rename` gives each name's new one, or None to leave that tensor out.

    `timeout` limits each wait, and is by default the communicator's. `progress` is called with the
    bytes that this rank has moved and their total, which is None while the source is being read.
    """
    sync = Sync(comm, "send", timeout, progress)
    sync.send_from(source, dtype, rename)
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
    comm: Communicator, into: object, *, timeout: Timeout = None, progress: Progress | None = None
) -> Any: ...
def receive(
    comm: Communicator,
    into: object = None,
    *,
    timeout: Timeout = None,
    progress: Progress | None = None,
) -> Any:
    """Receives what the other ranks `send`. `timeout` and `progress` are as there.

    `into` is a module or a mapping, with plain tensors or DTensors, and is written in place.
    Without it you get an iterator of `(name, array)`, whose arrays are whole and are yours to keep.
    """
    sync = Sync(comm, "receive", timeout, progress)
    if into is None:
        sync.iterates = True
        return _one_at_a_time(sync)
    sync.receive_into(into)
    collections.deque(sync.run(), 0)
    return None


def _one_at_a_time(sync: Sync) -> Tensors:
    with contextlib.closing(sync.run()) as steps:
        for arrivals in steps:
            arrivals.reverse()
            while arrivals:
                yield arrivals.pop()
