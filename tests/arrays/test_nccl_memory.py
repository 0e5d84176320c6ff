"""NCCL's allocator, registration, pre-multiplied sums and graph capture."""

import gc
import weakref

import numpy as np
import pytest

import ncclink
from tests.support.processes import GPU, GPU_CUPY, GPU_TORCH, HOST, on_ranks, on_unkind
from tests.support.timing import in_thread


@on_ranks(2, (HOST, *GPU), blocking=False)
def test_allocated_memory_is_shared_without_a_copy_and_can_be_a_window(comm, engine, arrays):
    library = __import__({HOST: "numpy", GPU_TORCH: "torch", GPU_CUPY: "cupy"}[engine])
    memory = ncclink.empty((2, 3), np.int32)
    alive = weakref.ref(memory)
    x, same = library.from_dlpack(memory), library.from_dlpack(memory)
    x[...] = comm.rank + 1
    with comm.register(x) as buffer, comm.register_window(memory) as window:
        assert buffer.array is x and (engine != HOST or window.unsafe_get_ptr())
        comm.all_reduce(x)
    assert arrays.get(same).tolist() == [[3] * 3] * 2 and buffer.closed and window.closed
    del memory, x
    assert alive() is not None
    del same
    gc.collect()
    assert alive() is None


@on_unkind()
def test_torch_and_cupy_take_device_memory_which_is_freed_only_when_the_device_is_idle(nccl):
    import cupy
    import torch

    memory = ncclink.empty([4, 2], torch.bfloat16, device=1)
    assert nccl.calls("MemAlloc")[0].number == 1 and nccl.cuda.device == 0
    tensor = torch.from_dlpack(memory)
    assert (tensor.shape, tensor.dtype, tensor.device.index) == ((4, 2), torch.bfloat16, 1)
    with nccl.create(device=1) as comm:
        comm.all_reduce(memory, stream=0)
        assert nccl.calls("AllReduce")[0].send == tensor.data_ptr()
    plain = ncclink.empty(4)
    array = cupy.from_dlpack(plain.__dlpack__())  # which without a GPU cannot name its stream
    assert array.data.ptr == torch.from_dlpack(plain).data_ptr()

    nccl.cuda.device = 1
    nccl.cuda.stall(0)
    memory.__dlpack__(max_version=(1, 0))  # a capsule that nobody takes
    del memory, tensor
    gc.collect()
    freeing = in_thread(lambda: ncclink.empty(0, device=1))
    with pytest.raises(TimeoutError):
        freeing.result(0.2)
    assert not nccl.calls("MemFree")
    nccl.cuda.complete_all()
    assert freeing.result(10).shape == (0,) and len(nccl.calls("MemFree")) == 1

    for kind, arguments in [(ValueError, [-1]), (TypeError, [1.5]), (TypeError, [2, "text"])]:
        with pytest.raises(kind, match="empty: "):
            ncclink.empty(*arguments)


@pytest.mark.parametrize("end", ["close", "abort", "detach"])
@on_unkind()
def test_a_registration_keeps_its_memory_and_ends_before_its_communicator(nccl, end):
    owner = nccl.create(blocking=False)
    comm = ncclink.borrow(owner) if end == "detach" else owner
    arrays = [nccl.cuda.array() for _ in range(2)]
    watchers = list(map(weakref.ref, arrays))
    comm.register(arrays.pop())
    window = comm.register_window(arrays.pop(), symmetric=False)
    gc.collect()
    assert all(watcher() for watcher in watchers) and window.unsafe_get_ptr()
    nccl.clear()
    comm.abort() if end == "abort" else comm.close()
    last = {"close": ["Finalize", "Destroy"], "abort": ["Abort"], "detach": []}[end]
    assert nccl.names() == ["WindowDeregister", "Deregister"] * (end != "abort") + last
    assert window.closed and not any(watcher() for watcher in watchers)
    window.close()
    with pytest.raises(ncclink.ClosedError):
        window.unsafe_get_ptr()
    owner.close()


