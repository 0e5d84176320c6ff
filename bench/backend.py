"""torch.distributed on our backend and on torch's, over a do-nothing NCCL.

The calls are on the default group of our backend, beside a group of torch's NCCL backend, with two
ranks. From 2.16, torch calls our backend from C++, and its flight recorder asks each asynchronous
call for a future. A `send` is such a call and its wait. A thread completes those futures later, so
that part of their cost slows both sides here. Before 2.16, torch calls our methods directly and
records nothing.
"""

from bench.calls import run_on_null_nccl, time_statements
from bench.report import Row, Samples, compare

CALLS = 300
COLLECTIVES = {
    "all_reduce": "dist.all_reduce(t, group={}",
    "broadcast": "dist.broadcast(t, 0, group={}",
    "all_gather": "all_gather(both, t, group={}",
    "reduce_scatter": "reduce_scatter(t, both, group={}",
}
# For each work: the statement, and the largest ratio that meets the target.
WORKS = {
    **{name: (f"{start})", 2) for name, start in COLLECTIVES.items()},
    "send": ("dist.send(t, 1, group={})", 2),
    **{f"{n}, async": (f"{start}, async_op=True).wait()", 3) for n, start in COLLECTIVES.items()},
    "isend": ("dist.isend(t, 1, group={}).wait()", 3),
}


def _measure(_on_gpu: bool) -> Samples:
    """A send needs a peer. That rank only joins the groups, since this NCCL never waits for it."""
    import torch
    import torch.distributed as dist

    import ncclink.torch  # noqa: F401  (it registers the backend before torch 2.14)

    dist.init_process_group("ncclink", device_id=torch.device("cuda", 0))
    groups = {"ncclink": dist.group.WORLD, "torch": dist.new_group(backend="nccl")}
    names = {
        "t": torch.empty(1024, device="cuda"),
        "both": torch.empty(2048, device="cuda"),
        "dist": dist,
        "all_gather": getattr(dist, "all_gather_single", dist.all_gather_into_tensor),
        "reduce_scatter": getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor),
    }
    statements = {
        f"{work}: {name}": statement.format(name)
        for work, (statement, _) in WORKS.items()
        for name in groups
    }
    samples = {} if dist.get_rank() else time_statements(statements, names | groups, CALLS)
    dist.destroy_process_group()
    return samples


def rows() -> list[Row]:
    samples, results = run_on_null_nccl(_measure, ranks=2), []
    for work, (_, limit) in WORKS.items():
        pair = {name: samples[f"{work}: {name}"] for name in ("ncclink", "torch")}
        ratio, times = compare(pair, *pair)
        measured = f"{ratio:.2f} x the cost ({times})"
        results.append(Row(f"backend: {work}", measured, f"<= {limit}", ratio <= limit))
    return results
