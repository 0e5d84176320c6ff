"""The cost of one call on a do-nothing NCCL, beside the unchecked call that people write.

The other side is `c.allReduce(pointer, pointer, count, type, op, stream)` through CuPy, with
pointer and count read from the same array. For a tensor it is given the stream's address, so it
never looks up the current stream, and only with `stream=side` does it call `record_stream`, which
ours always does. For a CuPy array without `stream=`, it asks CuPy for the stream. For a CuPy view
of a tensor, ours also looks up torch's.

Every check of ours is on. Without a GPU, CUDA is a stand-in whose calls are almost free. On a real
driver, each of our calls asks for the current context, and off the default stream also whether a
graph is being captured. No row records an event. A call does record one when an array that ncclink
holds has been dropped, or when it holds 16, and two for a view while the libraries' current streams
differ.
"""

import os
import timeit
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import ncclink
from bench.report import Row, Samples, compare, interleave
from ncclink._bindings import _cuda
from tests import doubles

CALLS, ROUNDS = 50_000, 31
TENSOR = "c.allReduce(t.data_ptr(), t.data_ptr(), t.numel(), 7, 0, {})"
ARRAY = "c.allReduce(a.data.ptr, a.data.ptr, a.size, 7, 0, {})"
# For each work: our call, the one by hand, and the largest ratio that meets the target.
WORKS = {
    "torch tensor, default stream": ("comm.all_reduce(t)", TENSOR.format(0), 1.1),
    "torch tensor, side stream": ("comm.all_reduce(t)", TENSOR.format("address"), 1.1),
    "torch tensor, view with a config": ("quiet.all_reduce(t)", TENSOR.format(0), 1.1),
    "torch tensor, stream=side": (
        "comm.all_reduce(t, stream=side)",
        "t.record_stream(side); " + TENSOR.format("side.cuda_stream"),
        1.1,
    ),
    "CuPy array, current stream": ("comm.all_reduce(a)", ARRAY.format("current().ptr"), 1.4),
    "CuPy view of a tensor": ("comm.all_reduce(v)", ARRAY.format("current().ptr"), None),
    "CuPy array, stream=0": ("comm.all_reduce(a, stream=0)", ARRAY.format(0), 1.4),
    "CuPy array, stream=Stream.null": (
        "comm.all_reduce(a, stream=null)",
        ARRAY.format("null.ptr"),
        1.4,
    ),
    "CuPy array, stream=Stream()": ("comm.all_reduce(a, stream=own)", ARRAY.format("own.ptr"), 1.4),
}


def time_statements(statements: Mapping[str, str], names: dict[str, object], calls: int) -> Samples:
    """What stands before " => " in a statement is run first, and is not timed."""

    def timer(text: str) -> Callable[[], float]:
        setup, _, statement = text.rpartition(" => ")
        compiled = timeit.Timer(statement, setup, globals=names)
        return lambda: compiled.timeit(calls) / calls

    return interleave({name: timer(text) for name, text in statements.items()}, ROUNDS)


def run_on_null_nccl(
    measure: Callable[[bool], Samples], with_cupy: bool = False, ranks: int = 1
) -> Samples:
    """Calls `measure(on_gpu)` in a new process. CUDA is the real one if there is a GPU.

    Otherwise CuPy needs the simulated one, whose kernels would slow other measurements down.
    """
    library = doubles.build([Path(__file__).with_name("null_nccl.c")], "libnccl.so.2")
    on_gpu = _cuda.device_count() > 0 and "STANDIN_SIMULATES" not in os.environ
    if on_gpu:
        environment = {"LD_PRELOAD": library, "NCCLINK_LIBRARY": ""}
    else:
        environment = doubles.simulated_gpus(1) if with_cupy else {}
        environment |= doubles.nccl_environment(library)
    return ncclink.testing.run(partial(measure, on_gpu), ranks, 600, host=False, env=environment)[0]


def _measure(_on_gpu: bool) -> Samples:
    import cupy
    import cupy.cuda.nccl as nccl
    import torch

    statements, side = {}, torch.cuda.Stream()
    for work, (ours, by_hand, _) in WORKS.items():
        setup = f"set_stream({'side' if 'side stream' in work else 'default'}) => "
        statements |= {work: setup + ours, f"{work}, by hand": setup + by_hand}
    with ncclink.init() as comm:
        names = {
            "comm": comm,
            "quiet": comm.with_config(ncclink.CallConfig(max_ctas=4)),
            "c": nccl.NcclCommunicator(1, nccl.get_unique_id(), 0),
            "t": torch.empty(1024, device="cuda"),
            "a": cupy.empty(1024, "f"),
            "v": cupy.from_dlpack(torch.empty(1024, device="cuda")),
            "null": cupy.cuda.Stream.null,
            "own": cupy.cuda.Stream(),
            "current": cupy.cuda.get_current_stream,
            "side": side,
            "address": side.cuda_stream,
            "default": torch.cuda.default_stream(),
            "set_stream": torch.cuda.set_stream,
        }
        return time_statements(statements, names, CALLS)


def rows() -> list[Row]:
    samples, results = run_on_null_nccl(_measure, with_cupy=True), []
    for work, (_, _, limit) in WORKS.items():
        pair = {"ncclink": samples[work], "by hand": samples[f"{work}, by hand"]}
        ratio, times = compare(pair, *pair)
        target = (f"<= {limit}", ratio <= limit) if limit else ()
        results.append(Row(f"call: {work}", f"{ratio:.2f} x the cost ({times})", *target))
    return results