@on_unkind()
def test_deregistration_waits_for_the_work_and_bad_memory_is_refused(nccl):
    comm, x = nccl.create(timeout=0.2), nccl.cuda.array()
    shifted = nccl.cuda.array(data=(x.pointer + 8, False))
    for text, call in [
        ("multiple of 4096", lambda: comm.register_window(shifted)),
        ("is empty", lambda: comm.register(nccl.cuda.array(0))),
        ("host memory", lambda: comm.register(np.ones(2))),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
    nccl.peer_dead = True
    with pytest.raises(TimeoutError), comm.register(x) as registration:
        comm.all_reduce(x)
    assert not nccl.calls("Deregister") and not registration.closed
    comm.abort()
    assert registration.closed


@pytest.mark.parametrize("ranks", [1, 3])
@on_ranks(3, (HOST, GPU_TORCH))
def test_each_rank_multiplies_by_its_own_scalar(comm, arrays, ranks):
    types = ["i1", "i4", "i8", "f2", "f4", "f8", "c8", "bfloat16"]
    with comm.split(comm.rank // ranks, config=ncclink.Config(blocking=False)) as part:
        wanted = [value * sum(range(2, ranks + 2)) for value in (1, 2, 3)]
        for dtype in types:
            scalar = arrays.put([part.rank + 2], "f4" if dtype == "c8" else dtype)
            for op in map(ncclink.premul_sum, (part.rank + 2.0, scalar)):
                x, whole = arrays.put([1, 2, 3], dtype), arrays.put([1, 2, 3] * ranks, dtype)
                with ncclink.group():
                    part.all_reduce(x, op=op)
                    scattered = part.reduce_scatter(whole, op=op)
                assert arrays.get(x).tolist() == arrays.get(scattered).tolist() == wanted
        x = part.reduce(arrays.put([3.0], "bfloat16"), root=0, op=ncclink.premul_sum(0.1))
        assert x is None or abs(arrays.get(x)[0] - 0.3 * ranks) < 0.01


@on_unkind()
def test_a_premultiplied_sum_lives_for_one_call_and_refuses_a_scalar_that_does_not_fit(nccl):
    with nccl.create() as comm:
        nccl.clear()
        for kind, scalar, typestr in [
            (ValueError, 0.5, "<i4"),
            (ValueError, 300, "|i1"),
            (ValueError, 1e10, "<f2"),
            (ValueError, 1e300, "<f4"),
            (ValueError, 1, "|b1"),
            (TypeError, nccl.cuda.array(1), "<f8"),
            (ValueError, np.ones(1, "f"), "<f4"),
        ]:
            with pytest.raises(kind, match="all_reduce: "):
                comm.all_reduce(nccl.cuda.array(typestr=typestr), op=ncclink.premul_sum(scalar))
        for scalar in ("2", True, 1j, np.ones(2)):
            with pytest.raises((TypeError, ValueError), match="premul_sum: scalar"):
                ncclink.premul_sum(scalar)
        x = nccl.cuda.array()
        with pytest.raises(ValueError, match="the scalar lies in the result"):
            comm.all_reduce(
                x, op=ncclink.premul_sum(nccl.cuda.array(1, data=(x.pointer + 4, False)))
            )
        comm.all_reduce(x, op=ncclink.premul_sum(2))
        assert nccl.names() == ["RedOpCreate", "AllReduce", "launch", "RedOpDestroy"]


@on_unkind()
def test_no_call_does_what_a_capture_forbids(nccl):
    import torch

    captured, other = nccl.cuda.new_stream(), nccl.cuda.new_stream()
    x = torch.empty(4, device="cuda")
    out = torch.empty(8, device="cuda")  # so that torch's own pool has memory
    del out
    memory = ncclink.empty(4)
    with nccl.create() as comm, nccl.create() as second:
        comm.all_reduce(nccl.cuda.array(), stream=other)  # leaves an event to query
        nccl.cuda.set_capturing(captured, True)
        comm.all_gather(x, stream=captured)
        with ncclink.group():
            comm.send(x, 1, stream=captured)
        with torch.cuda.stream(torch.cuda.ExternalStream(captured)):
            comm.all_reduce(x, op=ncclink.premul_sum(2))
        del memory
        in_thread(second.barrier).result(10)
        comm.all_reduce(x)
        with pytest.raises(ncclink.UnsupportedError, match="cannot capture it"):
            comm.barrier(stream=captured)
        nccl.cuda.set_capturing(captured, False)
        assert nccl.cuda.forbidden_in_capture == 0
        nccl.graph_alive = False


@on_unkind()
def test_close_times_out_with_the_reason_while_a_graph_holds_the_communicator(nccl):
    comm, stream, x = nccl.create(), nccl.cuda.new_stream(), nccl.cuda.array()
    nccl.cuda.set_capturing(stream, True)
    comm.all_reduce(x, stream=stream)
    nccl.cuda.set_capturing(stream, False)
    with pytest.raises(TimeoutError, match="the CUDA graphs that captured this communicator"):
        comm.close(0.3)
    assert nccl.endings() == []
    nccl.graph_alive = False
    nccl.await_call("Destroy")


@on_ranks(2, (GPU_TORCH,))
def test_a_captured_collective_runs_at_each_replay(comm):
    import torch

    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    comm.all_reduce(x)  # connects, which a capture cannot
    comm.synchronize()
    with torch.cuda.graph(graph):
        comm.all_reduce(x)
    graph.replay()
    graph.replay()
    assert x.tolist() == [8] * 4
    del graph


@on_unkind()
def test_a_leaked_handle_keeps_its_registered_memory(nccl):
    (comm := nccl.create()).unsafe_get_ptr()
    watcher = weakref.ref(comm.register(nccl.cuda.array()).array)
    del comm
    with pytest.warns(ResourceWarning, match="is leaked"):
        gc.collect()
    assert watcher() is not None
