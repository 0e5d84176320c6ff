"""Every order of teardown. The unkind NCCL ends the process if a freed handle is used."""

import gc
import itertools
import warnings
import weakref

import pytest

import ncclink
from tests.support.processes import on_unkind


def use(objects, nccl, name):
    if name == "ours":
        objects[name].all_reduce(nccl.cuda.array())
    else:
        objects[name].allReduce(0, 0, 0, 7, 0, 0)


def end(objects, name, action):
    if action == "collect":
        del objects[name]
        gc.collect(0)
    else:
        getattr(objects[name], action)()


def teardowns():
    """Two steps for each object, interleaved in every order."""
    ours = itertools.product(["close", "abort"], ["close", "abort", "collect"])
    theirs = itertools.product(["destroy", "abort"], ["destroy", "abort", "collect"])
    for our_steps, their_steps in itertools.product([("collect",), *ours], [("collect",), *theirs]):
        names = ["ours"] * len(our_steps) + ["theirs"] * len(their_steps)
        for order in sorted(set(itertools.permutations(names))):
            steps = {"ours": iter(our_steps), "theirs": iter(their_steps)}
            yield [(name, next(steps[name])) for name in order]


@pytest.mark.parametrize("owner", ["ours", "theirs"])
@on_unkind()
def test_the_handle_is_freed_at_most_once_and_never_used_afterwards(nccl, owner):
    import cupy.cuda.nccl as cupy_nccl

    warnings.simplefilter("ignore", ResourceWarning)
    guest = "theirs" if owner == "ours" else "ours"
    for steps in teardowns():
        if owner == "ours":
            objects = {"ours": nccl.create()}
            objects["theirs"] = ncclink.cupy.as_communicator(objects["ours"])
        else:
            objects = {"theirs": cupy_nccl.NcclCommunicator(2, cupy_nccl.get_unique_id(), 0)}
            objects["ours"] = ncclink.borrow(objects["theirs"])
        nccl.clear()
        ended, has_lent_calls = set(), False
        for name, action in steps:
            end(objects, name, action)
            if action != "collect":
                ended.add(name)
            if guest in objects and ended:
                with pytest.raises(ncclink.ClosedError):
                    use(objects, nccl, guest)
            elif guest in objects:
                use(objects, nccl, guest)
                has_lent_calls = True
            if owner in objects and owner not in ended:
                use(objects, nccl, owner)
                assert nccl.endings() == [], steps
        objects.clear()
        gc.collect(0)
        is_dropped = owner == "ours" and owner not in ended
        leaked_on_purpose = is_dropped and has_lent_calls
        if is_dropped and not has_lent_calls:
            nccl.await_call("Abort")
        assert len(nccl.endings()) == (0 if leaked_on_purpose else 1), steps


@on_unkind()
def test_a_borrowed_communicator_stays_closed_when_cupy_reuses_the_address(nccl):
    import cupy.cuda.nccl as cupy_nccl

    first = cupy_nccl.NcclCommunicator(2, cupy_nccl.get_unique_id(), 0)
    borrowed, address = ncclink.borrow(first), first.comm
    first.destroy()
    with pytest.raises(ncclink.ClosedError, match="destroyed"):
        ncclink.borrow(first)
    second = cupy_nccl.NcclCommunicator(4, cupy_nccl.get_unique_id(), 1)
    assert second.comm == address and ncclink.borrow(second).size == 4
    with pytest.raises(ncclink.ClosedError, match="destroyed"):
        borrowed.barrier()


@on_unkind()
def test_detaching_inside_a_group_does_not_let_cupy_destroy_the_handle_early(nccl):
    import cupy.cuda.nccl as cupy_nccl

    borrowed = ncclink.borrow(cupy_nccl.NcclCommunicator(2, cupy_nccl.get_unique_id(), 0))
    with ncclink.group():
        borrowed.all_reduce(nccl.cuda.array())
        borrowed.close()
        assert nccl.endings() == []
    assert nccl.names()[-2:] == ["launch", "Destroy"]


@on_unkind()
def test_nothing_done_to_a_lent_communicator_frees_the_handle(nccl):
    import cupy.cuda.nccl as cupy_nccl

    comm = nccl.create()
    watcher, lent = weakref.ref(comm), ncclink.cupy.as_communicator(comm)
    del comm
    with pytest.raises(TypeError, match="as_communicator"):
        lent.__init__(1, ncclink.unique_id(), 0)
    cupy_nccl.NcclCommunicator.abort(lent)
    cupy_nccl.NcclCommunicator.destroy(lent)
    assert ncclink.borrow(lent).unsafe_get_ptr() == lent.comm and nccl.endings() == []
    watcher().close()
    for use_after_close in (lambda: lent.comm, lent.size, lent.check_async_error):
        with pytest.raises(ncclink.ClosedError):
            use_after_close()


@on_unkind()
def test_errors_of_a_lent_communicator_suit_both_libraries(nccl):
    import cupy.cuda.nccl as cupy_nccl

    with nccl.create(blocking=False) as comm:
        lent = ncclink.cupy.as_communicator(comm)
        for call, message in [
            (lambda: lent.allReduce(0, 0, 0, 12, 0, 0), "datatype=12"),
            (lambda: lent.allReduce(0, 0, 0, 7, 5, 0), "op=5"),
            (lambda: lent.bcast(0, 0, 7, 2, 0), "root=2"),
            (lambda: lent.allReduce(0, 0, 4, 7, 0, 0), "null"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()
        nccl.fail_next("AllReduce", 6)
        with pytest.raises(cupy_nccl.NcclError) as caught:
            lent.allReduce(0, 0, 0, 7, 0, 0)
        assert isinstance(caught.value, ncclink.NcclError) and caught.value.status == 6
    with pytest.raises(TypeError, match="comm must be an ncclink.Communicator"):
        ncclink.cupy.as_communicator(lent)


@on_unkind()
def test_the_owner_given_to_from_ptr_lives_as_long_as_any_view(nccl):
    import cupy.cuda.nccl as cupy_nccl

    theirs = cupy_nccl.NcclCommunicator(2, cupy_nccl.get_unique_id(), 0)
    first = ncclink.Communicator.from_ptr(theirs.comm, owner=theirs)
    second = ncclink.borrow(first)
    del theirs
    first.close()
    second.all_reduce(nccl.cuda.array())
    second.close()
    assert nccl.names()[-2:] == ["launch", "Destroy"]


@on_unkind()
def test_a_stalled_view_does_not_spoil_a_new_communicator_at_its_address(nccl):
    import cupy.cuda.nccl as cupy_nccl

    first = cupy_nccl.NcclCommunicator(2, cupy_nccl.get_unique_id(), 0)
    stalled, nccl.peer_dead = ncclink.Communicator.from_ptr(first.comm, owner=first), True
    stalled.all_reduce(nccl.cuda.array())
    with pytest.raises(TimeoutError):
        stalled.synchronize(0)
    first.abort()
    second = ncclink.borrow(cupy_nccl.NcclCommunicator(2, cupy_nccl.get_unique_id(), 0))
    second.all_reduce(nccl.cuda.array())
    assert stalled.closed
