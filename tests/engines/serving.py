"""What both servers share. Each worker is a process, and the first also answers HTTP."""

import contextlib
import hashlib
import os
import socket
import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist
import uvicorn

from ncclink._bindings._locate import host_environment
from tests import doubles
from tests.support import LOOPBACK

KEY = "the-admin-key"
LAYOUT = {
    "first": (torch.bfloat16, (3, 5)),
    "scalar": (torch.float32, ()),
    "empty": (torch.float16, (0, 2)),
    "odd": (torch.float8_e4m3fn, (7,)),
    "counts": (torch.int64, (2, 3)),
    "large": (torch.float32, (1100, 1000)),
    "last": (torch.float16, (9,)),
}


def digests(state):
    return {
        name: hashlib.sha256(x.cpu().flatten().view(torch.uint8).numpy()).hexdigest()
        for name, x in state.items()
    }


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, (dtype, shape) in LAYOUT.items():
            zeros = torch.zeros(shape, dtype=dtype).cuda()
            self.register_parameter(name, torch.nn.Parameter(zeros, requires_grad=False))

    def load_weights(self, pairs):
        loaded = set()
        for name, x in pairs:
            if name not in LAYOUT:
                raise ValueError(f"this model has no {name}")
            assert (x.dtype, x.shape) == LAYOUT[name]
            getattr(self, name).data.copy_(x)
            loaded.add(name)
        return loaded


class Workers:
    """Takes the place of an engine's scheduler and the queues that lead to it."""

    def __init__(self):
        store, rank, size, self._listener, has_flag = sys.argv[1:]
        self.rank, self.size, self.has_flag = int(rank), int(size), has_flag == "True"
        dist.init_process_group("gloo", f"file://{store}", rank=self.rank, world_size=self.size)

    def call(self, method, *arguments, **options):
        dist.broadcast_object_list([(method, arguments, options)], src=0)
        results = self._run(method, arguments, options)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def _run(self, method, arguments, options):
        try:
            result = getattr(self._worker, method)(*arguments, **options)
        except Exception as error:
            result = RuntimeError(str(error))
        results = [None] * self.size
        dist.all_gather_object(results, result)
        return results

    def serve(self, worker, app, is_paused):
        self._worker = worker
        while self.rank:
            dist.broadcast_object_list(order := [None], src=0)
            self._run(*order[0])

        @app.get("/state")
        async def state():
            return {"is_paused": is_paused(), "weights": self.call("digests")}

        config = uvicorn.Config(app, lifespan="off", log_level="warning")
        uvicorn.Server(config).run([socket.socket(fileno=int(self._listener))])


@contextlib.contextmanager
def started(engine, size, has_flag=True):
    """Gives a URL at once. A request waits until the server is up, and fails if it has died."""
    private = LOOPBACK | {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("NCCL")}
    environment = host_environment(inherited | private | doubles.cuda_environment())
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            for rank in range(size):
                arguments = f"{folder}/store", rank, size, listener.fileno(), has_flag
                process = subprocess.Popen(
                    [sys.executable, "-m", f"tests.engines.{engine}_server", *map(str, arguments)],
                    env=environment,
                    cwd=doubles.ROOT,
                    pass_fds=[listener.fileno()] if rank == 0 else [],
                )
                stack.enter_context(process)
                stack.callback(process.kill)
        yield url
