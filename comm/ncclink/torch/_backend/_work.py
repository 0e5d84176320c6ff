"""What the backend's calls return."""

import contextlib
import datetime
import functools

import torch
import torch.distributed as dist

from ..._base._waiting import Deadline
from ..._calls._lending import check_health
from ..._watch._stalls import explain
from .._compat.backends import bare_future
from .._compat.dispatcher import hide_from_dynamo
from ._launcher import Batch
from ._outcomes import report_outcome, was_cut_short

Future = torch.futures.Future[list[torch.Tensor]]


class Work(dist.Work):
    host_timeout: float | None = None  # set for a barrier, whose `wait` blocks the host
    _future: Future | None = None

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.batch, self.handle = batch, batch.launcher.handle

    def _require_running(self) -> None:
        batch = self.batch
        batch.start()  # waiting for a part of an open batch starts what it holds so far
        if batch.failure is not None:
            raise batch.failure
        # A barrier that has already returned has no tensors, and nothing left to fail.
        if was_cut_short(self.handle) and (batch.inputs or batch.results):
            self.handle.require_open(batch.caller)

    @hide_from_dynamo
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """Makes the current stream wait. With a timeout, the host waits too."""
        self._require_running()
        batch, handle = self.batch, self.handle
        limit = timeout or self.host_timeout
        try:
            if batch.launcher.waits_block and not handle.closed:
                handle.synchronize(Deadline(batch.caller, limit, handle.timeout))
            elif limit and batch.end is not None:
                self._await_end(Deadline(batch.caller, limit))
        except Exception as error:
            batch.launcher.after_failure(error)
            raise
        batch.join()
        return True

    def _await_end(self, deadline: Deadline) -> None:
        while not self.is_completed():
            check_health(self.handle, deadline.caller)
            try:
                deadline.pause("its work")
            except TimeoutError as error:
                raise self.handle.give_up(deadline.caller, error) from None
            except KeyboardInterrupt as error:
                explain(self.handle, error)
                raise
        self._require_running()

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        end = self.batch.end
        return not self.batch.unstarted and (end is None or end.is_done())

    def is_success(self) -> bool:
        return self.batch.failure is None and not was_cut_short(self.handle)

    def result(self) -> list[torch.Tensor]:
        return self.batch.results

    def get_future(self) -> Future:
        """Complete at once. Waiting for it, or a callback, orders streams after the work."""
        self._require_running()
        if self._future is None:
            stream = self.batch.stream_at_end() if self.batch.on_gpu else None
            self._future = torch.futures.Future(devices=[stream.device] if stream else None)
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                # A future orders streams only for the tensors in its value, and a send has none.
                self._future.set_result(self.batch.results or self.batch.inputs)
        return self._future

    def get_future_result(self) -> "torch.futures.Future[int]":
        future: torch.futures.Future[int] = bare_future()
        seconds = self.host_timeout or self.handle.timeout
        self.batch.when_started(functools.partial(report_outcome, future, seconds))
        return future
