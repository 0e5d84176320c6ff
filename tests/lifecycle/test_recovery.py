"""The ways out of a fault, where NCCL itself would crash, hang or leak."""

import threading
import time

import numpy as np
import pytest

import ncclink
from tests.doubles.control import Unkind
from tests.support.processes import HOST, LOOPBACK, on_ranks, on_unkind, on_unkind_library
from tests.support.timing import in_thread

MODES = (True, False)


def soon(function, *arguments):
    return in_thread(function, *arguments).result(10)


def times_out(function, *arguments, **keywords):
    with pytest.raises(TimeoutError):
        function(*arguments, timeout=0.05, **keywords)


def stick(nccl, comm):
    nccl.peer_dead = True
    comm.all_reduce(nccl.cuda.array())
    nccl.peer_dead = False


@on_unkind()
def test_a_failed_child_is_freed_after_its_parent(nccl):
    for ending in ("abort", "close", "revoke", "shrink"):
        comm = nccl.create(3)
        nccl.fail_next("Split")
        with pytest.raises(ncclink.NcclError):
            comm.split(0)
        if ending == "shrink":
            comm.shrink([1], abort=True).close()
        else:
            getattr(comm, ending)()
        comm.close()
        assert nccl.library.unkind_live_handles() == 0


@on_unkind()
def test_a_rank_that_joins_no_group_survives_a_split_that_fails(nccl):
    comm = nccl.create(blocking=False)
    assert comm.split(None) is None and nccl.library.unkind_live_handles() == 1
    nccl.peer_absent = True
    times_out(comm.split, None)
    comm.abort()
    assert nccl.library.unkind_live_handles() == 0


@on_unkind(23102)
def test_the_ranks_of_one_process_can_be_closed_in_a_loop(nccl):
    for blocking in MODES:
        parents = ncclink.Communicator.create_all(config=ncclink.Config(blocking=blocking))
        children = [each.split(0) for each in parents]
        uid = ncclink.unique_id()
        created = [ncclink.Communicator.create(2, rank, uid, device=rank) for rank in (0, 1)]
        for each in (*parents, *children[::-1], *created):
            each.close(2)
            assert each.closed
        assert nccl.library.unkind_live_handles() == 0 and not nccl.calls("Abort")
    first, second = ncclink.Communicator.create_all()
    first.close(2)
    second.abort()
    assert nccl.library.unkind_live_handles() == 0


@on_unkind()
def test_suspended_ranks_of_one_process_can_be_closed_in_a_loop(nccl):
    suspended = ncclink.Communicator.create_all()
    for each in suspended:
        each.suspend()
    nccl.peer_absent = True  # as each is, to a resume that this one thread makes for the other
    for each in suspended:
        each.close()
    # Between neighbouring GPUs, NCCL leaks less if the memory is not brought back.
    assert [name for name, _ in nccl.endings()] == ["Abort"] * 2 and not nccl.calls("Resume")


@on_ranks(1, (HOST,))
def test_the_host_library_names_a_rank_of_this_process_that_has_closed():
    first, second = ncclink.Communicator.create_all([0, 1], timeout=10)
    first.close()
    with second, pytest.raises(ncclink.NcclError, match="peer rank 0 has destroyed"):
        second.all_reduce(np.ones(1))


@on_unkind()
def test_an_abort_does_not_wait_for_work_that_only_a_later_abort_ends(nccl):
    first, second = nccl.create(), nccl.create()
    stick(nccl, second)
    soon(first.abort)
    assert first.closed and nccl.library.unkind_live_handles() == 2
    soon(second.abort)
    assert nccl.library.unkind_live_handles() == 0


@pytest.mark.parametrize("blocking", MODES)
@on_unkind()
def test_an_abort_is_not_lost_in_a_shrink_that_waits_behind_other_work(nccl, blocking):
    parent = nccl.create(3, blocking=blocking)
    child = parent.split(0)
    stick(nccl, parent), stick(nccl, child)
    nccl.survivor_absent = True
    in_thread(lambda: child.shrink([2], abort=True))
    nccl.await_call("Shrink")
    for comm in (child, parent):
        in_thread(comm.abort).result(60)
    nccl.await_no_handles()


@pytest.mark.parametrize("blocking", MODES)
@on_unkind()
def test_a_shrink_waits_for_another_threads_revoke(nccl, blocking):
    other, comm = nccl.create(), nccl.create(3, blocking=blocking)
    stick(nccl, other), stick(nccl, comm)  # the revoke lasts until the other's work ends
    revoking = in_thread(comm.revoke)
    nccl.await_call("Revoke")
    with pytest.raises(TimeoutError):
        comm.shrink([2], timeout=1.5)
    shrinking = in_thread(comm.shrink, [2])
    nccl.cuda.complete_all()
    revoking.result(60)
    with shrinking.result(60) as child:
        assert child.size == 2
    comm.close(), other.close()


