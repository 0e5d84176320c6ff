"""Costs that must grow no faster than the number of ranks, or of a group's calls.

The uneven call is one rank's, on the do-nothing NCCL. The others are on the host library, where all
ranks share this machine's cores. A group's sends go to the rank itself.
"""

import multiprocessing
import os
import statistics
import time
from functools import partial

import ncclink
from bench.calls import run_on_null_nccl, time_statements
from bench.report import Row, Samples, compare, interleave
from ncclink._communicator import open_handle
from ncclink._watch._stalls import investigate

FEW_RANKS, MANY_RANKS, FEW_CALLS, MANY_CALLS = 8, 64, 1000, 8000
SLACK, UNEVEN_RANKS = 1.5, (1024, 128)


def _diagnosis(size: int) -> float:
    """One rank asks all the others, whose histories are full."""
    import numpy

    context = multiprocessing.get_context("fork")
    address, done = ("127.0.0.1", int(os.environ["MASTER_PORT"])), context.Event()
    ours, theirs = context.Pipe()

    def rank_main(rank: int) -> None:
        with ncclink.Communicator.from_address(*address, size, rank) as comm:
            for _ in range(256):
                comm.all_reduce(numpy.zeros(1))
            if rank == 0:
                times = []
                for _ in range(11):
                    start = time.perf_counter()
                    assert investigate(open_handle(comm, "bench"), "").missing == ()
                    times.append(time.perf_counter() - start)
                theirs.send(statistics.median(times))
                done.set()
            done.wait(300)

    ranks = [context.Process(target=rank_main, args=(rank,)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert ours.poll()
    return ours.recv()


def _group(comm: ncclink.Communicator, calls: int, to_self: bool) -> float:
    import numpy

    sent, received = list(numpy.zeros((calls, 1))), list(numpy.zeros((calls, 1)))
    start = time.perf_counter()
    with ncclink.group():
        for x in sent:
            comm.send(x, 0) if to_self else comm.all_reduce(x)
        for out in received if to_self else ():
            comm.recv(out, 0)
    return time.perf_counter() - start


def _measure() -> list[Row]:
    few, many = _diagnosis(FEW_RANKS), _diagnosis(MANY_RANKS)
    limit = SLACK * (MANY_RANKS - 1) / (FEW_RANKS - 1)
    times = f"{many * 1e3:.1f} ms on {MANY_RANKS} ranks, {few * 1e3:.1f} ms on {FEW_RANKS}"
    measured = f"{many / few:.1f} x ({times})"
    rows = [Row("growth: a diagnosis", measured, f"<= {limit:g}", many / few <= limit)]
    for work, to_self in ("a group of sends to self", True), ("a group in check mode", False):
        os.environ["NCCLINK_CHECK"] = str(int(not to_self))
        with ncclink.init() as comm:
            contenders = {
                f"{calls} calls": lambda c=calls, s=to_self: _group(comm, c, s)
                for calls in (MANY_CALLS, FEW_CALLS)
            }
            ratio, times = compare(interleave(contenders, 5), *contenders)
        limit = SLACK * MANY_CALLS / FEW_CALLS
        rows.append(
            Row(f"growth: {work}", f"{ratio:.1f} x ({times})", f"<= {limit:g}", ratio <= limit)
        )
    return rows


def _uneven(_on_gpu: bool) -> Samples:
    """One rank of many, on a do-nothing NCCL."""
    import torch

    names, statements = {}, {}
    for size in UNEVEN_RANKS:
        sizes = [rank % 3 for rank in range(size)]
        comm = ncclink.Communicator.create(size, 0, ncclink.unique_id())
        x, out = (torch.empty(sum(sizes), device="cuda") for _ in range(2))
        names[f"call{size}"] = partial(comm.all_to_all, x, out, send_sizes=sizes, recv_sizes=sizes)
        statements[f"{size} ranks"] = f"call{size}()"
    samples = time_statements(statements, dict(names), 200)
    for call in names.values():
        call.func.__self__.close()
    return samples


def rows() -> list[Row]:
    samples = run_on_null_nccl(_uneven)
    (ratio, times), limit = compare(samples, *samples), SLACK * UNEVEN_RANKS[0] / UNEVEN_RANKS[1]
    work, measured = "growth: an uneven all_to_all", f"{ratio:.1f} x ({times})"
    uneven = Row(work, measured, f"<= {limit:g}", ratio <= limit)
    return [*ncclink.testing.run(_measure, 1, 600, host=True)[0], uneven]
