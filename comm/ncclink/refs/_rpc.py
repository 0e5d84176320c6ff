"""Finds torch RPC, if the program has started it. Nothing here imports torch."""

import sys
from collections.abc import Callable
from typing import Any

from .._base import _adapters
from .._base._errors import UnsupportedError

_workers: dict[str, str] = {}  # by the first half of an identity, which names a process


def running() -> Any:
    """The module `torch.distributed.rpc`, or None if RPC is not initialised."""
    rpc: Any = sys.modules.get("torch.distributed.rpc")
    try:
        rpc.get_worker_info()
    except (AttributeError, RuntimeError):
        return None
    return rpc


def require(caller: str) -> Any:
    rpc = running()
    if rpc is None:
        raise UnsupportedError(
            f"{caller}: torch RPC is not initialised; call torch.distributed.rpc.init_rpc, or move "
            "the value with refs.fetch"
        )
    return rpc


def find_worker(identity: str, owns: Callable[[str], bool]) -> str:
    """The name of the worker on which `owns(identity)` is true."""
    process = identity.partition(":")[0]
    names: list[str] = [worker.name for worker in _adapters.hooks_of("torch").rpc_workers()]
    # An earlier answer may be from an RPC world that has ended, so it is only tried first.
    for name in sorted(names, key=lambda name: name != _workers.get(process)):
        if running().rpc_sync(name, owns, (identity,)):
            _workers[process] = name
            return name
    raise UnsupportedError("the owner of this value is no worker of torch RPC; use refs.fetch")
