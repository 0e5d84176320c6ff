"""A CuPy communicator that cannot free its handle.

CuPy's own slot for the handle stays empty, so whatever its base class frees is NULL. Every method
is overridden and goes through our lock and our checks.
"""

from typing import Any

from .._base._errors import ClosedError, NcclError
from .._bindings._tables import COLLECTIVES
from .._calls import _launch
from .._calls._group import expose
from .._calls._lending import check_health
from .._communicator import Communicator, open_handle, tuning_of
from .._handle._handle import Handle
from ._binding import nccl, require_shared_library


class LentError(NcclError, nccl.NcclError):  # type: ignore[misc]
    """Caught by code written for either library."""

    @property
    def status(self) -> int:
        return self.code


def lend(comm: Communicator, caller: str, owns: bool = False) -> "LentCommunicator":
    open_handle(comm, caller)
    require_shared_library(caller)
    lent: LentCommunicator = LentCommunicator.__new__(LentCommunicator)
    lent._source, lent._owns, lent._tuning = comm, owns, tuning_of(comm)
    return lent


class LentCommunicator(nccl.NcclCommunicator):  # type: ignore[misc]
    # Class defaults, because CuPy calls destroy() during collection, after the attributes are gone.
    _source: Communicator | None = None
    _tuning: Any = None
    _owns = False  # only the result of commSplit, which has no other owner

    def __init__(self, *_arguments: object, **_keywords: object) -> None:
        raise TypeError("a lent communicator cannot be initialised; use as_communicator(comm)")

    @staticmethod
    def initAll(devices: int | list[int]) -> Any:
        return nccl.NcclCommunicator.initAll(devices)

    def _handle(self, caller: str) -> Handle:
        if self._source is None:
            raise ClosedError(f"{caller}: this CuPy communicator was destroyed; lend it again")
        return open_handle(self._source, caller)

    def _issue(self, caller: str, name: str, *arguments: int) -> None:
        """The arguments are both buffers, the count, type, reduction and root, and the stream."""
        try:
            handle, code = self._handle(caller), COLLECTIVES[name].code
            _launch.launch_raw(handle, self._tuning, caller, code, *arguments)
        except NcclError as error:
            raise LentError(error.code, str(error)) from None

    @property
    def comm(self) -> int:
        return 0 if self._source is None else expose(self._handle("comm"))

    def destroy(self) -> None:
        if self._source is not None:
            if self._owns:
                self._source.close()
            self._source = None

    def abort(self) -> None:
        if self._source is not None:
            if self._owns:
                self._source.abort()
            self._source = None

    def device_id(self) -> int:
        return self._handle("device_id").device

    def rank_id(self) -> int:
        return self._handle("rank_id").rank

    def size(self) -> int:
        return self._handle("size").size

    def check_async_error(self) -> None:
        caller = "check_async_error"
        try:
            check_health(self._handle(caller), caller)
        except NcclError as error:
            raise LentError(error.code, str(error)) from None

    def commSplit(self, color: int, key: int, config: object = None) -> "LentCommunicator | None":
        self._handle("commSplit")
        assert self._source is not None
        child = self._source.split(None if color == -1 else color, key, config=config)
        return None if child is None else lend(child, "commSplit", owns=True)

    def allReduce(
        self, sendbuf: int, recvbuf: int, count: int, datatype: int, op: int, stream: int
    ) -> None:
        self._issue("allReduce", "all_reduce", sendbuf, recvbuf, count, datatype, op, 0, stream)

    def reduce(
        self, sendbuf: int, recvbuf: int, count: int, datatype: int, op: int, root: int, stream: int
    ) -> None:
        self._issue("reduce", "reduce", sendbuf, recvbuf, count, datatype, op, root, stream)

    def broadcast(
        self, sendbuff: int, recvbuff: int, count: int, datatype: int, root: int, stream: int
    ) -> None:
        self._issue("broadcast", "broadcast", sendbuff, recvbuff, count, datatype, 0, root, stream)

    def bcast(self, buff: int, count: int, datatype: int, root: int, stream: int) -> None:
        self._issue("bcast", "broadcast", buff, buff, count, datatype, 0, root, stream)

    def reduceScatter(
        self, sendbuf: int, recvbuf: int, recvcount: int, datatype: int, op: int, stream: int
    ) -> None:
        self._issue(
            "reduceScatter", "reduce_scatter", sendbuf, recvbuf, recvcount, datatype, op, 0, stream
        )

    def allGather(self, sendbuf: int, recvbuf: int, count: int, datatype: int, stream: int) -> None:
        self._issue("allGather", "all_gather", sendbuf, recvbuf, count, datatype, 0, 0, stream)

    def send(self, sendbuf: int, count: int, datatype: int, peer: int, stream: int) -> None:
        self._issue("send", "send", sendbuf, 0, count, datatype, 0, peer, stream)

    def recv(self, recvbuf: int, count: int, datatype: int, peer: int, stream: int) -> None:
        self._issue("recv", "recv", 0, recvbuf, count, datatype, 0, peer, stream)
