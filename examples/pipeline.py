"""Trains a two-stage pipeline through send and recv, eagerly and then compiled.

On GPUs:      torchrun --nproc-per-node=2 pipeline.py
Without any:  ncclink host torchrun --nproc-per-node=2 pipeline.py
"""

import copy
from collections.abc import Callable

import torch
from torch.nn.functional import mse_loss

import ncclink
from ncclink import ops


def train(model: torch.nn.Module, step: Callable[[], torch.Tensor]) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(20):
        optimizer.zero_grad()
        step().backward()
        optimizer.step()


def main() -> None:
    with ncclink.init() as comm:
        assert comm.size == 2, "run this on two ranks"
        device = "cpu" if ncclink.library_info().is_host else f"cuda:{comm.device}"
        torch.manual_seed(0)
        x, target = torch.randn(32, 4).to(device), torch.randn(32, 1).to(device)
        first = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh())
        whole = torch.nn.Sequential(first, torch.nn.Linear(8, 1)).to(device)
        stage = copy.deepcopy(whole[comm.rank])
        # Because this requires grad, backward sends the activations' gradient to rank 0.
        like = torch.empty(32, 8, device=device, requires_grad=True)

        def step() -> torch.Tensor:
            if comm.rank == 0:
                return ops.send(stage(x), comm, 1)  # its backward receives that gradient
            return mse_loss(stage(ops.recv(like, comm, 0)), target)

        for run in (step, torch.compile(step, fullgraph=True)):
            train(stage, run)
            train(whole, lambda: mse_loss(whole(x), target))
            for ours, wanted in zip(stage.parameters(), whole[comm.rank].parameters(), strict=True):
                assert torch.allclose(ours, wanted, atol=1e-5)
        print(f"stage {comm.rank} learned the same weights as the whole model")


if __name__ == "__main__":
    main()
