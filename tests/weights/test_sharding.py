"""Shards of one torch world arrive in the shards of another."""

import itertools
import os

import pytest

from ncclink import refs, weights
from tests.support.processes import GPU_TORCH, HOST, on_ranks

TRAINERS = 4
SEEDS = int(os.environ.get("WEIGHT_SEEDS", 30))


def own_world(comm, folder):
    """The trainers have one torch world, and the workers another."""
    import torch.distributed as dist

    sends = comm.rank < TRAINERS
    size, rank = (TRAINERS, comm.rank) if sends else (comm.size - TRAINERS, comm.rank - TRAINERS)
    dist.init_process_group("gloo", f"file://{folder}/{sends}", world_size=size, rank=rank)
    return sends


def random_models_arrive_or_are_refused(comm, sends):
    from tests.weights.random_models import FAULTS, Cases

    outcomes = set(map(Cases(comm, sends).check, range(SEEDS)))
    assert outcomes == {None, *FAULTS}


def a_whole_tensor_is_compared_with_shards_of_it(comm, sends):
    import torch
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    x = torch.arange(12.0).view(3, 4)
    mesh, into = sends and DeviceMesh("cpu", [0, 1]), {"x": torch.zeros(3, 4)}
    source = {
        "x": distribute_tensor(x, mesh, [Shard(1)], src_data_rank=None) if comm.rank < 2 else x
    }
    weights.send(comm, source) if sends else weights.receive(comm, into)
    assert sends or torch.equal(into["x"], x)
    x[2, 3] += comm.rank in (2, 3)
    with pytest.raises(ValueError, match=r"'x'\[0:3, 2:4\] differs between the senders 1 and 2"):
        weights.send(comm, source) if sends else weights.receive(comm, into)


def make_model(seed):
    import torch

    torch.manual_seed(seed)
    layers = torch.nn.Linear(6, 10), torch.nn.Linear(10, 7), torch.nn.BatchNorm1d(7)
    return torch.nn.Sequential(*layers, torch.nn.Linear(7, 1))


def torchs_own_parallel_models_arrive(comm, sends):
    import torch
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    def tensor_parallel(model, mesh):
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})

    def ddp(model):
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        model[2].running_mean += comm.rank  # as after a step, when the first rank's count
        return wrapped

    def stage(model):
        return torch.nn.ModuleDict({str(comm.rank): model[comm.rank]})

    line = init_device_mesh("cpu", (TRAINERS if sends else 2,))
    square = sends and init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    trainers = [
        lambda model: fully_shard(model, mesh=line),
        lambda model: fully_shard(model, mesh=square),
        lambda model: tensor_parallel(model, line),
        lambda model: fully_shard(tensor_parallel(model, square["tensor"]), mesh=square["data"]),
        ddp,
        stage,
    ]
    for seed, (trainer, is_plain) in enumerate(itertools.product(trainers, (True, False))):
        if sends:
            weights.send(comm, trainer(make_model(seed)))
            continue
        model = make_model(99) if is_plain else tensor_parallel(make_model(99), line)
        weights.receive(comm, into=model)
        got = {n: getattr(x, "full_tensor", lambda x=x: x)() for n, x in model.state_dict().items()}
        torch.testing.assert_close(got, dict(make_model(seed).state_dict()), rtol=0, atol=0)


def what_fsdp_has_gathered_is_neither_kept_nor_written(comm, sends):
    """It keeps its root's weights after a forward pass. One worker has nothing of the last bias."""
    import torch
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    x, wanted = torch.ones(2, 6), make_model(1).eval()
    model = wanted if sends else fully_shard(make_model(2), mesh=init_device_mesh("cpu", (2,)))
    shards = model.eval().state_dict()

    def sync(source, into):
        weights.send(comm, source) if sends else weights.receive(comm, into)

    with torch.no_grad():
        for source, into in ((wanted, model), (make_model(3).eval(), shards)):
            model(x)
            sync(source, into)
            assert sends or torch.equal(model(x), source(x))
        source[3].bias.fill_(7)
        sync({"bias": source[3].bias}, {"bias": shards["3.bias"]})
        assert sends or torch.equal(model(x), source(x))

    gathered = dict(model.named_parameters())
    with pytest.raises(ValueError, match="FSDP has gathered"):
        sync(gathered, gathered)
    with pytest.raises(ValueError, match="FSDP has gathered"):
        refs.fetch(comm, refs.share(comm, refs.of_module(model)), into=model)


def other_placements_are_refused_by_name(comm, sends):
    import torch
    from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh = init_device_mesh("cpu", (TRAINERS if sends else 2,))
    for placement, shape, text in [
        (Partial(), (2,), "has the placement Partial"),
        (_StridedShard(0, split_factor=2), (8,), "has the placement _StridedShard"),
        (Shard(0), (3,), r"has a local tensor of shape \(2,\)"),
    ]:
        x = DTensor.from_local(torch.ones(2), mesh, [placement], shape=shape, stride=(1,))
        with pytest.raises(TypeError, match=rf"source\['x'\] {text}"):
            weights.send(comm, {"x": x}) if sends else list(weights.receive(comm))


def replicas_share_the_sending(comm, sends):
    import torch

    from tests.weights.random_models import moved_bytes

    state = {"large": torch.full((4 << 20,), float(sends))}
    state |= {f"small {i}": torch.ones(1000) for i in range(40)}
    moved = moved_bytes(weights.send if sends else weights.receive, comm, state)
    assert moved == sum(x.nbytes for x in state.values()) // (2 if sends else 1)
    assert state["large"].min() == 1


@on_ranks(TRAINERS + 2, (HOST,), env={"OMP_NUM_THREADS": "1"})
def test_four_trainers_and_two_workers(comm, tmp_path):
    """The parts share their processes, which are slow to start."""
    import torch.distributed as dist

    sends = own_world(comm, tmp_path)
    random_models_arrive_or_are_refused(comm, sends)
    a_whole_tensor_is_compared_with_shards_of_it(comm, sends)
    torchs_own_parallel_models_arrive(comm, sends)
    what_fsdp_has_gathered_is_neither_kept_nor_written(comm, sends)
    other_placements_are_refused_by_name(comm, sends)
    replicas_share_the_sending(comm, sends)
    dist.destroy_process_group()


@on_ranks(2, (GPU_TORCH,))
def test_converted_and_strided_tensors_arrive_on_gpus(comm):
    import torch

    torch.manual_seed(0)
    state = {str(n): torch.randn(n, 1001, device="cuda").T for n in (1, 100, 9000)}
    if comm.rank == 0:
        return weights.send(comm, state, dtype=torch.bfloat16)
    into = {name: torch.zeros_like(x, dtype=torch.bfloat16) for name, x in state.items()}
    weights.receive(comm, into)
    assert all(torch.equal(into[name], x.bfloat16()) for name, x in state.items())
    return None
