"""How the backend's calls are ordered on streams, as torch's NCCL backend orders its own."""

import collections
import contextlib
import datetime
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from .._communicator import Communicator
from .._group import group
from .._waiting import Deadline

Tensor = torch.Tensor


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
        self.stream: torch.cuda.Stream | None = None
        self.end: torch.cuda.Event | None = None
        self.failure: BaseException | None = None

    def _require_launched(self) -> None:
        if self.steps:  # waiting for part of an open batch starts what it holds so far
            self.launcher.launch(self, True)
        if self.failure is not None:
            raise self.failure

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """Makes the current stream wait. With a timeout, the host waits too."""
        self._require_launched()
        if self.end is not None:
            if timeout:
                deadline = Deadline("Work.wait", timeout)
                while not self.end.query():
                    deadline.pause("a collective; a peer may have died, or not made the same call")
            assert self.stream is not None
            torch.cuda.current_stream(self.stream.device).wait_event(self.end)
        self.tensors.clear()
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return not self.steps and (self.end is None or self.end.query())

    def is_success(self) -> bool:
        return self.failure is None

    def result(self) -> list[Tensor]:
        return self.results

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        """Complete at once. Waiting for it, or a callback, orders streams after the work."""
        self._require_launched()
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future(
            devices=None if self.stream is None else [self.stream.device]
        )
        with contextlib.nullcontext() if self.stream is None else torch.cuda.stream(self.stream):
            future.set_result(self.results)
        return future


class Launcher:
    """Synchronous calls go on the current stream, and the others on a stream of the group's."""

    def __init__(self, open_communicator: Callable[[], Communicator]) -> None:
        self._open_communicator = open_communicator
        self._side: torch.cuda.Stream | None = None
        self._unfinished: collections.deque[tuple[torch.cuda.Event, list[Tensor]]] = (
            collections.deque()
        )

    def launch(self, work: Work, asynchronous: bool) -> None:
        steps, work.steps = work.steps, []
        try:
            staging = Staging(self._open_communicator())
            with torch.no_grad(), self._on_stream(work, staging.comm.device, asynchronous):
                with group():
                    for step in steps:
                        step(staging)
                for tensor, staged in staging.copies:
                    tensor.copy_(staged.view(tensor.shape))
        except BaseException as error:
            work.failure = error
            raise

    @contextlib.contextmanager
    def _on_stream(self, work: Work, device: int, asynchronous: bool) -> Iterator[None]:
        if not any(tensor.is_cuda for tensor in work.tensors):
            yield
            return
        work.stream = torch.cuda.current_stream(device)
        if not asynchronous:
            yield
            return
        self._side = self._side or torch.cuda.Stream(device)
        self._side.wait_stream(work.stream)
        work.stream = self._side
        try:
            with torch.cuda.stream(self._side):
                yield
        finally:
            work.end = self._side.record_event()
            self._hold(work.end, work.tensors)

    def _hold(self, end: torch.cuda.Event, tensors: list[Tensor]) -> None:
        """A `Work` that is dropped without a wait must not free its tensors early."""
        if torch.cuda.is_current_stream_capturing():
            return  # no event can be queried now, and a capture must wait for its work anyway
        unfinished = self._unfinished
        unfinished.append((end, tensors))
        while unfinished and (not unfinished[0][1] or unfinished[0][0].query()):
            unfinished.popleft()
