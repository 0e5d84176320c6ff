"""`send` and `receive`."""

import collections
import contextlib
from collections.abc import Generator
from typing import Any, overload

from .._base._waiting import Timeout
from .._communicator import Communicator
from ._source import Rename
from ._sync import Exchange, Progress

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
    exchange = Exchange(comm, "send", timeout, progress)
    exchange.send_from(source, dtype, rename)
    collections.deque(exchange.run(), 0)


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
    exchange = Exchange(comm, "receive", timeout, progress)
    if into is None:
        exchange.iterates = True
        return _one_at_a_time(exchange)
    exchange.receive_into(into)
    collections.deque(exchange.run(), 0)
    return None


def _one_at_a_time(exchange: Exchange) -> Tensors:
    with contextlib.closing(exchange.run()) as steps:
        for arrivals in steps:
            arrivals.reverse()
            while arrivals:
                yield arrivals.pop()
