"""The cost of one call on a do-nothing NCCL, beside the unchecked call that people write."""

import timeit
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import ncclink
from bench.report import Row, Samples, compare, interleave
from ncclink import _cuda
from tests import doubles
from tests.support.arrays import cupy_over

CALLS, ROUNDS = 50_000, 31
STATEMENTS = {
    "tensor": "comm.all_reduce(t)",
    "tensor by hand": "c.allReduce(t.data_ptr(), t.data_ptr(), t.numel(), 7, 0, 0)",
    "array": "comm.all_reduce(a, stream=0)",
    "array and Stream": "comm.all_reduce(a, stream=s)",
    "array by hand": "c.allReduce(a.data.ptr, a.data.ptr, a.size, 7, 0, 0)",
}
COMPARISONS = (
    ("torch tensor, current stream", "tensor", "tensor by hand", 1.3),
    ("CuPy array, stream=0", "array", "array by hand", 2.5),
    ("CuPy array, stream=Stream.null", "array and Stream", "array by hand", 2.5),
)


def time_statements(statements: Mapping[str, str], names: dict[str, object], calls: int) -> Samples:
    def timer(statement: str) -> Callable[[], float]:
        compiled = timeit.Timer(statement, globals=names)
        return lambda: compiled.timeit(calls) / calls

    return interleave({name: timer(text) for name, text in statements.items()}, ROUNDS)


def run_on_null_nccl(measure: Callable[[bool], Samples]) -> Samples:
    """Calls `measure(on_gpu)` in a new process. CUDA is the real one if there is a GPU."""
    library = doubles.build(Path(__file__).with_name("null_nccl.c"), "libnccl.so.2")
    on_gpu = _cuda.device_count() > 0
    environment = doubles.nccl_environment(library) | ({"LD_PRELOAD": library} if on_gpu else {})
    return ncclink.testing.run(partial(measure, on_gpu), 1, 600, host=False, env=environment)[0]


def _measure(on_gpu: bool) -> Samples:
    import cupy
    import cupy.cuda.nccl as nccl
    import numpy
    import torch

    statements = dict(STATEMENTS)
    if on_gpu:
        statements["array, current stream"] = "comm.all_reduce(a)"
    with ncclink.init() as comm:
        names = {
            "comm": comm,
            "c": nccl.NcclCommunicator(1, nccl.get_unique_id(), 0),
            "t": torch.empty(1024, device="cuda"),
            "a": cupy.empty(1024, "f") if on_gpu else cupy_over(numpy.zeros(1024, "f")),
            "s": cupy.cuda.Stream.null,
        }
        return time_statements(statements, names, CALLS)


def rows() -> list[Row]:
    samples, comparisons, results = run_on_null_nccl(_measure), list(COMPARISONS), []
    if (on_gpu_only := "array, current stream") in samples:
        comparisons.append(("CuPy array, current stream", on_gpu_only, "array by hand", 2.5))
    for work, ours, theirs, limit in comparisons:
        ratio, times = compare(samples, ours, theirs)
        results.append(
            Row(f"call: {work}", f"{ratio:.2f} x the cost ({times})", f"<= {limit}", ratio <= limit)
        )
    return results
