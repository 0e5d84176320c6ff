"""torch.distributed on our communicator."""

import datetime
import gc
import itertools
import os
import weakref

import pytest

import ncclink
from tests.support.processes import (
    GPU_TORCH,
    HOST,
    SIMULATED_TORCH,
    TORCH_CPU,
    on_ranks,
    on_unkind,
)

# torch is renaming some collectives, and warns about the names that every version has.
QUIET = {"PYTHONWARNINGS": "ignore::FutureWarning"}


def check_collectives(group, arrays, async_op):
    import torch.distributed as dist

    rank, size = group.rank(), group.size()
    ranks, last = range(size), size - 1

    waits = itertools.cycle([lambda work: work.wait(), lambda work: work.get_future().wait()])

    def run(function, *arguments, **keywords):
        work = function(*arguments, group=group, async_op=async_op, **keywords)
        if async_op:
            assert next(waits)(work) is not None

    def put(*values):
        return arrays.put(values, "f")

    def get(tensors):
        return (
            [get(t) for t in tensors] if isinstance(tensors, list) else arrays.get(tensors).tolist()
        )

    total = size * (size + 1) // 2
    product = {2: 2, 3: 6}[size]
    for op, expected in {
        "SUM": total,
        "MAX": size,
        "MIN": 1,
        "PRODUCT": product,
        "AVG": total / size,
    }.items():
        run(dist.all_reduce, x := put(rank + 1), getattr(dist.ReduceOp, op))
        assert get(x) == pytest.approx([expected])
    run(dist.broadcast, x := put(rank), group_src=last)
    assert get(x) == [last]
    run(dist.reduce, x := put(rank + 1), group_dst=last)
    assert get(x) == [total if rank == last else rank + 1]
    run(dist.all_reduce_coalesced, both := [put(1), put(2, 3)]) if not async_op else (both := None)
    assert both is None or get(both) == [[size], [2 * size, 3 * size]]

    run(dist.all_gather_into_tensor, out := put(*[0] * size), put(rank))
    assert get(out) == list(ranks)
    run(dist.reduce_scatter_tensor, out := put(0), put(*ranks))
    assert get(out) == [rank * size]
    run(dist.all_to_all_single, out := put(*[0] * size), put(*(10 * rank + r for r in ranks)))
    assert get(out) == [10 * r + rank for r in ranks]
    # Rank r gets r elements from each rank, so rank 0 gets none.
    x = put(*(10 * rank + r for r in ranks for _ in range(r)))
    run(dist.all_to_all_single, out := put(*[0] * rank * size), x, [rank] * size, list(ranks))
    assert get(out) == [10 * r + rank for r in ranks for _ in range(rank)]

    for lengths in ([2] * size, [r + 1 for r in ranks]):  # even, and uneven
        run(dist.all_gather, outs := [put(*[0] * n) for n in lengths], put(*[rank] * lengths[rank]))
        assert get(outs) == [[r] * lengths[r] for r in ranks]
        parts = [put(*[r + 1] * lengths[r]) for r in ranks]
        run(dist.reduce_scatter, out := put(*[0] * lengths[rank]), parts)
        assert get(out) == [size * (rank + 1)] * lengths[rank]
        run(dist.all_to_all, outs := [put(*[0] * lengths[rank]) for _ in ranks], parts)
        assert get(outs) == [[rank + 1] * lengths[rank]] * size
    outs = [put(0) for _ in ranks] if rank == last else None
    run(dist.gather, put(rank), outs, group_dst=last)
    assert outs is None or get(outs) == [[r] for r in ranks]
    run(
        dist.scatter, out := put(0), [put(r + 5) for r in ranks] if rank == 0 else None, group_src=0
    )
    assert get(out) == [rank + 5]
    run(dist.barrier)

    if rank < 2:
        x = put(rank + 7)
        if async_op:
            (
                dist.irecv(x, group=group, group_src=0)
                if rank
                else dist.isend(x, group=group, group_dst=1)
            ).wait()
        else:
            dist.recv(x, group=group, group_src=0) if rank else dist.send(
                x, group=group, group_dst=1
            )
        assert get(x) == [7]
    x, out = put(*[rank] * 100_000), put(*[9] * 100_000)
    ring = [
        dist.P2POp(dist.isend, x, group=group, group_peer=(rank + 1) % size),
        dist.P2POp(dist.irecv, out, group=group, group_peer=(rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert set(get(out)) == {(rank - 1) % size}


def check_object_collectives(group):
    import torch.distributed as dist

    rank, size = group.rank(), group.size()
    everyone = [{"rank": r} for r in range(size)]
    dist.all_gather_object(found := [None] * size, {"rank": rank}, group=group)
    assert found == everyone
    dist.gather_object(
        {"rank": rank}, found := [None] * size if rank == 0 else None, group=group, group_dst=0
    )
    assert found == (everyone if rank == 0 else None)
    dist.broadcast_object_list(found := [f"from {rank}"], group=group, group_src=1)
    assert found == ["from 1"]
    dist.scatter_object_list(found := [None], everyone, group=group, group_src=0)
    assert found == [{"rank": rank}]
    if rank == 0:
        dist.send_object_list(["note"], group=group, group_dst=1)
    elif rank == 1:
        dist.recv_object_list(found := [None], group=group, group_src=0)
        assert found == ["note"]


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(2, (TORCH_CPU, GPU_TORCH), env=QUIET)
def test_every_collective_on_a_lent_communicator_with_no_default_group(comm, arrays, blocking):
    import torch.distributed as dist

    with comm.split(0, config=ncclink.Config(blocking=blocking)) as ours:
        group = ncclink.torch.as_process_group(ours)
        assert isinstance(group, dist.ProcessGroup) and not dist.is_initialized()
        for async_op in (False, True):
            check_collectives(group, arrays, async_op)
        check_object_collectives(group)


@on_ranks(3, (TORCH_CPU, GPU_TORCH), env=QUIET)
def test_the_registered_backend_runs_the_world_and_its_subgroups(rank, arrays):
    import torch
    import torch.distributed as dist

    if torch.__version__ < "2.14":  # newer ones find the backend through its entry point
        import ncclink.torch  # noqa: F401
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("ncclink")
    assert dist.get_backend() == "ncclink"
    check_collectives(dist.group.WORLD, arrays, False)
    check_object_collectives(dist.group.WORLD)
    dist.set_debug_level(dist.DebugLevel.DETAIL)  # torch may then wrap the backend
    wrapped = dist.new_group()
    dist.set_debug_level(dist.DebugLevel.OFF)
    dist.all_reduce(x := arrays.put([1.0]), group=wrapped)
    assert arrays.get(x)[0] == 3 and wrapped._get_sequence_number_for_group() > 0
    pair = dist.new_group([0, 2])
    if rank != 1:
        check_collectives(pair, arrays, True)
        dist.broadcast(x := arrays.put([rank]), src=2, group=pair)
        assert arrays.get(x)[0] == 2
    dist.destroy_process_group()


@on_ranks(2, [HOST], env=QUIET)
def test_strided_conjugate_and_trainable_tensors_get_the_logical_result(comm):
    import torch
    import torch.distributed as dist

    group = ncclink.torch.as_process_group(comm)
    matrix = torch.full((2, 2), comm.rank + 1.0)
    dist.all_reduce(matrix[:, 0], group=group)
    assert matrix.tolist() == [[3, comm.rank + 1]] * 2
    dist.all_gather(list(matrix.t()), torch.arange(4.0)[comm.rank :: 2], group=group)
    assert matrix.tolist() == [[0, 1], [2, 3]]
    dist.all_reduce(weight := torch.nn.Parameter(torch.ones(1)), group=group)
    group.allreduce([conjugate := torch.tensor([1j]).conj()]).wait()
    dist.all_reduce(negated := torch.tensor([1j]).conj().imag, group=group)
    dist.all_gather_into_tensor(both := torch.ones(2).mul(1j).conj().imag, negated, group)
    assert both.tolist() == [-2, -2]
    dist.init_process_group("gloo")  # whose calls must stay as they are
    dist.all_gather(parts := [torch.zeros(1), torch.zeros(1)], negated)
    assert parts[1 - comm.rank].item() == -2
    assert (weight.item(), conjugate.item()) == (2, -2j)
    work = dist.all_reduce(matrix, group=group, async_op=True)
    assert work.is_completed() and work.result()[0] is matrix is work.get_future().wait()[0]
    outputs = [[torch.zeros(1), torch.zeros(2)] for _ in range(2)]
    dist.all_gather_coalesced(
        outputs, [torch.ones(1) * comm.rank, torch.ones(2) + comm.rank], group=group
    )
    assert [[t.tolist() for t in row] for row in outputs] == [[[0], [1, 1]], [[1], [2, 2]]]


@on_ranks(2, [HOST], env=QUIET)
def test_what_it_cannot_do_raises_by_name_and_leaves_the_group_usable(comm):
    import torch
    import torch.distributed as dist

    group, x, peer = ncclink.torch.as_process_group(comm), torch.ones(2), 1 - comm.rank
    unsupported = ncclink.UnsupportedError

    def inside_a_group():
        with ncclink.group():
            dist.all_reduce(x, group=group)

    one_buffer = [dist.P2POp(dist.isend, x, peer, group), dist.P2POp(dist.irecv, x, peer, group)]
    y = torch.ones(3)
    for call, error, message in [
        (lambda: dist.all_reduce(x.int(), dist.ReduceOp.BOR, group), unsupported, "ReduceOp.BOR"),
        (lambda: dist.recv(x, group=group), unsupported, "any source"),
        (lambda: dist.batch_isend_irecv(one_buffer), ValueError, "overlap"),
        (lambda: dist.all_to_all([y[:2], y[1:]], [x, x], group), ValueError, "overlap"),
        (lambda: dist.all_to_all([x, y[:2]], [y[:2], x], group), ValueError, "overlap"),
        (lambda: dist.all_gather([y[:2], y[:2]], x, group), ValueError, "overlap"),
        (lambda: dist.all_to_all([y[::2], y[::2]], [x, x], group), ValueError, "overlap"),
        (lambda: group.monitored_barrier(), unsupported, "monitored_barrier"),
        (lambda: group.split_group([0]), unsupported, "split_group"),
        (lambda: dist.ProcessGroup.split_group(group, [0]), unsupported, "split_group"),
        (lambda: ncclink.Communicator.from_process_group(group), unsupported, r"split\(0\)"),
        (inside_a_group, unsupported, r"inside `with ncclink.group\(\)`"),
        (lambda: dist.all_to_all_single(x, x, [1, 1], [1, 1], group), ValueError, "overlap"),
        (lambda: dist.all_reduce(x.to_sparse(), group=group), ValueError, "dense"),
        (lambda: dist.all_gather([x], x, group), ValueError, "one for each of the 2 ranks"),
        (lambda: dist.all_gather([x, x], x[:1], group), ValueError, "make them match"),
        (lambda: dist.all_to_all_single(x.clone(), x, [1, 2], [1, 1], group), ValueError, "add up"),
    ]:
        with pytest.raises(error, match=message):
            call()
    dist.all_reduce(x, group=group)
    assert x.tolist() == [2, 2]


@on_ranks(2, [SIMULATED_TORCH], env=QUIET)
def test_on_nccl_the_backend_takes_only_gpus_and_a_new_torch_mixes_it_with_gloo(rank, arrays):
    import torch
    import torch.distributed as dist

    import ncclink.torch

    torch.cuda.set_device(rank)
    dist.init_process_group("ncclink")
    # torch sends pickled objects from the CPU if it can, and NCCL cannot.
    assert dist.group.WORLD._device_types == [torch.device("cuda")]
    if torch.__version__ < "2.16":
        with pytest.raises(ncclink.UnsupportedError, match="share a group"):
            dist.new_group(backend="cuda:ncclink,cpu:gloo")
    else:
        mixed = dist.new_group(backend="cpu:gloo,cuda:ncclink")
        for x in (torch.ones(1), arrays.put([1.0])):
            dist.all_reduce(x, group=mixed)
            assert x.tolist() == [2]
        assert ncclink.borrow(mixed).size == 2
        dist.all_reduce(x, config={"max_ctas": 1})
        assert x.tolist() == [4]
    dist.destroy_process_group()


@on_ranks(4, [HOST])
def test_two_torch_worlds_join_in_one_group_and_each_keeps_its_own(comm, tmp_path):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh

    world, rank = divmod(comm.rank, 2)
    dist.init_process_group("gloo", f"file://{tmp_path}/{world}", rank=rank, world_size=2)
    default = dist.group.WORLD
    group = ncclink.torch.as_process_group(comm)
    assert (dist.get_rank(group), dist.get_world_size(group)) == (comm.rank, 4)
    for source in (0, 3):
        dist.broadcast(x := torch.tensor([comm.rank]), source, group)
        assert x.item() == source
    if world == 1:
        with pytest.raises(ncclink.UnsupportedError, match="pass ranks="):
            DeviceMesh.from_group(group, "cpu")
        with pytest.raises(ncclink.UnsupportedError, match="pass ranks="):
            DeviceMesh.from_group([group], "cpu", [0, 1, 2, 3], mesh_dim_names=("all",))
    if rank == 0:  # on one rank of each world only, which must not change how groups are named
        ncclink.torch.as_process_group(comm)
    own = dist.new_group(
        [0, 1], use_local_synchronization=True, timeout=datetime.timedelta(seconds=30)
    )
    dist.destroy_process_group(group)
    for each in (None, own):
        dist.all_reduce(x := torch.tensor([comm.rank]), group=each)
        assert x.item() == (1, 5)[world]
    assert (dist.group.WORLD, dist.get_rank(), dist.get_world_size()) == (default, rank, 2)
    dist.destroy_process_group()


@on_ranks(2, [HOST])
def test_ranks_ties_a_communicator_to_the_default_groups_numbers(comm):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    with comm.split(0, -comm.rank) as reversed_comm:
        with pytest.raises(ValueError, match=r"ranks=\[0, 1\] must list"):
            ncclink.torch.as_process_group(reversed_comm, ranks=[0, 1])
        group = ncclink.torch.as_process_group(reversed_comm, ranks=[1, 0])
        dist.broadcast(x := torch.tensor([comm.rank]), src=1, group=group)
        assert (x.item(), dist.get_rank(group)) == (1, 1 - comm.rank)
    dist.destroy_process_group()


@on_unkind()
def test_streams_are_ordered_as_by_torchs_nccl_backend(nccl):
    import torch
    import torch.distributed as dist

    def stalled(stream):
        return nccl.cuda.is_stalled(stream.cuda_stream)

    dist.init_process_group("nccl")
    with nccl.create(1) as comm:
        for group in (dist.group.WORLD, ncclink.torch.as_process_group(comm)):
            x, (current, waiter, chained) = (
                torch.empty(4, device="cuda"),
                (torch.cuda.Stream() for _ in range(3)),
            )
            with torch.cuda.stream(current):
                dist.all_reduce(x, group=group)
                assert nccl.calls("AllReduce")[-1].stream == current.cuda_stream
                nccl.cuda.stall(current.cuda_stream)
                work = dist.all_reduce(x, group=group, async_op=True)
            own = nccl.calls("AllReduce")[-1].stream
            assert (
                own != current.cuda_stream and nccl.cuda.is_stalled(own) and not work.is_completed()
            )
            assert not stalled(waiter) and not stalled(chained)
            with torch.cuda.stream(waiter):
                work.wait()
            with torch.cuda.stream(chained):
                assert work.get_future().wait()[0].data_ptr() == x.data_ptr()
            assert stalled(waiter) and stalled(chained)
            nccl.cuda.complete_all()
            assert work.is_completed()
    dist.destroy_process_group()


@on_unkind()
def test_tensors_are_kept_when_the_work_and_its_group_are_dropped_without_a_wait(nccl):
    import torch
    import torch.distributed as dist

    with nccl.create() as comm:
        group, x = ncclink.torch.as_process_group(comm), torch.empty(4, device="cuda")
        watcher, nccl.peer_dead = weakref.ref(x.untyped_storage()), True
        dist.all_reduce(x, group=group, async_op=True)
        dist.destroy_process_group(group)
        del x, group
        gc.collect()
        assert watcher() is not None
        nccl.cuda.complete_all()
        comm.synchronize()
        assert watcher() is None


@pytest.mark.parametrize("fault", ["silence", "error", "abort"])
@on_unkind()
def test_a_wait_with_a_timeout_reports_a_fault_and_the_group_can_then_be_destroyed(nccl, fault):
    import torch
    import torch.distributed as dist

    import ncclink.torch

    dist.init_process_group("ncclink")
    x, nccl.peer_dead = torch.empty(4, device="cuda"), True
    work = dist.all_reduce(x, async_op=True)
    if fault == "error":
        nccl.async_error = 6
    elif fault == "abort":
        dist.group.WORLD.abort()
        nccl.cuda.complete_all()  # an abort lets the stream drain
    errors = {"silence": TimeoutError, "error": ncclink.NcclError, "abort": ncclink.ClosedError}
    with pytest.raises(errors[fault]):
        work.wait(datetime.timedelta(seconds=0.1))
    if torch.__version__ < "2.16":  # a newer torch answers this by itself
        assert work.is_success() == (fault == "silence")
    with pytest.raises(ncclink.Error):
        dist.all_reduce(x)
    dist.destroy_process_group()
    assert [name for name, _ in nccl.endings()] == ["Abort"]


@on_unkind()
def test_a_future_waits_for_its_own_work_even_with_no_result_and_for_no_later_work(nccl):
    import torch
    import torch.distributed as dist

    with nccl.create() as comm:
        group, x = ncclink.torch.as_process_group(comm), torch.empty(4, device="cuda")
        finished = dist.all_reduce(x, group=group, async_op=True)
        nccl.peer_dead = True
        dist.all_reduce(x, group=group, async_op=True)
        finished.get_future().wait()
        assert not nccl.cuda.is_stalled(0)
        for start in (
            lambda: dist.isend(x, group=group, group_dst=1),
            lambda: dist.gather(x, group=group, group_dst=1, async_op=True),
            lambda: dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 1, group)])[0],
        ):
            nccl.cuda.complete_all()
            start().get_future().wait()
            assert nccl.cuda.is_stalled(0)
        nccl.cuda.complete_all()


