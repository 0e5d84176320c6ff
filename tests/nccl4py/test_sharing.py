"""The real nccl4py, as lender and as borrower."""

import gc
import inspect
import re

import pytest

import ncclink
from ncclink._bindings._locate import HOST_LIBRARY
from tests import doubles
from tests.support.processes import (
    GPU_TORCH,
    on_ranks,
    on_unkind,
    on_unkind_library,
    python,
)
from tests.support.timing import in_thread


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(2, (GPU_TORCH,))
def test_a_lent_communicator_moves_data_and_its_children_are_nccl4pys_own(comm, arrays, blocking):
    import nccl.core

    with comm.split(0, config=ncclink.Config(blocking=blocking)) as ours:
        lent, x, out = (
            ncclink.nccl4py.as_communicator(ours),
            arrays.put([comm.rank + 1.0]),
            arrays.put([0.0]),
        )
        assert isinstance(lent, nccl.core.Communicator) and lent.ptr == ours.unsafe_get_ptr()
        assert (lent.rank, lent.nranks, lent.device.device_id) == (comm.rank, 2, comm.device)
        lent.allreduce(x, out, nccl.core.SUM)
        assert arrays.get(out)[0] == 3
        with ncclink.group():
            lent.send(x, 1 - comm.rank)
            ours.recv(out, 1 - comm.rank)
        assert arrays.get(out)[0] == 2 - comm.rank
        child = lent.split(0)
        assert type(child) is nccl.core.Communicator and child.nranks == 2
        child.destroy()


@on_unkind()
def test_one_sided_calls_go_through_our_lock_and_are_covered_by_synchronize(nccl):
    comm, stream = nccl.create(blocking=False), nccl.cuda.new_stream()
    lent = ncclink.nccl4py.as_communicator(comm)
    with pytest.raises(ValueError, match="per-thread"):
        lent.signal(1, stream=2)
    nccl.peer_dead = True
    with ncclink.group():
        comm.all_reduce(nccl.cuda.array(stream=stream))
        signalling = in_thread(lambda: lent.signal(1, stream=stream))
        with pytest.raises(TimeoutError):
            signalling.result(0.2)
    signalling.result(20)
    nccl.cuda.complete_all()
    lent.signal(1, stream=stream)
    assert nccl.names()[-2:] == ["Signal", "launch"]
    with pytest.raises(TimeoutError):
        comm.synchronize(0.05)
    comm.abort()


@on_unkind()
def test_nothing_done_to_a_lent_communicator_ends_ours(nccl):
    import nccl.core as core

    with nccl.create() as comm:
        lent = ncclink.nccl4py.as_communicator(comm)
        for name in ("revoke", "suspend"):
            with pytest.raises(ncclink.UnsupportedError, match=name):
                getattr(lent, name)()
        with pytest.raises(TypeError, match="as_communicator"):
            lent.initialize(1, 0, core.get_unique_id())
        for ending in (
            core.Communicator.finalize,
            core.Communicator.destroy,
            core.Communicator.abort,
        ):
            ending(lent)
        assert lent.is_valid and ncclink.borrow(lent).unsafe_get_ptr() == lent.ptr
        lent.finalize(), lent.destroy()
        assert (lent.is_valid, lent.ptr) == (False, 0) and not nccl.calls(
            "Finalize", "Destroy", "Abort"
        )


@on_unkind()
def test_a_registration_is_released_while_the_handle_lives_and_never_afterwards(nccl):
    import torch

    with nccl.create() as comm:
        lent = ncclink.nccl4py.as_communicator(comm)
        early, late = (lent.register_buffer(torch.empty(4, device="cuda")) for _ in range(2))
        early.close()
        del lent
        gc.collect()
    with pytest.raises(ncclink.ClosedError):
        print(late.handle)
    late.close()
    assert nccl.names()[-5:] == ["Register", "Register", "Deregister", "Finalize", "Destroy"]


@on_unkind()
def test_a_borrowed_communicator_stays_closed_when_its_lender_is_initialised_again(nccl):
    import nccl.core as core

    theirs = core.Communicator.init(2, 0, core.get_unique_id(), core.NCCLConfig(blocking=False))
    borrowed, address = ncclink.borrow(theirs), theirs.ptr
    borrowed.all_reduce(nccl.cuda.array())
    theirs.destroy()
    with pytest.raises(ncclink.ClosedError, match="holds no handle"):
        ncclink.borrow(theirs)
    theirs.initialize(4, 1, core.get_unique_id())
    assert theirs.ptr == address and borrowed.closed and ncclink.borrow(theirs).size == 4


