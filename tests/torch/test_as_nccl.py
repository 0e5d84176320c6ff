"""What scripts written for torch's NCCL backend expect of ours."""

import datetime
import itertools
import pickle
import subprocess
import sys

import pytest

import ncclink
from tests.doubles import ROOT
from tests.support.processes import HOST, TIMEOUT, on_ranks, on_unkind
from tests.support.timing import await_file, ctrl_c_at
from tests.torch.test_backend import QUIET

SHORT = datetime.timedelta(seconds=0.3)


def start(**options):
    import torch.distributed as dist

    import ncclink.torch  # noqa: F401

    dist.init_process_group("ncclink", **options)
    return dist


def needs_a_real_backend(test):
    from importlib.metadata import version

    is_older = tuple(map(int, version("torch").split(".")[:2])) < (2, 16)
    return pytest.mark.skipif(is_older, reason="before 2.16, torch cannot take our Backend")(test)


@needs_a_real_backend
def test_a_part_of_torchs_own_suite():
    names = ["all_reduce_sum", "all_gather", "barrier_timeout_full_group", "ddp_logging_data_cpu"]
    names += ["send_recv_with_tag*", "isend_torch_profiler", "batch_isend_irecv_gloo_tags"]
    command = [sys.executable, "-m", "tests.torch.suite", *(f"test_{name}" for name in names)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.stdout.endswith("\n9 pass\n"), result.stdout + result.stderr


@on_ranks(2, [HOST], env=QUIET | {"NCCLINK_CHECK": "1"})
def test_tags_are_accepted_and_compared_in_check_mode(rank):
    import torch

    dist, x = start(), torch.full((2,), float(rank))
    transfer = dist.recv if rank else dist.send
    with pytest.raises(ValueError, match=r"(?s)send.*tag=3.*recv.*tag=4"):
        transfer(x, 1 - rank, tag=3 + rank)
    transfer(x, 1 - rank, tag=3)
    assert x.tolist() == [0, 0]
    dist.destroy_process_group()


@on_ranks(2, [HOST], env=QUIET)
def test_premultiplied_sums_and_fsdps_divide_factor(rank):
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist = start()
    for factor in (rank + 1.0, torch.tensor([rank + 1.0])):
        dist.all_reduce(x := torch.ones(2), dist._make_nccl_premul_sum(factor))
        assert x.tolist() == [3, 3]
    model = fully_shard(torch.nn.Linear(2, 2, bias=False), mesh=init_device_mesh("cpu", (2,)))
    model.set_gradient_divide_factor(4)
    model(torch.tensor([1.0, 2.0]) * (rank + 1)).sum().backward()
    assert model.weight.grad.to_local().tolist() == [[0.75, 1.5]]
    dist.destroy_process_group()


@on_ranks(2, [HOST], env=QUIET)
def test_timeouts_can_be_set_and_are_runtime_errors_that_name_the_rank(rank, tmp_path):
    import torch

    dist = start()
    first, second = dist.new_group(), dist.new_group()
    assert dist.group.WORLD.name() == "ncclink"
    second.set_timeout(SHORT)
    assert second._get_backend(torch.device("cpu")).options._timeout == SHORT
    options = dist.BarrierOptions()
    options.timeout = SHORT
    calls = (lambda: first.barrier(options), lambda: dist.broadcast(torch.ones(1), 1, second))
    for number, call in enumerate(calls):
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"(?s)^(barrier|broadcast): .*rank 1 is behind"):
                call()
            (tmp_path / str(number)).touch()
        await_file(tmp_path / str(number))  # in a barrier, rank 1 would be waiting and not behind
    first.abort(), second.abort()
    if rank == 0:
        with pytest.raises(RuntimeError, match="timed out"):
            dist.new_group(timeout=SHORT)
    dist.barrier()
    dist.destroy_process_group()