@on_unkind()
def test_a_plain_shrink_never_leaves_its_child_behind_stuck_work(nccl):
    for noticed_by in ("synchronize", "shrink"):
        comm = nccl.create(3)
        stick(nccl, comm)
        times_out(getattr(comm, noticed_by), *[[2]] * (noticed_by == "shrink"))
        with comm.shrink([2], timeout=2) as child:
            child.all_reduce(nccl.cuda.array())
        comm.close()
    # The ranks that have not timed out would share resources, and this one would not.
    comm = nccl.create(3, shrink_share=True)
    stick(nccl, comm)
    times_out(comm.synchronize)
    with pytest.raises(ncclink.Error, match="pass abort=True on every rank"):
        comm.shrink([2])
    comm.shrink([2], abort=True).close()
    comm.close()


@on_unkind()
def test_a_second_shrink_and_a_split_after_revoke_work_unless_a_call_was_left_unfinished(nccl):
    with nccl.create(3) as comm:
        for excluded in ([2], [2], [1, 2]):
            comm.shrink(excluded, abort=True).close()
        comm.revoke()
        comm.split(0).close()

    for blocking in MODES:
        comm = nccl.create(4, blocking=blocking)
        nccl.survivor_absent = True
        times_out(comm.shrink, [3], abort=True)
        with pytest.raises(ncclink.UnsupportedError, match=r"earlier shrink.*call abort\(\)"):
            comm.shrink([2, 3], abort=True, timeout=5)
        nccl.survivor_absent = False
        comm.shrink([1, 2, 3], abort=True, timeout=5).close()
        comm.close()

    comm = nccl.create(blocking=False)
    nccl.peer_absent = True
    times_out(comm.split, 0)
    comm.revoke()
    with pytest.raises(ncclink.UnsupportedError, match=r"earlier split.*call abort\(\)"):
        comm.split(0, timeout=5)
    comm.close()
    assert nccl.library.unkind_live_handles() == 0


@on_unkind()
def test_shrink_after_a_network_error_says_to_start_again(nccl):
    comm = nccl.create(3)
    nccl.async_error = 6
    for _ in range(2):
        with pytest.raises(ncclink.Error, match=r"call abort\(\), and create a new"):
            comm.shrink([2], abort=True)
    comm.abort()
    assert not nccl.calls("Shrink") and nccl.library.unkind_live_handles() == 0


@pytest.mark.parametrize("blocking", MODES)
@on_unkind()
def test_a_grow_with_a_dead_member_ends_with_abort_or_shrink(nccl, blocking):
    # Rank 0 waits for the id, and rank 1 for its neighbour.
    aborted, shrunk = ([nccl.create(3, r, blocking=blocking) for r in (0, 1)] for _ in range(2))
    nccl.peer_absent = True
    for comm in (*aborted, *shrunk):
        times_out(comm.grow, 4)
    aborts = [in_thread(comm.abort) for comm in aborted]
    shrinks = [in_thread(comm.shrink, [2]) for comm in shrunk]
    children = [each.result(10) for each in shrinks]
    assert [child.size for child in children] == [2, 2]
    for comm in (*children, *shrunk):
        comm.close()
    assert [each.result(10) for each in aborts] == [None, None]
    assert nccl.library.unkind_live_handles() == 0


@on_unkind()
def test_an_abort_while_suspended_frees_everything_and_needs_no_peer(nccl):
    for blocking in MODES:
        comm = nccl.create(blocking=blocking)
        comm.suspend()
        nccl.peer_absent = True
        soon(comm.abort)
        nccl.peer_absent = False
        assert nccl.library.unkind_live_handles() == 0


def test_an_abort_brings_back_no_memory_that_it_could_not_free_for_a_neighbours_sake():
    def body():
        comm = ncclink.init(timeout=60)
        comm.suspend()
        comm.abort()
        assert Unkind().names()[-2:] == ["Suspend", "Abort"]

    ncclink.testing.run(body, 2, 90, host=False, env=LOOPBACK | on_unkind_library())


@on_unkind()
def test_suspend_is_refused_once_resources_have_been_shared(nccl):
    with nccl.create(split_share=True) as comm:
        comm.split(0).close()
        with pytest.raises(ncclink.UnsupportedError, match="without split_share"):
            comm.suspend()
        comm.barrier()


@on_unkind()
def test_a_blocking_call_that_timed_out_leaves_no_thread_spinning_in_nccl(nccl):
    comm, threads = nccl.create(), threading.active_count()
    nccl.peer_absent = True
    times_out(nccl.create)
    times_out(ncclink.Communicator.join, 2, 1, ncclink.unique_id())
    times_out(comm.split, 0)
    comm.abort()
    nccl.await_no_handles()
    deadline = time.monotonic() + 10
    while threading.active_count() > threads:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@on_unkind(22105)
def test_an_nccl_that_would_free_the_handle_under_that_thread_is_left_alone(nccl):
    comm = nccl.create()
    nccl.peer_absent = True
    times_out(nccl.create)
    times_out(comm.split, 0)
    with pytest.warns(RuntimeWarning, match="waiting inside NCCL"):
        comm.abort()
    assert nccl.endings() == []
    nccl.peer_absent = False
    nccl.await_no_handles()


@on_unkind()
def test_suspend_waits_for_the_work_whose_memory_it_frees(nccl):
    comm, nccl.peer_dead = nccl.create(), True
    comm.all_reduce(nccl.cuda.array())
    with pytest.raises(TimeoutError, match="issued work"):
        comm.suspend(0.1)
    assert not nccl.calls("Suspend")
    comm.abort()
