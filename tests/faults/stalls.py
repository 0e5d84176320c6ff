"""One rank fails to make a call. Every survivor must name it, and then shrink it away.

On the unkind NCCL the ranks are real processes too, and each is told that its work will not finish.
"""

import contextlib
import multiprocessing
import os
import random
import signal
import socket
import time
from typing import NamedTuple

import numpy as np
import pytest

import ncclink
from ncclink._communicator import open_handle
from tests.doubles.control import Unkind
from tests.support.processes import LOOPBACK, on_unkind_library

LIMIT, PATIENCE = 0.5, 60
ENGINES = ("host", "unkind")
FAULTS = ("dead", "stopped", "late", "other call")
CALLS = ("all_reduce", "ring", "barrier")


class Plan(NamedTuple):
    size: int
    victim: int
    fault: str
    call: str
    child: bool  # whether it happens on the result of a split
    blocking: bool = False


def plan_of(seed):
    draw = random.Random(seed)
    size = draw.randint(2, 5)
    coins = (draw.random() < 0.5 for _ in range(2))
    return Plan(size, draw.randrange(size), FAULTS[seed % 4], draw.choice(CALLS), *coins)


def make_call(comm, plan, array):
    if plan.call == "ring":  # each rank waits for the one before it, and so for the victim
        comm.recv(array(), (comm.rank - 1) % comm.size)
    elif plan.call == "barrier":
        comm.barrier()
    else:
        comm.all_reduce(array())
    comm.synchronize()


def play(engine, plan, rank, address, ready):
    nccl = Unkind() if engine == "unkind" else None
    array = nccl.cuda.array if nccl else lambda: np.ones(4, "f")
    config = ncclink.Config(blocking=plan.blocking)
    comm = ncclink.Communicator.from_address(*address, plan.size, rank, config=config)
    if plan.child:
        comm = comm.split(0)
    comm.all_reduce(array())
    comm.synchronize()
    open_handle(comm, "stalls").set_timeout(LIMIT)
    if nccl:
        nccl.peer_dead = True
    ready.wait(PATIENCE)
    if rank == plan.victim:
        if plan.fault in ("dead", "stopped"):
            os.kill(os.getpid(), signal.SIGKILL if plan.fault == "dead" else signal.SIGSTOP)
        elif plan.fault == "other call":
            with contextlib.suppress(ncclink.Error):
                comm.broadcast(array(), root=(rank + 1) % plan.size)
                comm.synchronize()
        time.sleep(PATIENCE)
    with pytest.raises(ncclink.Error) as caught:
        make_call(comm, plan, array)
    stall, call = caught.value, "recv" if plan.call == "ring" else plan.call
    if not nccl and plan.blocking and plan.fault == "other call" and plan.call != "ring":
        # Nothing stalls: the host library refuses the call at once.
        assert f"rank {plan.victim} called Broadcast" in str(stall), f"{plan}: {stall}"
    else:
        assert (stall.call, stall.missing) == (call, (plan.victim,)), f"{plan}: {stall}"
    with comm.shrink([plan.victim], abort=True, timeout=PATIENCE) as rest:
        total = rest.all_reduce(array())
        assert rest.size == plan.size - 1 and (nccl or (total == rest.size).all())


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()


def run_plan(engine, plan):
    context, address = multiprocessing.get_context("fork"), free_address()
    ready = context.Barrier(plan.size)
    ranks = [
        context.Process(target=play, args=(engine, plan, rank, address, ready))
        for rank in range(plan.size)
    ]
    for rank in ranks:
        rank.start()
    try:
        for number, rank in enumerate(ranks):
            if number != plan.victim:
                rank.join(PATIENCE)
                assert rank.exitcode == 0, f"rank {number} failed: {plan}"
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


def run_ranks(engine, body, seconds=300):
    env = LOOPBACK | ({} if engine == "host" else on_unkind_library())
    return ncclink.testing.run(body, 1, seconds, host=engine == "host", env=env)[0]


def run_seeds(engine, seeds):
    plans = [plan_of(seed) for seed in seeds]
    return run_ranks(engine, lambda: [run_plan(engine, p) for p in plans], 60 + 20 * len(plans))
