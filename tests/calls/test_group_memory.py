"""Memory and control that can slip away between a call and the end of its group."""

import asyncio
import contextlib
import itertools
import os
import random

import numpy as np
import pytest

import ncclink
from ncclink._communicator import open_handle
from tests.support.processes import GPU_TORCH, HOST, TORCH_CPU, on_ranks, on_unkind
from tests.support.timing import ctrl_c_at, in_thread


@pytest.mark.parametrize("check", ["0", "1"])
@on_ranks(2, [HOST])
def test_calls_that_share_written_memory_are_refused_and_nothing_is_sent(rank, check):
    os.environ["NCCLINK_CHECK"] = check
    x, peer = np.full(6, rank, "f"), 1 - rank
    with ncclink.init() as comm:
        for first, second in [
            (lambda: comm.send(x, peer), lambda: comm.recv(x, peer)),
            (lambda: comm.recv(x[:4], peer), lambda: comm.send(x[3:], peer)),
            (lambda: comm.all_reduce(x), lambda: comm.all_reduce(x[5:])),
            (lambda: comm.all_gather(x[:1].copy(), x[:2]), lambda: comm.send(x[1:2], peer)),
        ]:
            with pytest.raises(ValueError, match="overlaps that of another call"), ncclink.group():
                first(), second()
        assert comm.history() == [] and (x == rank).all()
        with ncclink.group():  # reads may share, and ranges may touch
            comm.send(x[:2], peer), comm.send(x[:2], peer)
            comm.recv(x[2:4], peer), comm.recv(x[4:], peer)
        assert x.tolist() == [rank] * 2 + [peer] * 4


@on_unkind()
def test_a_call_is_refused_exactly_when_it_conflicts(nccl):
    from tests.doubles.control import InterfaceArray

    draw, base = random.Random(0), nccl.cuda.array(64).pointer
    with nccl.create() as comm:
        for _ in range(200):
            read, written = set(), set()
            with ncclink.group():
                for _ in range(12):
                    start, count, writes = (
                        draw.randrange(60),
                        draw.randrange(5),
                        draw.random() < 0.4,
                    )
                    cells = set(range(start, start + count))
                    conflicts = cells & (written | read if writes else written)
                    with pytest.raises(ValueError) if conflicts else contextlib.nullcontext():
                        part = InterfaceArray(base + 4 * start, (count,))
                        (comm.recv if writes else comm.send)(part, 1)
                        (written if writes else read).update(cells)


@pytest.mark.parametrize("check", ["0", "1"])
@on_ranks(2, [TORCH_CPU])
def test_a_tensor_can_be_replaced_or_resized_inside_a_group(rank, check):
    import torch

    os.environ["NCCLINK_CHECK"], size = check, 1 << 23
    with ncclink.init() as comm:
        replaced, grown, shrunk = (torch.ones(size) for _ in range(3))
        with ncclink.group():
            comm.all_reduce(replaced), comm.all_reduce(grown, op=ncclink.premul_sum(1))
            replaced.data = torch.zeros(1)
            grown.resize_(4 * size)
        assert replaced.tolist() == [0] and (grown[:size] == 2).all()
        with pytest.raises(ValueError, match="storage was shrunk"), ncclink.group():
            comm.all_reduce(shrunk)
            shrunk.untyped_storage().resize_(0)
        assert comm.all_reduce(torch.ones(1)).item() == 2


@on_unkind()
def test_calls_keep_their_order_among_those_through_the_pointer(nccl):
    with nccl.create() as comm, ncclink.group():
        comm.send(nccl.cuda.array(), 1)
        assert not nccl.calls("Send")
        comm.unsafe_get_ptr()
        comm.send(nccl.cuda.array(), 1)
        assert len(nccl.calls("Send")) == 2


