"""A CuPy step inside a torch training loop, on the one communicator that torch already has.

On GPUs:      torchrun --nproc-per-node=2 cupy_step_in_torch_loop.py
Without any:  ncclink host torchrun --nproc-per-node=2 cupy_step_in_torch_loop.py
"""

import os

import torch
import torch.distributed as dist
from cupy.cuda import nccl
from torch.nn.parallel import DistributedDataParallel

import ncclink.torch


def sum_with_cupy(communicator: nccl.NcclCommunicator, values: torch.Tensor) -> None:
    """Stands for existing CuPy code, which wants a communicator, addresses and a stream."""
    stream = torch.cuda.current_stream().cuda_stream if values.is_cuda else 0
    pointer = values.data_ptr()
    communicator.allReduce(
        pointer, pointer, values.numel(), nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream
    )


def main() -> None:
    if ncclink.library_info().is_host:
        device = torch.device("cpu")
        dist.init_process_group("ncclink")  # torch's own NCCL backend needs a GPU
    else:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)

    comm = ncclink.borrow(dist.group.WORLD)
    for_cupy = ncclink.cupy.as_communicator(comm)

    torch.manual_seed(comm.rank)
    x = torch.randn(64, 4, device=device)
    model = DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        loss.backward()  # torch reduces the gradients
        optimizer.step()

        total = loss.detach().clone()
        sum_with_cupy(for_cupy, total)  # CuPy reduces the loss, on the same handle
        assert torch.allclose(total, comm.all_gather(loss.detach()).sum())
        losses.append(total.item() / comm.size)

    assert losses[-1] < losses[0] / 100
    if comm.rank == 0:
        print(f"mean loss over {comm.size} ranks: {losses[0]:.3f} -> {losses[-1]:.5f}")
    dist.destroy_process_group()
    assert comm.closed


if __name__ == "__main__":
    main()
