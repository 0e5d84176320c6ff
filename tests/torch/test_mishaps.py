"""The backend beside wrappers, exceptions, aborts, stalls and an early exit."""

import datetime
import threading

import pytest

import ncclink
from tests.gpu.libraries import COUNT, Torch, distinct, filled, rounds
from tests.support.optional import require_torch_with_cuda
from tests.support.processes import GPU_TORCH, HOST, on_ranks, on_unkind, on_unkind_library, python
from tests.support.timing import await_true
from tests.torch.test_as_nccl import start
from tests.torch.test_backend import QUIET


def wrap(owner, name):
    """As a profiler or a mock does: the wrapper does not even keep the function's name."""
    function = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: function(*arguments, **keywords))


@on_ranks(2, [HOST], env=QUIET)
def test_each_function_whose_frame_is_read_may_be_wrapped(comm):
    import torch
    import torch.distributed as dist
    from torch.distributed import distributed_c10d as c10d
    from torch.distributed.algorithms.join import Join
    from torch.distributed.device_mesh import DeviceMesh

    for name in ("all_reduce", "batch_isend_irecv", "get_rank", "_coalescing_manager"):
        wrap(dist, name), wrap(c10d, name)
    wrap(c10d, "_new_process_group_helper"), wrap(Join, "notify_join_context")
    wrap(DeviceMesh, "from_group")
    if hasattr(c10d, "_maybe_attach_flight_recorder"):
        wrap(c10d, "_maybe_attach_flight_recorder")

    start()
    assert dist.group.WORLD.name() == "ncclink"
    dist.all_reduce(x := torch.ones(100_000))
    out, peer = torch.zeros_like(x), 1 - comm.rank
    # Both ranks receive first, so transfers that started one by one would wait for ever.
    batch = [dist.P2POp(dist.irecv, out, peer), dist.P2POp(dist.isend, x, peer)]
    assert all(work.wait() for work in dist.batch_isend_irecv(batch))
    assert set(out.tolist()) == {2}

    with pytest.raises(KeyError), dist._coalescing_manager():
        raise KeyError
    dist.all_reduce(x)
    assert x[0] == 4

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + comm.rank):
            model.zero_grad()
            model(torch.full((1,), comm.rank + 1.0)).backward()
    assert model.module.weight.grad.item() == (1.5, 2)[comm.rank]

    with comm.split(0, -comm.rank) as reversed_comm:
        lent = ncclink.torch.as_process_group(reversed_comm)
        assert dist.get_rank(lent) == peer
        with pytest.raises(ncclink.UnsupportedError, match="pass ranks="):
            DeviceMesh.from_group(lent, "cpu")
    dist.destroy_process_group()


@on_ranks(2, [HOST], env=QUIET)
def test_calls_run_again_after_an_exception_in_a_coalescing_block(comm):
    import torch

    dist = start()
    for group in (dist.group.WORLD, ncclink.torch.as_process_group(comm)):
        for device in (None, torch.device("cpu")):
            dropped, x, y = (torch.full((1,), comm.rank + 1.0) for _ in range(3))
            # `caught` keeps the block's frames alive, as a debugger or a notebook would.
            with pytest.raises(KeyError) as caught, dist._coalescing_manager(group, device):
                dist.all_reduce(dropped, group=group)
                raise KeyError
            dist.broadcast(y, 1, group)
            assert y.item() == 2 and caught.traceback
            dist.all_reduce(x, group=group)
            assert x.item() == 3
            with dist._coalescing_manager(group, device):
                dist.all_reduce(x, group=group), dist.all_reduce(y, group=group)
                assert x.item() == 3
            assert (x.item(), y.item(), dropped.item()) == (6, 4, comm.rank + 1)
    dist.destroy_process_group()


@on_ranks(2, [HOST], env=QUIET)
def test_a_coalescing_block_takes_functional_calls_autocast_and_the_compiler(comm):
    import torch
    from torch.distributed import _functional_collectives as functional

    dist, x, half = start(), torch.ones(1), torch.ones(1, dtype=torch.float16)
    with dist._coalescing_manager(device=torch.device("cpu")), torch.autocast("cpu"):
        y = functional.all_reduce(x, "sum", dist.group.WORLD)
        work = dist.reduce_scatter(half, [half.clone()] * 2, async_op=True)
    assert work.wait() and (y + 0).item() == half.item() == 2

    @torch.compile(backend="eager")
    def doubled_and_summed(x):
        x = x * 2
        with dist._coalescing_manager():
            dist.all_reduce(x)
        return x

    assert doubled_and_summed(x).item() == 4
    dist.destroy_process_group()


