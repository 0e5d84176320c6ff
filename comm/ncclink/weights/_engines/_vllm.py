"""vLLM's protocol."""

import base64
import re
import struct
from typing import ClassVar

from ..._arrays._views import View
from ..._base._errors import UnsupportedError
from ..._base._waiting import Deadline
from ..._bindings import _nccl
from ..._bindings._tables import COLLECTIVES, TYPE_NAMES
from ._http import Server
from ._pushing import Pusher
from ._servers import COMMON_TYPES, Servers

_OLDEST = 0, 30  # before it, a trainer had to hand over a pickle of vLLM's own
_UNTAGGED = 0, 1  # what a build from a checkout without tags reports
_FLAGS = (
    """start it with VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config '{"backend":"nccl"}'"""
)


class _VllmServers(Servers):
    types = COMMON_TYPES | {"float8_e4m3fn": "float8_e4m3fn"}
    cures = Servers.cures | {404: f"if that is vLLM, {_FLAGS}"}
    routes: ClassVar = {
        "pause": "/pause?mode=abort",  # which clears the caches too
        "begin": "/start_weight_update",
        "end": "/finish_weight_update",
        "resume": "/resume",
    }

    def count_workers(self, server: Server, deadline: Deadline) -> object:
        version = server.ask("/version", None, deadline).get("version")
        found = re.match(r"(\d+)\.(\d+)[\w.+-]{0,60}", str(version))
        if found and _UNTAGGED < (int(found[1]), int(found[2])) < _OLDEST:
            raise UnsupportedError(
                f"{deadline.caller}: {server.name} runs vLLM {found[0]}, which is too old; upgrade "
                f"it to {_OLDEST[0]}.{_OLDEST[1]} or newer"
            )
        return server.ask("/get_world_size", None, deadline).get("world_size")

    def cure_for(self, status: int, reason: str) -> str:
        return _FLAGS if "not configured" in reason else super().cure_for(status, reason)

    def invite(self, deadline: Deadline) -> None:
        uid = _nccl.unique_id()
        common = {"nccl_unique_id_b64": base64.b64encode(uid).decode(), "packed": False}

        def body(server: Server) -> object:
            return {
                "init_info": common | {"rank_offset": server.first_rank, "world_size": self.size}
            }

        with self.alongside("/init_weight_transfer_engine", body, deadline) as requests:
            self.join(uid, requests)
            with self.channel(requests) as channel:  # each worker warms up with this sum
                channel.reserve(4)
                channel.upload(struct.pack("f", 0))
                at, code = channel.bucket, COLLECTIVES["all_reduce"].code
                channel.issue(code, at, at, 1, 0, None, TYPE_NAMES.index("float32"))

    def update(self, names: list[str], views: list[View], deadline: Deadline) -> None:
        dtypes, shapes = [view.dtype for view in views], [view.shape for view in views]
        body = {"update_info": {"names": names, "dtype_names": dtypes, "shapes": shapes}}
        with self.alongside("/update_weights", lambda _: body, deadline) as requests:
            self.broadcast(views, requests)

    def take_leave(self, deadline: Deadline) -> None:
        self.abort()  # as the workers do
        self.tell(lambda each: each.ask("/shutdown_weight_transfer_engine", {}, deadline), deadline)


class VLLM(Pusher):
    """A connection to unmodified vLLM servers, at one URL or several. Use it in a `with` block.

    With `group`, a torch process group, all its ranks make every call, and the first talks to the
    servers. `timeout` limits each wait for them, and is by default ten minutes.
    """

    __module__ = "ncclink.weights"
    _protocol = _VllmServers
