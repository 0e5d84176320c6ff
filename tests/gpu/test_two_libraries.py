"""torch and CuPy on the same memory, each with a current stream of its own."""

import contextlib
import os

import pytest

import ncclink
from ncclink import refs
from tests.gpu.libraries import A_MOMENT, COUNT, Cupy, Torch, distinct, filled, rounds
from tests.support.arrays import CupyArrays, TorchArrays
from tests.support.processes import GPU_TORCH, HOST, on_ranks


def libraries(owner):
    """The owner of the memory and the other one, their arrays, and the other's `from_dlpack`."""
    import cupy
    import torch

    if owner == "torch":
        return Torch(), Cupy(), TorchArrays("cuda"), CupyArrays(), cupy.from_dlpack
    return Cupy(), Torch(), CupyArrays(), TorchArrays("cuda"), torch.from_dlpack


def check_both_orders(rank, owner, call, wanted=3, label=""):
    """The owner writes late and reads at once, on its stream. `call(view, x)` gives the result."""
    own, _, arrays, _, view_of = libraries(owner)
    stream, late = own.new_stream(), filled(arrays, rank + 1)
    fresh = [(x, view_of(x), filled(arrays, -1)) for x in (filled(arrays, -1), filled(arrays, -1))]
    for _, (x, view, seen) in zip(rounds(own, stream, A_MOMENT), fresh, strict=True):
        with own.using(stream):
            own.copy(x, late)
            result = call(view, x)
            own.copy(seen, x if result is None else result)
        own.synchronize()
        assert distinct(arrays, seen) == {wanted}, label


@pytest.mark.parametrize("owner", ["torch", "cupy"])
@on_ranks(2, (GPU_TORCH,))
def test_a_call_on_a_view_is_in_order_with_the_stream_of_its_owner(comm, owner):
    import nccl.core

    lent, peer = ncclink.nccl4py.as_communicator(comm), 1 - comm.rank
    _, _, arrays, other_arrays, _ = libraries(owner)
    out, ones = filled(arrays, -1), filled(other_arrays, 1)

    def in_place(view, x):
        comm.all_reduce(view)

    def into_the_owners_array(view, x):
        return comm.all_reduce(view, out)

    def from_the_owners_array(view, x):
        comm.all_reduce(x, view)

    def grouped(view, x):
        with ncclink.group():
            comm.all_reduce(view)

    def through_nccl4py(view, x):
        lent.allreduce(view, view, nccl.core.SUM)

    def grouped_through_nccl4py(view, x):
        with ncclink.group():
            through_nccl4py(view, x)

    def only_written(view, x):
        comm.all_reduce(ones, view)

    def only_read(view, x):
        comm.all_reduce(view, ones)

    def sent(view, x):
        comm.recv(view, peer) if comm.rank else comm.send(view, peer)

    for call in (
        *(in_place, into_the_owners_array, from_the_owners_array),
        *(grouped, through_nccl4py, grouped_through_nccl4py),
    ):
        check_both_orders(comm.rank, owner, call, 3, call.__name__)
    check_both_orders(comm.rank, owner, only_written, 2)
    check_both_orders(comm.rank, owner, only_read, comm.rank + 1)
    assert distinct(other_arrays, ones) == {3}
    check_both_orders(comm.rank, owner, sent, 1)


@on_ranks(2, (GPU_TORCH,))
def test_cupys_backend_weights_and_scalars_follow_the_owners_stream_too(comm, arrays):
    import cupy

    backend = ncclink.cupy.as_backend(comm)
    check_both_orders(comm.rank, "torch", lambda view, x: backend.all_reduce(view, view))

    def fetched(view, x):
        refs.fetch(comm, refs.share(comm, refs.Ref(view), root=1), into=view)

    check_both_orders(comm.rank, "torch", fetched, 2)

    def scaled(view, x):
        comm.all_reduce(ones, out, op=ncclink.premul_sum(x[:1]))

    ones, out = cupy.ones(4, "f"), cupy.zeros(4, "f")
    check_both_orders(comm.rank, "torch", scaled, comm.rank + 1)
    assert out.tolist() == [3] * 4


@on_ranks(1, (GPU_TORCH,))
def test_a_lone_ranks_call_in_a_group_is_in_order_although_nccl_runs_it_at_once(comm):
    def grouped(view, x):
        with ncclink.group():
            comm.all_reduce(view, op=ncclink.premul_sum(5))

    check_both_orders(0, "torch", grouped, 5)


@on_ranks(2, (GPU_TORCH,))
def test_a_capture_takes_in_a_call_on_a_cupy_view_and_a_block_inside_it(comm, arrays):
    import cupy

    library, x = Torch(), filled(arrays, 0)
    view, stream, side = cupy.from_dlpack(x), library.new_stream(), library.new_stream()

    def work():
        x.add_(comm.rank + 1)
        comm.all_reduce(view)
        for chosen in (None, side):
            with ncclink.stream(chosen):
                view[...] += 1
        x.mul_(2)

    work(), library.synchronize(), comm.synchronize()
    replay = library.capture(stream, work)
    assert distinct(arrays, x) == {10}
    replay()
    assert distinct(arrays, x) == {50}
    del replay