@on_unkind()
def test_every_member_of_this_nccl4py_is_covered(nccl):
    import nccl.core as core

    with nccl.create() as comm:
        lent = type(ncclink.nccl4py.as_communicator(comm))
    for name, member in vars(core.Communicator).items():
        if name.startswith("_"):
            continue
        assert name in vars(lent), f"{name} would see no handle"
        ends = inspect.isfunction(member) and re.search(
            r"\.comm_(destroy|abort|finalize|revoke|suspend|init)", inspect.getsource(member)
        )
        assert not (ends and hasattr(vars(lent)[name], "__wrapped__")), f"override {name}"


def test_lending_to_an_nccl4py_on_another_copy_is_refused_with_both_paths():
    program = "import ncclink; ncclink.nccl4py.as_communicator(ncclink.init())"
    error = python(
        program, env=on_unkind_library() | {"NCCLINK_LIBRARY": "host"}, check=False
    ).stderr
    assert (
        "LibraryError" in error and str(HOST_LIBRARY) in error and doubles.unkind_library() in error
    )


@on_unkind()
def test_a_lent_communicator_can_still_explain_a_failure(nccl):
    with nccl.create() as comm:
        lent, nccl.async_error = ncclink.nccl4py.as_communicator(comm), 6
        with pytest.raises(ncclink.NcclError):
            comm.synchronize()
        assert (lent.get_async_error(), lent.rank, lent.nranks, lent.get_last_error()) == (
            6,
            0,
            2,
            "",
        )
    with pytest.raises(ncclink.ClosedError):
        lent.get_async_error()


@on_ranks(2, (GPU_TORCH,))
def test_a_lent_communicator_refuses_what_nccl_would_misread(comm, arrays):
    import nccl.core as core
    import torch

    lent, peer = ncclink.nccl4py.as_communicator(comm), 1 - comm.rank
    x, out, flags = arrays.put([[1, 2], [3, 4]], "f"), arrays.put([0] * 4, "f"), arrays.put([True])
    column, flat = x[:, 0], x.view(4)
    for message, call in [
        ("buf is not contiguous", lambda: lent.allreduce(column, column, core.SUM)),
        ("recvbuf is not contiguous", lambda: lent.broadcast(out[:2], recvbuf=column, root=0)),
        ("sendbuf is not contiguous", lambda: lent.allgather(column, out)),
        ("sendbuf is not contiguous", lambda: lent.reduce(x.t(), out, core.SUM, 1)),
        ("sendbuf is not contiguous", lambda: lent.send(column, peer)),
        ("recvbuf is not contiguous", lambda: lent.recv(column, peer)),
        ("buffer is not contiguous", lambda: lent.register_buffer(column)),
        ("negative view", lambda: lent.alltoall(torch._neg_view(x), out)),
        ("requires grad", lambda: lent.allreduce(x, x.clone().requires_grad_(), core.SUM)),
        ("overlap", lambda: lent.allreduce(flat[:3], flat[1:], core.SUM)),
        ("overlap", lambda: lent.alltoall(x, x)),
        ("cannot be cut into 2 parts", lambda: lent.reduce_scatter(flat[:3], out, core.SUM)),
        ("peer=5", lambda: lent.send(x, 5)),
        ("scalar is in host memory", lambda: lent.create_pre_mul_sum(torch.ones(1))),
        ("root=2", lambda: lent.gather(out[:2], x, 2)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(ValueError, match="overlaps that of another call"), ncclink.group():
        lent.allreduce(out, out, core.SUM), comm.all_reduce(out)
    with pytest.raises(ValueError, match="differ in size"), ncclink.group():
        lent.send(x, comm.rank), lent.recv(out[:2], comm.rank)
    assert x.tolist() == [[1, 2], [3, 4]]

    doubling = lent.create_pre_mul_sum(arrays.put([2], "f"))
    successor = arrays.put([100], "f")
    lent.allreduce(flat, out, doubling)
    assert out.tolist() == [4, 8, 12, 16] and successor.item() == 100
    out.zero_()

    lent.allreduce(flags, flags, core.SUM)
    assert flags.view(torch.uint8).item() == 1
    lent.scatter(x if comm.rank else None, out[:2], 1)
    lent.gather(out[:2], None if comm.rank else out, 0)
    assert out.tolist() == [[1, 2, 3, 4], [3, 4, 0, 0]][comm.rank]
    lent.allreduce(flat[:2], out, core.MAX)  # nccl4py allows a larger result
    assert out[:2].tolist() == [1, 2]


def test_each_of_this_nccl4pys_calls_on_arrays_gets_our_checks():
    program = """
        import inspect, nccl.core
        from ncclink.nccl4py._lent import moves_arrays
        members = inspect.getmembers(nccl.core.Communicator, inspect.isfunction)
        taken = {name: inspect.signature(member).parameters for name, member in members}
        moving = {name for name, all in taken.items() if "stream" in all and "buf" in str([*all])}
        assert moving == set(filter(moves_arrays, taken)), moving
    """
    assert python(program, env=on_unkind_library()).returncode == 0
