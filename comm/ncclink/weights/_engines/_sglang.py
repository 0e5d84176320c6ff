"""SGLang's protocol. Its workers join as ranks of a torch group, which meets in a TCPStore."""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterable
from typing import Any, ClassVar

from ..._arrays._views import View
from ..._base import _adapters
from ..._base._errors import Error, UnsupportedError, missing_package
from ..._base._waiting import Deadline, Timeout
from ..._bindings import _nccl
from ._http import Refusal, Server
from ._pushing import Pusher
from ._servers import COMMON_TYPES, Servers

_AS_BYTES = ("bool", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_NOT_FOUND = 404


class _SglangServers(Servers):
    types = COMMON_TYPES | dict.fromkeys(_AS_BYTES, "uint8")
    cures = Servers.cures | {
        401: "pass its --admin-api-key as api_key, and give any --api-key the same value",
        403: "start it with --admin-api-key, and pass that as api_key",
        _NOT_FOUND: "if that is SGLang, upgrade it",
    }
    nccl_advice = f"{Servers.nccl_advice}, and that NCCL_CUMEM_ENABLE is the same"
    routes: ClassVar = {
        "pause": "/pause_generation",
        "begin": "/begin_weight_update",
        "end": "/end_weight_update",
        "resume": "/continue_generation",
    }
    _store: Any = None
    _group = ""

    def ask(self, server: Server, step: str, deadline: Deadline) -> None:
        try:
            server.ask(self.routes[step], {"mode": "abort"} if step == "pause" else {}, deadline)
        except Refusal as refusal:
            if refusal.status != _NOT_FOUND or step not in ("begin", "end"):  # new in 0.5.21
                raise

    def count_workers(self, server: Server, deadline: Deadline) -> object:
        try:
            info = server.ask("/server_info", None, deadline)
        except Refusal as refusal:
            if refusal.status != _NOT_FOUND:
                raise
            info = server.ask("/get_server_info", None, deadline)
        for kind in ("dp_size", "pp_size"):
            if info.get(kind, 1) != 1:
                raise UnsupportedError(
                    f"{deadline.caller}: {server.name} has a {kind} above 1, and SGLang cannot "
                    "receive weights then; start it with tensor parallelism alone, and list each "
                    "replica's URL"
                )
        return info.get("tp_size")

    def invite(self, deadline: Deadline) -> None:
        try:
            torch = _adapters.hooks_of("torch")
        except ImportError as error:
            raise missing_package("weights.SGLang", "torch", "it") from error
        first, *others = {server.own_address for server in self.servers}
        family = (
            socket.AF_INET6 if any(":" in each for each in (first, *others)) else socket.AF_INET
        )
        both = bool(others) and family == socket.AF_INET6
        with socket.create_server(
            ("" if others else first, 0), family=family, dualstack_ipv6=both
        ) as listener:
            port = listener.getsockname()[1]
            self._store = torch.store_on(first, port, listener.detach())
        self._group = f"ncclink_{secrets.token_hex(8)}"  # a name stays taken after a failure
        common = {"master_port": port, "world_size": self.size, "group_name": self._group}

        def body(server: Server) -> object:
            own = {"master_address": server.own_address, "rank_offset": server.first_rank}
            return common | own | {"backend": "nccl"}

        with self.alongside("/init_weights_update_group", body, deadline):
            pass  # NCCL starts with the first update

    def update(self, names: list[str], views: list[View], deadline: Deadline) -> None:
        dtypes, shapes = [view.dtype for view in views], [view.shape for view in views]
        body = {"names": names, "dtypes": dtypes, "shapes": shapes, "group_name": self._group}
        body |= {"flush_cache": True}
        with self.alongside(
            "/update_weights_from_distributed", lambda _: body, deadline
        ) as requests:
            if self.comm is None:
                uid, group = _nccl.unique_id(), self._group
                for key in ("0", f"{group}/nccl_storekey_0"):  # for torch's two NCCL backends
                    self._store.set(f"{group}/{group}//cuda//{key}", uid)
                self.join(uid, requests)
            self.broadcast(views, requests)

    def take_leave(self, deadline: Deadline) -> None:
        body = {"group_name": self._group}
        ending = self.start_telling(
            lambda server: server.ask("/destroy_weights_update_group", body, deadline), deadline
        )
        with contextlib.suppress(Error, TimeoutError):
            if self.comm is not None:
                self.comm.close(max(deadline.remaining(), 0))
            ending.wait()
        self._store = None


class SGLang(Pusher):
    """A connection to unmodified SGLang servers, which is used as `VLLM` is. It needs torch.

    `api_key` is the servers' `--admin-api-key`.
    """

    __module__ = "ncclink.weights"
    _protocol = _SglangServers

    def __init__(
        self,
        urls: str | Iterable[str],
        *,
        group: object = None,
        api_key: str | None = None,
        timeout: Timeout = None,
    ) -> None:
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")  # as SGLang does, and both ends must agree
        super().__init__(urls, group=group, api_key=api_key, timeout=timeout)
