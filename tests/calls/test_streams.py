"""Which stream and device NCCL gets, and how long memory is kept."""

import contextlib
import ctypes
import gc
import weakref

import numpy as np
import pytest

import ncclink
from tests.support.arrays import cupy_over, cupy_stream
from tests.support.processes import GPU, GPU_CUPY, GPU_TORCH, on_ranks, on_unkind
from tests.support.timing import in_thread


def last_stream(nccl):
    return nccl.calls("AllReduce")[-1].stream


@on_unkind()
def test_a_tensor_follows_torchs_current_stream_unless_told(nccl):
    import torch

    x, side, other = torch.empty(4, device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    with nccl.create() as comm:
        comm.all_reduce(x)
        assert last_stream(nccl) == 0
        with torch.cuda.stream(side):
            comm.all_reduce(x)
            assert last_stream(nccl) == side.cuda_stream != 0
            with pytest.raises(ValueError, match="x is on stream .* out is on .* pass stream="):
                comm.all_reduce(x, nccl.cuda.array())
            comm.all_reduce(x, nccl.cuda.array(), stream=other)
            assert last_stream(nccl) == other.cuda_stream
        comm.all_reduce(x, nccl.cuda.array())  # 0 and 1 both name the default stream
        generic = torch.Stream("cuda")
        comm.all_reduce(x, stream=generic)
        assert last_stream(nccl) == generic.native_handle
        assert nccl.cuda.stream_waits == 0


@on_unkind()
def test_a_cupy_array_follows_cupys_current_stream(nccl):
    import cupy

    # CuPy's own look-up needs a GPU, or the simulated one.
    nccl.cuda.device = 1
    current = cupy.cuda.ExternalStream(nccl.cuda.new_stream())
    nccl.cuda.device = 0
    cupy.cuda.get_current_stream = {1: current}.get
    with nccl.create(device=1) as comm:
        comm.all_reduce(cupy_over(np.zeros(4, "f"), device=1))
        assert last_stream(nccl) == current.ptr


@on_unkind()
def test_every_form_of_stream_argument(nccl):
    import cupy

    pointer = nccl.cuda.new_stream()

    class WithProtocol:
        def __cuda_stream__(self):
            return 0, pointer

    with nccl.create() as comm:
        silent = nccl.cuda.array(stream=None)
        for stream in (
            pointer,
            np.uint64(pointer),
            ctypes.c_void_p(pointer),
            WithProtocol(),
            cupy.cuda.ExternalStream(pointer),
        ):
            comm.all_reduce(silent, stream=stream)
            assert last_stream(nccl) == pointer
            comm.barrier(stream=stream)
            assert last_stream(nccl) == pointer
        comm.all_reduce(nccl.cuda.array(stream=pointer))
        assert last_stream(nccl) == pointer
        with pytest.raises(ValueError, match="cannot tell .* pass stream="):
            comm.all_reduce(silent)


@on_unkind()
def test_the_per_thread_stream_is_refused_on_a_nonblocking_communicator(nccl):
    with nccl.create(blocking=False) as comm:
        for call in (
            lambda: comm.all_reduce(nccl.cuda.array(), stream=2),
            lambda: comm.all_reduce(nccl.cuda.array(stream=2)),
            lambda: ncclink.cupy.as_communicator(comm).allReduce(0, 0, 0, 7, 0, 2),
        ):
            with pytest.raises(ValueError, match="per-thread default stream.*thread of NCCL's"):
                call()
    assert not nccl.calls("AllReduce")
    with nccl.create() as comm:
        comm.all_reduce(nccl.cuda.array(), stream=2)


@pytest.mark.parametrize("grouped", [False, True])
@on_unkind()
def test_an_array_on_another_stream_is_held_until_that_work_completes(nccl, grouped):
    with nccl.create() as comm:
        arrays = [nccl.cuda.array(), nccl.cuda.array()]
        watchers = [weakref.ref(array) for array in arrays]
        nccl.peer_dead = True
        with ncclink.group() if grouped else contextlib.nullcontext():
            comm.all_reduce(*arrays, stream=nccl.cuda.new_stream())
            arrays.clear()
        nccl.peer_dead = False
        comm.all_reduce(nccl.cuda.array())
        assert all(watcher() for watcher in watchers)
        nccl.cuda.complete_all()
        comm.all_reduce(nccl.cuda.array())
        assert not any(watcher() for watcher in watchers)


@on_unkind()
def test_held_arrays_outlive_a_dropped_communicator(nccl):
    comm, array = nccl.create(), nccl.cuda.array()
    watcher, nccl.peer_dead = weakref.ref(array), True
    comm.unsafe_get_ptr()  # or a thread would keep the handle, to free it
    comm.all_reduce(array, stream=nccl.cuda.new_stream())
    with pytest.warns(ResourceWarning):
        del comm, array
    assert watcher() is not None
    nccl.cuda.complete_all()
    nccl.create().close()
    assert watcher() is None


@on_unkind()
def test_torch_does_not_reuse_memory_that_another_stream_still_needs(nccl):
    import torch

    foreign = nccl.cuda.new_stream()
    with nccl.create() as comm:
        nccl.peer_dead = True
        for stream, held in [(torch.cuda.Stream(), False), (foreign, True)]:
            x = torch.empty(1024, device="cuda")
            address, watcher = x.data_ptr(), weakref.ref(x.untyped_storage())
            comm.all_reduce(x, stream=stream)
            x.data = torch.empty(0, device="cuda")
            del x
            assert (watcher() is not None) == held  # record_stream needs no reference
            assert torch.empty(1024, device="cuda").data_ptr() != address

        # The result is new memory, which work on the current stream may have just let go of.
        side = torch.cuda.Stream()
        nccl.peer_dead = False
        nccl.cuda.stall(0)
        comm.all_gather(torch.empty(4, device="cuda"), stream=side)
        assert nccl.cuda.is_stalled(side.cuda_stream)
        nccl.cuda.destroy_stream(foreign)
        nccl.cuda.complete_all()


@pytest.mark.parametrize("stuck", [0, 1, 2])
@on_unkind()
def test_synchronize_covers_every_stream_even_one_that_is_gone(nccl, stuck):
    comm, streams = nccl.create(), [nccl.cuda.new_stream(), 1, nccl.cuda.new_stream()]
    for index, stream in enumerate(streams):
        nccl.peer_dead = index == stuck
        comm.all_reduce(nccl.cuda.array(stream=stream))
    nccl.cuda.destroy_stream(streams[0])
    with pytest.raises(TimeoutError):
        comm.synchronize(0.05)
    comm.abort()


@on_unkind()
def test_events_are_reused(nccl):
    streams = [nccl.cuda.new_stream() for _ in range(3)]
    with nccl.create() as comm:
        for index in range(1000):
            comm.all_reduce(nccl.cuda.array(), stream=streams[index % 3])
    assert nccl.cuda.events_created <= 2


@on_unkind()
def test_a_call_under_graph_capture_leaves_nothing_to_wait_for(nccl):
    stream, array = nccl.cuda.new_stream(), nccl.cuda.array()
    watcher = weakref.ref(array)
    with nccl.create() as comm:
        nccl.cuda.set_capturing(stream, True)
        comm.all_reduce(array, stream=stream)
        nccl.cuda.set_capturing(stream, False)
        del array
        comm.synchronize(5)
        assert watcher() is not None
        nccl.graph_alive = False
    gc.collect()
    assert watcher() is None


@on_unkind()
def test_constructors_use_the_chosen_device_and_leave_the_current_one(nccl):
    nccl.cuda.device = 1
    x = nccl.cuda.array()
    with nccl.create() as comm:
        assert comm.device == nccl.calls("Init")[-1].device == 1
    nccl.cuda.device = 0
    for device in (1, "cuda:1"):
        with nccl.create(device=device) as comm, comm.split(0) as child:
            assert comm.device == child.device == nccl.calls("Init")[-1].device == 1
            comm.all_reduce(x)
            assert nccl.calls("AllReduce")[-1].device == 1
            with ncclink.group():
                comm.all_reduce(x)
            assert nccl.calls("GroupEnd")[-1].device == 1
            comm.barrier()
            assert nccl.cuda.device == 0


@on_unkind()
def test_devices_of_torch_and_cupy_are_understood(nccl):
    import cupy
    import torch

    for device in (torch.device("cuda", 1), cupy.cuda.Device(1)):
        with nccl.create(device=device) as comm:
            assert comm.device == 1
    with pytest.raises(ValueError, match="not a GPU"):
        nccl.create(device=torch.device("cpu"))


@on_ranks(2, GPU)
def test_a_collective_runs_after_slow_work_on_the_current_stream(comm, arrays, engine):
    import cupy
    import torch

    x, late = arrays.put(np.zeros(1024, "f")), arrays.put(np.ones(1024, "f"))
    comm.all_reduce(x)
    comm.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(500_000_000)
        torch.as_tensor(x, device="cuda").copy_(torch.as_tensor(late, device="cuda"))
    current = {
        GPU_TORCH: torch.cuda.stream(stream),
        GPU_CUPY: cupy.cuda.ExternalStream(stream.cuda_stream),
    }
    with current[engine]:
        comm.all_reduce(x)
    comm.synchronize()
    assert stream.query() and (arrays.get(x) == 2).all()


@on_unkind()
def test_a_chosen_stream_protects_a_tensor_even_while_it_is_current(nccl):
    import torch

    foreign = nccl.cuda.new_stream()
    with nccl.create() as comm:
        nccl.peer_dead = True
        for side in (torch.cuda.Stream(), torch.cuda.ExternalStream(foreign)):
            x = torch.empty(1024, device="cuda")
            address = x.data_ptr()
            with torch.cuda.stream(side):
                comm.all_reduce(x, stream=torch.cuda.current_stream())
            if side.cuda_stream == foreign:
                nccl.cuda.destroy_stream(foreign)  # so torch must not have recorded it
            del x
            assert torch.empty(1024, device="cuda").data_ptr() != address
        nccl.cuda.complete_all()


@on_unkind()
def test_finished_work_is_let_go_by_repeated_calls_and_by_short_borrows(nccl):
    import cupy.cuda.nccl as cupy_nccl

    theirs = cupy_nccl.NcclCommunicator(2, cupy_nccl.get_unique_id(), 0)
    stream, watchers, nccl.peer_dead = nccl.cuda.new_stream(), [], True
    for _ in range(50):
        with ncclink.borrow(theirs) as comm:
            watchers.append(weakref.ref(comm.all_reduce(nccl.cuda.array(), stream=stream)))
        nccl.cuda.complete_all()
    assert sum(watcher() is not None for watcher in watchers) == 1

    with nccl.create() as comm:
        watcher, x = (
            weakref.ref(comm.all_reduce(nccl.cuda.array(), stream=stream)),
            nccl.cuda.array(),
        )
        comm.all_reduce(x, stream=stream)
        nccl.peer_dead = False
        nccl.cuda.complete_all()
        comm.all_reduce(x, stream=stream)
        assert watcher() is None


@on_unkind()
def test_each_threads_per_thread_stream_is_waited_for(nccl):
    comm, x = nccl.create(), nccl.cuda.array(stream=2)
    nccl.peer_dead = True
    in_thread(comm.all_reduce, x).result(20)
    nccl.peer_dead = False
    comm.all_reduce(x)
    with pytest.raises(TimeoutError):
        comm.synchronize(0.05)
    comm.abort()


@on_unkind()
def test_a_stream_that_cannot_vanish_gets_its_event_only_when_someone_waits(nccl):
    import cupy
    import torch

    x, array = torch.empty(4, device="cuda"), cupy_over(np.zeros(4, "f"))
    side, owner = torch.cuda.Stream(), cupy_stream(nccl.cuda)
    cupy.cuda.get_current_stream = {0: owner}.get
    recorded = ctypes.c_long.in_dll(nccl.cuda.library, "standin_events_recorded")

    def grouped(comm):
        with ncclink.group():
            comm.all_reduce(x)

    def on_cupys_stream(comm):
        with torch.cuda.stream(torch.cuda.ExternalStream(owner.ptr)):  # since `array` is a view
            comm.all_reduce(array)

    for call in (
        lambda comm: comm.all_reduce(x),
        lambda comm: comm.all_reduce(x, stream=side),
        on_cupys_stream,
        lambda comm: comm.all_reduce(array, stream=0),
        lambda comm: comm.all_reduce(array, stream=owner),
        lambda comm: ncclink.ops.all_reduce(x, comm),
        grouped,
    ):
        comm, recorded.value, nccl.peer_dead = nccl.create(), 0, True
        with torch.cuda.stream(side):
            for _ in range(5):
                call(comm)
        assert recorded.value == 0, call.__code__.co_firstlineno
        with pytest.raises(TimeoutError):
            comm.synchronize(0.01)
        assert recorded.value == 1
        comm.abort()
        nccl.cuda.complete_all()


@on_unkind()
def test_a_stream_object_is_held_until_its_event_and_a_wrapper_is_not_trusted(nccl):
    import cupy

    x, foreign = nccl.cuda.array(), nccl.cuda.new_stream()
    with nccl.create() as comm:
        comm.all_reduce(x, stream=(owner := cupy_stream(nccl.cuda)))
        watcher = weakref.ref(owner)
        del owner
        comm.all_reduce(x, stream=cupy.cuda.ExternalStream(foreign, 0))
        nccl.cuda.destroy_stream(foreign)
        assert watcher() is not None
        comm.synchronize()
        assert watcher() is None

        watchers = []
        for _ in range(200):
            comm.all_reduce(x, stream=(owner := cupy_stream(nccl.cuda)))
            watchers.append(weakref.ref(owner))
        assert sum(watcher() is not None for watcher in watchers) <= 64


@on_unkind()
def test_arrays_that_their_user_has_dropped_are_let_go_without_a_wait(nccl):
    with nccl.create() as comm:
        nccl.peer_dead = True
        watchers = [weakref.ref(comm.all_reduce(nccl.cuda.array(), stream=0)) for _ in range(40)]
        assert all(watcher() for watcher in watchers)
        nccl.peer_dead = False
        nccl.cuda.complete_all()
        comm.all_reduce(nccl.cuda.array())
        assert not any(watcher() for watcher in watchers)

    with nccl.create() as owner:
        watcher = weakref.ref(owner.all_reduce(nccl.cuda.array(), stream=0))
    assert watcher() is None


@on_unkind()
def test_a_wait_is_refused_while_a_capture_hides_earlier_work_and_nothing_is_lost(nccl):
    x, stream = nccl.cuda.array(), cupy_stream(nccl.cuda)
    with nccl.create() as comm:
        comm.all_reduce(x, stream=stream)
        nccl.cuda.set_capturing(stream.ptr, True)
        for wait in (comm.synchronize, comm.barrier):
            with pytest.raises(ncclink.Error, match="synchronize before the capture"):
                wait()
        nccl.cuda.set_capturing(stream.ptr, False)
        assert len(nccl.calls("AllReduce")) == 1
        comm.barrier()


@on_unkind()
def test_naming_the_default_stream_protects_a_tensor_from_another_stream(nccl):
    import torch

    side = torch.cuda.Stream()
    with nccl.create() as comm:
        nccl.peer_dead = True
        for default in (0, 1, torch.cuda.default_stream()):
            with torch.cuda.stream(side):
                x = torch.empty(1024, device="cuda")
            address = x.data_ptr()
            comm.all_reduce(x, stream=default)
            x.untyped_storage().resize_(0)
            with torch.cuda.stream(side):
                assert torch.empty(1024, device="cuda").data_ptr() != address
        nccl.cuda.complete_all()


@on_unkind()
def test_a_dropped_array_is_let_go_although_two_communicators_hold_it(nccl):
    with nccl.create() as first, nccl.create() as second:
        watchers = [
            weakref.ref(second.all_reduce(first.all_reduce(nccl.cuda.array(), stream=0), stream=0))
            for _ in range(10)
        ]
        assert sum(watcher() is not None for watcher in watchers) <= 2


@on_unkind()
def test_a_stream_in_a_cycle_with_its_communicator_outlives_its_event(nccl):
    import cupy.cuda.nccl as cupy_nccl

    theirs = cupy_nccl.NcclCommunicator(2, cupy_nccl.get_unique_id(), 0)
    cycle = [cupy_stream(nccl.cuda), ncclink.borrow(theirs)]
    cycle[1].all_reduce(nccl.cuda.array(), stream=cycle[0])
    watcher = weakref.ref(cycle[0])
    cycle.append(cycle)
    del cycle
    gc.collect()  # the stand-in would end the process on a use of the destroyed stream
    assert watcher() is None
