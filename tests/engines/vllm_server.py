"""vLLM's routes, client, worker and transfer engine, with no scheduler or model runner."""

from types import SimpleNamespace
from unittest import mock

import fastapi
import torch
from vllm.config import DeviceConfig, ParallelConfig, VllmConfig, WeightTransferConfig
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.entrypoints.rl.online import api_router
from vllm.entrypoints.serve.exception_handling.register import init_exception_handler
from vllm.entrypoints.serve.instrumentator import basic
from vllm.model_executor.model_loader.reload import direct
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.worker.gpu_worker import Worker

from tests.engines.serving import Model, Workers, digests

# A real one is read from a checkpoint.
MODEL_CONFIG = SimpleNamespace(
    word_embeddings_untied_by_checkpoint=False, quantization=None, dtype=torch.bfloat16
)


class Core:
    is_paused = False

    async def collective_rpc_async(self, method, timeout, arguments, options):
        return workers.call(method, *arguments, **options or {})

    async def pause_generation_async(self, mode, clear_cache):
        self.is_paused = True

    async def resume_scheduler_async(self):
        self.is_paused = False


def make_worker(config):
    torch.cuda.set_stream(torch.cuda.current_stream())  # with no GPU, vLLM picks none itself
    worker, model = Worker(config, workers.rank, workers.rank, ""), Model()
    # As after a first load, so that vLLM knows which weights each update must bring.
    direct.track_loaded_params(model)
    model.load_weights(model.state_dict().items())
    direct.record_checkpoint_layout(model)
    worker.model_runner = SimpleNamespace(
        get_model=lambda: model, on_target_weights_replaced=lambda: None
    )
    worker.digests = lambda: digests(model.state_dict())
    if workers.has_flag:
        engine = worker.weight_transfer_engine = WeightTransferEngineFactory.create_engine(
            WeightTransferConfig(backend="nccl"), config, torch.device("cuda", 0), model
        )
        engine.model_config = engine._default_model_config = MODEL_CONFIG
    return worker


def make_app(config):
    client = object.__new__(AsyncLLM)  # its constructor would start a whole engine
    client.vllm_config, client.engine_core, client.renderer = config, core, mock.AsyncMock()
    client.shutdown = lambda: None
    app = fastapi.FastAPI()
    app.state.engine_client, app.state.args = client, SimpleNamespace(log_error_stack=False)
    app.include_router(api_router.router)
    app.include_router(basic.router)
    init_exception_handler(app)
    return app


workers, core = Workers(), Core()
config = VllmConfig(
    device_config=DeviceConfig("cuda"),
    parallel_config=ParallelConfig(tensor_parallel_size=workers.size),
)
workers.serve(make_worker(config), make_app(config), lambda: core.is_paused)
