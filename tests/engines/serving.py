"""Starts whole vLLM and SGLang servers on the CPU, and asks them as their users would.

They run over the host library and on loopback. Their routes, schedulers, caches, receivers and
loaders are their own, and only kernels and CUDA are replaced.
"""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request

from ncclink import weights
from ncclink._bindings._locate import host_environment
from tests import doubles
from tests.support import LOOPBACK
from tests.support.processes import TIMEOUT

KEY = "the-admin-key"
# Without these, the engines look for their address, or for models, on the network, and report use.
_PRIVATE = LOOPBACK | {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}
_ON_THE_CPU = {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Server:
    replica = None  # the data-parallel one that is to answer

    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def client(self, **options):
        return self.client_kind(self.url, **{"api_key": KEY, "timeout": TIMEOUT} | options)

    def read(self, route, body=None):
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        headers |= {} if self.replica is None else {"X-data-parallel-rank": str(self.replica)}
        sent = None if body is None else json.dumps(body).encode()
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        request = urllib.request.Request(self.url + route, sent, headers)
        with without_proxy.open(request, timeout=TIMEOUT) as reply:
            return reply.read().decode()

    def ask(self, route, body=None):
        return json.loads(self.read(route, body))


class Vllm(Server):
    client_kind = weights.VLLM
    pause, resume = ("/pause", {}), ("/resume", {})
    long_answer = 100  # tokens, which take several seconds

    def command(self, model, workers=1, replicas=1, cache_bytes=100_000_000):
        options = f"""
            --tensor-parallel-size {workers} --data-parallel-size {replicas} --api-server-count 1
            --worker-cls tests.engines.vllm_worker.Worker
            --weight-transfer-config {{"backend":"nccl"}} --enforce-eager
            --compilation-config {{"custom_ops":["none"]}} --block-size 32
            --kernel-config {{"enable_jit_warmup":false}} --kv-cache-memory-bytes {cache_bytes}
            --max-model-len 128 --max-num-seqs 8
        """
        return ["vllm.entrypoints.cli.main", "serve", model, *options.split()]

    def environment(self):
        return {
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "CUDA_VISIBLE_DEVICES": "",
        }

    def generate(self, prompt, length):
        """Greedy tokens, and their log-probabilities."""
        settings = {"max_tokens": length, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        body = {"token_ids": prompt, "sampling_params": settings | {"detokenize": False}}
        (choice,) = self.ask("/inference/v1/generate", body)["choices"]
        entries = (choice["logprobs"] or {}).get("content") or ()
        return choice["token_ids"] or [], [entry["logprob"] for entry in entries]

    def metric(self, name):
        return float(re.search(rf"^vllm:{name}\S* (\S+)$", self.read("/metrics"), re.M)[1])

    def running(self):
        return self.metric("num_requests_running")

    def version(self):
        return self.ask("/weight_info")["weight_version"]


class Sglang(Server):
    client_kind = weights.SGLang
    pause, resume = ("/pause_generation", {}), ("/continue_generation", {})
    long_answer = 500

    def command(self, model):
        options = f"""
            --device cpu --attention-backend torch_native --sampling-backend pytorch
            --grammar-backend none --max-total-tokens 4096 --context-length 512
            --max-running-requests 8 --disable-overlap-schedule --sleep-on-idle
            --admin-api-key {KEY}
        """
        return ["tests.engines.sglang_server", "--model-path", model, *options.split()]

    def environment(self):
        return {"SGLANG_USE_CPU_ENGINE": "1"} | doubles.cuda_environment()

    def generate(self, prompt, length):
        settings = {"max_new_tokens": length, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": settings, "return_logprob": True}
        entries = self.ask("/generate", body)["meta_info"].get("output_token_logprobs") or ()
        return [entry[1] for entry in entries], [entry[0] for entry in entries]

    def running(self):
        return self.ask("/v1/loads")["loads"][0]["num_running_reqs"]

    def version(self):
        return self.ask("/model_info")["weight_version"]


@contextlib.contextmanager
def started(kind, model, **options):
    """Gives the server at once, while it is still starting."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = kind(port)
    command = [sys.executable, "-m", *server.command(str(model), **options)]
    command += f"--host 127.0.0.1 --port {port} --dtype float32 --skip-tokenizer-init".split()
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("NCCL")}
    environment = host_environment(inherited | _PRIVATE | _ON_THE_CPU | server.environment())
    with subprocess.Popen(command, env=environment, cwd=doubles.ROOT, process_group=0) as process:
        try:
            yield server
        finally:
            os.killpg(process.pid, signal.SIGKILL)
