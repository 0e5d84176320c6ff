import ctypes
import gc
import os
import sys
import time
import weakref

import numpy as np
import pytest

import ncclink
from ncclink import Communicator
from tests.support.arrays import cupy_stream
from tests.support.processes import HOST, on_ranks, on_unkind, on_unkind_library, python


def assert_closed(nccl, comm):
    before, x = len(nccl.calls()), nccl.cuda.array()
    assert comm.closed
    for use in (
        lambda: comm.all_reduce(x),
        lambda: comm.send(x, 1),
        lambda: comm.split(0),
        lambda: ncclink.borrow(comm),
        comm.barrier,
        comm.synchronize,
        comm.unsafe_get_ptr,
        comm.__enter__,
    ):
        with pytest.raises(ncclink.ClosedError):
            use()
    comm.close(), comm.abort()
    assert nccl.names(before) == []


@on_unkind()
def test_with_closes_or_on_an_exception_aborts(nccl):
    with nccl.create() as comm:
        assert not comm.closed and "rank 0 of 2" in repr(comm)
    assert nccl.names()[-2:] == ["Finalize", "Destroy"]
    assert_closed(nccl, comm)
    with pytest.raises(ZeroDivisionError), nccl.create() as comm:
        raise ZeroDivisionError
    assert nccl.names()[-2:] == ["Init", "Abort"]
    assert_closed(nccl, comm)


@on_unkind()
def test_with_aborts_after_a_timeout_that_was_caught_inside_it(nccl):
    with nccl.create() as comm:
        nccl.peer_dead = True
        comm.all_reduce(nccl.cuda.array())
        with pytest.raises(TimeoutError):
            comm.synchronize(0)
    assert nccl.names()[-1] == "Abort"


@on_unkind()
def test_views_of_a_closed_handle_stay_closed_when_its_address_is_reused(nccl):
    comm = nccl.create()
    address = comm.unsafe_get_ptr()
    views = [ncclink.borrow(comm), Communicator.from_ptr(address, owner=comm)]
    comm.close()
    with nccl.create() as successor:
        assert successor.unsafe_get_ptr() == address
        for view in views:
            assert_closed(nccl, view)
        successor.barrier()


@pytest.mark.parametrize("ending", ["close", "abort"])
@on_unkind()
def test_ending_a_borrowed_communicator_only_detaches_it(nccl, ending):
    comm = nccl.create()
    watcher, borrowed = weakref.ref(comm), ncclink.borrow(comm)
    del comm
    comm = watcher()
    getattr(borrowed, ending)()
    assert_closed(nccl, borrowed)
    assert nccl.endings() == []
    comm.barrier()
    comm.close()


@on_ranks(2)
def test_another_binding_reads_rank_and_size_through_the_raw_handle(comm, arrays):
    library, answer = ctypes.CDLL(ncclink.library_info().path), ctypes.c_int()
    for query, expected in [("ncclCommUserRank", comm.rank), ("ncclCommCount", 2)]:
        assert library[query](ctypes.c_void_p(comm.unsafe_get_ptr()), ctypes.byref(answer)) == 0
        assert answer.value == expected
    borrower = Communicator.from_ptr(comm.unsafe_get_ptr(), owner=comm)
    assert (borrower.rank, borrower.size, borrower.device) == (comm.rank, 2, comm.device)
    del borrower
    gc.collect()
    assert arrays.get(comm.all_reduce(arrays.put([1.0])))[0] == 2


@on_unkind()
def test_from_ptr_waits_for_a_foreign_handle_and_never_frees_it(nccl):
    class UniqueId(ctypes.Structure):
        _fields_ = (("data", ctypes.c_char * 128),)

    handle, config = ctypes.c_void_p(), ncclink.Config(blocking=False)
    address = ctypes.c_void_p(config.unsafe_get_ptr())
    assert nccl.library.ncclCommInitRankConfig(ctypes.byref(handle), 4, UniqueId(), 3, address) == 7
    with Communicator.from_ptr(handle.value, owner=handle) as comm:
        assert (comm.size, comm.rank) == (4, 3)
        comm.all_reduce(nccl.cuda.array())
        assert nccl.names()[-1] == "launch"
    assert nccl.endings() == []


