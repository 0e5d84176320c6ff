"""`python -m tests.engines.sglang_server ARGUMENT...`: a whole SGLang server on the CPU.

Its workers import this module too. They receive with torch's own NCCL backend, into the memory of
the CUDA stand-in, and see no GPU otherwise.
"""

import dataclasses
import sys

import torch

import tests.engines.without_kernels  # noqa: F401

torch.cuda.is_available, torch.cuda.memory_reserved = lambda: False, lambda: 0

from sglang.srt.model_executor.model_runner_components import weight_updater  # noqa: E402

receive = weight_updater.WeightUpdater.receive_weights_from_distributed


def receive_through_the_stand_in(updater, **request):
    pairs = receive(dataclasses.replace(updater, device="cuda"), **request)
    return [(name, x.cpu()) for name, x in pairs]


weight_updater.WeightUpdater.receive_weights_from_distributed = receive_through_the_stand_in

if __name__ == "__main__":
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import prepare_server_args

    launch_server(prepare_server_args(sys.argv[1:]))
