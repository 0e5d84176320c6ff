"""How the backend's calls are ordered on streams, as torch's NCCL backend orders its own."""

import contextlib
import datetime
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from .._base._errors import UnsupportedError
from .._base._waiting import Deadline
from .._calls._group import group, is_inside_group
from .._calls._launch import check_health, hold_until_done
from .._communicator import Communicator, open_handle
from .._handle._handle import Handle

Tensor = torch.Tensor
Future = torch.futures.Future[list[Tensor]]


class Staging:
    """Gives NCCL plain memory for any tensor, and copies results back once they are queued."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.copies: list[tuple[Tensor, Tensor]] = []

    def source(self, tensor: Tensor) -> Tensor:
        return tensor if _is_plain(tensor) else tensor.resolve_conj().resolve_neg().contiguous()

    def target(self, tensor: Tensor, keep_values: bool = False) -> Tensor:
        if _is_plain(tensor):
            return tensor
        staged = self.source(tensor) if keep_values else tensor.new_empty(tensor.shape)
        self.copies.append((tensor, staged))
        return staged


def _is_plain(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided:
        return True  # the communicator refuses it by name
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


Step = Callable[[Staging], object]


class Work(dist.Work):
    """One call, or a batch of them that starts together."""

    def __init__(self, launcher: "Launcher") -> None:
        super().__init__()
        self.launcher = launcher
        self.steps: list[Step] = []
        self.tensors: list[Tensor] = []  # held until a stream has been made to wait for the work
        self.results: list[Tensor] = []
        self.handle: Handle | None = None
        self.stream: torch.cuda.Stream | None = None
        self.end: torch.cuda.Event | None = None
        self.future: Future | None = None
        self.failure: BaseException | None = None

    def _require_running(self) -> None:
        if self.steps:  # waiting for part of an open batch starts what it holds so far
            self.launcher.launch(self, True)
        if self.failure is not None:
            raise self.failure
        if self._was_cut_short():
            assert self.handle is not None
            self.handle.require_open("Work.wait")

    def _was_cut_short(self) -> bool:
        """An abort lets the stream drain, so its events alone would report success."""
        handle = self.handle
        return handle is not None and (handle.aborted or handle.failure is not None)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """Makes the current stream wait. With a timeout, the host waits too."""
        self._require_running()
        if self.end is not None and self.handle is not None:
            if timeout:
                _await_event(self.end, self.handle, Deadline("Work.wait", timeout))
                self._require_running()
            torch.cuda.current_stream(self.handle.device).wait_event(self.end)
        self.tensors.clear()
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
            self.future = torch.futures.Future(
                devices=None if self.stream is None else [self.stream.device]
            )
            with (
                contextlib.nullcontext() if self.stream is None else torch.cuda.stream(self.stream)
            ):
                # A future orders streams only for the tensors in its value, and a send has none.
                self.future.set_result(self.results or list(self.tensors))
        return self.future


def _await_event(event: torch.cuda.Event, handle: Handle, deadline: Deadline) -> None:
    while not event.query():
        check_health(handle, deadline.caller)
        try:
            deadline.pause("a collective; a peer may have died, or not made the same call")
        except TimeoutError:
            handle.mark_stalled(f"{deadline.caller} timed out")
            raise


class Launcher:
    """Synchronous calls go on the current stream, and the others on a stream of the group's."""

    def __init__(self, open_communicator: Callable[[], Communicator], high_priority: bool) -> None:
        self._open_communicator = open_communicator
        self._priority = -1 if high_priority else 0
        self.launches = 0
        self._side: torch.cuda.Stream | None = None

    def launch(self, work: Work, asynchronous: bool) -> None:
        steps, work.steps = work.steps, []
        self.launches += 1
        try:
            if is_inside_group():
                raise UnsupportedError(
                    "torch.distributed cannot run inside `with ncclink.group()`, since its copies "
                    "and events would come before the work; move the call out, or use "
                    "batch_isend_irecv"
                )
            staging = Staging(self._open_communicator())
            work.handle = open_handle(staging.comm, "torch.distributed")
            with torch.no_grad(), self._on_stream(work, work.handle, asynchronous):
                with group():
                    for step in steps:
                        step(staging)
                for tensor, staged in staging.copies:
                    tensor.copy_(staged.view(tensor.shape))
        except BaseException as error:
            work.failure = error
            raise

    @contextlib.contextmanager
    def _on_stream(self, work: Work, handle: Handle, asynchronous: bool) -> Iterator[None]:
        if any(tensor.is_cuda for tensor in work.tensors):
            work.stream = torch.cuda.current_stream(handle.device)
        if work.stream is None or not asynchronous:
            yield
            return
        self._side = self._side or torch.cuda.Stream(handle.device, self._priority)
        self._side.wait_stream(work.stream)
        work.stream = self._side
        with torch.cuda.stream(self._side):
            try:
                yield
            finally:
                work.end = self._side.record_event()
                # The Work, or the whole group, may be dropped without a wait.
                hold_until_done(handle, self._side.cuda_stream, work.tensors)
        work.get_future()  # now, or it would also wait for whatever comes next on this stream
