"""Random sequences of creating, borrowing, lending and ending, across threads and every adapter.

The unkind NCCL ends the process on any use of a freed handle, a second destroy included. Import
this only in a process that has it.
"""

import contextlib
import ctypes
import gc
import os
import warnings

import torch
import torch.distributed as dist
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from nccl import core as nccl4py

import ncclink
from tests.doubles.control import Unkind
from tests.support.arrays import cupy_communicator
from tests.support.timing import in_thread

nccl = Unkind()
tensor, done = torch.empty(4, device="cuda"), set()
address = tensor.data_ptr()
makers = {
    "ours": lambda: nccl.create(1),
    "nonblocking": lambda: nccl.create(1, blocking=False),
    "cupy": lambda: cupy_communicator(1, 0, ncclink.unique_id()),
    "nccl4py": lambda: nccl4py.Communicator.init(1, 0, nccl4py.get_unique_id()),
    "torch": dist.new_group,
}
lenders = {
    "cupy": ncclink.cupy.as_communicator,
    "nccl4py": ncclink.nccl4py.as_communicator,
    "torch": ncclink.torch.as_process_group,
}


class Thing:
    """An object of any library, and the Thing whose end makes it unusable."""

    def __init__(self, obj, kind, source=None):
        self.obj, self.kind, self.source, self.ended = obj, kind, source, False

    def is_usable(self):
        return not self.ended and (self.source is None or self.source.is_usable())

    def owner(self):
        return self if self.source is None else self.source.owner()

    def use(self):
        if self.kind == "cupy":
            self.obj.allReduce(address, address, 4, 7, 0, 0)
        elif self.kind == "nccl4py":
            self.obj.allreduce(tensor, tensor, nccl4py.SUM)
        elif self.kind == "torch":
            # By keyword, torch would log a refusal, and fail to describe a destroyed group.
            dist.all_reduce(tensor, dist.ReduceOp.SUM, self.obj)
        else:
            self.obj.all_reduce(tensor)
            ncclink.ops.all_reduce(tensor, self.obj)

    def end(self, abort):
        if self.kind == "torch":
            if not self.ended:
                dist.destroy_process_group(self.obj)
        elif abort:
            self.obj.abort()
        else:
            self.obj.close() if self.kind == "ours" else self.obj.destroy()
        self.ended = True


index, threaded = st.integers(0, 100), st.booleans()
has_things = precondition(lambda machine: machine.things)


def call(in_another_thread, function, *arguments):
    if in_another_thread:
        return in_thread(function, *arguments).result(30)
    return function(*arguments)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.things, self.leaked = [], []
        self.handles_before = nccl.library.unkind_live_handles()  # a new torch's default group
        nccl.clear()

    def pick(self, index, wanted=lambda thing: True):
        choices = list(filter(wanted, self.things))
        return choices[index % len(choices)] if choices else None

    @rule(maker=st.sampled_from(list(makers)), threaded=threaded)
    def create(self, maker, threaded):
        kind = "ours" if maker == "nonblocking" else maker
        self.things.append(Thing(call(threaded, makers[maker]), kind))

    @has_things
    @rule(index=index, threaded=threaded)
    def borrow(self, index, threaded):
        if thing := self.pick(index, Thing.is_usable):
            view = call(threaded, ncclink.borrow, thing.obj)
            self.things.append(Thing(view, "ours", thing.owner()))
            done.add(f"borrow {thing.kind}")

    @has_things
    @rule(index=index, to=st.sampled_from(list(lenders)))
    def lend(self, index, to):
        if thing := self.pick(index, lambda each: each.kind == "ours" and each.is_usable()):
            self.things.append(Thing(lenders[to](thing.obj), to, thing))
            done.add(f"lend {to}")

    @has_things
    @rule(index=index, threaded=threaded)
    def split(self, index, threaded):
        if thing := self.pick(index, lambda each: each.kind == "ours" and each.is_usable()):
            self.things.append(Thing(call(threaded, thing.obj.split, 0), "ours"))

    @has_things
    @rule(index=index, abort=st.booleans(), threaded=threaded)
    def end(self, index, abort, threaded):
        call(threaded, self.pick(index).end, abort)

    @has_things
    @rule(index=index, other=index, abort=st.booleans())
    def end_while_another_thread_works(self, index, other, abort):
        """Only our own owner takes the lock; the docs name the gap for the others."""
        ending = self.pick(index, lambda each: each.kind == "ours" and each.source is None)
        user = self.pick(
            other, lambda each: each.source and each.owner() is ending and each.kind == "ours"
        )
        if user:
            working = in_thread(lambda: [user.use() for _ in range(50)])
            ending.end(abort)
            with contextlib.suppress(ncclink.ClosedError):
                working.result(30)
            done.add("race")

    @has_things
    @rule(index=index)
    def collect(self, index):
        thing = self.pick(index)
        if thing.kind == "torch" or (thing.kind == "nccl4py" and thing.source is None):
            return  # torch's tables hold a group, and nccl4py would leak
        if thing.source is None and thing.kind == "ours":
            self.leaked.append((thing.obj.closed or thing.obj.unsafe_get_ptr(), thing))
        self.things.remove(thing)
        thing.obj = None
        gc.collect()

    @has_things
    @rule()
    def fork(self):
        before = len(nccl.calls())
        if (child := os.fork()) == 0:
            ours = [thing for thing in self.things if thing.kind == "ours"]
            closed = all(thing.obj.closed for thing in ours)
            for thing in ours:
                with contextlib.suppress(ncclink.ClosedError):
                    thing.use()
                thing.obj.abort()
            os._exit(0 if closed and len(nccl.calls()) == before else 1)
        assert os.waitpid(child, 0)[1] == 0

    @invariant()
    def what_should_work_does_and_the_rest_is_refused(self):
        for thing in self.things:
            if thing.is_usable():
                thing.use()
            elif thing.source is not None or thing.kind == "ours":
                before = len(nccl.calls())
                try:
                    thing.use()
                except ncclink.ClosedError:
                    assert len(nccl.calls()) == before
                else:
                    raise AssertionError(f"an ended {thing.kind} communicator was usable")

    def teardown(self):
        for thing in self.things[::-1]:
            thing.end(abort=False)
        self.things.clear()
        gc.collect()
        while self.leaked:  # the double has room for only so many
            pointer, thing = self.leaked.pop()
            if pointer is not True and not thing.ended:
                assert nccl.library.ncclCommAbort(ctypes.c_void_p(pointer)) == 0
        assert nccl.library.unkind_live_handles() == self.handles_before


def run():
    warnings.simplefilter("ignore", ResourceWarning)
    dist.init_process_group("nccl")
    gc.freeze()  # so that each collection is quick
    options = settings(
        max_examples=60,
        stateful_step_count=25,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Machine, settings=options)
    assert len(done) == 8, done
    dist.destroy_process_group()