@on_ranks(2, [HOST], env=QUIET)
def test_a_batch_works_under_a_device_mode_and_ctrl_c_leaves_none_open(rank):
    import torch

    dist, x, out = start(), torch.full((2,), float(rank)), torch.empty(2)

    def exchange(peer):
        batch = [dist.P2POp(dist.irecv, out, peer), dist.P2POp(dist.isend, x, peer)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    with torch.device("cpu"):
        exchange(1 - rank)
    assert out.tolist() == [1 - rank] * 2
    for point in itertools.count(0, 3):
        out.fill_(-1)
        try:
            with ctrl_c_at(point, "ncclink", "torch.distributed"):
                exchange(rank)
            break
        except KeyboardInterrupt:
            dist.all_reduce(total := torch.ones(1))
            assert total.item() == 2, point
    assert point > 30 and out.tolist() == [rank] * 2
    dist.destroy_process_group()


@on_unkind()
def test_an_asynchronous_barrier_blocks_only_in_wait_and_works_report_their_end(nccl):
    import torch

    dist = start()
    results = torch._C._distributed_c10d.WorkResult
    before = dist.group.WORLD._get_sequence_number_for_group()
    nccl.peer_dead = True
    work = dist.barrier(async_op=True)
    result = work.get_future_result()
    assert not work.is_completed() and not result.done()
    nccl.cuda.complete_all()
    assert work.wait() and results(result.wait()) == results.SUCCESS
    assert dist.group.WORLD._get_sequence_number_for_group() == before + 1
    result = dist.all_reduce(torch.empty(1, device="cuda"), async_op=True).get_future_result()
    nccl.async_error = 6
    assert results(result.wait()) == results.COMM_ERROR
    dist.destroy_process_group()


@needs_a_real_backend
@on_ranks(3, [HOST], env=QUIET)
def test_split_group_and_shrink_group(rank):
    import torch

    dist = start()
    pair = dist.split_group(split_ranks=[[2, 0]])
    if rank == 1:
        assert pair == dist.GroupMember.NON_GROUP_MEMBER
    else:
        dist.all_gather_into_tensor(out := torch.empty(2), torch.tensor([float(rank)]), pair)
        assert out.tolist() == dist.get_process_group_ranks(pair)
        dist.destroy_process_group(pair)
        dist.distributed_c10d.shrink_group([1])
        dist.all_reduce(x := torch.ones(1))
        assert x.item() == dist.get_world_size() == 2
    dist.destroy_process_group()


@needs_a_real_backend
@on_ranks(2, [HOST], env=QUIET)
def test_torchs_tools_see_our_calls_and_its_ops_take_a_boxed_group(rank):
    import torch
    from torch.distributed.tensor.debug import CommDebugMode

    dist, x = start(), torch.ones(2)
    with CommDebugMode() as mode:
        dist.all_reduce(x)
    assert mode.get_total_counts() == 1
    dist.broadcast(x, 0)
    recorded = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(backend="ncclink"))
    assert [each["profiling_name"].partition(":")[2] for each in recorded["entries"]][-1:] == [
        "broadcast"
    ]
    with ncclink.init() as comm:
        for group in (dist.group.WORLD, ncclink.torch.as_process_group(comm)):
            x, op = torch.ones(2), dist.ReduceOp(dist.ReduceOp.SUM).boxed()
            torch.ops.c10d.allreduce_([x], group.boxed(), op, None, False)
            assert x.tolist() == [2, 2]
    dist.destroy_process_group()


@on_ranks(2, [HOST], env=QUIET)
def test_ddp_compiles_and_joins_and_compiled_functions_can_broadcast(rank):
    import torch
    from torch.nn.parallel import DistributedDataParallel

    dist = start()
    model = DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(3):
        model.zero_grad()
        compiled(torch.full((2,), rank + 1.0)).sum().backward()
        assert model.module.weight.grad.tolist() == [[1.5, 1.5]]
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + rank):
            model.zero_grad()
            model(torch.full((2,), rank + 1.0)).sum().backward()
    assert rank == 0 or model.module.weight.grad.tolist() == [[2, 2]]

    @torch.compile(backend="aot_eager")
    def share(x):
        dist.broadcast(y := x + 1, 1)
        dist.barrier()
        return y * 2

    assert share(torch.tensor([float(rank)])).item() == 4
    dist.destroy_process_group()
