"""Memory lives as long as NCCL needs it, and no longer."""

import contextlib
import gc
import weakref

import pytest

import ncclink
from tests.gpu.libraries import (
    A_MOMENT,
    A_SECOND,
    COUNT,
    Torch,
    distinct,
    filled,
    library_of,
    rounds,
)
from tests.support.arrays import CupyArrays
from tests.support.optional import Missing
from tests.support.processes import GPU, GPU_CUPY, GPU_TORCH, on_ranks


def check_reuse(rank, arrays, library, call, *, wrap=None, stream=None, label=""):
    """`call(x, out)` runs late on a side stream, on an `x` from the default one that is dropped."""
    stream = stream or library.new_stream()
    fresh = [[filled(arrays, rank + 1), filled(arrays, -1)] for _ in range(2)]
    fresh = [[wrap(x) if wrap else x, out] for x, out in fresh]
    successors = []
    for _ in rounds(library, stream, A_MOMENT):
        out = (pair := fresh.pop()).pop()
        with library.using(stream):
            call(pair.pop(), out)
        successors += [filled(arrays, -1) for _ in range(8)]  # one would get its memory
        library.synchronize()
        assert distinct(arrays, out) == {3}, label
        assert all(distinct(arrays, each) == {-1} for each in successors), label


@on_ranks(2, GPU)
def test_an_array_may_be_dropped_after_a_call_on_another_current_stream(comm, arrays, engine):
    import nccl.core

    library, lent = library_of(engine), ncclink.nccl4py.as_communicator(comm)

    def grouped(x, out):
        with ncclink.group():
            comm.all_reduce(x, out)

    def written(x, out):
        library.copy(out, three)
        comm.all_reduce(three, x)

    def named_and_written(x, out):
        library.copy(out, three)
        comm.all_reduce(three, x, stream=side)

    def through_nccl4py(x, out):
        lent.allreduce(x, out, nccl.core.SUM)

    def grouped_through_nccl4py(x, out):
        with ncclink.group():
            through_nccl4py(x, out)

    def as_a_scalar(x, out):
        comm.all_reduce(ones, out, op=ncclink.premul_sum(x[:1]))

    def view_and_next_call(x, out):
        comm.all_reduce(x[:], out)
        del x
        comm.all_reduce(spare)

    three, ones, spare = filled(arrays, 3), filled(arrays, 1), filled(arrays, 0)
    side = library.new_stream()
    for call in (
        *(comm.all_reduce, grouped, written, named_and_written, through_nccl4py),
        *(grouped_through_nccl4py, as_a_scalar, view_and_next_call),
    ):
        check_reuse(comm.rank, arrays, library, call, stream=side, label=call.__name__)


@on_ranks(2, (GPU_CUPY,))
def test_cupy_may_have_any_allocator_or_hide_its_pool_from_us(comm, arrays, engine):
    import cupy

    from ncclink.cupy import _pool

    x = filled(arrays, 0)
    assert _pool.find_chunk(x.data.mem)[0] or cupy.__version__ < "14.1"
    chunk_type, cupy.cuda.memory._Chunk = cupy.cuda.memory._Chunk, None
    check_reuse(comm.rank, arrays, library_of(engine), comm.all_reduce)
    cupy.cuda.memory._Chunk = chunk_type

    cupy.cuda.set_allocator(None)  # whose free makes the host wait for the whole device
    library = library_of(engine)
    x = filled(arrays, 0)
    library.spin(A_SECOND)
    comm.all_reduce(x)
    del x
    assert library.is_busy(cupy.cuda.Stream.null)


