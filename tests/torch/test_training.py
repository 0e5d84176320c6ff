"""Training on our backend ends with the same weights as on gloo."""

import numpy as np
import pytest

import ncclink
from tests.support.arrays import cupy_communicator
from tests.support.processes import HOST, on_ranks


def train(style, group):
    import torch
    import torch.distributed._functional_collectives as functional
    from torch import nn
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    start = [parameter.detach().clone() for parameter in model.parameters()]
    mesh = DeviceMesh.from_group(group, "cpu")
    if style == "ddp":
        model = nn.parallel.DistributedDataParallel(
            model, process_group=group, find_unused_parameters=True
        )
    elif style == "fsdp2":
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
    elif style == "dtensor":
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 if style == "dtensor" else 1 + group.rank())
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(5, 6)).square().mean().backward()
        if style == "functional":
            for parameter in model.parameters():
                flat = functional.all_reduce(parameter.grad, "sum", group).flatten().repeat(2)
                flat = functional.reduce_scatter_tensor(flat, "max", 0, group).repeat(2)
                flat = functional.all_to_all_single(flat, None, None, group)
                flat = functional.broadcast(functional.all_gather_tensor(flat, 0, group), 0, group)
                parameter.grad.copy_(flat.view(4, *parameter.shape).mean(0))
        optimizer.step()
    end = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    assert not any(map(torch.equal, start, end))
    return end


@pytest.mark.parametrize("source", ["ours", "cupy", "init_process_group"])
@on_ranks(2, [HOST], env={"PYTHONWARNINGS": "ignore"})
def test_ddp_fsdp2_dtensor_and_functional_collectives_match_gloo(comm, source):
    import torch
    import torch.distributed as dist

    import ncclink.torch

    if source == "init_process_group":
        dist.init_process_group("ncclink")
        ours, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
    else:
        dist.init_process_group("gloo")
        lender = comm
        if source == "cupy":
            uid = comm.broadcast(np.frombuffer(ncclink.unique_id(), np.int8).copy(), root=0)
            lender = ncclink.borrow(cupy_communicator(2, comm.rank, uid.tobytes()))
        ours, gloo = ncclink.torch.as_process_group(lender), dist.group.WORLD
    for style in ("ddp", "fsdp2", "dtensor", "functional"):
        torch.testing.assert_close(
            train(style, ours), train(style, gloo), rtol=0, atol=1e-7, msg=style
        )
    dist.destroy_process_group()


@on_ranks(2, [HOST])
def test_ddp_needs_no_default_group(comm):
    import torch

    torch.manual_seed(comm.rank)
    group = ncclink.torch.as_process_group(comm)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
    model(torch.full((1, 2), comm.rank + 1.0)).sum().backward()
    weights = comm.all_gather(model.module.weight.detach())
    assert torch.equal(*weights) and model.module.weight.grad.tolist() == [[1.5, 1.5]]
