"""The communicator of one push. The trainer is its rank 0, and the rest are the workers.

Each push makes a new one, since vLLM keeps only one and does not say whose it is.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from ..._arrays._views import View
from ..._base._errors import Error
from ..._base._waiting import Deadline, run_on_helper
from ..._bindings._tables import COLLECTIVES, TYPE_NAMES
from ..._calls._channel import Channel
from ..._communicator import Communicator, open_handle, wrap
from ..._config._config import Config
from ..._lifecycle import _opening
from ._engine import Engine
from ._http import Requests

_SECONDS_FOR_A_REASON = 1.0
_E = TypeVar("_E", bound=Engine)


class Link(Generic[_E]):
    """It lasts for one push, because vLLM has room for one, and does not say whose that is."""

    nccl_advice = "read the servers' logs, and check that their NCCL is of the trainer's version"

    def __init__(self, engines: Sequence[_E], device: int) -> None:
        self.engines, self.device = engines, device
        self.comm: Communicator | None = None
        self.size, self.offsets = 1, dict[_E, int]()  # what each adds to its workers' numbers
        for engine in sorted(engines, key=lambda engine: engine.workers_before):
            self.offsets[engine] = self.size - engine.workers_before
            self.size += engine.workers
        self._is_idle = threading.Event()
        self._is_idle.set()

    def invite(self, deadline: Deadline) -> None:
        raise NotImplementedError

    def update(self, views: Mapping[str, View], version: str | None, deadline: Deadline) -> None:
        """One request. Only the last of a push has a `version`."""
        raise NotImplementedError

    def dismiss(self, engine: _E, deadline: Deadline) -> None:
        raise NotImplementedError

    def let_go(self, deadline: Deadline) -> None:
        """Our part, while the servers are dismissed."""
        self.abort()

    def exchange(
        self,
        route: str,
        body: Callable[[_E], object],
        part: Callable[[Requests], object],
        deadline: Deadline,
    ) -> None:
        """For a route that answers only after our `part` in NCCL, which a refusal must end.

        A worker inside NCCL has no timeout. So this runs on a helper, where Ctrl-C does not come
        between the request and our part.
        """

        def ask(engine: _E) -> None:
            engine.ask(route, body(engine), deadline)

        def run(_abandoned: threading.Event) -> None:
            try:
                requests = Requests(self.engines, ask, deadline, self.abort)
                try:
                    part(requests)
                except (Error, TimeoutError) as error:
                    grace = Deadline(deadline.caller, _SECONDS_FOR_A_REASON)
                    while grace.remaining() > 0:  # a server's own words say more than NCCL's
                        requests.pause(f"take part in {route}")
                    error.args = (f"{error}; that was during {route}, so {self.nccl_advice}",)
                    raise
                requests.wait(f"answer {route}")
            finally:
                self._is_idle.set()

        self._is_idle.clear()
        run_on_helper(run, Deadline(deadline.caller, math.inf), route)

    def await_exchange(self, seconds: float) -> None:
        """For one that Ctrl-C has left behind."""
        self._is_idle.wait(seconds)

    def join(self, uid: bytes, requests: Requests) -> None:
        config = Config(blocking=False)  # so that a refusal can always abort it
        handle = _opening.create(requests.caller, self.size, 0, uid, config, self.device, requests)
        self.comm = wrap(handle, True)

    @contextlib.contextmanager
    def channel(self, requests: Requests, streams: Iterable[int] = ()) -> Iterator[Channel]:
        """It starts after the work on `streams`, and makes no call of its own, even under
        NCCLINK_CHECK.
        """
        comm = self.comm
        requests.check()  # a refusal may have come before there was anything to abort
        handle = open_handle(comm, requests.caller)
        with Channel(handle, requests.caller, None, max(requests.remaining(), 0.01)) as channel:
            channel.follow(streams)
            channel.wait()
            yield channel
            channel.wait()

    def abort(self) -> None:
        if (comm := self.comm) is not None:
            comm.abort()

    def close(self, engines: Sequence[_E], deadline: Deadline) -> None:
        """No answer matters, and a server that is stuck holds us up only until `deadline`."""
        try:
            with contextlib.suppress(Error, TimeoutError):
                leaving = Requests(engines, lambda each: self.dismiss(each, deadline), deadline)
                with contextlib.suppress(Error, TimeoutError):
                    self.let_go(deadline)
                leaving.wait()
        finally:
            self.abort()


def streams_of(*views: View) -> set[int]:
    """Those that a use of the arrays must follow. Only the thread that made them can tell."""
    return {stream for view in views for stream in view.streams()}


def broadcast(channel: Channel, view: View, dtype: str) -> None:
    if view.size:
        at, count, code = view.pointer, view.size // view.item_size, COLLECTIVES["broadcast"].code
        channel.issue(code, at, at, count, 0, view, TYPE_NAMES.index(dtype))
