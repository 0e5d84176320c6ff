"""vLLM's protocol."""

import base64
import contextlib
import re
import struct
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..._arrays._views import View
from ..._base._errors import UnsupportedError
from ..._base._waiting import Deadline
from ..._bindings import _nccl
from ..._bindings._tables import COLLECTIVES, TYPE_NAMES
from ..._transfer._memory import new_view
from ..._transfer._spec import Spec
from ._engine import COMMON_TYPES, Engine, Running, Status, rest
from ._http import Refusal, Requests, found_in
from ._link import Link, broadcast, streams_of
from ._outlines import Outline, fused_name, sizes_in_printout
from ._pushing import Pusher

_OLDEST = 0, 30  # before it, a trainer had to hand over a pickle of vLLM's own
_PADS = 0, 35  # the first to align packed tensors, and to reload in place by default
_UNTAGGED = 0, 1  # what a build from a checkout without tags reports
_ALIGNMENT = 16
_NEVER_FULL = 1 << 48  # a size for its packed buffer, of which it allocates only what comes
_FLAGS = (
    """start it with VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config '{"backend":"nccl"}'"""
)


class _Vllm(Engine):
    types = COMMON_TYPES | {"float8_e4m3fn": "float8_e4m3fn"}
    cures = Engine.cures | {404: f"if that is vLLM, {_FLAGS}"}
    how_to_wake = "post /wake_up or /resume first"
    is_recent = True
    _info: Any = None
    _has_slept = False
    _harmless_preemptions = 0.0  # their count, when no request that they had stopped was waiting

    def survey(self, deadline: Deadline) -> None:
        version = self.ask("/version", None, deadline).get("version")
        found = re.match(r"(\d+)\.(\d+)[\w.+-]{0,60}", str(version))
        release = (int(found[1]), int(found[2])) if found else _UNTAGGED
        if found and _UNTAGGED < release < _OLDEST:
            raise UnsupportedError(
                f"{deadline.caller}: {self.name} runs vLLM {found[0]}, which is too old; upgrade "
                f"it to {_OLDEST[0]}.{_OLDEST[1]} or newer"
            )
        self.is_recent = not _UNTAGGED < release < _PADS
        size: Any = self.ask("/get_world_size", None, deadline).get("world_size")
        self.workers, self.workers_before, self.workers_in_all = size, 0, 0
        # This route lists the server's packages, and fails where it finds neither pip nor uv.
        self._info = self.inquire("/server_info?config_format=json", None, deadline)
        self.identity = self._setting("instance_id")
        model = self._setting("model_config", "model")
        if self.identity is None:
            self.identity = self._metrics(deadline).get("num_preemptions_created")
            model = found_in(self.inquire("/v1/models", None, deadline), "data", 0, "root")
            one = self.inquire("/get_world_size?include_dp=false", None, deadline)
            if one.get("world_size", size) != size:
                raise UnsupportedError(
                    f"{deadline.caller}: {self.name} is data-parallel, and its /server_info fails, "
                    "which says how its ranks are spread over URLs; install pip beside it"
                )
        self.model = (model, self._setting("model_config", "revision")) if model else None
        parallel = self._setting("parallel_config") or {}
        if parallel.get("data_parallel_external_lb") or parallel.get("data_parallel_hybrid_lb"):
            each = size // parallel["data_parallel_size"]  # every URL reports the size of them all
            self.workers = each * parallel["data_parallel_size_local"]
            self.workers_before, self.workers_in_all = each * parallel["data_parallel_rank"], size

    def _setting(self, *path: str) -> Any:
        return found_in(self._info, "vllm_config", *path)

    def _metrics(self, deadline: Deadline) -> dict[str, float]:
        """Summed over its engines, and none with --disable-log-stats."""
        sums = defaultdict[str, float](float)
        with contextlib.suppress(Refusal, ValueError):
            text = self.read("/metrics", None, deadline)
            for name, labels, value in re.findall(r"^vllm:(\w+)\{(.*)\} (\S+)$", text, re.M):
                state = re.search(r'sleep_state="(\w+)"', labels)
                sums[state[1] if state else name] += float(value)
        return sums

    def outline(self, deadline: Deadline) -> Outline | None:
        sums = self.inquire("/weight_checker", {"action": "checksum"}, deadline).get("checksums")
        printed = self.inquire("/collective_rpc", {"method": "get_model_inspection"}, deadline)
        names = [str(key).rpartition(":")[2] for key in sums or ()]  # after its worker's ranks
        sizes = sizes_in_printout(map(str, printed.get("results") or ()))
        return Outline(self.name, names, sizes) if names or sizes else None

    def status(self, deadline: Deadline) -> Status:
        paused, info = (
            self.ask_if_known(r, None, deadline) for r in ("/is_paused", "/weight_info")
        )
        return Status(found_in(paused, "is_paused"), found_in(info, "weight_version"))

    def is_asleep(self, deadline: Deadline) -> bool:
        metrics = self._metrics(deadline)  # /is_sleeping says yes to any pause
        return bool(metrics.get("weights_offloaded") or metrics.get("discard_all"))

    def pause(self, running: Running, deadline: Deadline) -> None:
        while running == "wait":
            if self._has_begun_requests_waiting(deadline):
                rest(deadline)
                continue
            # Unlike /pause?mode=wait, which answers new requests with 503, this queues them.
            self._has_slept = True
            if self.ask_if_known("/sleep?level=0&mode=wait", {}, deadline) is None:
                self._has_slept = False
                break
            if not self._has_begun_requests_waiting(deadline):
                running = "keep"
            else:
                self.resume(deadline)
        self.ask(f"/pause?mode={running}", {}, deadline)

    def _has_begun_requests_waiting(self, deadline: Deadline) -> bool:
        """Whether it may have. Short of memory, vLLM puts a running request back into its queue,
        and does not wait for that one, which would then go on with the new weights.
        """
        metrics = self._metrics(deadline)
        count = metrics.get("num_preemptions_total", 0)
        if not (count and metrics.get("num_requests_waiting")):
            self._harmless_preemptions = count
        return count != self._harmless_preemptions

    def set_version(self, version: str, deadline: Deadline) -> bool:
        body = {"new_version": version}
        return self.ask_if_known("/update_weight_version", body, deadline) is not None

    def begin(self, deadline: Deadline) -> None:
        self.ask("/start_weight_update", {}, deadline)

    def end(self, version: str | None, deadline: Deadline) -> None:
        body = {} if version is None else {"weight_version": version}
        self.ask("/finish_weight_update", body, deadline)

    def resume(self, deadline: Deadline) -> None:
        self.ask("/resume", {}, deadline)
        if self._has_slept:  # or its metrics would go on saying so
            self.inquire("/wake_up?tags=scheduling", {}, deadline)
            self._has_slept = False

    def objections_to_part(self, pushed: Collection[str], missing: list[str]) -> Iterator[str]:
        """vLLM reloads in one of two ways, and each takes only some parts of a model."""
        mode = found_in(self._info, "vllm_env", "VLLM_RELOAD_MODE")
        may_fall_back = (
            self._setting("lora_config")
            or self._setting("model_config", "quantization")
            or self._setting("offload_config", "uva", "cpu_offload_gb")
            or self._setting("offload_config", "prefetch", "offload_group_size")
        )
        may_be_layerwise = (
            mode == "layerwise"
            or (mode == "auto" and may_fall_back)
            or not (mode or self.is_recent)
        )
        parameters = set(map(fused_name, pushed))
        modules = {name.rpartition(".")[0] for name in parameters} - {""}
        for name in missing:
            if mode in ("auto", "direct") and fused_name(name) not in parameters:
                yield (
                    f"{self.name} refuses an update without {name!r}; push the whole model, or "
                    "start it with VLLM_RELOAD_MODE=layerwise"
                )
            elif may_be_layerwise and fused_name(name).rpartition(".")[0] in modules:
                yield f"{self.name} would erase {name!r}, which is part of a module that you push"

    def cure_for(self, refusal: Refusal) -> str:
        return _FLAGS if "not configured" in refusal.reason else super().cure_for(refusal)


