"""One all-reduce on a do-nothing NCCL, beside the other ways to make it.

The array is a torch tensor, on one rank. A borrowed communicator's call includes the check that
torch's still lives, and the ctypes wrapper looks up the current stream. The real NCCL takes about
1.5 µs to enqueue a small all-reduce, so one row adds that to both sides. The gain is smaller on a
machine that runs torch's Python faster.
"""

import ctypes
import importlib.util
from collections.abc import Callable
from typing import Any

import ncclink
from bench.calls import run_on_null_nccl, time_statements
from bench.report import Row, Samples, cheaper_rows

CALLS = 5_000
STATEMENTS = {
    "own": "comm.all_reduce(t)",
    "borrowed": "borrowed.all_reduce(t)",
    "torch's backend": "dist.all_reduce(t)",
    "uneven": "comm.all_to_all(t, out, send_sizes=sizes, recv_sizes=sizes)",
    "torch's uneven": "dist.all_to_all_single(out, t, sizes, sizes)",
    "nccl4py": "theirs.allreduce(t, t, SUM)",
    "ctypes": "by_ctypes(t)",
}
# Two of them again, with each call as slow as the real NCCL's enqueue of a small all-reduce.
ENQUEUE_NANOSECONDS = 1500
SLOWED = {f"{name}, slowed": STATEMENTS[name] for name in ("borrowed", "torch's backend")}
# (work, ours, theirs, how many times cheaper ours must be)
COMPARISONS = (
    ("borrowed, beside dist.all_reduce", "borrowed", "torch's backend", 10),
    ("the same, with NCCL's enqueue cost", "borrowed, slowed", "torch's backend, slowed", 0),
    ("own, beside nccl4py", "own", "nccl4py", 20),
    ("own, beside a ctypes wrapper", "own", "ctypes", 12),
    ("uneven, beside dist.all_to_all_single", "uneven", "torch's uneven", 5),
)


def _ctypes_wrapper(handle: int) -> Callable[[Any], None]:
    """What projects write for themselves: no checks, but the current stream."""
    import torch

    function = ctypes.CDLL(ncclink.library_info().path).ncclAllReduce
    pointer, number = ctypes.c_void_p, ctypes.c_int
    function.argtypes = [pointer, pointer, ctypes.c_size_t, number, number, pointer, pointer]
    types = {torch.float32: 7}

    def all_reduce(t: torch.Tensor) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        if function(t.data_ptr(), t.data_ptr(), t.numel(), types[t.dtype], 0, handle, stream):
            raise RuntimeError("NCCL failed")

    return all_reduce


def _measure(_on_gpu: bool) -> Samples:
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl")
    with ncclink.init() as comm:
        names = {
            "t": torch.empty(1024, device="cuda"),
            "out": torch.empty(1024, device="cuda"),
            "sizes": [1024],
            "comm": comm,
            "borrowed": ncclink.borrow(dist.group.WORLD),
            "dist": dist,
            "by_ctypes": _ctypes_wrapper(comm.unsafe_get_ptr()),
        }
        statements = dict(STATEMENTS)
        if importlib.util.find_spec("nccl") and importlib.util.find_spec("nccl.core"):
            from nccl import core

            names |= {"theirs": core.Communicator.init(1, 0, core.get_unique_id()), "SUM": core.SUM}
        else:
            del statements["nccl4py"]
        samples = time_statements(statements, names, CALLS)
        ctypes.c_long.in_dll(ctypes.CDLL(None), "null_nanoseconds").value = ENQUEUE_NANOSECONDS
        samples |= time_statements(SLOWED, names, CALLS)
    dist.destroy_process_group()
    return samples


def rows() -> list[Row]:
    samples = run_on_null_nccl(_measure)
    return cheaper_rows("peer", samples, [each for each in COMPARISONS if each[2] in samples]) + [
        Row(f"peer: {work}", f"needs {theirs}, which is not installed", skipped=True)
        for work, _, theirs, _ in COMPARISONS
        if theirs not in samples
    ]
