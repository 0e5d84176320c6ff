"""Kills, stops or delays a random rank at a random point. `python -m tests.faults.campaign 200`

Every survivor must get an error by its deadline or finish, and a result must be right. After an
error in a communicator that exists, it shrinks the victim away and sums again. As many runs of
`stalls` follow, in which the survivors must find out by themselves who that is.
"""

import argparse
import collections
import contextlib
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

import ncclink
from tests.doubles.control import Unkind
from tests.faults import network, stalls
from tests.faults.job import ENGINES
from tests.support.processes import on_unkind_library

LIMIT, SLACK, PATIENCE = 1.0, 4.0, 10.0  # seconds: a call's timeout, lateness allowed, a shrink's
PHASES = ("create", "collective", "group", "split", "close")


class Plan(NamedTuple):
    size: int
    victim: int
    fault: str
    phase: str
    offset: float  # from the start of the phase; at 0 the victim never enters it
    blocking: bool
    count: int


def plan_of(seed):
    draw = random.Random(seed)
    size = draw.randint(2, 4)
    offset = draw.choice([0, 0, 10 ** draw.uniform(-4.5, -2)])
    fault, blocking = draw.choice(["kill", "stop", "delay"]), draw.random() < 0.5
    count = draw.choice([1, 1000, 1_000_000])
    return Plan(size, draw.randrange(size), fault, PHASES[seed % 5], offset, blocking, count)


def play(plan, rank, uid, strike, array, is_right):
    """One rank's program. Returns what became of it."""
    comms, after, before = [], (rank + 1) % plan.size, (rank - 1) % plan.size

    def create():
        config = ncclink.Config(blocking=plan.blocking)
        comms.append(
            ncclink.Communicator.create(plan.size, rank, uid, config=config, timeout=LIMIT)
        )

    def collective(comm=None, ranks=range(plan.size)):
        comm = comm or comms[0]
        x = comm.all_reduce(array(rank + 1))
        comm.synchronize()
        assert is_right(x, sum(each + 1 for each in ranks)), "a wrong sum"

    def group():
        with ncclink.group():
            comms[0].send(array(rank), after)
            got = comms[0].recv(array(-1), before)
        comms[0].synchronize()
        assert is_right(got, before), "a wrong transfer"

    def close():
        for comm in comms[::-1]:
            comm.close()

    steps = (create, collective, group, lambda: comms.append(comms[0].split(0)), close)
    try:
        for phase, step in zip(PHASES, steps, strict=True):
            if phase == plan.phase:
                strike()
            start = time.monotonic()
            step()
        return "finished"
    except (ncclink.Error, TimeoutError):
        assert time.monotonic() - start < 2 * LIMIT + SLACK, f"a late error in {phase}"
        if rank == plan.victim or phase not in ("collective", "group"):
            return "error"
        start = time.monotonic()
        try:
            with comms[0].shrink([plan.victim], abort=True, timeout=PATIENCE) as child:
                collective(child, set(range(plan.size)) - {plan.victim})
        except (ncclink.Error, TimeoutError):  # another survivor had got further
            assert time.monotonic() - start < PATIENCE + SLACK, "a late error in shrink"
            return "error"
        return "recovered"
    finally:
        for comm in comms:
            comm.abort()


def striking(plan, fault):
    if plan.offset:
        return lambda: threading.Timer(plan.offset, fault).start()
    return fault


def run_on_host(seed):
    plan, uid, context = plan_of(seed), ncclink.unique_id(), multiprocessing.get_context("fork")
    pipes, ready = [context.Pipe(False) for _ in range(plan.size)], context.Barrier(plan.size)

    def fault():
        own = os.getpid()
        if plan.fault == "delay" and os.fork() == 0:  # this child resumes the process
            time.sleep(LIMIT / 4)
            with contextlib.suppress(ProcessLookupError):
                os.kill(own, signal.SIGCONT)
            os._exit(0)
        os.kill(own, signal.SIGKILL if plan.fault == "kill" else signal.SIGSTOP)

    def body(rank):
        strike = striking(plan, fault) if rank == plan.victim else lambda: None
        array = partial(np.full, plan.count, dtype="f")
        ready.wait()
        pipes[rank][1].send(play(plan, rank, uid, strike, array, lambda x, v: (x == v).all()))

    processes = [context.Process(target=body, args=(rank,)) for rank in range(plan.size)]
    for process in processes:
        process.start()
    try:
        survivors = [rank for rank in range(plan.size) if rank != plan.victim]
        for rank in survivors:
            processes[rank].join(60)
            assert processes[rank].exitcode == 0, f"rank {rank} hung or crashed: {plan}"
        return [pipes[rank][0].recv() for rank in survivors]
    finally:
        for process in processes:
            process.kill()
            process.join()


