"""Every op that carries data, beside what one process computes from all ranks' inputs."""

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

import ncclink

# A cached graph would hide a change.
NO_CACHES = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}


class Case(NamedTuple):
    run: Callable  # (x, group, rank) -> this rank's result
    expect: Callable  # (every rank's x, rank) -> the same


def cases(size):
    """`x` has two dims, both multiples of `size`."""
    import torch

    from ncclink import ops

    root = size - 1

    def on_root(value, rank):
        return value if rank == root else value * 0

    def chain(x, group, rank):
        got = ops.recv(x, group, rank - 1) if rank else x * 0
        return got + ops.send(2 * x, group, rank + 1) if rank < root else got

    def routed(source, target):
        return (source + 2 * target) % 3

    def route(x, group, rank, **options):
        sent, received = zip(*((routed(rank, p), routed(p, rank)) for p in range(size)))  # noqa: B905
        return ops.all_to_all(
            x[: sum(sent)], group, send_sizes=sent, recv_sizes=received, **options
        )

    def arrivals(xs, rank):
        starts = [sum(routed(source, p) for p in range(rank)) for source in range(size)]
        return torch.cat([xs[s][at : at + routed(s, rank)] for s, at in enumerate(starts)])

    def overlapped_chain(x, group, rank):
        got = ops.recv(x, group, rank - 1, async_op=True) if rank else x * 0
        got = ops.wait(got)
        return (
            got + ops.wait(ops.send(2 * x, group, rank + 1, async_op=True)) if rank < root else got
        )

    def two_at_once(x, group, rank):
        first = ops.all_reduce(x, group, async_op=True)
        second = ops.reduce_scatter(x, group, 1, "avg", sizes=columns, async_op=True)
        return torch.cat([ops.wait(second), x.sin(), ops.wait(first)], 1)

    rows, columns = list(range(size)), [3 * size - root, *[1] * root]
    return {
        "uneven all_gather": Case(
            lambda x, g, r: ops.all_gather(x[:r], g, sizes=rows),
            lambda xs, r: torch.cat([x[:each] for each, x in enumerate(xs)]),
        ),
        "uneven reduce_scatter dim": Case(
            lambda x, g, r: ops.reduce_scatter(x, g, -1, sizes=columns),
            lambda xs, r: sum(xs).split(columns, 1)[r],
        ),
        "uneven all_to_all": Case(route, arrivals),
        "async uneven all_to_all": Case(
            lambda x, g, r: ops.wait(route(x, g, r, async_op=True)), arrivals
        ),
        "async send and recv": Case(
            overlapped_chain, lambda xs, r: 2 * xs[r - 1] if r else xs[r] * 0
        ),
        "async, two at once": Case(
            two_at_once,
            lambda xs, r: torch.cat([sum(xs).split(columns, 1)[r] / size, xs[r].sin(), sum(xs)], 1),
        ),
        "copy_to after reduce_from": Case(
            lambda x, g, r: ops.copy_to(ops.reduce_from(x, g), g), lambda xs, r: sum(xs)
        ),
        "all_reduce": Case(lambda x, g, r: ops.all_reduce(x, g), lambda xs, r: sum(xs)),
        "all_reduce avg": Case(
            lambda x, g, r: ops.all_reduce(x, g, "avg"), lambda xs, r: sum(xs) / size
        ),
        "broadcast": Case(lambda x, g, r: ops.broadcast(x, g, root), lambda xs, r: xs[root]),
        "reduce": Case(lambda x, g, r: ops.reduce(x, g, root), lambda xs, r: on_root(sum(xs), r)),
        "reduce avg": Case(
            lambda x, g, r: ops.reduce(x, g, root, op="avg"),
            lambda xs, r: on_root(sum(xs) / size, r),
        ),
        "all_gather": Case(lambda x, g, r: ops.all_gather(x, g), lambda xs, r: torch.cat(xs)),
        "all_gather dim": Case(
            lambda x, g, r: ops.all_gather(x, g, dim=-1), lambda xs, r: torch.cat(xs, 1)
        ),
        "all_gather 0-d": Case(
            lambda x, g, r: ops.all_gather(x.sum(), g),
            lambda xs, r: torch.stack([x.sum() for x in xs]),
        ),
        "reduce_scatter": Case(
            lambda x, g, r: ops.reduce_scatter(x, g), lambda xs, r: sum(xs).tensor_split(size)[r]
        ),
        "reduce_scatter dim avg": Case(
            lambda x, g, r: ops.reduce_scatter(x, g, dim=1, op="avg"),
            lambda xs, r: sum(xs).tensor_split(size, 1)[r] / size,
        ),
        "all_to_all": Case(
            lambda x, g, r: ops.all_to_all(x, g),
            lambda xs, r: torch.cat([x.tensor_split(size)[r] for x in xs]),
        ),
        "gather": Case(
            lambda x, g, r: ops.gather(x, g, root), lambda xs, r: on_root(torch.cat(xs), r)
        ),
        "gather 0-d": Case(
            lambda x, g, r: ops.gather(x.sum(), g, root),
            lambda xs, r: on_root(torch.stack([x.sum() for x in xs]), r),
        ),
        "scatter": Case(
            lambda x, g, r: ops.scatter(x, g, root), lambda xs, r: xs[root].tensor_split(size)[r]
        ),
        "send and recv": Case(chain, lambda xs, r: 2 * xs[r - 1] if r else xs[r] * 0),
        "sendrecv": Case(
            lambda x, g, r: ops.sendrecv(x, g, dst=(r + 1) % size, src=(r - 1) % size),
            lambda xs, r: xs[r - 1],
        ),
        "sendrecv to self": Case(
            lambda x, g, r: ops.sendrecv(x, g, dst=r, src=r), lambda xs, r: xs[r]
        ),
    }


