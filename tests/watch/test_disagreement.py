"""Ranks that make different calls, with no NCCLINK_CHECK. The host library itself notices neither
shapes, tags nor passes, and the unkind one notices nothing.
"""

import contextlib
import os
import time

import numpy as np
import pytest

import ncclink
from ncclink import MismatchError
from ncclink._communicator import open_handle
from ncclink._watch import _referee
from tests.faults.stalls import free_address
from tests.ops.cases import NO_CACHES, device_of
from tests.support.processes import GPU_TORCH, HOST, on_ranks, on_unkind
from tests.support.timing import await_true
from tests.watch.test_stalls import meet


def be_patient():
    """A rank that a loaded machine holds up must not count as out of reach."""
    _referee._LONGEST_WAIT = _referee._ANSWER_TIME = 60


@contextlib.contextmanager
def refused(world, *texts, end="barrier"):
    """Gives a communicator, whose `end` at the latest must raise an error with these texts."""
    be_patient()
    comm = world.split(0)
    with pytest.raises(MismatchError, match="results since then are wrong") as caught:
        yield comm
        getattr(comm, end)()
    assert all(text in str(caught.value) for text in texts), caught.value
    comm.close()  # which does not raise it again
    world.barrier()


def transfer(comm, sent, expected):
    if comm.rank < 2:
        comm.recv(expected, 0) if comm.rank else comm.send(sent, 1)


@on_ranks(4, (HOST,))
def test_every_rank_hears_at_a_barrier_or_the_close_even_if_its_neighbours_agree_with_it(comm):
    shape = [(2, 3), 6, (3, 2), 6][comm.rank]
    for end in ("barrier", "close"):
        lines = "rank 0 called all_reduce(count=6, type=float64, op=sum, shape=(2, 3))", "(3, 2)"
        with refused(comm, "collective 2", *lines, end=end) as other:
            other.all_reduce(np.ones(6)), other.all_reduce(np.ones(shape))
        with refused(comm, "transfer 1 from rank 0 to rank 1", end=end) as other:
            transfer(other, np.ones((2, 3)), np.ones((3, 2)))
    with pytest.raises(MismatchError, match="^close: "), comm.split(0) as other:
        other.all_reduce(np.ones(shape))
        comm.barrier()  # or a slow rank could hear of it inside that call


@on_ranks(2, (GPU_TORCH,))
def test_a_barrier_on_any_stream_asks_no_rank_while_all_agree(comm):
    import torch

    served = open_handle(comm, "test").directory.served
    _referee._PERIOD = 1000
    for stream in (None, torch.cuda.Stream(), torch.cuda.current_stream()):
        transfer(comm, x := torch.ones(2, 3, device="cuda"), x)
        comm.all_reduce(x), comm.barrier(stream=stream)
    asked = served.notes_taken
    comm.barrier()  # after which the peer may close, and ask
    assert asked == 0


@on_ranks(3, (HOST,))
def test_the_background_fails_every_rank_and_ends_a_wait(comm):
    be_patient()
    other = comm.split(0)
    transfer(other, np.ones((2, 3)), np.ones((3, 2)))
    with pytest.raises(MismatchError, match=r"rank 1 called recv\(count=6.*shape=\(3, 2\)"):
        if comm.rank == 2:
            other.recv(np.ones(1), 0)  # which is never sent
        await_true(other.synchronize)
    with pytest.raises(MismatchError, match="^all_reduce: the ranks disagree"):
        other.all_reduce(np.ones(1))
    other.close()

    with pytest.raises(MismatchError, match="^close: "), comm.split(0) as other:
        handle = open_handle(other, "test")
        comm.barrier()
        transfer(other, np.ones((2, 3)), np.ones((3, 2)))
        await_true(lambda: handle.refusal)  # so that no call of this rank's raises it


