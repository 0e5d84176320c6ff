"""Shrink, grow and revoke, and the other ways to create communicators."""

import ctypes
import time

import numpy as np
import pytest

import ncclink
from ncclink import refs
from tests.support.processes import GPU_TORCH, HOST, on_ranks, on_unkind
from tests.support.timing import in_thread


def total(comm, arrays, value):
    return arrays.get(comm.all_reduce(arrays.put([value], "f")))[0]


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(3, (HOST, GPU_TORCH))
def test_shrink_renumbers_the_survivors_and_grow_takes_a_rank_back(comm, arrays, blocking):
    with comm.split(0, config=ncclink.Config(blocking=blocking)) as parent:
        small = None if comm.rank == 1 else parent.shrink([1, 1])
        assert total(parent, arrays, 1) == 3
    uid = refs.fetch(comm, refs.share(comm, refs.Ref(comm.rank == 2 and small.grow_id()), root=2))
    if small is None:
        grown = ncclink.Communicator.join(3, 2, uid, device=comm.device)
    else:
        assert (small.rank, small.size, total(small, arrays, comm.rank)) == (comm.rank // 2, 2, 2)
        grown = small.grow(3)
        small.close()
    with grown:
        assert arrays.get(grown.all_gather(arrays.put([comm.rank]))).tolist() == [0, 2, 1]


@pytest.mark.parametrize("abort", [True, False])
@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(3, (HOST,))
def test_the_survivors_of_a_silent_rank_go_on_with_shrink(comm, blocking, abort):
    parent = comm.split(0, config=ncclink.Config(blocking=blocking), timeout=1)
    if comm.rank != 0:
        with pytest.raises((TimeoutError, ncclink.NcclError)):
            parent.all_reduce(np.ones(1))
        with pytest.raises(ncclink.Error, match="go on with shrink"):
            parent.split(0)
        with parent.shrink([0], abort=abort, timeout=30) as child:
            assert child.all_reduce(np.array([comm.rank])).item() == 3
        with pytest.raises(ncclink.Error, match="stopped by shrink"):
            parent.barrier()
        parent.close()
    comm.barrier()
    parent.abort()


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(2, (HOST,))
def test_revoke_ends_another_threads_wait_and_leaves_split_and_close(comm, blocking):
    parent = comm.split(0, config=ncclink.Config(blocking=blocking))
    if comm.rank == 0:
        waiting = in_thread(parent.all_reduce, np.ones(1))
        time.sleep(0.2)
        parent.revoke()
        with pytest.raises(ncclink.Error, match="stopped by revoke"):
            waiting.result(10)
    comm.barrier()
    parent.revoke()
    with parent.split(0) as child:
        assert child.all_reduce(np.ones(1)).item() == 2
    parent.close()
    assert parent.closed


@on_unkind()
def test_after_a_timed_out_synchronize_shrink_aborts_the_work(nccl):
    comm, x = nccl.create(4, 2), nccl.cuda.array()
    nccl.peer_dead = True
    comm.all_reduce(x)
    with pytest.raises(TimeoutError):
        comm.synchronize(0.05)
    with comm.shrink((3, 0), abort=True) as child:
        assert (child.rank, child.size, nccl.calls("Shrink")[0].number) == (1, 2, 1)
        child.all_reduce(x)
    comm.close()
    assert [name for name, _ in nccl.endings()] == ["Destroy", "Abort"]


@pytest.mark.parametrize("call", ["split", "grow"])
@on_unkind()
def test_shrink_follows_a_split_or_a_grow_that_timed_out(nccl, call):
    comm = nccl.create(3, blocking=False)
    nccl.peer_absent = True
    with pytest.raises(TimeoutError):
        getattr(comm, call)(4, timeout=0.1)
    with comm.shrink([2], timeout=10) as child:
        child.barrier()
    comm.close()
    assert nccl.library.unkind_live_handles() == 0


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(3, (HOST,))
def test_a_shrink_that_misses_another_rank_can_be_tried_again(comm, blocking):
    parent = comm.split(0, config=ncclink.Config(blocking=blocking))
    if comm.rank == 0:
        with pytest.raises(TimeoutError):
            parent.shrink([2], abort=True, timeout=0.3)
        with parent.shrink([1, 2], abort=True, timeout=20) as alone:
            assert alone.all_reduce(np.ones(1)).item() == 1
    comm.barrier()
    parent.abort()


@on_unkind()
def test_bad_arguments_never_reach_nccl(nccl):
    create, uid = ncclink.Communicator, ncclink.unique_id()
    with nccl.create(3, 1) as comm, nccl.create(1) as alone:
        nccl.clear()
        for kind, text, call in [
            (ValueError, "exclude is empty", lambda: comm.shrink([])),
            (ValueError, "exclude has this rank", lambda: comm.shrink([0, 1], abort=True)),
            (ValueError, "exclude=3 is out of range", lambda: comm.shrink([3])),
            (TypeError, "exclude must be an int", lambda: comm.shrink("0")),
            (TypeError, "abort must be", lambda: comm.shrink(0, abort="no")),
            (
                ValueError,
                "above max_ctas",
                lambda: comm.shrink(0, config=ncclink.Config(min_ctas=2, max_ctas=1)),
            ),
            (ValueError, "pass the new total", lambda: comm.grow(3)),
            (ValueError, "call grow_id", lambda: alone.grow(2)),
            (ValueError, "new ranks follow", lambda: create.join(2, 0, uid)),
            (ValueError, "pass different ids", lambda: create.create(2, 0, [uid, uid])),
            (ValueError, "different devices", lambda: create.create_all([0, 0])),
            (ValueError, "does not exist", lambda: create.create_all([0, 9])),
            (TypeError, "must be a list", lambda: create.create_all(2)),
            (ncclink.Error, "not suspended", comm.resume),
        ]:
            with pytest.raises(kind, match=text):
                call()
        assert nccl.names() == []
        with ncclink.group(), pytest.raises(ncclink.Error, match="move it out"):
            comm.shrink(0, abort=True)
        comm.barrier()
        comm.grow_id()
        with pytest.raises(ncclink.Error, match="would spoil the id"):
            comm.split(0)


@on_unkind(21801)
def test_each_newer_call_names_the_version_that_it_needs(nccl):
    create, ids = ncclink.Communicator, [ncclink.unique_id() for _ in range(2)]
    with nccl.create() as comm:
        nccl.clear()
        for version, *calls in [
            ("2.19.1", lambda: ncclink.empty(4), lambda: comm.register(nccl.cuda.array())),
            ("2.23.4", lambda: create.create(2, 0, ids)),
            ("2.27.3", lambda: comm.shrink([1]), lambda: comm.register_window(nccl.cuda.array())),
            ("2.28.7", comm.revoke),
            ("2.29.2", comm.grow_id, lambda: comm.grow(3), lambda: create.join(2, 1, ids[0])),
            ("2.29.7", comm.suspend, comm.resume, comm.memory_stats),
        ]:
            for call in calls:
                with pytest.raises(ncclink.UnsupportedError, match=f"NCCL {version}, but 2.18.1"):
                    call()
        assert nccl.names() == []


@on_ranks(2, (HOST, GPU_TORCH))
def test_a_list_of_ids_starts_a_communicator(comm, arrays):
    own = refs.Ref(ncclink.unique_id())
    ids = refs.fetch(comm, [refs.share(comm, own, root) for root in range(2)])
    with ncclink.Communicator.create(2, comm.rank, ids, device=comm.device) as scalable:
        assert total(scalable, arrays, 1) == 2


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(1, (HOST,))
def test_one_thread_drives_a_communicator_for_each_device(blocking):
    comms = ncclink.Communicator.create_all([2, 0, 1], config=ncclink.Config(blocking=blocking))
    assert [(each.rank, each.size) for each in comms] == [(0, 3), (1, 3), (2, 3)]
    with ncclink.group():
        results = [each.all_reduce(np.array([each.device + 1])) for each in comms]
    assert [result.item() for result in results] == [6] * 3
    for each in comms:
        each.close()


@on_unkind()
def test_create_all_makes_each_rank_on_its_device_and_scalable_passes_every_id(nccl):
    comms = ncclink.Communicator.create_all(config=ncclink.Config(max_ctas=4))
    assert nccl.names() == ["GetUniqueId", "GroupStart", "Init", "Init", "GroupEnd"]
    assert [call.device for call in nccl.calls("Init")] == [each.device for each in comms] == [0, 1]
    assert nccl.cuda.device == 0
    comms.append(ncclink.Communicator.create(4, 3, [ncclink.unique_id() for _ in range(3)]))
    assert nccl.calls("InitScalable")[0].count == 3
    for each in comms:
        each.close()


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(2, (HOST, GPU_TORCH))
def test_a_suspended_communicator_refuses_work_until_it_is_resumed(comm, arrays, blocking):
    with comm.split(0, config=ncclink.Config(blocking=blocking)) as other:
        total(other, arrays, 1)
        before = other.memory_stats()
        assert before.total == before.persistent + before.suspendable > 0 and not before.suspended
        other.suspend()
        assert other.memory_stats() == before._replace(suspended=True)
        for call in (other.suspend, other.barrier, other.revoke, lambda: other.split(0)):
            with pytest.raises(ncclink.Error, match=r"suspended; call resume\(\)"):
                call()
        other.resume()
        assert total(other, arrays, 1) == 2
        other.suspend()
    assert other.closed


@on_unkind()
def test_suspend_is_refused_where_nccl_or_an_owner_could_not_cope(nccl):
    with nccl.create(split_share=True) as parent, parent.split(0):
        with pytest.raises(ncclink.UnsupportedError, match="share resources"):
            parent.suspend()
    pointer = ctypes.c_void_p()
    nccl.library.ncclCommInitRankScalable(
        ctypes.byref(pointer), 1, 0, 1, ctypes.create_string_buffer(128), None
    )
    foreign = ncclink.Communicator.from_ptr(pointer.value)
    for call in (foreign.suspend, foreign.revoke):
        with pytest.raises(ncclink.UnsupportedError, match="the library that owns"):
            call()
    assert foreign.memory_stats() == (320, 20, 300, False)
    with nccl.create() as comm:
        comm.suspend()
    assert nccl.names()[-4:] == ["Suspend", "Resume", "Finalize", "Destroy"]
