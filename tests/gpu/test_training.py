"""Two ranks with half a batch each end with the weights of one process with the whole batch."""

import copy

from tests.support.processes import GPU_TORCH, TORCH_CPU, on_ranks


def train(model, x, target):
    import torch

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        (model(x) - target).square().mean().backward()
        optimizer.step()


def with_ddp(model, group, device):
    import torch

    # Small buckets, so that reductions run beside the rest of backward.
    return torch.nn.parallel.DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.1)


def with_fsdp2(model, group, device):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(group, device)
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)
    return model


def check_against_one_process(wrap, group, device):
    import torch
    from torch import nn
    from torch.distributed.tensor import DTensor

    torch.manual_seed(0)
    alone = nn.Sequential(
        nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 3)
    )
    x, target = torch.randn(16, 32), torch.randn(16, 3)
    model = wrap(copy.deepcopy(alone).to(device), group, device)
    train(alone, x, target)
    train(model, *(whole.chunk(2)[group.rank()].to(device) for whole in (x, target)))
    ours = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    torch.testing.assert_close(
        [p.detach().cpu() for p in ours],
        [p.detach() for p in alone.parameters()],
        rtol=1e-4,
        atol=1e-5,
        msg=lambda text: f"{wrap.__name__}: {text}",
    )


@on_ranks(2, (TORCH_CPU, GPU_TORCH), env={"OMP_NUM_THREADS": "1"})
def test_ddp_and_fsdp2_match_one_process_on_our_backend_and_on_a_lent_group(comm, arrays):
    import torch.distributed as dist

    import ncclink.torch

    dist.init_process_group("ncclink")
    for group in (dist.group.WORLD, ncclink.torch.as_process_group(comm)):
        for wrap in (with_ddp, with_fsdp2):
            check_against_one_process(wrap, group, arrays.device)
    dist.destroy_process_group()
