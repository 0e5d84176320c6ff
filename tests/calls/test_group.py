import time
import weakref

import pytest

import ncclink
from tests.doubles.control import InterfaceArray
from tests.support.processes import on_unkind
from tests.support.timing import in_thread


@on_unkind()
def test_a_group_holds_its_arrays_and_launches_at_the_outermost_end(nccl):
    with nccl.create() as comm:
        with ncclink.group():
            with ncclink.group():
                watcher = weakref.ref(comm.all_reduce(nccl.cuda.array()))
            assert watcher() is not None and not nccl.calls("launch")
        assert watcher() is None and nccl.calls("launch")


@on_unkind()
def test_the_group_is_closed_after_an_exception(nccl):
    with nccl.create() as comm:
        with pytest.raises(ZeroDivisionError), ncclink.group():
            comm.all_reduce(nccl.cuda.array())
            raise ZeroDivisionError
        nccl.fail_next("Send")
        with pytest.raises(ncclink.NcclError, match="send"), ncclink.group():
            comm.send(nccl.cuda.array(), 1)
        nccl.fail_next("GroupEnd")
        with pytest.raises(ncclink.NcclError, match=r"^send: .*GroupEnd"), ncclink.group():
            comm.send(nccl.cuda.array(), 1)
        assert len(nccl.calls("GroupStart")) == len(nccl.calls("GroupEnd")) == 3
        in_thread(comm.all_reduce, nccl.cuda.array()).result(20)
        assert nccl.names()[-1] == "launch"


@pytest.mark.parametrize("first", [True, False])
@on_unkind()
def test_blocking_and_nonblocking_communicators_cannot_share_a_group(nccl, first):
    with nccl.create(blocking=first) as one, nccl.create(blocking=not first) as other:
        with pytest.raises(ValueError, match="cannot mix blocking and nonblocking"):
            with ncclink.group():
                one.all_reduce(nccl.cuda.array())
                other.all_reduce(nccl.cuda.array())
        assert len(nccl.calls("AllReduce")) == 1
        other.all_reduce(nccl.cuda.array())


@on_unkind()
def test_calls_that_wait_are_refused_inside_a_group(nccl):
    with nccl.create() as comm, ncclink.group():
        for call in (
            comm.barrier,
            comm.synchronize,
            comm.close,
            lambda: comm.split(0),
            nccl.create,
        ):
            with pytest.raises(ncclink.Error, match="move it out of the .*group"):
                call()


@on_unkind()
def test_a_send_to_self_reaches_nccl_only_with_a_matching_recv(nccl):
    with nccl.create(blocking=False) as comm:
        with pytest.raises(ValueError, match="has no partner"), ncclink.group():
            comm.send(nccl.cuda.array(), 0)
        with pytest.raises(ValueError, match=r"differ in size or type \(4 and 8"), ncclink.group():
            comm.send(nccl.cuda.array(4), 0)
            comm.recv(nccl.cuda.array(8), 0)
        whole = nccl.cuda.array(8)
        with pytest.raises(ValueError, match="overlap"), ncclink.group():
            comm.send(InterfaceArray(whole.pointer, (4,)), 0)
            comm.recv(InterfaceArray(whole.pointer + 8, (4,)), 0)
        with pytest.raises(ValueError, match="this rank itself"):
            ncclink.cupy.as_communicator(comm).send(whole.pointer, 4, 7, 0, 0)
        assert not nccl.calls("Send", "Recv")


@on_unkind()
def test_a_handle_with_queued_work_is_freed_only_after_the_group_ends(nccl):
    closed, aborted = nccl.create(), nccl.create()
    with ncclink.group():
        closed.all_reduce(nccl.cuda.array())
        aborted.all_reduce(nccl.cuda.array())
        closing = in_thread(closed.close)
        aborted.abort()
        time.sleep(0.2)
        assert nccl.endings() == []
    closing.result(20)
    nccl.await_call("Abort")


@on_unkind()
def test_a_group_belongs_to_its_thread(nccl):
    group = ncclink.group()
    with nccl.create() as comm, group:
        in_thread(comm.all_reduce, nccl.cuda.array()).result(20)
        assert nccl.names()[-1] == "launch"
        with pytest.raises(ncclink.Error, match="same thread"):
            in_thread(group.__exit__, None, None, None).result(20)


@on_unkind()
def test_work_of_a_healthy_communicator_is_followed_when_another_in_its_group_fails(nccl):
    aborted, healthy = nccl.create(blocking=False), nccl.create(blocking=False)
    nccl.peer_dead = True
    with pytest.raises(ncclink.ClosedError), ncclink.group():
        aborted.all_reduce(nccl.cuda.array())
        healthy.all_reduce(nccl.cuda.array())
        aborted.abort()
    with pytest.raises(TimeoutError):
        healthy.synchronize(0.05)
    healthy.abort()