@on_ranks(1, [HOST])
def test_a_call_does_not_join_the_group_of_a_paused_generator_or_task(comm):
    x, out = np.ones(2), np.zeros(2)

    def generator():
        with ncclink.group():
            yield
            comm.all_reduce(x, out)

    def check_refusals():
        with pytest.raises(ncclink.Error, match=r"^all_reduce: .* has paused inside"):
            comm.all_reduce(x)
        with pytest.raises(ncclink.Error, match="has paused inside"), ncclink.group():
            pass

    next(paused := generator())
    check_refusals()
    assert next(paused, "ended") == "ended" and out.tolist() == [1, 1]

    with ncclink.group():
        next(paused := generator())
    check_refusals()
    paused.close()

    def through_a_helper():
        opened = ncclink.group()
        (lambda: opened.__enter__())()
        yield
        opened.__exit__(None, None, None)

    for _ in through_a_helper():
        check_refusals()

    @contextlib.contextmanager
    def wrapped():
        with ncclink.group():
            yield

    async def inner():
        comm.all_reduce(x * 3, out)

    async def holder():
        with wrapped():
            await inner()
            await asyncio.sleep(0)

    async def other():
        check_refusals()

    async def both():
        await asyncio.gather(holder(), other())

    asyncio.run(both())
    assert out.tolist() == [3, 3]
    with wrapped():
        comm.all_reduce(x * 4, out)
    assert out.tolist() == [4, 4]


@on_ranks(2, [TORCH_CPU])
def test_autograd_notices_that_a_saved_tensor_was_overwritten(comm):
    import torch

    def exchange(x):
        with ncclink.group():
            comm.send(torch.ones(2), 1 - comm.rank), comm.recv(x, 1 - comm.rank)

    for call, writes in [
        (comm.all_reduce, True),
        (lambda x: comm.all_reduce(torch.ones(2), x), True),
        (lambda x: comm.all_reduce(x, torch.ones(2)), False),
        (lambda x: comm.broadcast(x, root=0), comm.rank == 1),
        (lambda x: comm.reduce(x, root=0), comm.rank == 0),
        (exchange, True),
    ]:
        w, x = torch.ones(2, requires_grad=True), torch.tensor([1.0, 2.0])
        loss = (w * x).sum()
        call(x)
        with pytest.raises(RuntimeError, match="inplace") if writes else contextlib.nullcontext():
            loss.backward()
    with torch.inference_mode():
        frozen = torch.ones(1)
    assert comm.all_reduce(frozen).item() == 2


@pytest.mark.parametrize("name", ["check mode", "memory_stats", "split", "close"])
@on_ranks(1, [HOST])
def test_ctrl_c_at_any_point_leaves_the_lock_free(name):
    os.environ["NCCLINK_CHECK"] = str(int(name == "check mode"))
    children = []
    call = {
        "check mode": lambda comm: comm.all_reduce(np.ones(1)),
        "memory_stats": lambda comm: comm.memory_stats(),
        "split": lambda comm: children.append(comm.split(0)),
        "close": lambda comm: comm.close(),
    }[name]
    for point in itertools.count():
        comm = ncclink.init()
        lock = open_handle(comm, "test").lock
        try:
            with ctrl_c_at(point, "ncclink"):
                call(comm)
            break
        except KeyboardInterrupt:
            assert not lock.is_mine(), point
        finally:
            in_thread(comm.abort).result(20)
            while children:
                children.pop().abort()
    assert point > 3


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(2, (TORCH_CPU, GPU_TORCH))
def test_a_resize_drops_a_group_whose_calls_nccl_has_already(comm, arrays, blocking):
    import torch

    for resize in (lambda x: x.untyped_storage().resize_(0), lambda x: x.resize_(1 << 24)):
        with comm.split(0, config=ncclink.Config(blocking=blocking)) as exposed:
            exposed.unsafe_get_ptr()
            x, other = (torch.ones(size, device=arrays.device) for size in (1 << 23, 1))
            with pytest.raises(ncclink.Error, match="resized .* was dropped"), ncclink.group():
                exposed.all_reduce(other), exposed.all_reduce(x)
                resize(x)
            assert other.item() == 1
            if blocking:  # NCCL gives a nonblocking communicator up
                assert not exposed.history() and exposed.all_reduce(other).item() == 2
