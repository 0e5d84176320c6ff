"""A CuPy step inside a torch training loop, on the one communicator that torch already has.

After each of the optimiser's steps, CuPy prunes the weights where they lie, and measures the error
over all ranks' samples.

On GPUs:      torchrun --nproc-per-node=2 cupy_step_in_torch_loop.py
Without any:  ncclink host torchrun --nproc-per-node=2 cupy_step_in_torch_loop.py

CuPy cannot compute without a GPU, so there NumPy takes its place.
"""

import os

import cupy
import numpy
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ncclink.torch

SMALLEST_WEIGHT = 0.05


def prune_and_measure(
    comm: ncclink.Communicator, weight: torch.Tensor, errors: torch.Tensor
) -> torch.Tensor:
    """Zeroes the small weights in place, and returns the mean of all ranks' squared errors."""
    xp = cupy if weight.is_cuda else numpy
    with ncclink.stream():  # CuPy's kernels now run after torch's, and before its later ones
        weights = xp.from_dlpack(weight)  # no copy: this is the tensor's own memory
        weights *= abs(weights) >= SMALLEST_WEIGHT
        mean = xp.square(xp.from_dlpack(errors)).mean(axis=0)
        comm.all_reduce(mean, op="avg")  # a CuPy array, on torch's communicator
        return torch.from_dlpack(mean)


def main() -> None:
    if ncclink.library_info().is_host:
        device = torch.device("cpu")
        dist.init_process_group("ncclink")  # torch's own NCCL backend needs a GPU
    else:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)

    comm = ncclink.borrow(dist.group.WORLD)

    torch.manual_seed(comm.rank)
    x = torch.randn(64, 4, device=device)
    target = x[:, :2].sum(1, keepdim=True)  # so the last two weights should end as zeros
    model = DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    weight, losses = model.module.weight.detach(), []
    for _ in range(20):
        optimizer.zero_grad()
        errors = model(x) - target
        loss = errors.square().mean()
        loss.backward()  # torch reduces the gradients
        optimizer.step()

        mean = prune_and_measure(comm, weight, errors.detach())
        assert torch.allclose(mean, comm.all_gather(loss.detach()).mean())
        losses.append(mean.item())

    assert losses[-1] < losses[0] / 100 and weight[0, 2:].tolist() == [0, 0]
    if comm.rank == 0:
        print(f"mean loss over {comm.size} ranks: {losses[0]:.3f} -> {losses[-1]:.5f}")
    dist.destroy_process_group()
    assert comm.closed


if __name__ == "__main__":
    main()
