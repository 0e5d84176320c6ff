"""Borrowing from the real ProcessGroupNCCL, on two ranks."""

import contextlib
import datetime
import time
from importlib.metadata import version

import pytest

import ncclink
from ncclink._bindings._locate import HOST_LIBRARY
from tests import doubles
from tests.support.optional import require_torch_with_cuda
from tests.support.processes import (
    GPU_TORCH,
    HOST,
    STANDIN,
    on_ranks,
    on_unkind,
    on_unkind_library,
    python,
)
from tests.support.timing import await_file, in_thread, raises_on_ctrl_c

ENGINES = (GPU_TORCH,)


@contextlib.contextmanager
def torch_world(rank, backend="nccl", eager=False, **options):
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if eager else None, **options)
    yield dist
    dist.destroy_process_group()


def lazy_options():
    """With these, every torch waits for a group's first call before it connects."""
    import torch.distributed as dist

    options = dist.ProcessGroupNCCL.Options()
    if hasattr(options, "lazy_init"):
        options.lazy_init = True
    return options


def check_shared(group, arrays, size=2):
    import torch
    import torch.distributed as dist

    comm, x = ncclink.borrow(group), arrays.put([1.0])
    assert comm.unsafe_get_ptr() == group._get_backend(torch.device("cuda"))._comm_ptr() != 0
    assert (comm.rank, comm.size, comm.device) == (group.rank(), size, torch.cuda.current_device())
    comm.all_reduce(x)
    dist.all_reduce(x, group=group)
    assert arrays.get(x)[0] == size**2
    return comm


@pytest.mark.parametrize(
    ("backend", "eager"), [("nccl", False), ("cpu:gloo,cuda:nccl", False), ("nccl", True)]
)
@on_ranks(2, ENGINES)
def test_every_kind_of_group_lends_its_own_handle_even_before_its_first_collective(
    rank, arrays, backend, eager
):
    from torch.distributed.device_mesh import init_device_mesh

    with torch_world(rank, backend, eager) as dist:
        borrowed = [
            check_shared(dist.group.WORLD, arrays),
            check_shared(dist.new_group([0, 1]), arrays),
        ]
        alone = dist.new_group([1])
        if rank == 1:
            borrowed.append(check_shared(alone, arrays, 1))
        else:
            with pytest.raises(ValueError, match="not a member"):
                ncclink.borrow(alone)
        mesh = init_device_mesh("cuda", (1, 2), mesh_dim_names=("dp", "tp"))
        borrowed += [
            check_shared(mesh.get_group("tp"), arrays),
            check_shared(mesh.get_group("dp"), arrays, 1),
        ]
        if eager:
            borrowed.append(check_shared(dist.split_group(split_ranks=[[0], [1]]), arrays, 1))
    assert all(comm.closed for comm in borrowed)


@on_ranks(2, ENGINES)
def test_a_group_that_has_only_sent_and_received_can_be_borrowed(rank, arrays):
    with torch_world(rank) as dist:
        (dist.recv if rank else dist.send)(arrays.put([1.0]), 1 - rank)
        check_shared(dist.group.WORLD, arrays)


@on_ranks(2, [STANDIN])
def test_another_thread_or_another_current_device_finds_the_same_handle(rank, arrays):
    import torch

    with torch_world(rank) as dist:
        x = arrays.put([1.0])
        dist.all_reduce(x)
        address = ncclink.borrow(dist.group.WORLD).unsafe_get_ptr()

        def borrow_and_use():
            before = torch.cuda.current_device()
            comm = ncclink.borrow(dist.group.WORLD)
            assert (comm.unsafe_get_ptr(), comm.device) == (address, rank)
            comm.all_reduce(x)
            assert torch.cuda.current_device() == before

        in_thread(borrow_and_use).result(60)
        with torch.cuda.device(1 - rank):
            borrow_and_use()
        assert arrays.get(x)[0] == 8


@on_ranks(2, ENGINES)
def test_a_nonblocking_group_and_torchs_debug_wrapper_can_be_borrowed(rank, arrays):
    with torch_world(
        rank, pg_options=ncclink.torch.as_options(ncclink.Config(blocking=False))
    ) as dist:
        comm = check_shared(dist.group.WORLD, arrays)
        with pytest.raises(ValueError, match="per-thread"):
            comm.barrier(stream=2)
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        ncclink.borrow(dist.new_group([0, 1])).barrier()


@on_ranks(2, [STANDIN])
def test_the_first_borrow_waits_for_its_peers_and_has_a_way_out(rank, tmp_path):
    with torch_world(rank) as dist:
        short, long = (
            dist.new_group(timeout=datetime.timedelta(seconds=s), pg_options=lazy_options())
            for s in (1, 100)
        )
        if rank == 0:
            with pytest.raises(TimeoutError, match="collective call"):
                ncclink.borrow(short)
            with raises_on_ctrl_c():
                ncclink.borrow(long)
            (tmp_path / "done").touch()
        await_file(tmp_path / "done")
        for group in (short, long):  # the late rank lets torch finish, so that it can shut down
            if rank == 1:
                ncclink.borrow(group)
        time.sleep(0.5)


