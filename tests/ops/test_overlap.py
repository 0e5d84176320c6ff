"""`async_op=True`. The stand-in's streams stall behind a dead peer, and pass that on by events."""

import copy
import gc
import pickle
import re

import pytest

import ncclink
from tests.ops.cases import NO_CACHES
from tests.support.processes import HOST, on_ranks, on_unkind


@pytest.mark.parametrize("compiled", [False, True])
@on_unkind(env=NO_CACHES)
def test_it_runs_beside_the_current_stream_until_the_wait_in_both_directions(nccl, compiled):
    import torch

    from ncclink import ops

    @torch.library.custom_op("test::compute", mutates_args=())
    def compute(x: torch.Tensor) -> torch.Tensor:
        seen.append((len(nccl.calls("AllReduce")), nccl.cuda.is_stalled(own.cuda_stream)))
        return x.clone()

    def block(x, w):
        pending = ops.all_reduce(x, comm, async_op=True)
        w = compute(w)
        return ops.wait(pending), w

    compute.register_fake(torch.empty_like)
    compute.register_autograd(lambda ctx, grad: compute(grad))
    run = torch.compile(block, backend="aot_eager", fullgraph=True) if compiled else block
    comm, own, seen, nccl.peer_dead = nccl.create(), torch.cuda.Stream(), [], True
    with torch.cuda.stream(own):
        x, w = (torch.empty(4, device="cuda", requires_grad=True) for _ in range(2))
        results = run(x, w)
        assert seen == [(1, False)] and nccl.cuda.is_stalled(own.cuda_stream)
        nccl.cuda.complete_all()
        torch.autograd.grad(results, (x, w), [torch.empty_like(x) for _ in results])
        assert seen == [(1, False), (2, False)] and nccl.cuda.is_stalled(own.cuda_stream)
    (side,) = {call.stream for call in nccl.calls("AllReduce")}
    assert side not in (0, own.cuda_stream)
    comm.abort()


@on_unkind()
def test_it_starts_after_earlier_work_and_no_memory_is_reused_early(nccl):
    import torch

    from ncclink import ops

    def fresh_addresses():
        return {each.data_ptr() for each in [torch.empty(4, device="cuda") for _ in range(50)]}

    comm, own, x = nccl.create(), torch.cuda.Stream(), torch.empty(4, device="cuda")
    with torch.cuda.stream(own):
        nccl.cuda.stall(own.cuda_stream)
        pending = ops.all_reduce(x, comm, async_op=True)
        (call,) = nccl.calls("AllReduce")
        assert nccl.cuda.is_stalled(call.stream)
        assert call.send != x.data_ptr()  # so the caller may overwrite it at once
        assert call.send not in fresh_addresses()
        nccl.cuda.complete_all()
        address = ops.wait(pending).data_ptr()
        nccl.cuda.stall(own.cuda_stream)  # as a kernel that reads the result would
        del pending
    with torch.cuda.stream(torch.cuda.ExternalStream(call.stream)):
        assert address not in fresh_addresses()
    with torch.cuda.stream(own):  # whose later work is in order anyway
        assert {address, call.send} <= fresh_addresses()
    nccl.cuda.complete_all()
    comm.close()


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_a_pending_result_waits_when_it_is_used_and_may_leave_a_graph(comm):
    import torch
    from torch.utils.checkpoint import checkpoint

    from ncclink import ops
    from ncclink.ops._dispatch._async_kernels import _running

    def begin(x):
        return ops.all_reduce(x, comm, async_op=True)

    x = torch.ones(2, requires_grad=True)
    uses = [
        ops.wait,
        torch.abs,
        lambda p: p * 1,
        lambda p: torch.zeros(2) + p,
        lambda p: torch.cat([p]),
        lambda p: p[:].clone(),
        lambda p: ops.all_reduce(p, comm, "avg"),
        lambda p: ops.wait(ops.all_reduce(p, comm, "avg", async_op=True)),
    ]
    compiled = torch.compile(begin, backend="aot_eager", fullgraph=True)
    finish = torch.compile(ops.wait, backend="aot_eager", fullgraph=True)
    whole = torch.compile(lambda x: torch.abs(begin(x)) * 1, backend="aot_eager")
    ways = [(begin, use) for use in uses] + [(compiled, ops.wait), (begin, finish), (whole, abs)]
    for first, second in ways:
        y = second(first(x))
        assert y.tolist() == torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 2]
    for mode in (torch.no_grad, torch.inference_mode):
        pending = begin(x)
        with mode():
            assert pending.tolist() == [2, 2]
        assert ops.wait(pending) is ops.wait(pending) and pending.requires_grad
    with pytest.raises(ncclink.UnsupportedError, match="autograd cannot see a pending result"):
        checkpoint(lambda p, x: p * x, begin(x), x, use_reentrant=True)
    with pytest.raises(TypeError, match="wait: pass what an op returned"):
        ops.wait(None)
    begin(x), gc.collect()
    assert not _running


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_an_edit_of_a_pending_result_is_kept(comm):
    import torch

    from ncclink import ops

    def edited(x, dim):
        pending = ops.all_gather(x, comm, dim, sizes=[1, 2], async_op=True)
        pending.mul_(2.5)
        same = pending
        same *= 2
        return ops.wait(pending)

    weights = torch.arange(6.0).view(2, 3)
    for run in (edited, torch.compile(edited, backend="aot_eager", fullgraph=True)):
        for dim in (1, -1):
            x = torch.full((2, comm.rank + 1), comm.rank + 1.0, requires_grad=True)
            y = run(x, dim)
            assert y.tolist() == [[5, 10, 10]] * 2 and y.is_contiguous()
            y.backward(weights)
            assert torch.equal(x.grad, 10 * weights.split([1, 2], 1)[comm.rank])


@on_ranks(1, (HOST,))
def test_a_copy_of_a_model_shares_its_communicator_but_no_pickle_does(comm):
    import torch

    model = torch.nn.Linear(1, 1)
    model.comm, model.borrowed = comm, ncclink.borrow(comm)
    averaged = torch.optim.swa_utils.AveragedModel(model).module
    assert (
        averaged.comm is copy.deepcopy(model).comm is comm and averaged.borrowed is model.borrowed
    )
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)


@on_ranks(1, (HOST,), env=NO_CACHES)
def test_inductor_leaves_the_products_between_the_start_and_the_wait(comm):
    import torch
    from torch._inductor.utils import run_and_get_code

    from ncclink import ops

    def block(x, v, a, w):
        pending = ops.all_reduce(x @ v, comm, async_op=True)
        hidden = (a @ w).relu() @ w
        return (ops.wait(pending) * hidden).sum()

    inputs = [torch.ones(64, 64, requires_grad=True) for _ in range(4)]
    _, codes = run_and_get_code(lambda: torch.compile(block)(*inputs).backward())
    for code, products in zip(codes, (2, 3), strict=True):
        calls = re.findall(r"(?:= torch.ops.ncclink._ordered_|extern_kernels.)(\w+)", code)
        assert calls[calls.index("start") + 1 : calls.index("wait")].count("mm") >= products, calls
