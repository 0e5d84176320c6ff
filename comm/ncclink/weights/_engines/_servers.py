"""What the first rank does with inference servers, whatever their protocol."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from ..._arrays._views import View
from ..._base._errors import Error
from ..._base._waiting import Deadline
from ..._bindings._tables import COLLECTIVES, TYPE_NAMES
from ..._calls._channel import Channel
from ..._communicator import Communicator, open_handle, wrap
from ..._config._config import Config
from ..._lifecycle import _opening
from ._http import Refusal, Requests, Server

CLEAN_UP_SECONDS = 5.0
_SECONDS_FOR_A_REASON = 1.0
COMMON_TYPES = {
    name: name
    for name in ("int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
}


class Servers:
    """The trainer is rank 0 of one communicator over all their workers."""

    types: ClassVar[dict[str, str]]  # those that they take, and what each travels as
    cures: ClassVar[dict[int, str]] = {  # by HTTP status
        0: "check the URL, and that the server is running",
        401: "pass the server's key as api_key",
    }
    nccl_advice = "read the servers' logs, and check that their NCCL is of the trainer's version"
    routes: ClassVar[dict[str, str]]  # for "begin" and "end", and to "pause" and "resume"

    def __init__(self, servers: list[Server], device: int, seconds: float) -> None:
        self.servers, self.device, self.seconds = servers, device, seconds
        self.comm: Communicator | None = None
        self.size = 0  # of the communicator, while the servers expect one
        self._is_paused = self._is_open = self._is_mixed = False
        self._has_pushed = False  # until then, another trainer may have left the weights mixed

    def count_workers(self, server: Server, deadline: Deadline) -> object:
        raise NotImplementedError

    def invite(self, deadline: Deadline) -> None:
        raise NotImplementedError

    def update(self, names: list[str], views: list[View], deadline: Deadline) -> None:
        raise NotImplementedError

    def take_leave(self, deadline: Deadline) -> None:
        raise NotImplementedError

    def ask(self, server: Server, step: str, deadline: Deadline) -> None:
        server.ask(self.routes[step], {}, deadline)

    def cure_for(self, status: int, reason: str) -> str:
        return self.cures.get(status, "")

    def connect(self, deadline: Deadline) -> None:
        def count(server: Server) -> None:
            workers = self.count_workers(server, deadline)
            if type(workers) is not int or not 0 < workers < 1 << 20:
                raise Error(f"{deadline.caller}: {server.name} did not say how many workers it has")
            server.workers = workers

        Requests(self.servers, count, deadline).wait()
        self.size = 1
        for server in self.servers:
            server.first_rank, self.size = self.size, self.size + server.workers
        self.invite(deadline)

    def send(self, arrivals: list[tuple[str, Any]], deadline: Deadline) -> None:
        if not self.size:
            self.connect(deadline)
        if not self._is_open:
            self._is_paused = True
            self._ask_all("pause", deadline)
            self._is_open = True
            Requests(self.servers, lambda server: self._begin(server, deadline), deadline).wait()
        self._is_mixed = True
        self.update([name for name, _ in arrivals], [View(x) for _, x in arrivals], deadline)

    def _begin(self, server: Server, deadline: Deadline) -> None:
        try:
            self.ask(server, "begin", deadline)
        except Refusal as refusal:
            if "already" not in refusal.reason:
                raise
            self._is_mixed = True  # by a push that failed, or a trainer that died
            with contextlib.suppress(Refusal):
                self.ask(server, "end", deadline)
            self.ask(server, "begin", deadline)

    def finish(self, deadline: Deadline) -> None:
        self._ask_all("end", deadline)
        self._is_open, self._is_mixed, self._has_pushed = False, False, True
        self._ask_all("resume", deadline)
        self._is_paused = False

    def _ask_all(self, step: str, deadline: Deadline) -> None:
        def ask(server: Server) -> None:
            self.ask(server, step, deadline)

        Requests(self.servers, ask, deadline).wait(f"answer {self.routes[step]}")

    @contextlib.contextmanager
    def alongside(
        self, route: str, body: Callable[[Server], object], deadline: Deadline
    ) -> Iterator[Requests]:
        """For a route that answers only after our part in NCCL, which a refusal must end."""
        requests = Requests(
            self.servers,
            lambda server: server.ask(route, body(server), deadline),
            deadline,
            self.abort,
        )
        try:
            try:
                yield requests
            except (Error, TimeoutError) as error:
                grace = Deadline(deadline.caller, _SECONDS_FOR_A_REASON)
                while grace.remaining() > 0:  # a server's own words say more than NCCL's
                    requests.pause(f"take part in {route}")
                error.args = (f"{error}; that was during {route}, so {self.nccl_advice}",)
                raise
            requests.wait(f"answer {route}")
        finally:
            requests.on_refusal = None  # a late one must not abort the next communicator

    def join(self, uid: bytes, requests: Requests) -> None:
        config = Config(blocking=False)  # so that a refusal can always abort it
        handle = _opening.create(requests.caller, self.size, 0, uid, config, self.device, requests)
        self.comm = wrap(handle, True)

    @contextlib.contextmanager
    def channel(self, requests: Requests) -> Iterator[Channel]:
        """It makes no call of its own, even under NCCLINK_CHECK."""
        comm = self.comm
        requests.check()  # a refusal may have come before there was anything to abort
        handle = open_handle(comm, requests.caller)
        with Channel(handle, requests.caller, None, max(requests.remaining(), 0.01)) as channel:
            yield channel
            channel.wait()

    def broadcast(self, views: list[View], requests: Requests) -> None:
        with self.channel(requests) as channel:
            for view in views:
                if view.size:
                    name = self.types[view.dtype]
                    at, count = view.pointer, view.size // view.item_size
                    code = COLLECTIVES["broadcast"].code
                    channel.issue(code, at, at, count, 0, view, TYPE_NAMES.index(name))

    def abort(self) -> None:
        if (comm := self.comm) is not None:
            comm.abort()

    def recover(self, error: BaseException, caller: str) -> None:
        """After a failure. If the weights are known to be whole, the servers go back to work."""
        deadline = Deadline(caller, min(self.seconds, CLEAN_UP_SECONDS))
        resumed: list[Server] = []

        def resume(server: Server) -> None:
            if self._is_open:
                with contextlib.suppress(Refusal):  # it may have refused to begin
                    self.ask(server, "end", deadline)
            self.ask(server, "resume", deadline)
            resumed.append(server)

        self.abort()
        grace = Deadline(caller, 0 if isinstance(error, TimeoutError) else _SECONDS_FOR_A_REASON)
        with contextlib.suppress(TimeoutError):
            while any(server.is_busy for server in self.servers):
                grace.pause("the other servers to notice")
        if self._is_paused and self._has_pushed and not self._is_mixed:
            self.tell(resume, deadline)
        self._is_open, self._is_paused = False, self._is_paused and len(resumed) < len(self.servers)
        self.close(deadline)
        advice = [self.cure_for(error.status, error.reason)] if isinstance(error, Refusal) else []
        if self._is_mixed:
            advice.append(
                "the weights are partly written, so generation stays paused until a push succeeds"
            )
        elif self._is_paused:
            advice.append("generation may stay paused until a push succeeds")
        if isinstance(error, Error | TimeoutError | TypeError | ValueError):
            opening = f"{caller}: " * isinstance(error, Refusal)
            error.args = ("; ".join(filter(None, [f"{opening}{error}".rstrip("."), *advice])),)
        elif advice:
            error.add_note(f"{caller}: {advice[0]}")

    def start_telling(self, work: Callable[[Server], object], deadline: Deadline) -> Requests:
        """Where no answer matters, and a server that is stuck must not hold us up."""

        def attempt(server: Server) -> None:
            with contextlib.suppress(Refusal):
                work(server)

        return Requests([each for each in self.servers if not each.is_busy], attempt, deadline)

    def tell(self, work: Callable[[Server], object], deadline: Deadline) -> None:
        with contextlib.suppress(Error):
            self.start_telling(work, deadline).wait()

    def close(self, deadline: Deadline) -> None:
        try:
            if self.size:
                self.take_leave(deadline)
        finally:
            self.abort()
            self.comm, self.size = None, 0
