"""What a backend does apart from moving data: its options, its handle, its memory and its end."""

import contextlib
import datetime
import logging
import os
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import torch

from ..._base._errors import Error, StallError, UnsupportedError
from ..._base._waiting import Deadline
from ..._bindings import _nccl
from ..._calls._group import expose
from ..._communicator import Communicator
from ..._watch import _watchdog
from .._compat import backends, coalescing
from . import _pools
from ._launcher import Launcher

_NO_HANDLING, _TEAR_DOWN, _CLEAN_UP_ONLY, _SKIP_CLEAN_UP = "0123"


def refuse(feature: str, cure: str) -> NoReturn:
    raise UnsupportedError(f"the ncclink backend does not support {feature}; {cure}")


def device_types() -> list[str]:
    return ["cpu", "cuda"] if _nccl.is_host() else ["cuda"]


@contextlib.contextmanager
def timing_out_as_torch() -> Iterator[None]:
    """Programs catch torch's timeouts as RuntimeError, which a plain TimeoutError is not."""
    try:
        yield
    except TimeoutError as error:
        if isinstance(error, Error):
            raise
        raise StallError(str(error)) from None


def _end_after_stall(launcher: "weakref.ref[Launcher]", mode: str) -> None:
    """Aborts the communicator, the process or both, as torch's watchdog does in that mode."""
    if (held := launcher()) is None or held.comm is None:
        return
    if mode in (_TEAR_DOWN, _CLEAN_UP_ONLY):
        with contextlib.suppress(Exception):  # which must not keep the process alive
            held.comm.abort()
    if mode != _CLEAN_UP_ONLY:
        logging.getLogger("ncclink").critical(
            "The process ends now, since later work could read unfinished results. With "
            "TORCH_NCCL_ASYNC_ERROR_HANDLING=2, only the communicator is aborted."
        )
        os.abort()


class Lifetime(backends.Overrides):
    device_types = staticmethod(device_types)

    def __init__(self, comm: Communicator, store: Any = None, config: object = None) -> None:
        """A group that has met in a `store` owns its communicator. Any other was lent it."""
        super().__init__(comm.rank, comm.size)
        self.store, self._config, owns = store, config, store is not None
        self._launcher = Launcher(comm, owns, getattr(config, "is_high_priority_stream", False))
        self._pools = _pools.Pools()
        coalescing.forget_abandoned_blocks()
        mode = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", _SKIP_CLEAN_UP).strip()
        if owns and mode != _NO_HANDLING and not self._launcher.waits_block:
            handle = self._launcher.handle
            handle.on_stall = partial(_end_after_stall, weakref.ref(self._launcher), mode)
            handle.work.is_exact = True
            _watchdog.watch(handle)

    def communicator(self, caller: str) -> Communicator:
        return self._launcher.open(caller)

    def in_any_state(self, caller: str) -> Communicator:
        """The communicator, even if it has failed or is suspended."""
        comm = self._launcher.comm
        return self.communicator(caller) if comm is None or comm.closed else comm

    def address(self, caller: str) -> int:
        """Of the handle, for a borrower whose calls we see. It may be suspended."""
        if not self._launcher.handle.suspended or self._launcher.comm is None:
            self.communicator(caller)
        return self._launcher.handle.pointer

    def count_calls(self) -> int:
        return self._launcher.launches

    def getBackendName(self) -> str:
        return backends.NAME

    @property
    def options(self) -> Any:
        return backends.options_with(self._config, self._launcher.handle.timeout)

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self.communicator("set_timeout")
        self._launcher.handle.set_timeout(Deadline("set_timeout", timeout).seconds)
        _watchdog.watch(self._launcher.handle)

    @property
    def comm_ptr(self) -> int:
        """As with torch's own backend, a group that has ended answers 0."""
        comm = self._launcher.comm
        return 0 if comm is None or comm.closed else expose(self._launcher.handle)

    def suspend(self) -> None:
        with timing_out_as_torch():
            self.communicator("suspend").suspend()

    def resume(self) -> None:
        with timing_out_as_torch():
            self.in_any_state("resume").resume()

    def memory_stats(self) -> dict[str, int]:
        stats = self.in_any_state("memory_stats").memory_stats()
        return {
            "total": stats.total,
            "persist": stats.persistent,
            "suspend": stats.suspendable,
            "suspended": int(stats.suspended),
        }

    @property
    def mem_allocator(self) -> Any:
        return _pools.allocator()

    def supports_tensor_alloc(self, device: torch.device | int) -> bool:
        """torch's C++ code passes an index."""
        own = torch.device("cuda", self._launcher.handle.device)
        return _pools.can_allocate() and device in (own, own.index, torch.device("cuda"))

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Any:
        comm = self.communicator("allocate_tensor")
        if _pools.can_allocate() and not self.supports_tensor_alloc(torch.device(device)):
            raise ValueError(
                f"allocate_tensor: device={device}, but the group is on cuda:{comm.device}"
            )
        return self._pools.allocate(comm, size, dtype)

    def register_mem_pool(self, pool: torch.cuda.MemPool, symm: bool = False) -> None:
        with timing_out_as_torch():
            self._pools.register(self.communicator("register_mem_pool"), pool, bool(symm))

    def deregister_mem_pool(self, pool: torch.cuda.MemPool) -> None:
        with timing_out_as_torch():
            self._pools.deregister(pool)

    def shutdown(self) -> None:
        if self._launcher.has_reported_error:
            self.abort()
        elif (comm := self._end_loan()) is not None:
            with timing_out_as_torch():
                comm.__exit__(None, None, None)  # closes it, or aborts where that is not possible
        elif self._launcher.handle.refusal is None:  # a lent communicator lives on
            with timing_out_as_torch():
                self._pools.deregister_all()

    def abort(self) -> None:
        if (comm := self._end_loan()) is not None:
            comm.abort()

    def _end_loan(self) -> Communicator | None:
        """Returns the communicator if this group has to end it."""
        comm, self._launcher.comm = self._launcher.comm, None
        return comm if self._launcher.owns else None

    def perform_nocolor_split(self, _device: object) -> None:
        """torch calls this on the ranks that a `new_group` leaves out."""

    def split_group(self, *_arguments: object, **_keywords: object) -> NoReturn:
        refuse("split_group here", "use new_group, or as_process_group(comm.split(color))")

    def merge_remote_group(self, *_arguments: object, **_keywords: object) -> NoReturn:
        refuse("merge_remote_group", "use as_process_group(Communicator.from_store(...))")

    splitGroup = split_group
    merge = mergeRemoteGroup = merge_remote_group
