"""Timeouts, Ctrl-C, threads and NCCL's errors, on the NCCL that hides nothing."""

import contextlib
import datetime
import gc
import pickle
import threading
import time
import weakref

import pytest

import ncclink
from tests.support.processes import on_unkind, on_unkind_library, python
from tests.support.timing import in_thread, raises_on_ctrl_c

both_modes = pytest.mark.parametrize("blocking", [True, False])


def assert_only_abort_is_left(nccl, comm):
    before = len(nccl.calls())
    x = nccl.cuda.array()
    for call in (lambda: comm.all_reduce(x), comm.barrier, comm.synchronize, comm.close):
        with pytest.raises(ncclink.Error, match=r"unusable since.*abort\(\)"):
            call()
    assert nccl.names(before) == []
    comm.abort()
    assert comm.closed and nccl.names(before)[0] == "Abort"


@both_modes
@on_unkind()
def test_create_times_out_and_aborts_a_handle_that_arrives_late(nccl, blocking):
    nccl.peer_absent = True
    with pytest.raises(TimeoutError, match="create: timed out after 0.2 s .* all 2 ranks"):
        nccl.create(blocking=blocking, timeout=datetime.timedelta(seconds=0.2))
    nccl.peer_absent = False
    nccl.await_call("Abort")
    assert nccl.endings() == [("Abort", nccl.calls("Init")[0].comm)]
    nccl.create().close()


@both_modes
@on_unkind()
def test_ctrl_c_ends_a_wait_for_ranks_to_join(nccl, blocking):
    nccl.peer_absent = True
    with raises_on_ctrl_c():
        nccl.create(blocking=blocking)


def test_a_helper_stuck_in_nccl_does_not_delay_exit():
    program = """
        from tests.doubles.control import Unkind
        nccl = Unkind()
        nccl.peer_absent = True
        try:
            nccl.create(timeout=0.1)
        except TimeoutError:
            print("timed out")
    """
    assert python(program, env=on_unkind_library(), timeout=30).stdout == "timed out\n"


@on_unkind()
def test_other_threads_run_while_create_or_a_first_collective_waits(nccl):
    nccl.peer_absent = True
    creating = in_thread(nccl.create)
    nccl.await_call("Init")
    nccl.peer_absent = False
    with creating.result(20) as comm:
        nccl.peer_absent = True
        reducing = in_thread(comm.all_reduce, nccl.cuda.array())
        nccl.await_call("AllReduce")
        assert not reducing.done()
        nccl.peer_absent = False
        reducing.result(20)


@both_modes
@pytest.mark.parametrize("wait", ["synchronize", "close"])
@on_unkind()
def test_a_dead_peer_that_nccl_never_reports_ends_in_a_timeout(nccl, blocking, wait):
    comm = nccl.create(blocking=blocking)
    nccl.peer_dead = True
    comm.all_reduce(nccl.cuda.array())
    with pytest.raises(TimeoutError, match=f"(?s){wait}: timed out after 0.1 s.*peer may have"):
        getattr(comm, wait)(timeout=0.1)
    assert_only_abort_is_left(nccl, comm)


@on_unkind()
def test_barrier_has_the_timeout_of_its_communicator(nccl):
    comm = nccl.create(timeout=1)
    nccl.peer_dead = True
    with pytest.raises(TimeoutError, match="barrier: timed out after 1 s"):
        comm.barrier()
    assert_only_abort_is_left(nccl, comm)


@on_unkind()
def test_ctrl_c_ends_synchronize_which_can_then_be_called_again(nccl):
    with nccl.create() as comm:
        nccl.peer_dead = True
        comm.all_reduce(nccl.cuda.array())
        with raises_on_ctrl_c():
            comm.synchronize()
        nccl.cuda.complete_all()
    assert nccl.names()[-1] == "Destroy"


@on_unkind()
def test_a_nonblocking_call_returns_only_once_its_work_is_on_the_stream(nccl):
    with nccl.create(blocking=False) as comm:
        for _ in range(2):
            comm.all_reduce(nccl.cuda.array())
            assert nccl.names()[-2:] == ["AllReduce", "launch"]
        with ncclink.group():
            comm.send(nccl.cuda.array(), 1)
        assert nccl.names()[-2:] == ["GroupEnd", "launch"]


@pytest.mark.parametrize("way", ["timeout", "ctrl-c"])
@pytest.mark.parametrize("grouped", [False, True])
@on_unkind()
def test_a_nonblocking_call_can_be_left_and_keeps_its_array_until_abort(nccl, way, grouped):
    comm = nccl.create(blocking=False, timeout=1 if way == "timeout" else 30)
    nccl.peer_absent = True
    array = nccl.cuda.array()
    watcher = weakref.ref(array)
    with pytest.raises(TimeoutError) if way == "timeout" else raises_on_ctrl_c():
        with ncclink.group() if grouped else contextlib.nullcontext():
            comm.all_reduce(array)
    del array
    gc.collect()
    assert watcher() is not None
    assert_only_abort_is_left(nccl, comm)
    assert watcher() is None


