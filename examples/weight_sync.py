"""A trainer pushes its weights to two inference workers, which have a torch world of their own.

On 3 GPUs:    python weight_sync.py
Without any:  ncclink host python weight_sync.py
"""

import tempfile

import torch
import torch.distributed as dist

import ncclink
from ncclink import refs

TRAINER, PROCESSES = 0, 3


def run(rank: int, folder: str) -> None:
    # Two separate worlds: the trainer's has one rank, and the workers' has two.
    world, size, world_rank = ("train", 1, 0) if rank == TRAINER else ("serve", 2, rank - 1)
    dist.init_process_group("gloo", f"file://{folder}/{world}", world_size=size, rank=world_rank)

    gpu = None if ncclink.library_info().is_host else rank % torch.cuda.device_count()
    device = "cpu" if gpu is None else f"cuda:{gpu}"
    torch.manual_seed(rank)  # so that they start out different
    layers = torch.nn.Linear(8, 32), torch.nn.BatchNorm1d(32), torch.nn.Linear(32, 1)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    prompt = torch.ones(1, 8, device=device)

    # A second communicator joins all three. Across machines, use a TCPStore.
    store = dist.FileStore(f"{folder}/sync", PROCESSES)
    with ncclink.Communicator.from_store(store, PROCESSES, rank, device=gpu, timeout=120) as comm:
        weights = refs.share(comm, refs.of_module(model) if rank == TRAINER else None, TRAINER)
        for step in range(3):
            if rank == TRAINER:
                optimizer.zero_grad()
                model.train()(torch.randn(16, 8, device=device)).square().mean().backward()
                optimizer.step()

            refs.fetch(comm, weights, into=model)

            with torch.no_grad():
                outputs = comm.all_gather(model.eval()(prompt))
            assert torch.allclose(outputs, outputs[TRAINER])
            if rank == TRAINER:
                print(f"sync {step}: all {PROCESSES} processes answer {outputs[0].item():.4f}")

    dist.all_reduce(members := torch.ones(1))  # each world is as it was
    assert members.item() == size
    dist.destroy_process_group()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder,), PROCESSES)


if __name__ == "__main__":
    main()
