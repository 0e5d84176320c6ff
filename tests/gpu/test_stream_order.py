"""Each input is written behind a slow kernel, and each result is read with no wait on the host."""

from types import SimpleNamespace

import numpy as np

import ncclink
from ncclink import refs, weights
from tests.gpu.libraries import A_SECOND, COUNT, Torch, distinct, filled, library_of, rounds
from tests.support.processes import GPU, GPU_TORCH, on_ranks


def check_order(comm, arrays, engine, call, wanted=3, *, blocks_the_host=False, label=""):
    """`call(x)` runs with a side stream current, and returns its result."""
    library = library_of(engine)
    stream, late = library.new_stream(), filled(arrays, comm.rank + 1)
    fresh = [(filled(arrays, -1), filled(arrays, -1)) for _ in range(2)]
    for slow, (x, seen) in zip(rounds(library, stream), fresh, strict=True):
        with library.using(stream):
            library.copy(x, late)
            library.copy(seen, call(x))
            if slow and engine in GPU and not blocks_the_host:
                assert library.is_busy(stream), f"{label} waited on the host"
        stream.synchronize()
        assert distinct(arrays, seen) == {wanted}, label


@on_ranks(2, GPU)
def test_a_call_takes_its_place_on_the_current_stream(comm, arrays, engine):
    check_order(comm, arrays, engine, comm.all_reduce)


@on_ranks(2, GPU, blocking=False)
def test_a_nonblocking_group_takes_its_place_on_the_current_stream(comm, arrays, engine):
    outs = [filled(arrays, -1) for _ in range(2)]
    unused = iter(outs)

    def swap(x):
        with ncclink.group():
            comm.send(x, 1 - comm.rank)
            return comm.recv(next(unused), 1 - comm.rank)

    check_order(comm, arrays, engine, swap, 2 - comm.rank)


@on_ranks(2, GPU)
def test_memory_is_not_reused_before_a_chosen_stream_has_read_it(comm, arrays, engine):
    library = library_of(engine)
    stream = library.new_stream()
    inputs, successors = [filled(arrays, comm.rank + 1) for _ in range(2)], []
    outs = [filled(arrays, -1) for _ in range(2)]
    for slow, out in zip(rounds(library, stream), outs, strict=True):
        comm.all_reduce(inputs.pop(), out, stream=stream)  # nothing else holds the input
        successors += [filled(arrays, -1) for _ in range(3)]  # one would get its memory
        assert library.is_busy(stream) or not slow
        comm.synchronize()
        assert not library.is_busy(stream) and distinct(arrays, out) == {3}


@on_ranks(2, (GPU_TORCH,))
def test_torch_distributed_and_ops_keep_the_order_on_our_communicator(comm, arrays, engine):
    import torch.distributed as dist

    group = ncclink.torch.as_process_group(comm)

    def synchronous(x):
        dist.all_reduce(x, group=group)
        return x

    def waited(x):
        dist.all_reduce(x, group=group, async_op=True).wait()
        return x

    def synchronized(x):
        dist.all_reduce(x, group=group, async_op=True).synchronize()
        return x

    def through_the_future(x):
        dist.all_reduce(x, group=group, async_op=True).get_future().wait()
        return x

    def through_a_late_future(x):
        work = dist.all_reduce(x, group=group, async_op=True)
        dist.all_reduce(x.new_ones(1), group=group, async_op=True)
        work.get_future().wait()
        return x

    def staged(x):
        spread = x.new_empty(len(x), 2)[:, 0].copy_(x)
        dist.all_reduce(spread, group=group, async_op=True).wait()
        return x.copy_(spread)

    def as_an_op(x):
        return ncclink.ops.all_reduce(x, comm)

    def sent(x):
        if comm.rank:
            dist.irecv(x, group=group, group_src=0).wait()
        else:
            dist.isend(x, group=group, group_dst=1).wait()
        return x

    futures = through_the_future, through_a_late_future
    for call in (synchronous, waited, synchronized, *futures, staged, as_an_op):
        check_order(comm, arrays, engine, call, label=call.__name__)
    check_order(comm, arrays, engine, sent, 1, label="isend")


@on_ranks(2, (GPU_TORCH,))
def test_ops_keep_the_order_on_torchs_own_backend(rank, arrays, engine):
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl")
    ops, group, peer = ncclink.ops, dist.group.WORLD, 1 - rank
    for call, wanted in [
        (lambda x: ops.all_reduce(x, group), 3),
        (lambda x: ops.sendrecv(x, group, peer, peer), peer + 1),
        (lambda x: ops.all_gather(x, group, sizes=[COUNT] * 2)[:COUNT], 1),
    ]:
        check_order(SimpleNamespace(rank=rank), arrays, engine, call, wanted)
    dist.destroy_process_group()


@on_ranks(2, (GPU_TORCH,))
def test_a_compiled_op_keeps_its_place_between_inductors_kernels(comm, arrays, engine):
    import torch

    from ncclink import ops

    compiled = torch.compile(lambda x: ops.all_reduce(2 * x, comm) + 1, fullgraph=True)
    check_order(comm, arrays, engine, compiled, 7)