@both_modes
@on_unkind()
def test_a_split_that_times_out_frees_parent_and_child_once(nccl, blocking):
    comm = nccl.create(blocking=blocking)
    nccl.peer_absent = True
    with pytest.raises(TimeoutError, match="every rank to call split"):
        comm.split(0, timeout=0.1)
    comm.abort()
    (split,) = nccl.calls("Split")
    assert nccl.endings() == [("Abort", split.comm), ("Abort", split.child)]


@on_unkind()
def test_close_times_out_when_a_peer_does_not_close(nccl):
    comm = nccl.create()
    nccl.peer_absent = True
    with pytest.raises(TimeoutError, match="other ranks to close.*same order"):
        comm.close(0.1)
    comm.abort()
    assert comm.closed and [name for name, _ in nccl.endings()] == ["Destroy"]


@pytest.mark.parametrize("ending", ["close", "abort"])
@on_unkind()
def test_the_handle_is_not_freed_under_a_thread_that_is_inside_nccl(nccl, ending):
    comm = nccl.create()
    nccl.peer_absent = True
    reducing = in_thread(comm.all_reduce, nccl.cuda.array())
    nccl.await_call("AllReduce")
    ended = in_thread(getattr(comm, ending))
    time.sleep(0.2)
    assert nccl.endings() == []
    nccl.peer_absent = False
    reducing.result(20), ended.result(20)
    nccl.await_call("Destroy" if ending == "close" else "Abort")


@pytest.mark.parametrize("state", ["peer_absent", "peer_dead"])
@on_unkind()
def test_abort_from_another_thread_ends_a_wait(nccl, state):
    comm = nccl.create(blocking=False)
    setattr(nccl, state, True)
    waiting = in_thread(comm.barrier)
    nccl.await_call("AllReduce")
    comm.abort()
    assert [name for name, _ in nccl.endings()] == ["Abort"]
    with pytest.raises(ncclink.ClosedError, match="aborted"):
        waiting.result(20)


@on_unkind()
def test_views_in_busy_threads_take_turns_and_let_close_in(nccl):
    comm, x = nccl.create(blocking=False), nccl.cuda.array()
    views = [comm, ncclink.borrow(comm), ncclink.Communicator.from_ptr(comm.unsafe_get_ptr())]

    def hammer(view):
        with pytest.raises(ncclink.ClosedError):
            while True:
                view.all_reduce(x)

    threads = [in_thread(hammer, view) for view in views]
    nccl.await_call("AllReduce", 300)
    comm.close(20)
    assert [thread.result(20) for thread in threads] == [None] * 3


@on_unkind()
def test_communicators_that_share_resources_share_a_lock(nccl):
    with nccl.create(split_share=True) as parent, parent.split(0) as child:
        nccl.peer_absent = True
        first = in_thread(parent.all_reduce, nccl.cuda.array())
        nccl.await_call("AllReduce")
        second = in_thread(child.all_reduce, nccl.cuda.array())
        time.sleep(0.2)
        assert len(nccl.calls("AllReduce")) == 1
        nccl.peer_absent = False
        first.result(20), second.result(20)


@on_unkind()
def test_an_nccl_error_has_its_code_and_text_and_a_blocking_communicator_survives(nccl):
    with nccl.create() as comm:
        nccl.fail_next("AllReduce", 3)
        with pytest.raises(ncclink.NcclError, match="all_reduce: .*injected failure") as caught:
            comm.all_reduce(nccl.cuda.array())
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (copy.code, str(copy)) == (3, str(caught.value)) and isinstance(copy, ncclink.Error)
        comm.all_reduce(nccl.cuda.array())


@on_unkind()
def test_a_failed_communicator_is_aborted_because_destroy_would_free_nothing(nccl):
    sticky, polled, unnoticed = nccl.create(blocking=False), nccl.create(), nccl.create()
    nccl.fail_next("AllReduce")
    with pytest.raises(ncclink.NcclError):
        sticky.all_reduce(nccl.cuda.array())
    nccl.async_error = 6
    for wait in (polled.synchronize, unnoticed.close):
        with pytest.raises(ncclink.NcclError) as caught:
            wait()
        assert caught.value.code == 6
    for comm in (sticky, polled):
        with pytest.raises(ncclink.NcclError, match="failed earlier"):
            comm.barrier()
        comm.close()
    assert [name for name, _ in nccl.endings()] == ["Abort"] * 3