@on_unkind()
def test_collecting_an_open_owner_warns_and_frees_it_without_its_peers(nccl):
    comm, stream = nccl.create(timeout=1), cupy_stream(nccl.cuda)
    nccl.peer_dead = True
    comm.all_reduce(nccl.cuda.array(), stream=stream)
    nccl.peer_absent = True
    nccl.cuda.set_capturing(stream.ptr, True)
    with pytest.warns(ResourceWarning, match=r"rank 0 of 2.*will be freed; call close\(\)"):
        del comm
    time.sleep(0.2)
    nccl.cuda.set_capturing(stream.ptr, False)
    time.sleep(1.2)
    assert not nccl.calls("Finalize", "Abort")  # neither a capture nor the timeout cuts it short
    nccl.cuda.complete_all()
    nccl.await_no_handles()
    assert nccl.names()[-2:] == ["Finalize", "Abort"]


@pytest.mark.parametrize("user", ["pointer", "CuPy", "child"])
@on_unkind()
def test_collecting_an_owner_leaks_it_if_other_code_may_use_it(nccl, user):
    comm = nccl.create(split_share=user == "child")
    if user == "child":
        child = comm.split(0)
    elif user == "CuPy":  # whose call may still lie in one of its groups
        ncclink.cupy.as_communicator(comm).allReduce(0, 0, 0, 7, 0, 0)
    else:
        comm.unsafe_get_ptr()
    with pytest.warns(ResourceWarning, match="is leaked"):
        del comm
    assert nccl.endings() == []
    if user == "child":
        child.close()


@on_ranks(2)
def test_ranks_that_drop_communicators_in_opposite_orders_exit_with_status_0(rank, arrays):
    communicators = [ncclink.init(), ncclink.init()]
    for comm in communicators:
        assert arrays.get(comm.all_reduce(arrays.put([1.0])))[0] == 2
    del comm
    with pytest.warns(ResourceWarning):
        del communicators[rank]
    sys.left_for_exit = communicators


@pytest.mark.parametrize("ending", ["pass", "atexit.register(comm.close)", "keeper = Keeper(comm)"])
def test_exit_never_blocks(ending):
    program = f"""
        import atexit
        from tests.doubles.control import Unkind

        class Keeper:
            def __init__(self, comm):
                self.comm = comm

            def __del__(self):
                self.comm.abort()

        nccl = Unkind()
        stuck, comm = nccl.create(), nccl.create()
        nccl.peer_dead = True
        stuck.all_reduce(nccl.cuda.array(), stream=nccl.cuda.new_stream())
        {ending}
    """
    assert python(program, env=on_unkind_library(), timeout=30).stderr == ""


@on_ranks(2, [HOST])
def test_a_forked_child_gets_an_error_and_the_parent_goes_on(comm):
    x, child = np.ones(1), None
    try:
        with ncclink.group():
            comm.all_reduce(x)
            child = os.fork()
        if child == 0:
            with pytest.raises(ncclink.ClosedError, match="forked"):
                comm.all_reduce(x)
            comm.close(), comm.abort()
            with Communicator.create(1, 0, ncclink.unique_id()) as own:
                own.barrier()
            os._exit(0 if x[0] == 1 else 2)
    finally:
        if child == 0:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert comm.all_reduce(x)[0] == 4


@on_unkind()
def test_a_forked_child_never_touches_the_handle(nccl):
    with nccl.create() as comm:
        before = nccl.names()
        child = os.fork()
        if child == 0:
            try:
                assert_closed(nccl, comm)
                os._exit(int(nccl.names() != before))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