@on_ranks(2, GPU)
def test_weight_sync_waits_for_the_last_update_on_both_sides(comm, arrays, engine):
    library, weights, stale = library_of(engine), filled(arrays, -1), filled(arrays, -1)
    shared = refs.share(comm, refs.Ref(weights), root=1)

    def sync(x):
        library.copy(weights, x)
        library.copy(x, refs.fetch(comm, shared, into=weights))
        library.copy(weights, stale)
        return x

    check_order(comm, arrays, engine, sync, 2, blocks_the_host=True)


@on_ranks(2, GPU)
def test_a_lent_nccl4py_communicator_follows_the_current_stream(comm, arrays, engine):
    import nccl.core

    lent = ncclink.nccl4py.as_communicator(comm)
    check_order(comm, arrays, engine, lambda x: lent.allreduce(x, x, nccl.core.SUM) or x)


@on_ranks(2, (GPU_TORCH,))
def test_weight_sync_asks_an_array_that_has_only_dlpack_for_its_values(comm, arrays, engine):
    class OnlyDlpack:
        def __init__(self, x):
            self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    def sync(x):
        refs.fetch(comm, refs.share(comm, refs.Ref(wrapped := OnlyDlpack(x)), root=1), into=wrapped)
        return x

    check_order(comm, arrays, engine, sync, 2, blocks_the_host=True)


@on_ranks(2, GPU)
def test_weight_sync_rearranges_strided_arrays_on_the_stream_of_their_device(comm, arrays, engine):
    import cupy

    library, wide = library_of(engine), arrays.put(np.zeros((COUNT, 2), "f"))
    column, elsewhere = wide[:, comm.rank], (comm.device + 1) % cupy.cuda.runtime.getDeviceCount()

    def sync(x):
        library.copy(column, x)
        with cupy.cuda.Device(elsewhere):
            if comm.rank:
                weights.send(comm, {"x": column})
            else:
                weights.receive(comm, into={"x": column})
        return column

    check_order(comm, arrays, engine, sync, 2, blocks_the_host=True)


@on_ranks(2, (GPU_TORCH,))
def test_a_cupy_kernel_works_on_a_torch_tensor_between_calls_on_torchs_communicator(rank, arrays):
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(rank % torch.cuda.device_count())
    options = ncclink.torch.as_options(ncclink.Config(max_ctas=4))
    dist.init_process_group("nccl", pg_options=options)
    comm = ncclink.borrow(dist.group.WORLD)
    lent = ncclink.cupy.as_communicator(comm)
    import cupy
    from cupy.cuda import nccl

    add_ten = cupy.ElementwiseKernel("float32 x", "float32 y", "y = x + 10", "add_ten")
    library, stream, late = Torch(), torch.cuda.Stream(), filled(arrays, rank + 1)
    fresh = [(x, cupy.from_dlpack(x)) for x in (filled(arrays, -1), filled(arrays, -1))]
    for slow, (x, view) in zip(rounds(library, stream), fresh, strict=True):
        pointer = view.data.ptr
        assert pointer == x.data_ptr()
        with library.using(stream), cupy.cuda.ExternalStream(stream.cuda_stream):
            x.copy_(late)
            dist.all_reduce(x)  # 3
            add_ten(view, view)
            comm.all_reduce(view)  # 26
            add_ten(view, view)
            summing = nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.cuda_stream
            lent.allReduce(pointer, pointer, COUNT, *summing)  # 72
            x += 1
            comm.all_reduce(x)
            assert library.is_busy(stream) or not slow
            assert distinct(arrays, x) == {146}
    dist.destroy_process_group()


@on_ranks(2, (GPU_TORCH,))
def test_an_async_op_overlaps_with_later_work_until_its_wait(comm, arrays, engine):
    """Rank 1 is late on its GPU, so rank 0's collective runs for a second."""
    library, ops = Torch(), ncclink.ops
    check_order(comm, arrays, engine, lambda x: ops.wait(ops.all_reduce(x, comm, async_op=True)))
    stream, x, other = library.new_stream(), filled(arrays, comm.rank + 1), filled(arrays, 0)
    for cycles in (1, A_SECOND):  # the first round loads the kernels
        library.synchronize(), comm.barrier()
        with library.using(stream):
            library.spin(cycles if comm.rank else 1)
            pending = ops.all_reduce(x, comm, async_op=True)
            other.add_(1)
            computed = stream.record_event()
            y = ops.wait(pending)
        computed.synchronize()
        assert library.is_busy(stream) or comm.rank or cycles == 1
        stream.synchronize()
        assert distinct(arrays, y) == {3}


@on_ranks(2, (GPU_TORCH,))
def test_weight_sync_waits_for_a_dtensor_that_is_still_on_its_way(comm, arrays):
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate

    import ncclink.torch  # noqa: F401  (it registers the backend before torch 2.14)

    dist.init_process_group("ncclink")
    mesh, library, out = init_device_mesh("cuda", (2,)), Torch(), filled(arrays, -1)
    for cycles in (1, A_SECOND // 4):
        x = DTensor.from_local(filled(arrays, cycles % 7 + 1), mesh, [Partial()])
        library.spin(cycles if comm.rank else 1)
        whole = x.redistribute(mesh, [Replicate()], async_op=True)
        if comm.rank == 0:
            weights.send(comm, {"x": whole})
        else:
            weights.receive(comm, into={"x": out})
            assert distinct(arrays, out) == distinct(arrays, whole.to_local() + 0)
    dist.destroy_process_group()
