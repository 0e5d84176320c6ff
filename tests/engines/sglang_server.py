"""SGLang's HTTP app and both its weight updaters, with no scheduler or model runner."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import tests.engines.without_kernels  # noqa: F401

# isort: split
import torch.distributed as dist
from sglang.srt.entrypoints import http_server
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.utils.aio_rwlock import RWLock

from tests.engines.serving import KEY, Model, Workers, digests

CALLS = (
    "init_weights_update_group",
    "begin_weight_update",
    "update_weights_from_distributed",
    "end_weight_update",
    "destroy_weights_update_group",
)


def make_worker():
    model = Model()
    unused = ("model_config", "update_model_fields", "recapture_cuda_graph", "get_model_runner")
    updater = WeightUpdater(
        tp_rank=workers.rank,
        device="cuda",
        gpu_id=0,
        custom_weight_loaders={},
        get_model=lambda: model,
        **dict.fromkeys(unused),
    )
    worker = object.__new__(TpModelWorker)  # its constructor would load a checkpoint
    worker._model_runner = SimpleNamespace(weight_updater=updater)
    manager = SchedulerWeightUpdaterManager(
        tp_worker=worker,
        draft_worker=None,
        memory_saver_adapter=None,
        flush_cache=lambda empty_cache: True,
        is_fully_idle=None,
        scheduler=mock.Mock(),
    )
    calls = {name: getattr(manager, name) for name in CALLS}
    return SimpleNamespace(**calls, digests=lambda: digests(model.state_dict()))


def make_front(settings):
    def forward(name):
        async def first_workers_reply(request):
            return workers.call(name, request)[:1]

        return first_workers_reply

    front = object.__new__(TokenizerManager)
    vars(front).update(
        {f"{name}_communicator": forward(name) for name in CALLS},
        **dict.fromkeys(["tokenizer_ipc_name", "mm_processor", "startup_time"]),
        server_args=settings,
        _is_pause=False,
        checkpoint_active=False,
        is_pause_cond=asyncio.Condition(),
        model_update_lock=RWLock(),
        auto_create_handle_loop=mock.Mock(),
        abort_request=mock.Mock(),
        _async_dispatch_to_scheduler=mock.AsyncMock(),
        get_internal_state=mock.AsyncMock(return_value=[]),
    )
    return front


workers = Workers()
flags = {"tp_size": workers.size, "admin_api_key": KEY if workers.has_flag else None}
front = make_front(get_context().override_server_args(**flags).install())
group = SimpleNamespace(world_size=workers.size, cpu_group=dist.group.WORLD)
get_parallel().override_permanently(tp_group=group)
http_server.set_global_state(SimpleNamespace(tokenizer_manager=front, scheduler_info={}))
http_server.app.state.openai_serving_chat = SimpleNamespace(
    supports_inline_system=False, supports_mistral_common_thinking=False
)
workers.serve(make_worker(), http_server.app, lambda: front.is_pause)
