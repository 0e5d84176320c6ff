"""All-reduce from 4 B to 256 MiB, beside other libraries: `python -m bench.sweep`.

As in nccl-tests, algorithm bandwidth is bytes over time, and bus bandwidth is that times
2(n - 1)/n. It uses GPUs where there are any, and otherwise the host library.

A point is the slower rank's time for one all-reduce, as the median of five rounds. Each library's
result is checked at each size. On GPUs it runs beside `torch.distributed`, CuPy and nccl4py, and
otherwise beside gloo and MPICH. It needs only the `bench` extra.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy

import ncclink
from bench.sweep_plot import draw
from ncclink._bindings import _cuda
from ncclink.testing._placement import Placement
from ncclink.testing._ranks import _free_port, run_on_gpus
from tests.support import LOOPBACK
from tests.support.arrays import cupy_communicator

ROUNDS, SECONDS_PER_ROUND, MOST_CALLS = 5, 0.05, 1000
_LINE = (
    "{bytes:>10} B  {library:<18}{latency_us:>12.1f} µs"
    "{algbw_gb_s:>9.3f} GB/s{busbw_gb_s:>9.3f} GB/s"
)
Contenders = dict[str, Callable[[Any], Callable[[], object]]]  # each prepares its call for a tensor


def _on_host(comm: ncclink.Communicator, skipped: dict[str, str]) -> Contenders:
    import torch.distributed as dist

    dist.init_process_group("gloo", rank=comm.rank, world_size=comm.size)
    contenders: Contenders = {
        "ncclink": lambda x: partial(comm.all_reduce, x),
        "gloo": lambda x: partial(dist.all_reduce, x),
    }
    if "MPICH" not in skipped:
        from mpi4py import MPI

        contenders["MPICH"] = lambda x: partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, x.numpy())
    return contenders


def _on_gpus(comm: ncclink.Communicator, skipped: dict[str, str]) -> Contenders:
    import torch
    import torch.distributed as dist

    def shared_id() -> bytes:
        uid = torch.tensor(list(ncclink.unique_id()), dtype=torch.uint8).cuda()
        return bytes(comm.broadcast(uid, root=0).tolist())

    torch.cuda.set_device(comm.device)
    dist.init_process_group("nccl", device_id=torch.device("cuda", comm.device))
    contenders: Contenders = {
        "ncclink": lambda x: partial(comm.all_reduce, x),
        "torch.distributed": lambda x: partial(dist.all_reduce, x),
    }
    if "CuPy" not in skipped:
        from cupy.cuda import nccl

        cupy = cupy_communicator(comm.size, comm.rank, shared_id())
        summing = nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0
        contenders["CuPy"] = lambda x: partial(
            cupy.allReduce, x.data_ptr(), x.data_ptr(), len(x), *summing
        )
    if "nccl4py" not in skipped:
        from nccl import core

        uid = core.UniqueId.from_bytes(shared_id())
        nccl4py = core.Communicator.init(comm.size, comm.rank, uid)
        contenders["nccl4py"] = lambda x: partial(nccl4py.allreduce, x, x, core.SUM)
    return contenders


def _mpiexec() -> str | None:
    return shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def _reasons_to_skip(on_gpus: bool) -> dict[str, str]:
    modules = {"CuPy": "cupy", "nccl4py": "nccl"} if on_gpus else {"MPICH": "mpi4py"}
    reasons = {
        name: f"the module {module} is not installed"
        for name, module in (modules | {"the plot": "matplotlib"}).items()
        if find_spec(module) is None
    }
    if not on_gpus and "MPICH" not in reasons:
        trial = [sys.executable, "-c", "import mpi4py; mpi4py.rc.initialize = 0; import mpi4py.MPI"]
        if subprocess.run(trial, capture_output=True, timeout=60, check=False).returncode:
            reasons["MPICH"] = "mpi4py finds no MPI library"
        elif _mpiexec() is None:
            reasons["MPICH"] = "mpiexec is missing"
    return reasons


def _measure(largest: int, skipped: dict[str, str]) -> list[dict[str, Any]]:
    import torch

    torch.set_num_threads(1)
    on_gpu, rows = not ncclink.library_info().is_host, []
    with ncclink.init() as comm:
        contenders = (_on_gpus if on_gpu else _on_host)(comm, skipped)
        device = f"cuda:{comm.device}" if on_gpu else "cpu"

        def slowest_seconds(call: Callable[[], object], calls: int) -> float:
            comm.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            if on_gpu:
                torch.cuda.synchronize()
            elapsed = torch.tensor([(time.perf_counter() - start) / calls]).to(device)
            return float(comm.all_reduce(elapsed, op="max").cpu())

        for size in (4**power for power in range(1, 15) if 4**power <= largest):
            x, plans = torch.empty(size // 4, device=device), {}
            pattern = torch.from_numpy(numpy.arange(len(x), dtype="i") % 251).float()
            for name, prepare in contenders.items():
                x.copy_(pattern + comm.rank)
                slowest_seconds(call := prepare(x), 1)
                if not x.cpu().equal(pattern * comm.size + sum(range(comm.size))):
                    raise RuntimeError(f"{name} gave a wrong result at {size} bytes")
                x.zero_()
                calls = int(SECONDS_PER_ROUND / slowest_seconds(call, 1))
                plans[name] = call, max(1, min(calls, MOST_CALLS))
            rounds = [
                {n: slowest_seconds(*plan) for n, plan in plans.items()} for _ in range(ROUNDS)
            ]
            for name in contenders:
                rows.append(_row(name, size, statistics.median(r[name] for r in rounds), comm.size))
                if comm.rank == 0:
                    print(_LINE.format(**rows[-1]), flush=True)
        torch.distributed.destroy_process_group()
    return rows


def _row(library: str, size: int, seconds: float, ranks: int) -> dict[str, Any]:
    bandwidth = size / seconds / 1e9
    return {
        "library": library,
        "bytes": size,
        "latency_us": seconds * 1e6,
        "algbw_gb_s": bandwidth,
        "busbw_gb_s": bandwidth * 2 * (ranks - 1) / ranks,
    }


def _run_under_mpiexec(ranks: int, largest: int) -> list[dict[str, Any]]:
    """One launch for all three libraries, so that they can take turns."""
    place = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
        "NCCLINK_LIBRARY": "host",
    }
    with tempfile.TemporaryDirectory() as folder:
        command = [str(_mpiexec()), "-n", str(ranks), sys.executable, "-m", "bench.sweep"]
        command += ["--largest", str(largest), "--as-rank", f"{folder}/rows"]
        subprocess.run(command, env=os.environ | LOOPBACK | place, check=True, timeout=3000)
        return list(json.loads(Path(folder, "rows").read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--largest", type=int, default=256 << 20, metavar="BYTES")
    parser.add_argument("--json", type=Path, default=Path("sweep.json"))
    parser.add_argument("--plot", type=Path, default=Path("sweep.png"))
    parser.add_argument("--as-rank", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.ranks < 2 or options.largest < 4:
        parser.error("it needs at least 2 ranks, and 4 bytes")
    if options.as_rank:
        rows = _measure(options.largest, {})
        if os.environ["PMI_RANK"] == "0":
            options.as_rank.write_text(json.dumps(rows))
        return

    gpus = _cuda.device_count()
    placement, skipped = Placement(options.ranks, gpus), _reasons_to_skip(gpus > 0)
    engine = f"NCCL with {placement}" if gpus else "the host library"
    print(f"All-reduce of float32 on {options.ranks} ranks, on {engine}")
    for name, reason in skipped.items():
        print(f"Skipped {name}: {reason}")
    print(f"{'size':>12}  {'library':<18}{'latency':>15}{'algorithm':>14}{'bus':>14}", flush=True)
    work = partial(_measure, options.largest, skipped)
    if gpus:
        rows = run_on_gpus(work, placement, 3000, LOOPBACK)[0]
    elif "MPICH" in skipped:
        rows = ncclink.testing.run(work, options.ranks, 3000, host=True, env=LOOPBACK)[0]
    else:
        rows = _run_under_mpiexec(options.ranks, options.largest)
    result = {"engine": engine, "ranks": options.ranks, "skipped": skipped, "rows": rows}
    options.json.write_text(json.dumps(result, indent=1) + "\n")
    written = str(options.json)
    if "the plot" not in skipped:
        draw(result, options.plot)
        written += f" and {options.plot}"
    print(f"Every result was right. Wrote {written}.")


if __name__ == "__main__":
    main()
