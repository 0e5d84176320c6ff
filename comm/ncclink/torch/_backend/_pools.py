"""torch's memory pools on NCCL's allocator, and their registration with a communicator."""

import functools
import threading
from typing import Any

import torch

from ..._base._arguments import show
from ..._base._errors import Error, UnsupportedError
from ..._bindings import _nccl, _newer, _segments
from ..._communicator import Communicator
from ..._lifecycle._registration import Registration
from .._compat import backends


def can_allocate() -> bool:
    return not _nccl.is_host() and _newer.has("ncclMemAlloc")


@functools.cache
def allocator() -> Any:
    if _nccl.is_host():
        raise UnsupportedError(
            "mem_allocator: the host library has no GPU memory to give; use ncclink.empty"
        )
    return backends.allocator_from(*_segments.functions("mem_allocator"))


class _Segment:
    """One allocation of a pool, as an array. torch frees none of them while the pool lives."""

    def __init__(self, pool: object, address: int, size: int) -> None:
        self.pool = pool
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
        }


def _require_pool(caller: str, pool: object) -> None:
    if not isinstance(pool, torch.cuda.MemPool):
        raise TypeError(f"{caller}: pool must be a torch.cuda.MemPool, not {show(pool)}")


class Pools:
    """Those that one backend has registered."""

    def __init__(self) -> None:
        # For each pool, by a segment's address and by whether it is a window.
        self._registered: dict[Any, dict[tuple[int, bool], Registration]] = {}
        self._own: Any = None
        self._lock = threading.RLock()  # FSDP allocates on backward's thread too

    def register(self, comm: Communicator, pool: Any, as_windows: bool) -> None:
        """Registers the segments that the pool has gained since the last time."""
        caller = "register_mem_pool"
        _require_pool(caller, pool)
        with self._lock:
            known, segments = self._registered.get(pool, {}), pool.snapshot(include_traces=False)
            if others := {each["device"] for each in segments} - {comm.device}:
                raise ValueError(
                    f"{caller}: the pool has memory on device {min(others)}, but the group is on "
                    f"device {comm.device}; create and use the pool there"
                )
            # NCCL pairs the ranks' windows by their order, and addresses differ between ranks.
            fresh = sorted(
                (_segments.serial_of(each["address"]), each["total_size"], each["address"])
                for each in segments
                if (each["address"], as_windows) not in known
            )
            if as_windows and len({each[:2] for each in fresh}) < len(fresh):
                raise UnsupportedError(
                    f"{caller}: the pool has new segments of one size, which the ranks could pair "
                    "wrongly; create it on this backend's mem_allocator, or register it after "
                    "each allocation"
                )
            self._registered[pool] = known
            register = comm.register_window if as_windows else comm.register
            for _, size, address in fresh:
                known[address, as_windows] = register(_Segment(pool, address, size))

    def deregister(self, pool: Any) -> None:
        _require_pool("deregister_mem_pool", pool)
        with self._lock:
            if pool not in self._registered:
                raise Error("deregister_mem_pool: this pool is not registered with this group")
            for registration in self._registered[pool].values():
                registration.close()
            del self._registered[pool]

    def deregister_all(self) -> None:
        for pool in list(self._registered):
            self.deregister(pool)

    def allocate(self, comm: Communicator, size: int, dtype: torch.dtype) -> torch.Tensor:
        source = allocator()  # first, since it refuses where there may be no GPU
        with self._lock, torch.cuda.device(comm.device):
            self._own = self._own or torch.cuda.MemPool(source)
            with torch.cuda.use_mem_pool(self._own):
                tensor = torch.empty(size, dtype=dtype, device="cuda")
            self.register(comm, self._own, False)
        return tensor