@on_ranks(2, [GPU_TORCH])
def test_staged_copies_outlive_a_wait_on_another_stream(comm, arrays):
    import torch
    import torch.distributed as dist

    group, library = ncclink.torch.as_process_group(comm), Torch()
    starter, waiter = library.new_stream(), library.new_stream()
    x, outs = filled(arrays, comm.rank + 1), [filled(arrays, 0) for _ in range(2)]
    for _ in rounds(library, starter):
        with library.using(starter):
            work = dist.all_gather(outs, x, group, async_op=True)
        with library.using(waiter):
            work.wait()
        with library.using(starter):
            others = [torch.full((2 * COUNT,), -7.0, device="cuda") for _ in range(3)]
        library.synchronize()
        assert [distinct(arrays, each) for each in (*outs, *others)] == [{1}, {2}, *[{-7}] * 3]


@on_unkind()
def test_abort_process_group_ends_a_healthy_and_a_stalled_world(nccl):
    import torch

    for count, is_stalled in enumerate((False, True), 1):
        dist = start()
        other, nccl.peer_dead = dist.new_group(), is_stalled
        dist.all_reduce(torch.empty(1, device="cuda"), group=other)
        dist.distributed_c10d._abort_process_group()
        assert not dist.is_initialized()
        nccl.await_call("Abort", 2 * count)


@on_unkind(env={"TORCH_NCCL_BLOCKING_WAIT": "1"})
def test_with_blocking_waits_a_stall_raises_and_aborts_the_stuck_kernel(nccl):
    import torch

    dist, x = start(), torch.empty(1, device="cuda")
    calls = (
        lambda group: dist.all_reduce(x, group=group),
        lambda group: dist.all_reduce(x, group=group, async_op=True).wait(),
        dist.barrier,
    )
    for count, call in enumerate(calls, 1):
        group = dist.new_group()
        group.set_timeout(datetime.timedelta(seconds=0.1))
        nccl.peer_dead = True
        with pytest.raises(ncclink.StallError, match=r"^(all_reduce|barrier): timed out"):
            call(group)
        assert len(nccl.calls("Abort")) == count
        nccl.peer_dead = False
        nccl.cuda.complete_all()
    dist.destroy_process_group()


@on_unkind()
def test_unfinished_calls_share_one_thread_and_each_reports_its_own_end(nccl):
    import torch

    dist, x = start(), torch.empty(1, device="cuda")
    first = dist.all_reduce(x, async_op=True).get_future_result()
    before, nccl.peer_dead = threading.active_count(), True
    futures = [dist.all_reduce(x, async_op=True).get_future_result() for _ in range(20)]
    assert first.wait() == 0 and not any(future.done() for future in futures)
    await_true(lambda: threading.active_count() <= before)  # the first's reporter is about to end
    nccl.cuda.complete_all()
    assert [future.wait() for future in futures] == [0] * 20

    nccl.peer_dead = True
    first, second = (dist.all_reduce(x, async_op=True).get_future_result() for _ in range(2))
    chained = first.then(lambda _: (threading.current_thread(), second.wait()))
    nccl.cuda.complete_all()
    dist.all_reduce(x, async_op=True).get_future_result()
    thread, outcome = chained.wait()  # a callback may block, and never runs inside a later call
    assert outcome == 0 and thread is not threading.current_thread()
    nccl.cuda.complete_all()
    dist.destroy_process_group()


def test_a_program_may_exit_while_the_end_of_a_call_is_being_reported():
    require_torch_with_cuda()
    program = """
        import atexit
        atexit.register(lambda: nccl.cuda.complete_all() or late.wait())  # the last to run
        import threading, time, torch, torch.distributed as dist, ncclink.torch
        from tests.doubles.control import Unkind

        def slow_callback(_):  # which C++ calls, so Python must not end its thread
            has_begun.set()
            for _ in range(300):
                time.sleep(0.001)
            print("reported")

        dist.init_process_group("ncclink", store=dist.HashStore(), rank=0, world_size=1)
        nccl, has_begun, x = Unkind(), threading.Event(), torch.empty(1, device="cuda")
        nccl.peer_dead = True
        dist.all_reduce(x, async_op=True).get_future_result().add_done_callback(slow_callback)
        nccl.cuda.complete_all()
        late = dist.all_reduce(x, group=dist.new_group(), async_op=True).get_future_result()
        has_begun.wait()
    """
    assert python(program, env=on_unkind_library()).stdout == "reported\n"


@on_ranks(2, [HOST], env={"PYTHONWARNINGS": "ignore"})
def test_a_checkpoint_on_a_lent_group_is_whole_or_refused(comm, tmp_path):
    import torch
    import torch.distributed as dist

    group, state = ncclink.torch.as_process_group(comm), {f"of {comm.rank}": torch.ones(1)}
    import torch.distributed.checkpoint as dcp

    with pytest.raises(ncclink.UnsupportedError, match="call init_process_group first"):
        dcp.save(state, checkpoint_id=tmp_path / "refused", process_group=group)
    assert not (tmp_path / "refused").exists()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dcp.save(state, checkpoint_id=tmp_path / "whole", process_group=group)
    saved = dcp.FileSystemReader(tmp_path / "whole").read_metadata().state_dict_metadata
    assert sorted(saved) == ["of 0", "of 1"]
    dist.destroy_process_group()
