"""Seeded programs in which one rank makes another call, and correct ones in which ranks differ in
every way that they may: python -m tests.faults.disagreement 200

All programs of a run share three processes, and each has a communicator of its own.
"""

import ctypes
import functools
import random
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

import ncclink
from ncclink._watch import _referee
from ncclink.testing._placement import Placement
from ncclink.testing._ranks import run_on_gpus
from tests import doubles
from tests.doubles.control import Unkind
from tests.support.processes import LOOPBACK, on_unkind_library
from tests.support.timing import await_true

RANKS, PATIENCE = 3, 60
ENGINES = ("simulated", "unkind")
REDUCING, ROOTED = ("all_reduce", "reduce", "reduce_scatter"), ("broadcast", "reduce")
COLLECTIVES = (*REDUCING, "broadcast", "all_gather", "all_to_all")
# For each fault, the calls that can have it. The backend flattens what it reduces and scatters.
FAULTS = {
    "type": (*COLLECTIVES, "transfer"),
    "count": (*COLLECTIVES, "transfer"),
    "shape": ("all_reduce", "broadcast", "all_gather", "all_to_all", "transfer"),
    "reduction": REDUCING,
    "root": ROOTED,
    "tag": ("transfer",),
    "order": COLLECTIVES,
}
WAYS = ("call", "op", "backend")
NCCL_FLOAT32 = 7


class Step(NamedTuple):
    name: str
    way: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    op: str = "sum"
    root: int = 0  # or the sender of a transfer, which goes to the next rank
    tag: int = 0

    def count(self):
        """As NCCL gets it. Each step of a program has its own."""
        elements = self.shape[0] * self.shape[1]
        return elements // RANKS if self.name in ("reduce_scatter", "all_to_all") else elements


def draw_step(draw, place, names=(*COLLECTIVES, "transfer"), ways=WAYS):
    shape = 2 * RANKS, RANKS * (101 + 2 * place)
    return Step(draw.choice(names), draw.choice(ways), shape, root=draw.randrange(RANKS))


def make(step, comm, group):
    import torch

    x = torch.empty(step.shape, dtype=getattr(torch, step.dtype), device="cuda")
    name, options = step.name, {"op": step.op} if step.name in REDUCING else {}
    if name == "transfer":
        ends = step.root, (step.root + 1) % RANKS
        if comm.rank not in ends:
            return
        name, options = ("send", "recv")[ends.index(comm.rank)], {"peer": sum(ends) - comm.rank}
    elif name in ROOTED:
        options["root"] = step.root
    if step.way == "call":
        getattr(comm, name)(x, **options)
    elif step.way == "op":
        getattr(ncclink.ops, name)(x, comm, **options)
    else:
        through_backend(name, x, step, options.get("peer"), group)