@pytest.mark.parametrize("shortcuts", [True, False])
@on_ranks(2, (GPU_TORCH,))
def test_a_view_or_a_foreign_stream_keeps_its_memory_too(rank, arrays, shortcuts):
    import cupy
    import torch

    from ncclink.torch._compat import tensors

    found = tensors.find_shortcuts()
    assert found.record_stream and all(found.resizable_flag)
    if not shortcuts:
        tensors.find_shortcuts = lambda: None
    with ncclink.init() as comm:
        library, of_cupy = Torch(), cupy.cuda.Stream(non_blocking=True)
        side = library.new_stream()

        def on_both(x, out):
            with side_for_cupy:
                comm.all_reduce(x, torch.from_dlpack(out) if hasattr(out, "get") else out)

        def named(x, out):
            torch.from_dlpack(out).copy_(comm.all_reduce(x, tensor, stream=side))

        tensor = filled(arrays, -1)
        side_for_cupy = cupy.cuda.ExternalStream(side.cuda_stream)
        check_reuse(rank, arrays, library, comm.all_reduce)
        check_reuse(rank, arrays, library, on_both, wrap=cupy.from_dlpack, stream=side)
        for call in (on_both, named):
            check_reuse(rank, CupyArrays(), library, call, wrap=torch.from_dlpack, stream=side)

        x, foreign = filled(arrays, 0), torch.cuda.ExternalStream(of_cupy.ptr)
        check_reuse(rank, arrays, library, comm.all_reduce, stream=foreign)
        with torch.cuda.stream(foreign):
            comm.all_reduce(x)
        comm.synchronize()
        del of_cupy, x  # so torch must not have been told of that stream


@on_ranks(2, GPU)
def test_a_new_result_on_a_chosen_stream_waits_for_its_memorys_last_use(comm, arrays, engine):
    library, x, stale = library_of(engine), filled(arrays, comm.rank + 1), filled(arrays, -1)
    own, side = library.new_stream(), library.new_stream()
    for _ in rounds(library, own, A_MOMENT):
        with library.using(own):
            stale + 0  # its memory is free at once, but only for this stream
            out = comm.reduce_scatter(x, stream=side, sizes=[len(x), 0])
        library.synchronize()
        assert distinct(arrays, out) == ({3} if comm.rank == 0 else set())
        del out


@on_ranks(2, (GPU_CUPY,))
def test_a_new_halo_on_a_chosen_stream_waits_for_its_memorys_last_use(comm, arrays, engine):
    library, x, stale = library_of(engine), filled(arrays, comm.rank), filled(arrays, -1)
    own, side, peer = library.new_stream(), library.new_stream(), 1 - comm.rank
    for _ in rounds(library, own, A_MOMENT):
        with library.using(own):
            stale + 0
            out = comm.sendrecv(x, dst=peer, src=peer, stream=side)
        library.synchronize()
        assert distinct(arrays, out) == {peer}
        del out


@on_ranks(2, GPU)
def test_temporaries_of_the_current_stream_are_reused_at_once(comm, arrays, engine):
    """As after any kernel, so that a host which runs ahead needs no more memory."""
    import cupy

    if engine == GPU_CUPY and cupy.__version__ < "14.1":
        raise Missing("needs CuPy 14.1, whose pool tells which stream some memory belongs to")
    library, x = library_of(engine), filled(arrays, 1)
    side = library.new_stream()
    for current in (contextlib.nullcontext, lambda: ncclink.stream(side)):
        library.synchronize()
        with current():
            comm.all_reduce(x + 1), library.spin(A_MOMENT)
            arrays_made = (comm.all_reduce(x + 1) for _ in range(40))
            assert len({library.address(each) for each in arrays_made}) <= 2


def asynchronous_calls(comm, registered=False):
    """Each starts a call on a tensor, and returns a function that waits and gives the result."""
    import torch.distributed as dist
    from torch.distributed import _functional_collectives as functional

    import ncclink.torch  # which registers the backend before torch 2.14

    if registered:
        dist.init_process_group("ncclink")
    group = dist.group.WORLD if registered else ncclink.torch.as_process_group(comm)

    def backend(x):
        work = dist.all_reduce(x, group=group, async_op=True)
        return lambda: work.wait() and x

    def functional_gather(x):
        return functional.all_gather_tensor(x, 0, group).wait

    def op(x):
        return ncclink.ops.all_reduce(x, comm, async_op=True).wait

    return backend, functional_gather, op


