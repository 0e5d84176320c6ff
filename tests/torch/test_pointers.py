"""Our backend's handle and memory, beside torch's own backend, and pausing a borrowed handle."""

import gc
import weakref
from importlib.metadata import version

import pytest

import ncclink
from ncclink._communicator import open_handle
from tests.support.processes import GPU_TORCH, HOST, on_ranks, on_unkind
from tests.support.timing import await_file, raises_on_ctrl_c
from tests.torch.test_borrowing import torch_world

MIB = 1 << 20


def backend_of(group, device="cuda"):
    import torch

    return group._get_backend(torch.device(device))


def filled(pool, *sizes):
    """Tensors of these sizes in MiB. From 10 MiB on, each has a segment of its own."""
    import torch

    with torch.cuda.use_mem_pool(pool):
        return [torch.empty(size * MIB, dtype=torch.uint8, device="cuda") for size in sizes]


@on_ranks(2, [GPU_TORCH])
def test_our_backend_pauses_and_allocates_as_torchs_own_does(rank, arrays):
    import torch

    import ncclink.torch

    with torch_world(rank, "ncclink", eager=True) as dist:
        ours, x = backend_of(dist.group.WORLD), arrays.put([1.0])
        dist.barrier(torchs := dist.new_group(backend="nccl"), device_ids=[x.device.index])
        theirs = backend_of(torchs)
        assert (
            ours.comm_ptr == ours._comm_ptr() == ncclink.borrow(dist.group.WORLD).unsafe_get_ptr()
        )
        for backend in (ours, theirs) if hasattr(theirs, "suspend") else (ours,):
            backend.suspend()
            stats = backend.memory_stats()
            assert stats.keys() == {"total", "persist", "suspend", "suspended"}
            assert stats["suspended"] == 1 and stats["total"] == stats["persist"] + stats["suspend"]
            backend.resume()
            assert backend.memory_stats() == stats | {"suspended": 0}
        ncclink.borrow(dist.group.WORLD).suspend()
        with pytest.raises(ncclink.Error, match="suspended"):
            dist.all_reduce(x)
        ncclink.borrow(dist.group.WORLD).resume()

        pool = torch.cuda.MemPool(ours.mem_allocator)
        with torch.cuda.use_mem_pool(pool):
            pooled = torch.ones(4, device="cuda")
        ours.register_mem_pool(pool, symm=True)
        allocated = ours.allocate_tensor(4, dtype=torch.int32, device=x.device).fill_(rank + 1)
        dist.all_reduce(pooled), dist.all_reduce(allocated)
        assert pooled.tolist() == [2] * 4 and allocated.tolist() == [3] * 4
        ours.deregister_mem_pool(pool)
        pooled.add_(1)  # still queued when its memory is freed
        del pooled, pool
        ours.suspend()  # the group ends all the same
    assert ours.comm_ptr == ours._comm_ptr() == 0


@on_ranks(2, [GPU_TORCH])
def test_fsdp_takes_its_buffers_from_the_backend(rank):
    import torch
    from torch.distributed.fsdp import fully_shard

    import ncclink.torch

    with torch_world(rank, "ncclink", eager=True) as dist:
        net = torch.nn.Linear(2, 2, bias=False, device="cuda")
        fully_shard(net).set_allocate_memory_from_process_group_for_comm(True)
        net(torch.full((1, 2), rank + 1.0, device="cuda")).sum().backward()
        assert net.weight.grad.to_local().tolist() == [[1.5, 1.5]]
        assert open_handle(ncclink.borrow(dist.group.WORLD), "").registrations