@pytest.mark.parametrize("call", ["Init", "Split", "Finalize", "Destroy"])
@on_unkind()
def test_a_failure_in_the_life_cycle_leaves_no_handle_and_no_open_group(nccl, call):
    nccl.fail_next(call)
    with pytest.raises(ncclink.NcclError, match=f"injected failure in {call}"):
        with nccl.create() as comm:
            comm.split(0).close()
    assert len(nccl.calls("Abort")) == (1 if call == "Init" else 2)
    with nccl.create() as comm:
        comm.all_reduce(nccl.cuda.array())
        assert nccl.names()[-1] == "launch"


@on_unkind()
def test_ctrl_c_in_a_barrier_forbids_a_second_try_that_would_run_ahead(nccl):
    comm = nccl.create()
    nccl.peer_dead = True
    with raises_on_ctrl_c():
        comm.barrier()
    assert_only_abort_is_left(nccl, comm)


@on_unkind()
def test_aborting_one_communicator_stops_those_that_share_its_abort_flag(nccl):
    parent, stranger = nccl.create(split_share=True), nccl.create()
    child, sibling = parent.split(0), parent.split(0)
    child.abort()
    assert_only_abort_is_left(nccl, parent)
    assert_only_abort_is_left(nccl, sibling)
    stranger.split(0).abort()
    stranger.close()


@on_unkind()
def test_a_communicator_waits_while_one_that_shares_its_resources_is_destroyed(nccl):
    with nccl.create(split_share=True) as parent:
        child = parent.split(0)
        nccl.peer_absent = True
        closing = in_thread(child.close)
        nccl.await_call("Destroy")
        reducing = in_thread(parent.all_reduce, nccl.cuda.array())
        time.sleep(0.2)
        assert not nccl.calls("AllReduce")
        nccl.peer_absent = False
        closing.result(20), reducing.result(20)


@on_unkind()
def test_close_raises_if_another_thread_aborts_the_work_that_it_waits_for(nccl):
    comm = nccl.create()
    nccl.peer_dead = True
    comm.all_reduce(nccl.cuda.array())
    closing = in_thread(comm.close)
    time.sleep(0.2)
    comm.abort()
    with pytest.raises(ncclink.ClosedError, match="aborted"):
        closing.result(20)


@pytest.mark.parametrize("step", ["start", "join"])
@pytest.mark.parametrize("call", ["create", "split", "close"])
@on_unkind()
def test_ctrl_c_as_the_helper_starts_or_ends_leaks_no_handle(nccl, step, call):
    comm, original = nccl.create(), getattr(threading.Thread, step)

    def interrupted_once(thread):
        setattr(threading.Thread, step, original)
        raise KeyboardInterrupt

    setattr(threading.Thread, step, interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        {"create": nccl.create, "split": lambda: comm.split(0), "close": comm.close}[call]()
    comm.abort()
    nccl.await_call(*(("Destroy", 1) if call == "close" else ("Abort", 2)))


@on_unkind()
def test_a_barriers_own_timeout_never_stays_after_another_threads_call(nccl):
    from ncclink._base._waiting import Deadline
    from ncclink._calls import _launch
    from ncclink._calls._channel import Channel
    from ncclink._communicator import open_handle

    with nccl.create(timeout=30) as comm:
        handle = open_handle(comm, "test")
        with Channel(handle, "weights", None, 77):
            barrier = in_thread(_launch.barrier, handle, None, Deadline("barrier", 55))
            time.sleep(0.2)
            assert handle.timeout == 77
        barrier.result(20)
        assert handle.timeout == 30


@pytest.mark.parametrize("call", ["fetch", "register_window"])
@on_unkind()
def test_memory_that_an_unfinished_call_may_reach_is_kept_until_abort(nccl, call):
    from ncclink._bindings._tables import COLLECTIVES
    from ncclink._calls._channel import Channel
    from ncclink._communicator import open_handle

    comm, arrays = nccl.create(blocking=False, timeout=0.5), [nccl.cuda.array()]
    watcher, pointer = weakref.ref(arrays[0]), arrays[0].pointer
    if call == "fetch":
        nccl.peer_dead = True
        with Channel(open_handle(comm, call), call) as channel:
            channel.issue(COLLECTIVES["send"].code, pointer, pointer, 4, 1, arrays.pop())
    else:
        nccl.peer_absent = True
        with pytest.raises(TimeoutError):
            comm.register_window(arrays.pop())
        comm.revoke()  # which ends the helper that was waiting for it
    gc.collect()
    assert watcher() is not None
    comm.abort()
    gc.collect()
    assert watcher() is None