def run_on_unkind(seed):
    """Its peers are imaginary: to this rank a dead one and a stopped one are the same."""
    plan, nccl = plan_of(seed), Unkind()
    # On a blocking communicator a collective would wait inside NCCL, which the docs warn of.
    on_stream = plan.phase in ("collective", "group") and (plan.blocking or seed % 2)
    plan = plan._replace(offset=0) if plan.blocking and not on_stream else plan

    def recover():
        nccl.peer_absent = nccl.peer_dead = False
        nccl.cuda.complete_all()

    def fault():
        setattr(nccl, "peer_dead" if on_stream else "peer_absent", True)
        if plan.fault == "delay":
            threading.Timer(LIMIT / 4, recover).start()

    rank, strike = (plan.victim + 1) % plan.size, striking(plan, fault)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "abort: another thread is waiting inside NCCL")
        outcome = play(
            plan, rank, ncclink.unique_id(), strike, lambda _: nccl.cuda.array(), lambda *_: True
        )
    while timers := [each for each in threading.enumerate() if isinstance(each, threading.Timer)]:
        timers[0].join()  # which may start another
    recover()
    deadline = time.monotonic() + PATIENCE
    while nccl.library.unkind_live_handles():  # a helper frees what it was stuck on
        assert time.monotonic() < deadline, f"a handle was leaked: {plan}"
        time.sleep(0.01)
    return [outcome]


def run_seeds(engine, seeds):
    """Returns {seed: outcomes}."""

    def body():
        shared = set(os.listdir("/dev/shm"))
        outcomes = {
            seed: (run_on_host if engine == "host" else run_on_unkind)(seed) for seed in seeds
        }
        with open("/proc/self/maps") as maps:
            left = {name for name in os.listdir("/dev/shm") if "nccl" in name} - shared
            assert not left and "memfd:ncclink" not in maps.read(), "shared memory was left behind"
        return outcomes

    env = {} if engine == "host" else on_unkind_library()
    return ncclink.testing.run(body, 1, 60 + 20 * len(seeds), host=engine == "host", env=env)[0]


def run_campaign(engine, runs, workers=4):
    with ThreadPoolExecutor(workers) as pool:  # most of a run is spent waiting
        parts = pool.map(
            partial(run_seeds, engine), [range(i, runs, workers) for i in range(workers)]
        )
    outcomes = {seed: outcome for part in parts for seed, outcome in part.items()}
    for seed, outcome in outcomes.items():
        plan = plan_of(seed)
        all_notice = plan.phase == "collective" or (plan.phase == "group" and plan.size <= 3)
        if plan.fault != "delay" and all_notice and not plan.offset:
            assert set(outcome) == {"recovered"}, f"seed {seed}: {outcome} after {plan}"
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=int)
    runs = parser.parse_args().runs
    for engine in ENGINES:
        outcomes = run_campaign(engine, runs)
        counts = collections.Counter(each for outcome in outcomes.values() for each in outcome)
        print(f"{engine}: {len(outcomes)} of {runs} runs passed; survivors: {dict(counts)}")
        # The host library's ranks share one machine, so only the unkind one's get a network.
        obstacle = network.why_unavailable() if engine == "unkind" else "one machine"
        plans = [stalls.plan_of(seed, not obstacle) for seed in range(runs)]
        failed = stalls.run_plans(engine, plans, 16)
        lossy = obstacle or f"{sum(plan.has_network for plan in plans)} on a faulty network"
        print(f"{engine}: {runs - len(failed)} of {runs} stalls were blamed rightly ({lossy})")
        assert not failed, failed


if __name__ == "__main__":
    sys.exit(main())