class _VllmLink(Link[_Vllm]):
    """A request is one broadcast, so a worker fails only after every worker has all of it.

    vLLM hears of its workers' errors in the order of their ranks. If one failed with a broadcast
    still to come, the first would wait in that for good, and the server with it.
    """

    def __init__(self, engines: list[_Vllm], device: int) -> None:
        super().__init__(engines, device)
        if len({engine.is_recent for engine in engines}) > 1:
            raise UnsupportedError(
                f"VLLM: releases before {_PADS[0]}.{_PADS[1]} pack tensors in another way than "
                "later ones; give those servers a VLLM object of their own"
            )

    def invite(self, deadline: Deadline) -> None:
        uid = _nccl.unique_id()
        common = {"nccl_unique_id_b64": base64.b64encode(uid).decode(), "world_size": self.size}
        common |= {"packed": True, "packed_buffer_size_bytes": _NEVER_FULL}

        def body(engine: _Vllm) -> object:
            return {"init_info": common | {"rank_offset": self.offsets[engine]}}

        def join(requests: Requests) -> None:
            self.join(uid, requests)
            with self.channel(requests) as channel:  # each worker warms up with this sum
                channel.reserve(4)
                channel.upload(struct.pack("f", 0))
                at, code = channel.bucket, COLLECTIVES["all_reduce"].code
                channel.issue(code, at, at, 1, 0, None, TYPE_NAMES.index("float32"))

        self.exchange("/init_weight_transfer_engine", body, join, deadline)

    def update(self, views: Mapping[str, View], version: str | None, deadline: Deadline) -> None:
        step = _ALIGNMENT if self.engines[0].is_recent else 1
        # Without padding, only wide types before narrow ones stay aligned.
        names = list(views) if step > 1 else sorted(views, key=lambda name: -views[name].item_size)
        ordered, places, size = [views[name] for name in names], [], 0
        for view in ordered:
            if view.size:
                size += -size % step
                places.append((size, view))
                size += view.size
        spec = Spec("uint8", (size,), ordered[0].kind.library, ordered[0].on_host)
        packed = new_view(spec, self.device)
        streams = streams_of(packed, *ordered)

        def send(requests: Requests) -> None:
            with self.channel(requests, streams) as channel:
                for offset, view in places:
                    channel.copy(packed.pointer + offset, view.pointer, view.size)
                broadcast(channel, packed, "uint8")

        dtypes, shapes = [view.dtype for view in ordered], [view.shape for view in ordered]
        body = {"update_info": {"names": names, "dtype_names": dtypes, "shapes": shapes}}
        self.exchange("/update_weights", lambda _: body, send, deadline)

    def dismiss(self, engine: _Vllm, deadline: Deadline) -> None:
        engine.ask("/shutdown_weight_transfer_engine", {}, deadline)  # its workers abort, as we do


class VLLM(Pusher):
    """A client of unmodified vLLM servers, at one URL or several. Use it in a `with` block.

    With `group`, a torch process group, all its ranks make every call, and the first talks to the
    servers. `checkpoint` is the folder, or the name on the Hugging Face Hub, of the model that they
    serve, for when they do not name one that this machine has. `timeout` limits each wait for them,
    also for one that is still starting, and is by default ten minutes.

    If data-parallel ranks have URLs of their own, list them all. Requests use no proxy. Only a
    checkpoint's headers are read. Without one, the server is asked for its parameters' names, which
    it tells only with their checksums, so that takes a while once. It also tells the sizes of all
    but its experts.

    By default vLLM wants some of every parameter, and with `VLLM_RELOAD_MODE=layerwise` it takes
    any set of whole modules. `push` refuses a part that it would not take. When vLLM is short of
    memory, it puts running requests back into its queue, so `running="wait"` also waits until the
    server's metrics show that queue empty.
    """

    __module__ = "ncclink.weights"
    _engine_kind, _link_kind = _Vllm, _VllmLink
