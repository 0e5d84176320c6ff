"""One rank fails to make a call. Every survivor must name it alone, and then shrink it away.

If that rank comes back afterwards, it must blame nobody, and be unable to go on by itself. On the
unkind NCCL the ranks are real processes too, and each is told that its work will not finish.

One of two to five ranks is dead, stopped, late, cut off, in another call or gone by an exception.
The others make an all-reduce, a barrier, or a pipeline whose sends are queued behind its receives,
which may cross two communicators. On the unkind NCCL, over half of the runs give each rank a
network namespace. A thread of the test carries their packets, loses one in ten and delays the rest
by up to 250 ms, or cuts one rank off. That needs root, `ip` and `/dev/net/tun`, and is skipped
without them.
"""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import socket
from functools import partial
from typing import NamedTuple

import pytest

import ncclink
from ncclink._communicator import open_handle
from tests.doubles.control import Unkind
from tests.faults.job import PATIENCE, Job, array, run_ranks
from tests.faults.network import Network
from tests.support.timing import await_true, in_thread

LIMIT = 0.3
LOSS, LONGEST_DELAY = 0.1, 0.25
FAULTS = ("dead", "stopped", "late", "exception", "other call", "cut off")
PROGRAMS = ("all_reduce", "barrier", "pipeline", "two communicators")


class Plan(NamedTuple):
    size: int
    victim: int
    fault: str
    program: str
    child: bool = False  # whether it happens on the result of a split
    blocking: bool = False
    lossy: bool = False
    survivors_exit: bool = False  # before the victim comes back
    seed: int = 0

    @property
    def has_network(self):
        return self.lossy or self.fault == "cut off"


def plan_of(seed, with_network):
    draw = random.Random(seed)
    faults = FAULTS if with_network else FAULTS[:-1]
    fault, program = faults[seed % len(faults)], draw.choice(PROGRAMS)
    if fault == "other call":  # another collective in its place would be a mismatch, not a stall
        program = "pipeline"
    needs_majority = fault in ("other call", "cut off") or program == "two communicators"
    size = draw.randint(2 + needs_majority, 5)
    child, blocking, lossy, leave = (draw.random() < 0.5 for _ in range(4))
    # A rank that could not be told anything cannot tell an exit from a crash.
    lossy, leave = lossy and with_network, leave and fault != "cut off"
    return Plan(size, draw.randrange(size), fault, program, child, blocking, lossy, leave, seed)


