"""The backend's two classes, one for torch 2.16 and later and one for the releases before.

Before 2.14 a `Backend` cannot be written in Python, and up to 2.15 torch wraps its `Work` in an
object that never completes. There the backend poses as a whole `ProcessGroup`.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.distributed as dist

from ..._base._errors import UnsupportedError
from ..._communicator import Communicator
from .._compat import backends, frames, groups, lazy_views, lent_groups, posing, profiler
from ._collectives import Collectives, Started
from ._launcher import Batch, Request
from ._lifetime import device_types, timing_out_as_torch
from ._work import Work

_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))  # so a nightly counts as its release
_SHRINK_ABORT = 1


class RealBackend(Collectives, backends.TorchBackend):  # type: ignore[misc]
    """A `Backend` inside one of torch's groups, which calls it through the dispatcher."""

    profiler_event = staticmethod(profiler.profiled_as_async)
    # torch pickles objects into CPU tensors for any backend that lists the CPU.
    listed_devices: Sequence[str] = backends.LateList(device_types)

    def __init__(self, comm: Communicator, store: Any = None, config: object = None) -> None:
        super().__init__(comm, store, config)
        lazy_views.pass_to(ours_behind)

    def _work_for(self, batch: Batch) -> Started:
        """Like torch's NCCL backend, it gives none for a synchronous call on a GPU."""
        is_in_order = batch.on_gpu and batch.end is None and not self._launcher.waits_block
        return None if is_in_order and not batch.unstarted else Work(batch)

    @staticmethod
    def device_asked_for(request: Any) -> Any:
        return request.process_group.bound_device_id

    def as_new_group(self, request: Any) -> Any:
        try:
            named = str(frames.argument_of_new_group("backend"))
        except UnsupportedError:  # in a later torch, which only costs the group its name
            return self
        return backends.as_whole_group(request, self, named)

    def as_lent_group(self, ranks: Sequence[int] | None) -> Any:
        group = backends.run_on(lent_groups.NamedGroup(self.rank(), self.size()), self)
        return lent_groups.enter_name(lent_groups.enter(group, device_types(), ranks))

    @property
    def supports_splitting(self) -> bool:
        return self.store is not None

    supports_shrinking = supports_splitting

    def split(self, store: Any, ranks: Sequence[int], options: Any) -> Self | None:
        """The members meet in the store, so the other ranks need take no part."""
        parent = self.communicator("split_group")
        if self.store is None:
            self.split_group()
        if parent.rank not in ranks:
            return None
        config = options if groups.config_address(options) is not None else self._config
        place, timeout = list(ranks).index(parent.rank), backends.timeout_in(options)
        with timing_out_as_torch():
            child = Communicator.from_store(
                store, len(ranks), place, config=config, device=parent.device, timeout=timeout
            )
        return type(self)(child, store, config)

    def shrink(self, excluded: Sequence[int], flags: int = 0, options: Any = None) -> Self:
        comm = self.in_any_state("shrink_group")
        with timing_out_as_torch():
            child = comm.shrink(excluded, abort=bool(flags & _SHRINK_ABORT), config=options)
        return type(self)(child, self.store, self._config if options is None else options)


@posing.with_short_forms
class PosingGroup(Collectives, posing.GroupAsBackend):
    """A `ProcessGroup` that is its own backend, and whose methods torch calls directly."""

    profiler_event = staticmethod(profiler.profiled)
    listed_devices: Sequence[str] = ["cpu", "cuda"]

    @staticmethod
    def device_asked_for(_request: Any) -> Any:
        if not backends.is_only_ours(named := str(frames.argument_of_new_group("backend"))):
            raise UnsupportedError(
                f"before torch 2.16, the ncclink backend cannot share a group with another "
                f"({named!r}); use backend='ncclink', and new_group(backend='gloo') for CPU tensors"
            )
        return frames.argument_of_new_group("device_id")

    def as_new_group(self, _request: Any) -> Any:
        return self

    def as_lent_group(self, ranks: Sequence[int] | None) -> Any:
        # torch names later groups by the length of its table of names, which all ranks must share.
        return lent_groups.enter(self, device_types(), ranks)

    def _end_loan(self) -> Communicator | None:
        # `destroy_process_group` is about to delete the name, and fails if it is not there.
        lent_groups.enter_name(self)
        return super()._end_loan()

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:
        return posing.readable_by_join(super().allreduce(tensors, opts))

    def _submit(self, caller: str, opts: Any, *requests: Request) -> Started:
        """`batch_isend_irecv` makes its transfers one by one here, and announces no batch."""
        is_alone = caller in ("send", "recv") and self._open_batch() is None
        if is_alone and (block := frames.batch_isend_irecv_block()):
            self._open = Batch(self._launcher, "batch_isend_irecv"), block
        work = super()._submit(caller, opts, *requests)
        is_last = self._open and len(self._open[0].unstarted) == self._open[1].length
        return self.end_coalescing() if is_last else work


NcclinkBackend = RealBackend if _RELEASE >= (2, 16) else PosingGroup


def ours_behind(group: object, device: str = "cuda") -> Collectives | None:
    if isinstance(group, dist.ProcessGroup):
        group = groups.backend_on(group, torch.device(device))
    return group if isinstance(group, Collectives) else None
