"""How the backend's calls are ordered on streams, as torch's NCCL backend orders its own."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

from .._base._errors import ClosedError, Error, UnsupportedError
from .._base._waiting import Deadline, start_thread
from .._bindings._cuda import is_capturing, is_event_done
from .._calls._group import group_for, is_inside_group
from .._calls._launch import hold_until_done
from .._calls._lending import check_health
from .._communicator import Communicator, open_handle, view_for_backend
from .._handle._handle import Handle
from .._handle._history import TIMED_OUT
from ._compat import backends
from ._compat.dispatcher import hide_from_dynamo

Tensor = torch.Tensor
_YES = ("1", "y", "yes", "t", "true")  # as torch reads them
Future = torch.futures.Future[list[Tensor]]


class Staging:
    """Gives NCCL plain memory for any tensor, and copies results back once they are queued."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.copies: list[tuple[Tensor, Tensor]] = []

    def source(self, tensor: Tensor) -> Tensor:
        return tensor if is_plain(tensor) else tensor.resolve_conj().resolve_neg().contiguous()

    def target(self, tensor: Tensor, keep_values: bool = False) -> Tensor:
        if is_plain(tensor):
            return tensor
        staged = self.source(tensor) if keep_values else tensor.new_empty(tensor.shape)
        self.copies.append((tensor, staged))
        return staged