class Rank:
    def __init__(self, engine, plan, network, job, rank):
        self.plan, self.job, self.rank = plan, job, rank
        self.nccl = Unkind() if engine == "unkind" else None
        self.survivors = [each for each in range(plan.size) if each != plan.victim]
        self.place = (rank - plan.victim) % plan.size  # in a pipeline that starts at the victim
        if network is not None:
            network.enter(rank)
        self.world = job.meet(rank, config=ncclink.Config(blocking=plan.blocking))
        if plan.child:
            self.world = self.world.split(0)
        self.other = job.meet(1 - self.place, 2, name="pair") if self.place < 2 else None
        self.comms = list(filter(None, (self.world, self.other)))
        self.handles = [open_handle(comm, "stalls") for comm in self.comms]
        self.world.all_reduce(array())
        self.world.synchronize()
        if self.nccl:
            self.nccl.peer_dead = True
        job.set(f"met {rank}")
        job.wait("start")
        self.be_the_victim() if rank == plan.victim else self.survive()

    def issue(self):
        """Returns the communicator to wait on. On the host library, the calls themselves wait."""
        world, program, size = self.world, self.plan.program, self.plan.size
        if program in ("all_reduce", "barrier"):
            for _ in range(2):  # a late victim may find all that it needs for one
                is_barrier = program == "barrier" and not self.nccl
                world.barrier() if is_barrier else world.all_reduce(array())
        elif self.place == 0:
            world.recv(array(), (self.rank + 1) % size)
        elif program == "two communicators" and self.place == 1:
            self.other.recv(array(), 1)
            return self.other
        else:
            world.recv(array(), (self.rank - 1) % size)
            if self.place < size - 1:
                world.send(array(), (self.rank + 1) % size)  # which is queued behind the receive
        return world

    def stall(self, ranks):
        """The timeout begins once all these ranks are in their calls, however slow the machine."""
        before = [comm.history() for comm in self.comms]
        issuing = in_thread(self.issue)
        await_true(lambda: issuing.done() or before != [comm.history() for comm in self.comms])
        if self.nccl:
            issuing.result(PATIENCE)
        self.job.set(f"waiting {self.rank}")
        self.job.wait_for_all("waiting", ranks)
        for handle in self.handles:
            handle.set_timeout(LIMIT)
        with pytest.raises(ncclink.StallError) as caught:
            issuing.result(PATIENCE).synchronize()
        return caught.value

    def survive(self):
        plan = self.plan
        stall = self.stall(range(plan.size))
        is_in_pair = plan.program == "two communicators" and self.place == 1
        assert stall.missing == (1 if is_in_pair else plan.victim,), f"{plan}: {stall}"
        if plan.fault == "exception" and not plan.lossy:
            assert "KeyError at " in str(stall), f"{plan}: {stall}"
        with self.world.shrink([plan.victim], abort=True, timeout=PATIENCE) as rest:
            total = rest.all_reduce(array())
            assert rest.size == plan.size - 1 and (self.nccl or (total == rest.size).all())
        self.job.set(f"shrunk {self.rank}")
        self.job.wait_for_all("shrunk", self.survivors)
        if not plan.survivors_exit:
            self.job.wait("end")

    def be_the_victim(self):
        fault, world = self.plan.fault, self.world
        if fault == "cut off":  # it stalls while the others do
            return self.fail_to_go_on(self.stall(range(self.plan.size)))
        if fault == "exception":
            with contextlib.suppress(KeyError), world, self.other:
                raise KeyError
        elif fault == "other call":
            in_thread(lambda: world.broadcast(array(), root=(self.rank + 1) % world.size))
            await_true(lambda: world.history()[-1].name == "broadcast")
        if fault not in ("dead", "stopped", "exception"):
            self.job.set(f"waiting {self.rank}")
        if fault in ("dead", "exception"):
            os.kill(os.getpid(), signal.SIGKILL)
        self.job.wait("come back")
        if fault != "other call":
            self.fail_to_go_on(self.stall([]))

    def fail_to_go_on(self, stall):
        assert stall.missing == (), f"{self.plan}: {stall}"
        with pytest.raises(ncclink.Error, match=r"second job|going on by themselves"):
            self.world.shrink(self.survivors, abort=True, timeout=PATIENCE)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()


def is_stopped(pid):
    with open(f"/proc/{pid}/stat") as status:
        return status.read().rpartition(")")[2].split()[0] == "T"


def run_plan(engine, plan):
    network = Network(plan.size, plan.seed) if plan.has_network else None
    survivors = [rank for rank in range(plan.size) if rank != plan.victim]
    with Job(plan.size, partial(Rank, engine, plan, network)) as job:
        victim = job.ranks[plan.victim]
        if network is not None:
            network.start()
        job.wait_for_all("met")
        if plan.lossy:
            network.loss, network.longest_delay = LOSS, LONGEST_DELAY
        if plan.fault == "cut off":
            network.cut_off = plan.victim
        elif plan.fault == "stopped":
            os.kill(victim.pid, signal.SIGSTOP)
            await_true(lambda: is_stopped(victim.pid))
        job.set("start")
        if has_ended := plan.fault in ("dead", "exception"):
            victim.join(PATIENCE)
        if has_ended or plan.fault == "stopped":
            job.set(f"waiting {plan.victim}")
        job.wait_for_all("shrunk", survivors)
        if plan.survivors_exit:
            job.expect_success(*survivors)
        if not has_ended:
            if plan.fault == "stopped":
                os.kill(victim.pid, signal.SIGCONT)
            job.set("come back")
            job.expect_success(plan.victim)
        job.set("end")
        job.expect_success(*survivors)


def run_plans(engine, plans, at_once=6):
    """Most of a run is spent waiting, so several run together. Returns the plans that failed."""

    def body():
        context, waiting, running, failed = multiprocessing.get_context("fork"), plans[::-1], {}, []
        while waiting or running:
            while waiting and len(running) < at_once:
                process = context.Process(target=run_plan, args=(engine, plan := waiting.pop()))
                process.start()
                running[process.sentinel] = process, plan
            for sentinel in multiprocessing.connection.wait(running):
                process, plan = running.pop(sentinel)
                process.join()
                failed += [plan] * bool(process.exitcode)
        return failed

    return run_ranks(engine, body, 300 + 20 * len(plans))