def inputs(size, dtype=None, device="cpu", rows=2):
    """Every rank's x, the same in every process."""
    import torch

    generator = torch.Generator().manual_seed(size)
    shape, dtype = (rows * size, 3 * size), dtype or torch.float64
    return [torch.randn(shape, dtype=dtype, generator=generator).to(device) for _ in range(size)]


def loss(y, rank):
    """Differs between ranks and between elements, so that a misplaced gradient shows."""
    import torch

    weights = torch.arange(1, y.numel() + 1, device=y.device).view(y.shape)
    return ((y + rank + 1) * weights).abs().square().sum()


def check_gradient(run, expect, xs, rank, label=""):
    """`run(x)` must give `expect`'s result, and the gradient of the sum of all ranks' losses."""
    import torch

    xs = [x.detach().requires_grad_() for x in xs]
    x = xs[rank].detach().requires_grad_()
    y = run(x)
    loss(y, rank).backward()
    total = sum(loss(expect(xs, each), each) for each in range(len(xs)))
    (wanted,) = torch.autograd.grad(total, xs[rank], materialize_grads=True)
    torch.testing.assert_close(
        (y, x.grad), (expect(xs, rank), wanted), msg=lambda m: f"{label} {m}"
    )


def device_of(engine):
    return "cuda" if engine.startswith("gpu") else "cpu"


@contextlib.contextmanager
def torch_world(backend="gloo", **options):
    import torch.distributed as dist

    dist.init_process_group(backend, **options)
    yield dist.group.WORLD
    dist.destroy_process_group()


def each_kind_of_group(comm, engine):
    """Yields (label, group, its size, this rank in it), subgroups included."""
    import torch.distributed as dist

    yield "communicator", comm, comm.size, comm.rank
    with comm.split(0, key=-comm.rank) as reversed_ranks:
        yield "split", reversed_ranks, comm.size, reversed_ranks.rank
    with torch_world("nccl" if device_of(engine) == "cuda" else "gloo") as world:
        yield "torch's", world, comm.size, comm.rank
        yield "ours", ncclink.torch.as_process_group(comm), comm.size, comm.rank
        members = list(range(1, int(os.environ["WORLD_SIZE"])))
        subgroup = dist.new_group(members)
        if comm.rank in members:
            yield "subgroup", subgroup, len(members), comm.rank - 1
        comm.barrier()