@on_ranks(2, (HOST,))
def test_a_rank_whose_peer_has_left_over_it_is_told_why(comm):
    be_patient()
    _referee._TICK = 1000  # this rank's background would tell it too
    time.sleep(0.3)
    other = comm.split(0)
    other.all_reduce(np.ones([(2, 3), (3, 2)][comm.rank]))
    with pytest.raises(MismatchError, match="collective 1") as caught:
        other.all_reduce(np.ones(1)) if comm.rank else other.close()
    assert not isinstance(caught.value, ncclink.StallError)
    other.close()


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_a_backward_op_that_meets_the_wrong_partner_is_named(comm):
    import torch
    from torch.utils.checkpoint import checkpoint

    from ncclink import ops

    def leaf():
        return torch.ones(2, requires_grad=True)

    lines = "the backward of collective 1", "the backward of collective 2"
    for async_op in (False, True):
        with refused(comm, *lines) as other:
            results = [ops.all_reduce(leaf(), other, async_op=async_op) for _ in range(2)]
            ops.wait(results[comm.rank]).sum().backward()

    with refused(comm, "as a forward op", "as the backward of collective 1") as other:
        y = ops.all_reduce(leaf(), other)
        y.sum().backward() if comm.rank else ops.all_reduce(y, other)

    with refused(comm, "backward of transfer 1", "backward of transfer 2") as other:
        ends = [(ops.recv if comm.rank else ops.send)(leaf(), other, 1 - comm.rank) for _ in "ab"]
        ends[comm.rank].sum().backward()

    def with_unused_output(used, unused):
        return 2 * used, 3 * unused

    run = with_unused_output
    with refused(comm, *lines) as other:
        run = run if comm.rank else torch.compile(run, backend="aot_eager")
        run(ops.all_reduce(leaf(), other), ops.all_reduce(leaf(), other))[0].sum().backward()

    def block(x):
        return ops.all_reduce(ops.all_reduce(x.sin(), other).sin(), other).sin()

    with refused(comm, "recomputed") as other:
        y = checkpoint(block, x := leaf(), use_reentrant=False)
        loss = y.sin().sum() if comm.rank else y.sum()
        torch.autograd.grad(loss, x, create_graph=True)[0].sum().backward()

    with refused(comm, "shape=(2, 3)", "shape=(3, 2)") as other:
        if comm.rank:
            ops.recv(torch.ones(3, 2), other, 0)
        else:
            ops.send(torch.ones(2, 3), other, 1)


@on_ranks(3, (HOST,))
def test_a_rank_whose_facts_lie_midway_between_the_others_does_not_pass_the_barrier(comm):
    import torch

    _referee._PERIOD = 1000
    with refused(comm, "the backward of collective") as other:
        results = [ncclink.ops.all_reduce(torch.ones(2).requires_grad_(), other) for _ in range(3)]
        results[comm.rank].sum().backward()


@on_ranks(2, (HOST,))
def test_the_backend_compares_tags_and_the_shapes_of_ops(comm):
    import torch
    import torch.distributed as dist

    be_patient()
    dist.init_process_group("ncclink")
    x, shaped = torch.ones(2), torch.ones([(2, 3), (3, 2)][comm.rank])
    group = dist.new_group()
    dist.all_gather([torch.ones(2, 3), torch.ones(3, 2)], shaped, group)  # which torch allows
    pairs = torch.ones(2, 3, dtype=torch.complex64)  # torch gives them one more axis
    dist.all_reduce(pairs, group=group) if comm.rank else ncclink.ops.all_reduce(pairs, group)
    dist.barrier(group)
    with pytest.raises(MismatchError, match=r"(?s)send\(.*tag=1\).*recv\(.*tag=2\)"):
        for tag in (2, 1) if comm.rank else (1, 2):
            dist.recv(x, 0, group, tag) if comm.rank else dist.send(x, 1, group, tag)
        dist.barrier(group)
    with pytest.raises(MismatchError, match=r"(?s)all_gather.*\(2, 3\).*\(3, 2\)"):
        ncclink.ops.all_gather(shaped, last := dist.new_group())
        dist.destroy_process_group(last)
    dist.destroy_process_group()