@on_unkind()
def test_a_pools_segments_are_registered_once_each_and_outlive_their_registration(nccl):
    import torch
    import torch.distributed as dist

    comm = nccl.create(1)
    group = ncclink.torch.as_process_group(comm)
    backend = backend_of(group)
    handle = open_handle(comm, "")
    assert not handle.is_known_elsewhere() and backend.comm_ptr and handle.is_known_elsewhere()

    pool = torch.cuda.MemPool(backend.mem_allocator)
    tensors = filled(pool, 12, 10)
    backend.register_mem_pool(pool)
    tensors += filled(pool, 14)
    backend.register_mem_pool(pool)
    assert [call.number // MIB for call in nccl.calls("Register")] == [12, 10, 14]
    backend.deregister_mem_pool(pool)
    assert len(nccl.calls("Deregister")) == 3
    with pytest.raises(RuntimeError, match="not registered"):
        backend.deregister_mem_pool(pool)

    tensors += filled(pool, 10, 10)
    backend.register_mem_pool(pool, symm=True)
    # The stand-in's window is the address itself.
    assert [each.unsafe_get_ptr() for each in handle.registrations] == [
        each.data_ptr() for each in tensors
    ]
    foreign = torch.cuda.MemPool()
    tensors = filled(foreign, 10, 10)
    with pytest.raises(ncclink.UnsupportedError, match="could pair wrongly"):
        backend.register_mem_pool(foreign, symm=True)
    with torch.cuda.device(1):
        elsewhere = torch.cuda.MemPool()
        tensors += filled(elsewhere, 10)
    with pytest.raises(ValueError, match="memory on device 1"):
        backend.register_mem_pool(elsewhere)
    with pytest.raises(TypeError, match="must be a torch.cuda.MemPool"):
        backend.register_mem_pool(pool.id)
    for device in map(torch.device, ("cpu", "cuda:1")):
        assert not backend.supports_tensor_alloc(device)
        with pytest.raises(ValueError, match="the group is on cuda:0"):
            backend.allocate_tensor(1, dtype=torch.uint8, device=device)

    dropped = weakref.ref(pool)
    del pool
    gc.collect(), torch.cuda.empty_cache(), nccl.clear()
    assert dropped() is not None
    dist.destroy_process_group(group)
    gc.collect(), torch.cuda.empty_cache()
    names = [call.name for call in nccl.calls("WindowDeregister", "MemFree")]
    assert names == ["WindowDeregister"] * 5 + ["MemFree"] * 5
    comm.close()


@on_ranks(1, [HOST])
def test_the_host_library_offers_torch_no_gpu_memory():
    import torch

    with ncclink.init() as comm:
        backend = backend_of(ncclink.torch.as_process_group(comm), "cpu")
        assert not backend.supports_tensor_alloc(torch.device("cuda", 0))
        with pytest.raises(ncclink.UnsupportedError, match="ncclink.empty"):
            backend.allocate_tensor(1, dtype=torch.uint8, device=torch.device("cpu"))


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(2, [GPU_TORCH])
def test_a_borrowed_group_is_suspended_whoever_began_or_ends_it(rank, arrays, blocking, tmp_path):
    from ncclink import ops

    options = ncclink.torch.as_options(ncclink.Config(blocking=blocking))
    with torch_world(rank, eager=True, pg_options=options) as dist:
        world, x = dist.group.WORLD, arrays.put([1.0])
        theirs = backend_of(world)
        if not hasattr(theirs, "suspend"):
            with pytest.raises(ncclink.UnsupportedError, match="upgrade torch|upgrade NCCL"):
                ncclink.borrow(world).suspend()
            return
        work = dist.all_reduce(x, async_op=True)
        ncclink.borrow(world).suspend()
        gc.collect()
        assert theirs.memory_stats()["suspended"]
        comm = ncclink.borrow(world)
        with pytest.raises(ncclink.Error, match=r"suspended; call resume\(\)"):
            comm.all_reduce(x)
        for op in (lambda: ops.all_gather(x, world), lambda: ops.barrier(world)):
            with pytest.raises(ncclink.Error, match="the group is suspended"):
                op()
        comm.resume()
        assert not theirs.memory_stats()["suspended"]
        if blocking:
            for begin, end in ((theirs.suspend, lambda: None), (comm.suspend, theirs.resume)):
                begin(), end(), comm.resume()
        with pytest.raises(ncclink.Error, match="not suspended"):
            comm.resume()
        with pytest.raises(ncclink.UnsupportedError, match="the library that owns"):
            comm.revoke()
        work.wait(), comm.all_reduce(x), dist.all_reduce(x)
        assert ops.all_gather(x, world).tolist() == [8, 8]

        if rank == 0:
            with pytest.raises(TimeoutError, match="suspend: timed out"):
                comm.suspend(0.5)
            with raises_on_ctrl_c():
                comm.suspend()
            (tmp_path / "gave up").touch()
        await_file(tmp_path / "gave up")
        assert comm.all_reduce(x).tolist() == [16]  # giving up has changed nothing
        comm.suspend(), comm.resume()


@on_unkind()
def test_a_group_that_shares_its_resources_is_not_suspended(nccl):
    options = ncclink.torch.as_options(ncclink.Config(split_share=True))
    with torch_world(0, eager=True, pg_options=options) as dist:
        with pytest.raises(ncclink.UnsupportedError, match="without split_share"):
            ncclink.borrow(dist.group.WORLD).suspend()
        assert not nccl.calls("Suspend")


@pytest.mark.skipif(version("torch") < "2.16", reason="needs torch's nccl4py backend")
@on_ranks(2, [GPU_TORCH])
def test_a_group_on_torchs_nccl4py_backend_lends_its_handle_until_it_ends(rank, arrays):
    with torch_world(rank, "nccl4py", eager=True) as dist:
        group, x = dist.group.WORLD, arrays.put([1.0])
        comm = ncclink.borrow(group)
        assert comm.unsafe_get_ptr() == backend_of(group)._comm.ptr
        comm.all_reduce(x), dist.all_reduce(x)
        assert x.tolist() == [4]
    for use in (lambda: comm.all_reduce(x), lambda: ncclink.borrow(group)):
        with pytest.raises(ncclink.ClosedError):
            use()