def through_backend(name, x, step, peer, group):
    import torch.distributed as dist

    op = getattr(dist.ReduceOp, step.op.upper())
    match name:
        case "send" | "recv":
            getattr(group, name)([x], peer, step.tag).wait()
        case "all_reduce":
            dist.all_reduce(x, op, group)
        case "reduce":
            dist.reduce(x, op=op, group=group, group_dst=step.root)
        case "broadcast":
            dist.broadcast(x, group=group, group_src=step.root)
        case "all_gather":
            dist.all_gather_into_tensor(x.new_empty(RANKS * x.numel()), x, group)
        case "reduce_scatter":
            dist.reduce_scatter_tensor(x.new_empty(x.numel() // RANKS), x, op, group)
        case "all_to_all":
            dist.all_to_all_single(x.new_empty(x.shape), x, group=group)


# ---- One rank makes another call ----


def spoil(steps, place, fault):
    step = steps[place]
    rows, columns = step.shape
    steps[place] = {
        "type": step._replace(dtype="int32"),
        "count": step._replace(shape=(rows, columns + RANKS)),
        "shape": step._replace(shape=(columns, rows)),
        "reduction": step._replace(op="max"),
        "root": step._replace(root=(step.root + 1) % RANKS),
        "tag": step._replace(tag=5),
        "order": steps[place + 1],
    }[fault]
    if fault == "order":
        steps[place + 1] = step


def run_faulty(seed, comm, group):
    draw, fault = random.Random(seed), list(FAULTS)[seed % len(FAULTS)]
    way = "backend" if fault == "tag" else WAYS[seed % len(WAYS)]
    steps, place = [draw_step(draw, each) for each in range(8)], draw.randrange(7)
    for each in range(place, place + 1 + (fault == "order")):
        steps[each] = draw_step(draw, each, FAULTS[fault], [way])
    usual, odd = steps[place], steps.copy()
    victim = (usual.root + draw.randrange(2 if usual.name == "transfer" else RANKS)) % RANKS
    spoil(odd, place, fault)
    end = draw.choice([comm.barrier, comm.close, lambda: await_true(comm.synchronize)])
    with pytest.raises(ncclink.MismatchError) as caught:
        for step in odd if comm.rank == victim else steps:
            make(step, comm, group)
        end()
    lines = str(caught.value).splitlines()[1:]
    assert len(lines) == 2 and sum(f"rank {victim} called" in line for line in lines) == 1, lines
    for line in lines:
        step = odd[place] if f"rank {victim} called" in line else usual
        names = ("send", "recv") if step.name == "transfer" else [step.name]
        assert any(f"called {name}(count={step.count()}," in line for name in names), lines


# ---- Nobody does ----


def layer(x):
    return ncclink.ops.reduce_scatter(ncclink.ops.all_gather(x, "campaign").sin(), "campaign")


@functools.cache
def compiled_layer():
    import torch

    return torch.compile(layer, backend="aot_eager", fullgraph=True)


def train(comm):
    """Rank 0 compiles."""
    import torch

    x = torch.empty(2, 3, device="cuda", requires_grad=True)
    ncclink.ops.register(comm, "campaign")
    y = (layer if comm.rank else compiled_layer())(x)
    torch.autograd.grad(y, x, torch.empty_like(y))


def reduce_twice(manner, comm, engine):
    """Two all-reduces of 6 floats, in one of the manners that fit each other."""
    import torch

    x = torch.empty(6 if manner == "flat" else (2, 3), device="cuda")
    stream = torch.cuda.current_stream().cuda_stream
    if manner == "captured":
        return replay_twice(x, comm, engine)
    for _ in range(2):
        if manner == "lent":
            lent = ncclink.cupy.as_communicator(comm)
            lent.allReduce(x.data_ptr(), x.data_ptr(), 6, NCCL_FLOAT32, 0, stream)
        elif manner == "pointer":
            numbers = x.data_ptr(), x.data_ptr(), 6, NCCL_FLOAT32, 0, comm.unsafe_get_ptr(), stream
            assert ctypes.CDLL(None).ncclAllReduce(*map(ctypes.c_size_t, numbers)) == 0
        else:
            comm.all_reduce(x)
    return None


def replay_twice(x, comm, engine):
    import torch

    comm.synchronize()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    if engine == "unkind":  # which runs no graph, and misses no call
        nccl = Unkind()
        nccl.cuda.set_capturing(side.cuda_stream, True)
        comm.all_reduce(x, stream=side)
        nccl.graph_alive = False
        return nccl.cuda.set_capturing(side.cuda_stream, False)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        graph.capture_begin()
        comm.all_reduce(x)
        graph.capture_end()
    graph.replay(), graph.replay()
    return torch.cuda.synchronize()


def run_ahead(leader, comm, signal):
    """By more calls than a history holds."""
    import torch

    x = torch.empty(400, device="cuda")
    if comm.rank != leader:
        await_true(signal.exists)
    for count in range(1, 301):
        comm.all_reduce(x[:count])
    signal.touch()


def exchange(order, comm):
    """With both neighbours, which each rank lists in an order of its own."""
    import torch

    after, before = (comm.rank + 1) % RANKS, (comm.rank - 1) % RANKS
    calls = [(comm.send, 4, after), (comm.recv, 4, before), (comm.send, 5, before)]
    with ncclink.group():
        for call, count, peer in order.sample([*calls, (comm.recv, 5, after)], 4):
            call(torch.empty(count, device="cuda"), peer)


def run_correct(seed, comm, group, engine, folder):
    draw, own = random.Random(seed), random.Random(f"{seed} {comm.rank}")
    make(Step("all_reduce", "call", (2, 3)), comm, group)  # which connects before any capture
    for place in range(10):
        kind = draw.choice(["step"] * 4 + ["manners"] * 2 + ["train", "split", "exchange", "wait"])
        if kind == "step":
            make(draw_step(draw, place)._replace(way=own.choice(WAYS)), comm, group)
        elif kind == "manners":
            manners = ["shaped", "flat", "lent"] * 3 + ["pointer", "captured"]
            reduce_twice(own.choice(manners), comm, engine)
        elif kind == "train":
            train(comm)
        elif kind == "split":
            with comm.split(0) as child:
                exchange(own, child)
        elif kind == "exchange":
            exchange(own, comm)
        elif draw.random() < 0.3:
            run_ahead(draw.randrange(RANKS), comm, folder / f"{seed}-{place}")
        else:
            comm.barrier()
    comm.barrier()
    comm.close()


def play(engine, faulty, correct, folder):
    import torch
    import torch.distributed as dist

    _referee._PERIOD, _referee._TICK = 0.0, 0.01  # so that the background sees programs halfway
    # On the unkind NCCL, nothing else waits for a slow rank.
    _referee._LONGEST_WAIT = _referee._ANSWER_TIME = PATIENCE
    with ncclink.init(device=torch.cuda.current_device(), timeout=PATIENCE) as world:
        programs = [(run_faulty, seed) for seed in faulty]
        programs += [(run_correct, seed, engine, folder) for seed in correct]
        for run, seed, *more in programs:
            comm = world.split(0)
            group = ncclink.torch.as_process_group(comm)
            world.barrier()  # or a slow rank could hear of the fault while it lends
            try:
                run(seed, comm, group, *more)
            except BaseException as error:
                error.add_note(f"in {run.__name__}, with seed {seed}")
                raise
            dist.destroy_process_group(group)
            comm.abort()


def run_seeds(engine, faulty, correct):
    seconds = 4 * PATIENCE + 3 * (len(faulty) + len(correct))
    with tempfile.TemporaryDirectory() as folder:
        body = functools.partial(play, engine, faulty, correct, Path(folder))
        if engine == "unkind":
            env = LOOPBACK | on_unkind_library()
            return ncclink.testing.run(body, RANKS, seconds, host=False, env=env)
        env = LOOPBACK | doubles.simulated_gpus(RANKS) | {"STANDIN_NOTICES_NOTHING": "1"}
        return run_on_gpus(body, Placement(RANKS, RANKS), seconds, env)


if __name__ == "__main__":
    from tests.faults import disagreement  # so that the ranks can import what they are sent

    runs = range(int(sys.argv[1]))
    for name in sys.argv[2:] or ENGINES:
        disagreement.run_seeds(name, runs, runs)
        print(f"{name}: all {len(runs)} faults were named, and no correct program was refused")