def referee_of(group, device="cpu"):
    from ncclink.torch import _referees

    return _referees.referee_of(group, device)


def await_verdict(group, device="cpu"):
    """With no call, since one rank could wait inside torch for another that has raised."""
    await_true(lambda: referee_of(group, device).verdict)
    ncclink.ops.barrier(group)


@on_ranks(2, (HOST, GPU_TORCH))
def test_ops_on_a_torch_group_are_compared_unless_a_rank_answers_with_other_calls(rank, engine):
    import torch
    import torch.distributed as dist

    from ncclink import ops

    _referee._PERIOD, _referee._TICK, device = 0.0, 0.01, device_of(engine)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), 2, rank == 0)

    @contextlib.contextmanager
    def world():
        """On GPUs rank 1 borrows it."""
        backend = "nccl" if device == "cuda" else "gloo"
        where = dist.PrefixStore(f"{next(rounds)}", store)
        dist.init_process_group(backend, store=where, rank=rank, world_size=2)
        dist.all_reduce(ones(1))
        yield ncclink.borrow(dist.group.WORLD) if rank and device == "cuda" else dist.group.WORLD
        dist.destroy_process_group()

    def ones(*shape):
        return torch.ones(shape, device=device)

    rounds = iter(range(9))
    for op in (ops.all_reduce, ops.reduce_scatter):
        with world() as group, pytest.raises(MismatchError, match=rf"(?s){op.__name__}.*\(4, 2\)"):
            op(ones(*[(2, 4), (4, 2)][rank]), group)
            await_verdict(dist.group.WORLD, device)
    with world() as group:
        ops.all_reduce(ones(2), group)
        dist.all_reduce(ones(3)) if rank else ops.all_reduce(ones(3), group)
        ops.all_reduce(ones(4), group), ops.all_reduce(ones(5), group)
        ops.barrier(dist.group.WORLD), ops.barrier(dist.group.WORLD)
    with world() as group:
        first, second = (torch.empty(n, dtype=torch.uint8, device=device) for n in (2, 3))
        if rank:
            ops.recv(first, dist.group.WORLD, 0), ops.recv(second, dist.group.WORLD, 0)
        else:
            dist.send(first, 1), ops.send(second, group, 1)
        ops.all_reduce(ones(2), group)
        await_true(referee_of(dist.group.WORLD, device).is_ready)
        ops.barrier(dist.group.WORLD)


@on_ranks(3, (HOST,))
def test_a_torch_group_compares_at_barriers_although_one_rank_ran_its_first_op_later(comm):
    import torch
    import torch.distributed as dist

    from ncclink import ops

    be_patient()
    _referee._PERIOD = 1000
    dist.init_process_group("gloo")
    group, x = dist.group.WORLD, torch.ones([(2, 3), (3, 2), (6,)][comm.rank])
    if comm.rank < 2:
        (ops.recv if comm.rank else ops.send)(x.view(6), group, 1 - comm.rank)
    ops.barrier(group)
    ops.all_reduce(x.view(6), group)
    await_true((referee := referee_of(group)).is_ready)
    ops.barrier(group)
    assert referee.ledger.arrived == 2 and not referee._not_awaited
    comm.barrier()
    if comm.rank < 2:
        (ops.recv if comm.rank else ops.send)(x, group, 1 - comm.rank)
    with pytest.raises(MismatchError, match=r"^barrier: .* transfer 2 from rank 0 to rank 1"):
        ops.barrier(group)
    comm.barrier()
    dist.destroy_process_group()


