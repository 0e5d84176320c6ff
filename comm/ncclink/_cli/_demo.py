"""`ncclink demo`: one config and one communicator, used through ncclink, CuPy and torch."""

import importlib
import importlib.util
import os
from functools import partial
from typing import Any

import ncclink

from .. import testing
from .._bindings import _cuda
from ..testing._placement import Placement
from ..testing._ranks import run_on_gpus

_VALUES = (1.0, 2.0, 3.0, 4.0)
_RANKS, _TIMEOUT = 2, 300


def _allocate(values: list[float], on_gpu: bool) -> tuple[Any, Any, Any]:
    """A CuPy array, the array that owns its memory, and a function that reads it.

    It only copies, so no CUDA compiler is needed.
    """
    import cupy
    import numpy

    host = numpy.array(values, numpy.float32)
    if on_gpu:
        array = cupy.asarray(host)
        return array, array, lambda: array.get().tolist()
    memory = cupy.cuda.UnownedMemory(host.ctypes.data, host.nbytes, host, device_id=0)
    array = cupy.ndarray(host.shape, host.dtype, cupy.cuda.MemoryPointer(memory, 0))
    return array, host, host.tolist


def _one_rank(on_gpu: bool, with_torch: bool) -> dict[str, Any]:
    config = ncclink.Config(min_ctas=2, max_ctas=8)
    with ncclink.init(config=config, device=None if on_gpu else 0, timeout=120) as comm:
        lent = ncclink.cupy.as_communicator(comm)
        import cupy.cuda.nccl

        array, owner, read = _allocate([value * (comm.rank + 1) for value in _VALUES], on_gpu)
        report = {"config": config, "start": read(), "shared": lent.comm == comm.unsafe_get_ptr()}
        stream = cupy.cuda.Stream.null

        comm.all_reduce(array, stream=stream)
        comm.synchronize()
        report["ncclink"] = read()

        pointer, nccl = array.data.ptr, cupy.cuda.nccl
        lent.allReduce(pointer, pointer, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)
        comm.synchronize()
        report["CuPy"] = read()

        if with_torch:
            import torch

            torch.distributed.all_reduce(
                torch.from_dlpack(owner),  # type: ignore[attr-defined]
                group=ncclink.torch.as_process_group(comm),
            )
            comm.synchronize()
            report["torch.distributed"] = read()
    return report


def _choose_engine() -> Placement | None:
    """Says what will run. None stands for the host library."""
    chosen = os.environ.get("NCCLINK_LIBRARY", "")
    gpus = 0 if chosen == "host" else _cuda.device_count()
    if not gpus:
        reason = "NCCLINK_LIBRARY=host" if chosen == "host" else "No GPU found"
        print(f"{reason}: using ncclink's host library in place of NCCL.")
        return None
    library, placement = ncclink.library_info(), Placement(_RANKS, gpus)
    version = ".".join(map(str, library.version))
    print(f"Using NCCL {version} at {library.path}, with {placement}.", flush=True)
    return placement


def _show_and_check(reports: list[dict[str, Any]], with_torch: bool) -> bool:
    ranks = len(reports)
    total = [value * ranks * (ranks + 1) / 2 for value in _VALUES]
    expected: dict[str, object] = {"shared": True}
    for turn, step in enumerate(["ncclink", "CuPy"] + ["torch.distributed"] * with_torch):
        expected[step] = [value * ranks**turn for value in total]
    correct = True
    for rank, report in enumerate(reports):
        print(f"rank {rank}: created from {report['config']!r}, holding {report['start']}")
        for step, wanted in expected.items():
            label = "CuPy has our handle" if step == "shared" else f"all-reduce through {step}"
            verdict = "ok" if report[step] == wanted else f"WRONG, expected {wanted}"
            print(f"  {label}: {report[step]} {verdict}")
            correct &= report[step] == wanted
    print("All results are correct." if correct else "Some results are WRONG.")
    return correct


def main() -> int:
    importlib.import_module("ncclink.cupy")  # says what to install, before any rank starts
    placement = _choose_engine()
    with_torch = importlib.util.find_spec("torch") is not None
    if not with_torch:
        print("torch is not installed, so its step is left out.")
    work = partial(_one_rank, placement is not None, with_torch)
    if placement is None:
        reports = testing.run(work, _RANKS, _TIMEOUT, host=True)
    else:
        reports = run_on_gpus(work, placement, _TIMEOUT)
    return 0 if _show_and_check(reports, with_torch) else 1
