"""What it costs a rank that its collectives are compared with the others' in the background."""

import multiprocessing
import os
import statistics
import time

import ncclink
from bench.report import Row

FEW_RANKS, MANY_RANKS, SLACK = 8, 64, 1.5
STEPS, PAUSE = 40, 0.25


def _other_threads() -> float:
    """Their CPU time, which covers asking, answering and the watchdog."""
    return time.process_time() - time.thread_time()


def _cost(size: int) -> float:
    """The median rank's CPU seconds in each second of a program that keeps making calls."""
    import numpy

    context = multiprocessing.get_context("fork")
    address, costs = ("127.0.0.1", int(os.environ["MASTER_PORT"])), context.Array("d", size)

    def rank_main(rank: int) -> None:
        with ncclink.Communicator.from_address(*address, size, rank) as comm:
            for _ in range(256):  # which fills the ledger
                comm.all_reduce(numpy.zeros(1))
            start, used = time.monotonic(), _other_threads()
            for _ in range(STEPS):
                comm.all_reduce(numpy.zeros(1))
                time.sleep(PAUSE)
            costs[rank] = (_other_threads() - used) / (time.monotonic() - start)
            comm.barrier()

    ranks = [context.Process(target=rank_main, args=(rank,)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0
    return float(statistics.median(costs[:]))


def _measure() -> list[Row]:
    few, many = _cost(FEW_RANKS), _cost(MANY_RANKS)
    costs = f"{many * 1e3:.2f} ms a second on {MANY_RANKS} ranks, {few * 1e3:.2f} on {FEW_RANKS}"
    measured = f"{many / few:.2f} x ({costs})"
    return [Row("background: comparing collectives", measured, f"<= {SLACK}", many / few <= SLACK)]


def rows() -> list[Row]:
    found: list[Row] = ncclink.testing.run(_measure, 1, 600, host=True)[0]
    return found