@on_unkind()
def test_one_init_serves_torch_cupy_and_nccl4py(nccl):
    import torch

    with torch_world(0) as dist:
        comm, x = ncclink.borrow(dist.group.WORLD), torch.empty(4, device="cuda")
        dist.all_reduce(x)
        comm.all_reduce(x)
        ncclink.cupy.as_communicator(comm).allReduce(x.data_ptr(), x.data_ptr(), 4, 7, 0, 0)
        ncclink.nccl4py.as_communicator(comm).allreduce(x, x, 0)
        (init,) = nccl.calls("Init")
        assert [call.comm for call in nccl.calls("AllReduce")] == [init.comm] * 4


@on_unkind()
def test_the_device_is_the_given_the_bound_or_the_current_one(nccl):
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl")
    if dist.group.WORLD.bound_device_id is None:  # "nccl2" binds every group
        assert ncclink.borrow(dist.group.WORLD, device=1).device == 1 and nccl.cuda.device == 0
        with pytest.raises(ValueError, match="device=5 does not exist"):
            ncclink.borrow(dist.new_group(), device=5)
    assert ncclink.borrow(dist.new_group()).device == 0
    dist.destroy_process_group()
    dist.init_process_group("nccl", device_id=torch.device("cuda", 1))
    bound = dist.group.WORLD
    assert ncclink.borrow(bound).device == 1
    with pytest.raises(ValueError, match="device=0, but the group is bound to cuda:1"):
        ncclink.borrow(bound, device=0)
    dist.destroy_process_group()


@pytest.mark.parametrize("ending", ["destroy", "abort"])
@on_unkind()
def test_nothing_reaches_nccl_after_torch_ends_the_group_even_at_a_reused_address(nccl, ending):
    import torch

    with torch_world(0) as dist:
        group, unused, x = dist.new_group(), dist.new_group(), torch.empty(4, device="cuda")
        comm = ncclink.borrow(group)
        address = comm.unsafe_get_ptr()
        to_cupy, to_nccl4py = (
            ncclink.cupy.as_communicator(comm),
            ncclink.nccl4py.as_communicator(comm),
        )
        to_torch = ncclink.torch.as_process_group(comm)
        dist.destroy_process_group(group) if ending == "destroy" else group.abort()
        dist.destroy_process_group(unused)
        successor = dist.new_group()
        dist.all_reduce(x, group=successor)
        assert nccl.calls("AllReduce")[-1].comm == address
        nccl.clear()
        for use in (
            lambda: to_nccl4py.allreduce(x, x, 0),
            lambda: to_cupy.allReduce(0, 0, 0, 7, 0, 0),
            lambda: dist.all_reduce(x, group=to_torch),
            lambda: comm.all_reduce(x),
            lambda: ncclink.borrow(group),
            lambda: ncclink.borrow(unused),
        ):
            with pytest.raises(ncclink.ClosedError):
                use()
        assert nccl.calls() == []
        ncclink.borrow(successor).all_reduce(x)


@on_ranks(2, [HOST])
def test_a_gloo_group_has_no_handle_and_the_error_gives_the_way_out():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    with pytest.raises(ncclink.UnsupportedError, match="gloo.*Communicator.from_process_group"):
        ncclink.borrow(dist.group.WORLD)
    with pytest.raises(TypeError, match="group.WORLD"):
        ncclink.borrow(None)
    dist.destroy_process_group()


@pytest.mark.skipif(version("torch") < "2.14", reason="these backends came with torch 2.14")
@on_unkind()
def test_torchs_other_nccl_backends_are_shared_only_where_they_show_their_handle(nccl):
    import torch
    import torch.distributed as dist

    for name in ("nccl2", "nccl-lazy"):
        dist.init_process_group(name)
        if torch.__version__ < "2.15":
            with pytest.raises(ncclink.UnsupportedError, match=f"{name}.*from_process_group"):
                ncclink.borrow(dist.group.WORLD)
        else:
            comm = ncclink.borrow(dist.group.WORLD)
            dist.all_reduce(torch.empty(1, device="cuda"))
            assert comm.unsafe_get_ptr() == nccl.calls("AllReduce")[-1].comm
            dist.group.WORLD.abort()
            with pytest.raises(ncclink.ClosedError, match="aborted"):
                ncclink.borrow(dist.group.WORLD)
            assert comm.closed
        dist.destroy_process_group()
    if torch.__version__ >= "2.15":
        dist.init_process_group("nccl", enable_reconfigure=True)
        with pytest.raises(ncclink.UnsupportedError, match="can be reconfigured"):
            ncclink.borrow(dist.group.WORLD)


def test_borrowing_from_a_torch_on_another_copy_is_refused_with_both_paths():
    require_torch_with_cuda()
    program = """
        import ncclink, torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        ncclink.borrow(dist.group.WORLD)
    """
    error = python(
        program, env=on_unkind_library() | {"NCCLINK_LIBRARY": "host"}, check=False
    ).stderr
    assert (
        "LibraryError" in error and str(HOST_LIBRARY) in error and doubles.unkind_library() in error
    )


@on_unkind()
def test_a_borrowed_communicator_has_its_groups_timeout(nccl):
    with torch_world(0, timeout=datetime.timedelta(seconds=1)) as dist:
        comm, nccl.peer_dead = ncclink.borrow(dist.group.WORLD), True
        with pytest.raises(TimeoutError, match="after 1 s"):
            comm.barrier()
        nccl.cuda.complete_all()
