"""A push, on every rank of the trainer: the first collects each tensor, and sends it on."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, Self

from ..._base._errors import ClosedError, Error, StallError
from ..._base._waiting import Deadline, Timeout
from ..._bindings import _nccl
from ..._communicator import Communicator, open_handle
from ..._transfer._agreement import Agreement
from .._descriptions import Offer
from .._source import Rename
from .._sync import Progress, Sync
from ._http import read_servers
from ._servers import CLEAN_UP_SECONDS, Servers

_KINDS = (StallError, TimeoutError, TypeError, ValueError, Error)
_LONGEST_MESSAGE = 10_000


class Pusher:
    _protocol: ClassVar[type[Servers]]

    def __init__(
        self,
        urls: str | Iterable[str],
        *,
        group: object = None,
        api_key: str | None = None,
        timeout: Timeout = None,
    ) -> None:
        caller = type(self).__name__
        self._seconds = Deadline(caller, timeout).seconds
        self._servers: Servers | None = None
        # The others wait for the first rank, which may wait for a server and then clean up.
        patience = self._seconds + 3 * CLEAN_UP_SECONDS
        if group is None:
            self._team = Communicator.create(1, 0, _nccl.unique_id(), timeout=patience)
        else:
            self._team = Communicator.from_process_group(group, timeout=patience)

        def connect() -> None:
            if self._team.rank == 0:
                servers = read_servers(caller, urls, api_key)
                self._servers = self._protocol(servers, self._team.device, self._seconds)
                with self._recovering(self._servers, caller):
                    self._servers.connect(Deadline(caller, self._seconds))

        try:
            self._together(caller, connect)
        except BaseException:
            self._team.abort()
            raise

    @staticmethod
    @contextlib.contextmanager
    def _recovering(servers: Servers, caller: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            servers.recover(error, caller)
            raise

    def _together(self, caller: str, work: Callable[[], None]) -> None:
        """The first rank's error is raised on all."""
        handle, failure, told = open_handle(self._team, caller), None, None
        agreement = Agreement(handle, self._team, caller, None, "outcome")
        with agreement.whole_call():
            try:
                work()
            except Exception as error:
                if handle.refusal is not None:
                    raise
                failure = error
                kind = next((n for n, each in enumerate(_KINDS) if isinstance(error, each)), -1)
                told = [kind, str(error)[:_LONGEST_MESSAGE]] if handle.rank == 0 else None
            with agreement.turn():
                heard = agreement.round(message=told).messages.get(0)
        is_refusal = failure is None or isinstance(failure, TypeError | ValueError)
        if heard is not None and handle.rank != 0 and is_refusal:
            raise agreement.read(0, lambda sent: _KINDS[sent[0]](str(sent[1])), heard)
        if failure is not None:
            raise failure

    def push(
        self,
        source: object,
        dtype: object = None,
        rename: Rename | None = None,
        *,
        progress: Progress | None = None,
    ) -> None:
        """Pauses generation, replaces the servers' weights, and resumes it.

        The arguments are those of `send`. The names must be those of the model's checkpoint.
        """
        if self._team.closed:
            raise ClosedError(f"push: this {type(self).__name__} is closed")
        sync = Sync(self._team, "push", None, progress)
        sync.iterates, sync.on_device = self._team.rank == 0, not _nccl.is_host()
        sync.check_offer = self._check_offer
        sync.send_from(source, dtype, rename)
        self._together("push", lambda: self._push(sync))
        self._together("push", self._finish)  # apart, since the others wait once for each

    def _check_offer(self, offer: Offer) -> Iterator[str]:
        cure = "convert it, or leave it out with rename"
        for name in offer.data:
            yield f"the extra state {name!r} is no array; {cure}"
        for name, held in offer.tensors.items():
            if held.spec.dtype not in self._protocol.types:
                yield f"{type(self).__name__} cannot take {name!r} as {held.spec.dtype}; {cure}"

    def _push(self, sync: Sync) -> None:
        servers, has_sent = self._servers, False
        with contextlib.closing(sync.run()) as steps:
            if servers is None:
                next(steps, None)  # which runs to the end, since nothing arrives here
                return
            with contextlib.ExitStack() as stack:
                for arrivals in steps:
                    if not has_sent:  # until now, the servers have not been disturbed
                        stack.enter_context(self._recovering(servers, "push"))
                    servers.send(arrivals, Deadline("push", self._seconds))
                    has_sent = True

    def _finish(self) -> None:
        if self._servers is not None:
            with self._recovering(self._servers, "push"):
                self._servers.finish(Deadline("push", self._seconds))

    def close(self) -> None:
        """Ends the connection to the servers. Every rank calls it."""
        try:
            if self._servers is not None:
                self._servers.close(Deadline("close", min(self._seconds, CLEAN_UP_SECONDS)))
        finally:
            self._team.abort()  # it has no work left, and this needs no peer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self.close()
