"""SGLang's protocol. Its workers join as ranks of a torch group, which meets in a TCPStore."""

import os
import secrets
import socket
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from ..._arrays._views import View
from ..._base import _adapters
from ..._base._errors import UnsupportedError, missing_package
from ..._base._waiting import SLICE, Deadline
from ..._bindings import _nccl
from ._engine import COMMON_TYPES, Engine, Running, Status, rest
from ._http import NOT_FOUND, Refusal, Requests, found_in, in_background
from ._link import Link, broadcast, streams_of
from ._outlines import Outline
from ._pushing import Pusher
from ._servers import is_mark

_AS_BYTES = ("bool", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_BUSY, _NOT_READY = 400, 503
_IDLE_UPDATES = 32


class _Sglang(Engine):
    types = COMMON_TYPES | dict.fromkeys(_AS_BYTES, "uint8")
    cures = Engine.cures | {
        401: "pass its --admin-api-key as api_key, and give any --api-key the same value",
        403: "start it with --admin-api-key, and pass that as api_key",
        NOT_FOUND: "if that is SGLang, upgrade it",
    }
    how_to_wake = "post /continue_generation first, or /health if it is only marked as unhealthy"
    is_flushed = False

    def _describe(self, subject: str, deadline: Deadline) -> dict[str, Any] | None:
        answer = self.ask_if_known(f"/{subject}", None, deadline)
        return answer or self.ask_if_known(f"/get_{subject}", None, deadline)

    def survey(self, deadline: Deadline) -> None:
        info = self._describe("server_info", deadline)
        if info is None:
            raise self.refusal("/server_info", NOT_FOUND, "Not Found")
        for kind in ("dp_size", "pp_size"):
            if info.get(kind, 1) != 1:
                raise UnsupportedError(
                    f"{deadline.caller}: {self.name} has a {kind} above 1, and SGLang cannot "
                    "receive weights then; start it with tensor parallelism alone, and list each "
                    "replica's URL"
                )
        identity = info.get("startup_time")  # how long each stage took, to the nanosecond
        if identity != self.identity:
            is_paused, version = self.status(deadline)
            if is_paused and not is_mark(version):  # it says the same while it warms up
                refusal = self.refusal("/ready", _NOT_READY, "it is warming up, or is paused")
                refusal.may_be_starting = True
                raise refusal
        self.identity, self.workers = identity, info.get("tp_size", 0)
        self.model = (path, info.get("revision")) if (path := info.get("model_path")) else None

    def outline(self, deadline: Deadline) -> Outline | None:
        answer = self.inquire("/weights_checker", {"action": "checksum"}, deadline)
        names = found_in(answer, "ranks", 0, "checksums")
        return Outline(self.name, map(str, names), {}) if names else None

    def status(self, deadline: Deadline) -> Status:
        try:
            is_paused = None if self.ask_if_known("/ready", None, deadline) is None else False
        except Refusal as refusal:
            if refusal.status != _NOT_READY:
                raise
            is_paused = True
        return Status(is_paused, found_in(self._describe("model_info", deadline), "weight_version"))

    def pause(self, running: Running, deadline: Deadline) -> None:
        mode = {"wait": "in_place", "keep": "retract", "abort": "abort"}[running]
        self.ask("/pause_generation", {"mode": mode}, deadline)
        # It flushes only if no request has begun, so that is also our proof that none will mix.
        while not self._flush(deadline):
            if running == "wait":
                self.resume(deadline)
                self._pause_once_drained(deadline)
            else:
                rest(deadline)

    def _flush(self, deadline: Deadline) -> bool:
        """Returns False if it is busy. One that lacks the route flushes with the last update."""
        try:
            self.read("/flush_cache", {}, deadline)
            self.is_flushed = True
        except Refusal as refusal:
            if refusal.status not in (_BUSY, NOT_FOUND):
                raise
            self.is_flushed = False
            return refusal.status == NOT_FOUND
        return True

    def _pause_once_drained(self, deadline: Deadline) -> None:
        """SGLang has no pause that waits. But an update without a pause waits for the running
        requests, and new ones wait for every such update. So we queue updates that do nothing, and
        pause when the first is answered, while the others still keep new requests back.
        """
        drained, is_first, errors = threading.Event(), threading.Lock(), list[Exception]()

        def queue_up() -> None:
            try:
                self.inquire("/plugin_weight_update", {"handler": ""}, deadline)
                if not is_first.acquire(blocking=False):
                    return
                self.ask("/pause_generation", {"mode": "in_place"}, deadline)
            except Exception as error:
                errors.append(error)
            drained.set()

        rest(deadline)
        for _ in range(_IDLE_UPDATES):
            in_background(queue_up, deadline.caller)
        while not drained.wait(SLICE):
            deadline.check("the running requests")
        if errors:
            raise errors[0]

    def set_version(self, version: str, deadline: Deadline) -> bool:
        body = {"new_version": version, "abort_all_requests": False}
        return self.ask_if_known("/update_weight_version", body, deadline) is not None

    def begin(self, deadline: Deadline) -> None:
        self.ask_if_known("/begin_weight_update", {}, deadline)  # new in 0.5.21

    def end(self, version: str | None, deadline: Deadline) -> None:
        self.ask_if_known("/end_weight_update", {}, deadline)
        if version is not None and self.has_mark:
            self.set_version(version, deadline)

    def resume(self, deadline: Deadline) -> None:
        self.ask("/continue_generation", {}, deadline)


class _SglangLink(Link[_Sglang]):
    nccl_advice = f"{Link.nccl_advice}, and that NCCL_CUMEM_ENABLE is the same"
    _store: Any = None
    _listener = -1  # a descriptor that the store owns
    _group = ""

    def invite(self, deadline: Deadline) -> None:
        try:
            torch = _adapters.hooks_of("torch")
        except ImportError as error:
            raise missing_package("weights.SGLang", "torch", "it") from error
        first, *others = {engine.own_address for engine in self.engines}
        family = (
            socket.AF_INET6 if any(":" in each for each in (first, *others)) else socket.AF_INET
        )
        both = bool(others) and family == socket.AF_INET6
        with socket.create_server(
            ("" if others else first, 0), family=family, dualstack_ipv6=both
        ) as listener:
            port, self._listener = listener.getsockname()[1], listener.detach()
            self._store = torch.store_on(first, port, self._listener)
        self._group = f"ncclink_{secrets.token_hex(8)}"  # a name stays taken after a failure
        common = {"master_port": port, "world_size": self.size, "group_name": self._group}

        def body(engine: _Sglang) -> object:
            own = {"master_address": engine.own_address, "rank_offset": self.offsets[engine]}
            return common | own | {"backend": "nccl"}

        # NCCL starts with the first update.
        self.exchange("/init_weights_update_group", body, lambda _: None, deadline)

    def _stop_listening(self) -> None:
        """The store asks for no password, so once the workers are in, nobody else may come.

        It has no call for that. While it lives it keeps its descriptor open, so we can put a socket
        that leads nowhere under that number, which closes the port and leaves the connections.
        """
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as nowhere:
            os.dup2(nowhere.fileno(), self._listener, inheritable=False)

    def update(self, views: Mapping[str, View], version: str | None, deadline: Deadline) -> None:
        streams, store, group = streams_of(*views.values()), self._store, self._group

        def body(engine: _Sglang) -> object:
            return {
                "names": list(views),
                "dtypes": [view.dtype for view in views.values()],
                "shapes": [view.shape for view in views.values()],
                "group_name": group,
                "flush_cache": version is not None and not engine.is_flushed,
            } | ({} if version is None or engine.has_mark else {"weight_version": version})

        def send(requests: Requests) -> None:
            if self.comm is None:
                uid = _nccl.unique_id()
                for key in ("0", f"{group}/nccl_storekey_0"):  # for torch's two NCCL backends
                    store.set(f"{group}/{group}//cuda//{key}", uid)
                self.join(uid, requests)
                self._stop_listening()
            with self.channel(requests, streams) as channel:  # workers load once all has come
                for view in views.values():
                    broadcast(channel, view, _Sglang.types[view.dtype])

        self.exchange("/update_weights_from_distributed", body, send, deadline)

    def dismiss(self, engine: _Sglang, deadline: Deadline) -> None:
        engine.ask("/destroy_weights_update_group", {"group_name": self._group}, deadline)

    def let_go(self, deadline: Deadline) -> None:
        if self.comm is not None:
            self.comm.close(max(deadline.remaining(), 0))

    def close(self, engines: Sequence[_Sglang], deadline: Deadline) -> None:
        try:
            super().close(engines, deadline)
        finally:
            self._store = None


class SGLang(Pusher):
    """A client of unmodified SGLang servers, which is used as `VLLM` is. It needs torch.

    `api_key` is the servers' `--admin-api-key`, and any `--api-key` must be the same. SGLang takes
    any part of a model. It runs with `NCCL_CUMEM_ENABLE=0`, so this sets that too unless it is set,
    which comes too late if this process has used NCCL already.
    """

    __module__ = "ncclink.weights"
    _engine_kind, _link_kind = _Sglang, _SglangLink
    _environment = (("NCCL_CUMEM_ENABLE", "0"),)  # as SGLang has it, and both ends must agree