@on_ranks(2, (HOST,))
def test_a_new_torch_group_is_not_compared_with_a_destroyed_one_in_the_same_store(comm):
    import torch
    import torch.distributed as dist

    from ncclink import ops

    _referee._PERIOD, _referee._TICK = 0.0, 0.01
    store = dist.TCPStore("127.0.0.1", port_of_rank_0(comm), 2, comm.rank == 0)
    kept = []
    for shapes in [(2, 3), (3, 2)], [(4, 2), (4, 2)], [(5, 2), (2, 5)], [(3, 3), (3, 3)]:
        dist.init_process_group("gloo", store=store, rank=comm.rank, world_size=2)
        kept.append(group := dist.group.WORLD)
        is_faulty = shapes[0] != shapes[1]
        with pytest.raises(MismatchError) if is_faulty else contextlib.nullcontext() as caught:
            ops.all_reduce(torch.ones(shapes[comm.rank]), group)
            await_verdict(group) if is_faulty else (ops.barrier(group), ops.barrier(group))
        assert not is_faulty or all(str(shape) in str(caught.value) for shape in shapes)
        comm.barrier()
        dist.destroy_process_group()
        for key in store.list_keys() if comm.rank == 0 else ():
            if "ncclink" not in key:  # gloo would dial its old addresses
                store.delete_key(key)
        comm.barrier()


def port_of_rank_0(comm):
    return int(comm.broadcast(np.array([free_address()[1]]), root=0)[0])


def verdict_on(size, program):
    """Runs `program(comm)` for each rank in turn. Returns what their closes raise, or None."""
    be_patient()
    comms, errors = meet(size), []
    for comm in comms:
        program(comm)
    for comm in comms:
        try:
            comm.close()
        except MismatchError as error:
            errors.append(str(error))
    assert len(errors) in (0, size)
    return errors[0] if errors else None


@on_unkind()
def test_calls_that_nccl_pairs_rightly_are_never_refused(nccl):
    _referee._TICK, array = 1000, nccl.cuda.array

    def afterwards(comm):
        transfer(comm, array(7), array(7))
        comm.all_reduce(array(5)), comm.all_reduce(array(6))

    def as_bytes(comm):
        x = array(shape=(2, 12), typestr="|u1") if comm.rank else array(shape=(2, 3))
        comm.broadcast(x, root=0)

    def empty(comm):
        if comm.rank:
            comm.all_reduce(array(0))

    def refused_call(comm):
        if comm.rank:
            nccl.fail_next("AllReduce", 4)
            with pytest.raises(ncclink.NcclError):
                comm.all_reduce(array(9))

    def scatter_by_hand(comm):
        if comm.rank == 1:
            comm.recv(array(), 0)
        else:
            comm.scatter(array(12), array(), root=0)

    def gather_by_hand_after_sending(comm):
        transfer(comm, array(), array())
        comm.send(array(), 0) if comm.rank == 1 else comm.gather(array(), array(12), root=0)

    def exchange_by_hand(sizes):
        def program(comm):
            if comm.rank:
                return comm.all_to_all(array(6), array(6), send_sizes=sizes, recv_sizes=sizes)
            with ncclink.group():
                for peer in range(3):
                    comm.send(array(2), peer), comm.recv(array(2), peer)
            return None

        return program

    def gather_by_broadcasts(comm):
        if comm.rank:
            x, out = array(shape=(2 * comm.rank, 2, 3)), array(shape=(6, 2, 3))
            return comm.all_gather(x, out, sizes=[0, 2, 4])
        return [comm.broadcast(array(shape=(2 * root, 2, 3)), root=root) for root in (1, 2)]

    def even_beside_uneven(comm):
        sizes = [2] * 3 if comm.rank else None
        comm.all_to_all(array(6), array(6), send_sizes=sizes, recv_sizes=sizes)

    programs = [as_bytes, empty, refused_call, scatter_by_hand, gather_by_broadcasts]
    programs += [exchange_by_hand(None), exchange_by_hand([2] * 3), even_beside_uneven]
    programs += [gather_by_hand_after_sending]
    for program in programs:
        for later in (1, 200):  # of which the second outlasts the history

            def whole(comm, program=program, later=later):
                program(comm)
                for _ in range(later):
                    afterwards(comm)

            assert verdict_on(3, whole) is None, program