@on_ranks(1, (GPU_TORCH,))
def test_a_block_is_in_order_with_both_libraries_work_around_it(arrays):
    import cupy
    import torch

    first, second, x, y = Torch(), Cupy(), filled(arrays, 0), filled(CupyArrays(), 0)
    view, outer, others = cupy.from_dlpack(x), first.new_stream(), second.new_stream()
    kinds = [None, first.new_stream(), second.new_stream(), torch.Stream("cuda")]
    for s in (*kinds, torch.cuda.default_stream(), cupy.cuda.Stream.null):
        for _ in rounds(first, outer, A_MOMENT):
            with torch.cuda.stream(outer), others:
                x.fill_(1), y.fill(2)
                with ncclink.stream(s) as chosen:
                    assert chosen is s or (s is None and chosen == outer)
                    address = torch.cuda.current_stream().cuda_stream
                    assert cupy.cuda.get_current_stream().ptr == address
                    assert s not in kinds or address not in (0, others.ptr)
                    first.spin(A_MOMENT // 4)
                    view += y
                    y += view
                    x *= 2
                assert torch.cuda.current_stream() == outer
                assert cupy.cuda.get_current_stream() is others
                assert (distinct(arrays, x), set(y.tolist())) == ({6}, {5})


@on_ranks(1, (GPU_TORCH,))
def test_a_block_never_makes_the_host_wait_and_restores_all_after_an_error(arrays):
    import gc

    import cupy
    import torch

    library, used, x = Torch(), cupy.cuda.Stream(), filled(arrays, 1).requires_grad_()
    used.use()
    library.spin(8 * A_MOMENT)
    with pytest.raises(ZeroDivisionError), ncclink.stream(side := library.new_stream()):
        print(1 / 0)
    assert library.is_busy(side) and cupy.cuda.get_current_stream() is used
    assert torch.cuda.current_stream() == torch.cuda.default_stream()

    with ncclink.stream(cupy.cuda.Stream()):
        loss = (3 * x).sum()
    gc.collect()
    loss.backward()  # which goes back to the stream of the forward pass
    assert distinct(arrays, x.grad) == {3}


@on_ranks(2, (GPU_TORCH,))
def test_calls_inside_a_block_may_mix_the_libraries_own_arrays(comm, arrays):
    import torch

    x, out = filled(arrays, comm.rank + 1), filled(CupyArrays(), 0)
    with torch.cuda.stream(torch.cuda.Stream()):
        with pytest.raises(ValueError, match=r"out is on stream .* `with ncclink.stream\(\)`"):
            comm.all_reduce(x, out)
        with ncclink.stream():
            assert comm.all_reduce(x, out).sum() == 3 * COUNT


@on_ranks(1, (HOST, GPU_TORCH))
def test_a_block_refuses_what_it_cannot_order_and_needs_no_gpu(engine):
    import cupy
    import torch

    for wrong in (0, "cuda", torch.device("cuda")):
        with pytest.raises(TypeError, match="must be a torch or CuPy"), ncclink.stream(wrong):
            pass
    with ncclink.group(), pytest.raises(ncclink.Error, match="group.* inside this one"):
        contextlib.ExitStack().enter_context(ncclink.stream())
    with ncclink.stream(), ncclink.stream(cupy.cuda.Stream.null) as chosen:
        assert chosen is cupy.cuda.Stream.null


@pytest.mark.parametrize("check", ["0", "1"])
@on_ranks(2, (GPU_TORCH,))
def test_a_group_keeps_the_cupy_streams_that_its_calls_are_in_order_with(rank, check):
    import cupy
    import torch

    os.environ["NCCLINK_CHECK"] = check
    with ncclink.init() as comm:
        views = [torch.from_dlpack(filled(CupyArrays(), 1)) for _ in range(3)]
        with ncclink.group():
            for view in views:
                with cupy.cuda.Stream(non_blocking=True):
                    comm.all_reduce(view)
        assert torch.cat(views).unique().tolist() == [2]


@on_ranks(2, (GPU_TORCH,))
def test_a_call_from_a_view_into_a_tensor_follows_the_views_own_stream_too(comm, arrays):
    import cupy

    library, out = Cupy(), filled(arrays, -1)
    stream, view = library.new_stream(), cupy.from_dlpack(filled(arrays, -1))
    for slow in rounds(library, stream, A_MOMENT):
        with stream:
            view += 1
            comm.all_reduce(view, out)
        assert distinct(arrays, out) == {2 * slow}