@pytest.mark.parametrize("registered", [False, True])
@on_ranks(2, (GPU_TORCH,))
def test_an_asynchronous_call_holds_nothing_after_its_wait(comm, registered):
    import torch

    library, size = Torch(), 12 << 20

    def steps(start, count):
        for _ in range(count):
            start(torch.ones(size // 4, device="cuda"))()

    def growth(work):
        library.synchronize(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
        kept = work()
        held = torch.cuda.memory_allocated() - before[1]
        del kept
        return (torch.cuda.max_memory_reserved() - before[0]) / size, held // size

    for start in asynchronous_calls(comm, registered)[: 3 - registered]:
        steps(start, 1)
        reserved, held = growth(lambda start=start: (library.spin(2 * A_SECOND), steps(start, 12)))
        assert reserved <= 4.2 and held == 0, (start.__name__, reserved, held)
        comm.synchronize()
        stream = library.new_stream()
        reserved, held = growth(lambda s=start, o=stream: library.capture(o, lambda: steps(s, 12)))
        assert reserved <= 4.2 and held == 0, (start.__name__, reserved, held)
        gc.collect()


@on_ranks(2, (GPU_TORCH,))
def test_an_asynchronous_call_may_be_dropped_or_awaited_on_another_stream(comm, arrays):
    library, (backend, _, op) = Torch(), asynchronous_calls(comm)
    other = library.new_stream()

    def late_on_rank_1():
        library.synchronize(), comm.synchronize()
        library.spin(A_MOMENT if comm.rank else 1)

    for start in (backend, op):
        start(filled(arrays, 0))()
        x = filled(arrays, 1)
        late_on_rank_1()
        start(x.clone())
        successors = [x * -1 for _ in range(4)]
        library.synchronize()
        assert all(distinct(arrays, each) == {-1} for each in successors)

    late_on_rank_1()
    wait = op(x)
    with library.using(other):
        result = wait()
        library.spin(A_MOMENT)
        seen = result + 0
    del wait, result
    successors = [x * -1 for _ in range(4)]
    library.synchronize()
    assert distinct(arrays, seen) == {2}
    assert all(distinct(arrays, each) == {-1} for each in successors)


@on_ranks(2, GPU)
def test_an_array_that_was_captured_with_a_named_stream_outlives_its_user(comm, arrays, engine):
    library = library_of(engine)
    stream, inputs, out = library.new_stream(), [filled(arrays, comm.rank + 1)], filled(arrays, 0)
    comm.all_reduce(out), comm.synchronize()
    replay = library.capture(stream, lambda: comm.all_reduce(inputs.pop(), out, stream=stream))
    library.synchronize()
    successors = [filled(arrays, -1) for _ in range(3)]
    replay(), library.synchronize()
    assert distinct(arrays, out) == {3} and distinct(arrays, successors[0]) == {-1}
    del replay


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(2, (GPU_TORCH,))
def test_a_dropped_communicator_is_freed_once_its_work_is_done(comm, arrays, blocking):
    import time

    from ncclink._communicator import open_handle

    other, x = comm.split(0, config=ncclink.Config(blocking=blocking)), filled(arrays, 1)
    Torch().spin(A_MOMENT if comm.rank else 1)
    other.all_reduce(x)
    work = open_handle(other, "test").work
    watcher = weakref.ref(marker := filled(arrays, 0))
    work.hold(marker)  # until NCCL has freed the handle
    with pytest.warns(ResourceWarning, match="will be freed"):
        del other, marker
    assert distinct(arrays, x) == {2}
    deadline = time.monotonic() + 60
    while watcher() is not None:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@on_ranks(1, (GPU_TORCH,))
def test_nccls_own_memory_is_freed_only_after_its_last_use(arrays):
    import torch

    library, x = Torch(), torch.from_dlpack(ncclink.empty(COUNT)).fill_(1)
    library.spin(A_MOMENT)
    doubled = x * 2
    del x
    torch.from_dlpack(ncclink.empty(COUNT))
    assert distinct(arrays, doubled) == {2}