@on_ranks(2, [HOST])
def test_the_short_forms_of_a_groups_methods_mean_what_they_do_on_gloo(comm):
    import torch
    import torch.distributed as dist

    def results(group):
        x, y, z = (torch.full((2,), comm.rank + 1.0) for _ in range(3))
        gathered = [torch.zeros(2), torch.zeros(2)]
        group.allgather(gathered, x).wait()
        group.allreduce(x, dist.ReduceOp.MAX).wait()
        group.allreduce([y], op=dist.ReduceOp.MIN).wait()
        group.broadcast(z, 1).wait()
        return [tensor.tolist() for tensor in (*gathered, x, y, z)]

    dist.init_process_group("gloo")
    assert results(ncclink.torch.as_process_group(comm)) == results(dist.group.WORLD)
    with ncclink.Communicator.from_process_group(ours := dist.new_group(backend="ncclink")) as new:
        assert new.unsafe_get_ptr() != ncclink.borrow(ours).unsafe_get_ptr()
    dist.destroy_process_group()


@on_unkind()
def test_the_backends_device_is_the_given_the_current_or_the_local_ranks(nccl):
    import torch
    import torch.distributed as dist

    import ncclink.torch

    def device_of_a_new_world(**options):
        dist.init_process_group("ncclink", **options)
        devices = {ncclink.borrow(group).device for group in (dist.group.WORLD, dist.new_group())}
        dist.destroy_process_group()
        return devices

    os.environ["LOCAL_RANK"] = "1"
    assert device_of_a_new_world() == {1}
    torch.cuda.set_device(0)
    assert device_of_a_new_world() == {0}
    assert device_of_a_new_world(device_id=torch.device("cuda", 1)) == {1}