@on_unkind()
def test_uneven_calls_roots_and_calls_beyond_the_history_are_caught(nccl):
    _referee._TICK, array = 1000, nccl.cuda.array

    def sizes(comm):
        sent = [1, 2] if comm.rank == 0 else [1, 1]
        comm.all_to_all(array(sum(sent)), array(2), send_sizes=sent, recv_sizes=[1, 1])

    def rows(comm):
        x = array(shape=(2, 2, 3) if comm.rank else (2, 3, 2))
        comm.all_gather(x, array(shape=(4, 2, 3) if comm.rank else (4, 3, 2)), sizes=[2, 2])

    def root(comm):
        transfer(comm, array(5), array(5))  # which is too long to be a part of the gather
        comm.gather(array(), array(8), root=comm.rank)

    def long_ago(calls):
        def program(comm):
            comm.all_reduce(array(shape=(2, 3) if comm.rank else (6,)))
            comm.all_reduce(array(), op="max" if comm.rank else "sum")
            x = array()
            for _ in range(calls[comm.rank]):
                comm.all_reduce(x)

        return program

    assert "rank 0 called all_to_all(sizes=…, count=2 to rank 1" in verdict_on(2, sizes)
    assert "for rank 0, type=float32, shape=(3, 2))" in verdict_on(2, rows)
    assert "rank 1 called gather(count=4, type=float32, root=1)" in verdict_on(2, root)
    assert "no longer hold that call" in verdict_on(2, long_ago([300, 300]))
    assert "the first 1024 collectives" in verdict_on(2, long_ago([1100, 1900]))


@on_unkind()
def test_the_background_asks_only_after_calls_and_lets_a_dropped_communicator_go(nccl):
    be_patient()
    _referee._PERIOD, _referee._TICK = 0.0, 0.01
    comms = meet(8)
    served = [open_handle(comm, "test").directory.served for comm in comms]
    for comm in comms:
        comm.all_reduce(nccl.cuda.array())
    referees = [open_handle(comm, "test").referee for comm in comms]
    await_true(lambda: all(each._entries_compared == 1 for each in referees))
    assert [len(each.notes()) for each in served] == [1] * 8  # each has heard from one neighbour
    asked = [each.notes_taken for each in served]
    for each in referees:
        each.look(time.monotonic() + 10), each.look(time.monotonic() + 20)
    assert [each.notes_taken for each in served] == asked
    del comm
    with pytest.warns(ResourceWarning):
        comms.clear()
    nccl.await_no_handles()


@on_ranks(2, (HOST,))
def test_an_average_of_small_integers_is_right_or_refused(comm):
    import torch
    import torch.distributed as dist

    lent = ncclink.torch.as_process_group(comm)
    dist.init_process_group("gloo")
    for dtype, value in (torch.uint8, 200), (torch.int8, -100):
        x = torch.full((2,), value, dtype=dtype)
        with pytest.raises(ValueError, match="'avg'.*would overflow.*convert it to int32"):
            comm.all_reduce(x, op="avg")
        for group in (comm, lent, dist.group.WORLD):
            for op in (ncclink.ops.all_reduce, ncclink.ops.reduce_scatter):
                with pytest.raises(ValueError, match="would overflow"):
                    op(x, group, op="avg")
        part, parts = torch.zeros(1, dtype=dtype), list(x.clone().split(1))
        dist.reduce_scatter(part, parts, dist.ReduceOp.AVG, lent)
        dist.all_reduce(x, dist.ReduceOp.AVG, lent)
        assert [*x.tolist(), *part.tolist()] == [value] * 3
    dist.destroy_process_group()
