"""Meets at MASTER_ADDR: in torch's store if that has the port, or else over our own socket."""

import os
import sys

from .._base._adapters import hooks_of
from .._base._waiting import Deadline
from . import _tcp
from ._store import StoreExchange


def _torch_holds_the_port() -> bool:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return True
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_available() and distributed.is_initialized()


def meet_at_master(
    keep: list[object], master: tuple[str, int], size: int, rank: int, deadline: Deadline
) -> bytes:
    """A store goes into `keep`: rank 0's must last until all ranks have joined."""
    if not _torch_holds_the_port():
        if rank == 0:
            return _tcp.serve(master, size, deadline)
        return _tcp.fetch(master, size, rank, deadline)

    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if not serves:
        _tcp.connect(master, deadline).close()  # torch's own wait would ignore Ctrl-C
    store = hooks_of("torch").master_store(master, serves, deadline.remaining())
    keep.append(store)
    return StoreExchange("init", store, size, rank, "init")(deadline)