def is_plain(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided:
        return True  # the communicator refuses it by name
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


Step = Callable[[Staging], object]


class Work(dist.Work):
    """One call, or a batch of them that starts together."""

    # Most calls end at once, and never set these.
    stream: torch.cuda.Stream | None = None
    end: torch.cuda.Event | None = None
    future: Future | None = None
    failure: BaseException | None = None
    host_timeout: float | None = None  # set for a barrier, whose `wait` blocks the host

    def __init__(self, launcher: "Launcher", caller: str, results: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.launcher, self.caller = launcher, caller
        self.steps: list[Step] = []
        self.tensors: list[Tensor] = []  # held until a stream has been made to wait for the work
        self.storages: list[torch.UntypedStorage] = []  # of those, if the work is on a side stream
        self.results = list(results)

    def _require_running(self) -> None:
        if self.steps:  # waiting for part of an open batch starts what it holds so far
            self.launcher.launch(self, True)
        if self.failure is not None:
            raise self.failure
        if self._was_cut_short():
            self.launcher.handle.require_open(self.caller)

    def _was_cut_short(self) -> bool:
        """An abort lets the stream drain, so its events alone would report success."""
        handle = self.launcher.handle
        return handle.aborted or handle.failure is not None

    @hide_from_dynamo
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """Makes the current stream wait. With a timeout, the host waits too."""
        self._require_running()
        handle = self.launcher.handle
        if self.launcher.waits_block and not handle.closed:
            handle.synchronize(Deadline(self.caller, timeout or self.host_timeout, handle.timeout))
        if self.end is not None:
            if limit := timeout or self.host_timeout:
                _await_event(self.end, handle, Deadline(self.caller, limit))
                self._require_running()
            torch.cuda.current_stream(handle.device).wait_event(self.end)
        self.tensors.clear()
        self.storages.clear()
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return not self.steps and (self.end is None or self.end.query())

    def is_success(self) -> bool:
        return self.failure is None and not self._was_cut_short()

    def result(self) -> list[Tensor]:
        return self.results

    def get_future(self) -> Future:
        """Complete at once. Waiting for it, or a callback, orders streams after the work."""
        self._require_running()
        if self.future is None:
            if self.stream is None and any(each.is_cuda for each in self.results or self.tensors):
                self.stream = torch.cuda.current_stream(self.launcher.handle.device)
            self.future = torch.futures.Future(
                devices=None if self.stream is None else [self.stream.device]
            )
            with (
                contextlib.nullcontext() if self.stream is None else torch.cuda.stream(self.stream)
            ):
                # A future orders streams only for the tensors in its value, and a send has none.
                self.future.set_result(self.results or list(self.tensors))
        return self.future

    def get_future_result(self) -> "torch.futures.Future[int]":
        """Completes, with the number of a `WorkResult`, once the work has ended on the GPU."""
        if self.steps:
            self.launcher.launch(self, True)
        future: torch.futures.Future[int] = torch.futures.Future()
        # torch asks for this future at each call, so what waits for it must not hold the tensors.
        bare = Work(self.launcher, self.caller)
        bare.failure, bare.host_timeout = self.failure, self.host_timeout
        if self.stream is not None and not is_capturing(self.stream.cuda_stream):
            bare.end = self.end  # a captured event never happens, and must not be asked

        def complete() -> None:
            future.set_result(backends.work_result(bare.await_outcome()))

        if bare.end is None or start_thread(complete) is None:
            complete()
        return future

    def await_outcome(self) -> str:
        handle = self.launcher.handle
        deadline = Deadline(self.caller, self.host_timeout or handle.timeout)
        try:
            while self.end is not None and not is_event_done(self.end.cuda_event):
                check_health(handle, self.caller)
                deadline.pause("its work")
            self._require_running()
        except (Error, TimeoutError) as error:
            timed_out = isinstance(error, TimeoutError) or handle.history.state == TIMED_OUT
            return "TIMEOUT" if timed_out else "COMM_ERROR"
        except Exception:
            return "UNKNOWN"
        return "SUCCESS"


def _await_event(event: torch.cuda.Event, handle: Handle, deadline: Deadline) -> None:
    while not event.query():
        check_health(handle, deadline.caller)
        try:
            deadline.pause("its work")
        except TimeoutError as error:
            raise handle.give_up(deadline.caller, error) from None


class Launcher:
    """Synchronous calls go on the current stream, and the others on a stream of the group's.

    It is also the backend's hold on its communicator.
    """

    def __init__(self, comm: Communicator, high_priority: bool) -> None:
        self.comm: Communicator | None = comm
        self.handle = open_handle(comm, "torch.distributed")
        self.high_priority, self.launches = high_priority, 0
        self.waits_block = os.environ.get("TORCH_NCCL_BLOCKING_WAIT", "").lower() in _YES
        self._view = view_for_backend(comm)
        self._side: torch.cuda.Stream | None = None

    def open(self, caller: str) -> Communicator:
        if self.comm is None:
            raise ClosedError(f"{caller}: this process group was destroyed")
        open_handle(self.comm, caller)
        return self.comm

    def begin(self, caller: str) -> Communicator:
        """What the next call is made on."""
        self.open(caller)
        if is_inside_group():
            raise UnsupportedError(
                f"{caller}: torch.distributed cannot run inside `with ncclink.group()`, since its "
                "copies and events would come before the work; move the call out, or use "
                "batch_isend_irecv"
            )
        self.launches += 1
        return self._view

    def launch(self, work: Work, asynchronous: bool) -> None:
        steps, work.steps = work.steps, []
        try:
            staging = Staging(self.begin(work.caller))
            aside = asynchronous and any(tensor.is_cuda for tensor in work.tensors)
            with torch.no_grad(), self._aside(work) if aside else contextlib.nullcontext():
                with group_for(work.caller):
                    for step in steps:
                        step(staging)
                for tensor, staged in staging.copies:
                    tensor.copy_(staged.view(tensor.shape))
        except BaseException as error:
            work.failure = error
            raise

    @contextlib.contextmanager
    def _aside(self, work: Work) -> Iterator[None]:
        device = self.handle.device
        self._side = self._side or torch.cuda.Stream(device, -1 if self.high_priority else 0)
        self._side.wait_stream(torch.cuda.current_stream(device))
        work.stream = self._side
        with torch.cuda.stream(self._side):
            try:
                yield
            finally:
                work.end = self._side.record_event()
                dense = (each for each in work.tensors if each.layout == torch.strided)
                work.storages += (each.untyped_storage() for each in dense)
                # A wait empties the list, but the Work or the whole group may be dropped without.
                hold_until_done(self.handle, self._side.cuda_stream, work.storages)
        work.get_future()  # now, or it would also wait for whatever comes next on this stream
