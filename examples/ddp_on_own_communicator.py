"""DistributedDataParallel on a communicator of one's own, with no default process group.

On GPUs:      torchrun --nproc-per-node=2 ddp_on_own_communicator.py
Without any:  ncclink host torchrun --nproc-per-node=2 ddp_on_own_communicator.py
"""

import torch
from torch.nn.parallel import DistributedDataParallel

import ncclink


def main() -> None:
    with ncclink.init(config=ncclink.Config(max_ctas=8)) as comm:
        device = "cpu" if ncclink.library_info().is_host else f"cuda:{comm.device}"
        torch.manual_seed(comm.rank)  # different weights and data on each rank
        x, layer = torch.randn(64, 4, device=device), torch.nn.Linear(4, 1).to(device)

        model = DistributedDataParallel(layer, process_group=ncclink.torch.as_process_group(comm))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(50):
            optimizer.zero_grad()
            (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
            optimizer.step()

        weights = comm.all_gather(layer.weight.detach())
        assert (weights == weights[0]).all() and (weights - 1).abs().max() < 0.01
        if comm.rank == 0:
            print(f"all {comm.size} ranks learned the weights {weights[0].tolist()}")


if __name__ == "__main__":
    main()
