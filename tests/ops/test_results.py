import pytest

import ncclink
from tests.ops.cases import (
    cases,
    check_gradient,
    device_of,
    each_kind_of_group,
    inputs,
    torch_world,
)
from tests.support.processes import GPU_TORCH, HOST, OLD_HOST, STANDIN, on_ranks


def check_every_op(comm, engine):
    import torch

    from ncclink import ops

    for kind, group, size, rank in each_kind_of_group(comm, engine):
        real = inputs(size, device=device_of(engine))
        complex_ = inputs(size, torch.complex128, device_of(engine))
        forms = {
            "plain": real,
            "strided": [x.t().contiguous().t() for x in real],
            "expanded": [x[:1].expand(x.shape) for x in real],
            "offset": [torch.cat([x, x])[len(x) :] for x in real],
            "conjugate": [x.conj() for x in complex_],
            "negative": [x.conj().imag for x in complex_],
            "empty": [x[:0] for x in real],
        }
        if comm.size > 2:  # the other forms become plain before the number of ranks matters
            forms = {form: forms[form] for form in ("plain", "empty")}
        for name, case in cases(size).items():
            for form, xs in forms.items():
                if form == "empty" and "uneven" in name and "dim" not in name:
                    continue  # these have parts with no rows anyway
                label, before = f"{name}, {form}, on {kind}:", xs[rank].clone()
                result = case.run(xs[rank], group, rank)
                torch.testing.assert_close(result, case.expect(xs, rank), msg=label)
                assert torch.equal(xs[rank], before), label
                if size > 1 or "send and recv" not in name:
                    run = lambda x: case.run(x, group, rank)  # noqa: B023, E731
                    check_gradient(run, case.expect, xs, rank, label)
        assert ops.barrier(group) is None


@on_ranks(2, (HOST, GPU_TORCH), blocking=False)
def test_results_and_gradients_on_two_ranks(comm, engine):
    check_every_op(comm, engine)


@on_ranks(3, (HOST, OLD_HOST, GPU_TORCH))
def test_results_and_gradients_on_three_ranks(comm, engine):
    check_every_op(comm, engine)


@on_ranks(2, (HOST, GPU_TORCH))
def test_every_type_and_reduction_and_a_middle_dim(comm, engine):
    import torch

    from ncclink import ops

    device = device_of(engine)
    names = ["int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    for _, group, size, rank in each_kind_of_group(comm, engine):
        if size == 1:
            continue
        values = torch.tensor([[3, 4], [2, 5]], device=device)[rank]
        wanted = {"sum": [5, 9], "prod": [6, 20], "min": [2, 4], "max": [3, 5], "avg": [2.5, 4.5]}
        for dtype in (getattr(torch, name) for name in names):
            for op, result in wanted.items():
                if op == "avg" and dtype in (torch.int8, torch.uint8):  # which is refused
                    continue
                got = ops.all_reduce(values.to(dtype), group, op)
                assert torch.equal(got.cpu(), torch.tensor(result).to(dtype)), (dtype, op)
        large = torch.tensor([40_000] * 2, dtype=torch.float16, device=device)
        assert ops.reduce_scatter(large, group, op="avg").item() == 40_000
        flags = torch.tensor([True, rank == 0, False], device=device)
        assert ops.all_reduce(flags, group).view(torch.uint8).tolist() == [1, 1, 0]
        assert ops.all_reduce(flags, group, "prod").view(torch.uint8).tolist() == [1, 0, 0]
        for dtype in (torch.int16, torch.uint32, torch.float8_e4m3fn, torch.float8_e4m3fnuz):
            got = ops.all_gather(values.to(dtype)[None].expand(2, 2), group, dim=1)
            assert got.dtype == dtype and got.float().tolist() == [[3, 4, 2, 5]] * 2

        xs = [torch.arange(24.0, device=device).view(2, 4, 3) * (r + 1) for r in range(2)]
        assert torch.equal(ops.all_gather(xs[rank], group, 1), torch.cat(xs, 1))
        assert torch.equal(ops.reduce_scatter(xs[rank], group, -2), sum(xs).chunk(2, 1)[rank])


@on_ranks(2, (STANDIN,))
def test_ops_run_on_torchs_nccl_backend_and_on_a_communicator_borrowed_from_it(rank):
    import torch

    from ncclink import ops

    with torch_world("nccl", device_id=torch.device("cuda", rank)) as world:
        torch.cuda.set_device(rank)
        xs = inputs(2)
        for group in (world, ncclink.borrow(world)):
            for name, case in cases(2).items():
                if not any(
                    word in name for word in ("dim", "0-d", "and", "two")
                ):  # they need kernels
                    result = case.run(xs[rank].cuda(), group, rank)
                    if (wanted := case.expect(xs, rank)).any():  # and so do zeros
                        torch.testing.assert_close(result.cpu(), wanted, msg=name)
            got = (ops.recv if rank else ops.send)(xs[rank].cuda(), group, 1 - rank)
            assert torch.equal(got.cpu(), xs[0]) if rank else got.shape == ()
            ops.barrier(group)
        with pytest.raises(ValueError, match=r"on cpu, for which this group .* has no backend"):
            ops.all_reduce(xs[rank], world)


@on_ranks(2, (HOST,))
def test_other_ways_to_run_an_op_give_the_same_result(comm):
    import torch
    import torch._lazy.ts_backend
    from torch.distributed._functional_collectives import all_reduce as functional_all_reduce

    from ncclink import ops

    torch._lazy.ts_backend.init()
    xs = inputs(2, torch.float32)
    x = xs[comm.rank]
    for name, case in cases(2).items():
        wanted = case.expect(xs, comm.rank)
        lazy = case.run(x.to("lazy") + 0, comm, comm.rank)
        assert lazy.device.type == "lazy"
        torch.testing.assert_close(lazy.cpu(), wanted, msg=name)
        with torch.inference_mode():
            torch.testing.assert_close(case.run(x + 0, comm, comm.rank), wanted, msg=name)
        assert case.run(x.to("meta"), comm, comm.rank).shape == wanted.shape

    with torch_world() as world:
        pending = functional_all_reduce(x, "sum", world)
        torch.testing.assert_close(ops.all_reduce(pending, comm), 2 * sum(xs))
