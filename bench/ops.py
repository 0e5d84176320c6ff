"""The cost of one dispatcher op on a do-nothing NCCL, beside torch's own.

Where a gradient is recorded, the wait of torch's functional all-reduce is `wait_tensor`. Both sides
run backward on the calling thread, as our ops arrange. The compiled row is the cost of one op in a
graph of 16, with `aot_eager`, or on a GPU with Inductor.
"""

from collections.abc import Callable

import ncclink
from bench.calls import run_on_null_nccl, time_statements
from bench.report import Row, Samples, cheaper_rows

CALLS, IN_A_GRAPH = 300, 16
STATEMENTS = {
    "op": "ops.all_reduce(t, comm)",
    "op on torch's group": "ops.all_reduce(t, world)",
    "op with gradient": "ops.all_reduce(leaf, comm)",
    "op and backward": "grad(ops.all_reduce(leaf, comm), leaf, t)",
    "multiplication": "grad(leaf * 2, leaf, t)",
    "backward alone": "grad(leaf, leaf, t)",
    "compiled op": "compiled_ours(t)",
    "functional": "functional.all_reduce(t, 'sum', world).wait()",
    "functional with gradient": "wait(functional.all_reduce(leaf, 'sum', world))",
    "functional and backward": "grad(wait(functional.all_reduce(leaf, 'sum', world)), leaf, t)",
    "compiled functional": "compiled_theirs(t)",
    "dist.all_reduce": "dist.all_reduce(t)",
}
# (work, ours, theirs, how many times cheaper ours must be)
COMPARISONS = (
    ("beside functional all-reduce", "op", "functional", 10),
    ("beside dist.all_reduce", "op", "dist.all_reduce", 1),
    ("on torch's group", "op on torch's group", "functional", 0),
    ("recording a gradient", "op with gradient", "functional with gradient", 12),
    ("forward and backward", "op and backward", "functional and backward", 3),
    ("a multiplication and its backward", "multiplication", "functional and backward", 0),
    ("a backward pass without any op", "backward alone", "functional and backward", 0),
    ("in a compiled graph", "compiled op", "compiled functional", 0),
)


def _measure(on_gpu: bool) -> Samples:
    import torch
    import torch.distributed as dist
    from torch.distributed import _functional_collectives as functional

    from ncclink import ops

    def chain(reduce: Callable[[torch.Tensor], torch.Tensor]) -> object:
        def run(x: torch.Tensor) -> torch.Tensor:
            for _ in range(IN_A_GRAPH):
                x = reduce(x)
            return x

        return torch.compile(run, backend="inductor" if on_gpu else "aot_eager", fullgraph=True)

    dist.init_process_group("nccl")
    world = dist.group.WORLD
    with ncclink.init() as comm:
        names = {
            "t": torch.empty(1024, device="cuda"),
            "leaf": torch.empty(1024, device="cuda", requires_grad=True),
            "comm": comm,
            "world": world,
            "ops": ops,
            "dist": dist,
            "functional": functional,
            "wait": functional.wait_tensor,
            "grad": torch.autograd.grad,
            "compiled_ours": chain(lambda x: ops.all_reduce(x, comm)),
            "compiled_theirs": chain(lambda x: functional.all_reduce(x, "sum", world)),
        }
        samples = time_statements(STATEMENTS, names, CALLS)
    dist.destroy_process_group()
    return {
        name: [time / IN_A_GRAPH for time in times] if name.startswith("compiled") else times
        for name, times in samples.items()
    }


def rows() -> list[Row]:
    return cheaper_rows("op", run_on_null_nccl(_measure), COMPARISONS)
