"""An FSDP trainer updates tensor-parallel workers, which have a torch world of their own.

On 4 GPUs:    python weight_sync.py
Without any:  ncclink host python weight_sync.py
"""

import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ncclink
from ncclink import weights

PROCESSES = 4  # two trainers, and then two workers


def run(rank: int, folder: str) -> None:
    is_trainer = rank < 2
    gpu = None if ncclink.library_info().is_host else rank % torch.cuda.device_count()
    device, backend = ("cpu", "gloo") if gpu is None else ("cuda", "nccl")
    if gpu is not None:
        torch.cuda.set_device(gpu)
    dist.init_process_group(backend, f"file://{folder}/{is_trainer}", world_size=2, rank=rank % 2)
    mesh = init_device_mesh(device, (2,))

    torch.manual_seed(is_trainer)  # so that the two models start out different
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    if is_trainer:
        fully_shard(model.to(device), mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    else:
        parallelize_module(model.to(device), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    # One communicator joins all four. Across machines, use Communicator.from_address.
    store = dist.FileStore(f"{folder}/sync", PROCESSES)
    with ncclink.Communicator.from_store(store, PROCESSES, rank, device=gpu, timeout=120) as comm:
        for step in range(3):
            if is_trainer:
                optimizer.zero_grad()
                model(torch.randn(16, 8, device=device)).square().mean().backward()
                optimizer.step()
                weights.send(comm, model)
            else:
                weights.receive(comm, into=model)

            with torch.no_grad():
                answers = comm.all_gather(model(torch.ones(1, 8, device=device)).clone())
            assert torch.allclose(answers, answers[0], atol=1e-5)
            if rank == 0:
                print(f"sync {step}: all {PROCESSES} processes answer {answers[0, 0]:.4f}")
    dist.destroy_process_group()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder,), PROCESSES)


if __name__ == "__main__":
    main()
