"""Every way in which torch differentiates, through every op, beside one process."""

import pytest

import ncclink
from tests.ops.cases import NO_CACHES, cases, device_of, inputs, loss
from tests.support.processes import GPU_TORCH, HOST, on_ranks


def objectives(case, comm, xs):
    """This rank's loss, and the sum of all. Rank 0's is linear, so its gradient is a constant."""

    def rank_loss(y, rank):
        return loss(y, rank) + y.sin().sum() if rank else y.sum()

    def own(x):
        return rank_loss(case.run(x.sin(), comm, comm.rank), comm.rank)

    def whole(every):
        return sum(rank_loss(case.expect(list(every.sin()), r), r) for r in range(len(xs)))

    return own, whole


@on_ranks(2, (HOST, GPU_TORCH))
def test_second_derivatives_agree_however_they_are_taken(comm, engine):
    import torch
    from torch.autograd import forward_ad
    from torch.func import grad, jvp

    def backward_twice(f, x, v):
        (first,) = torch.autograd.grad(f(x := x.clone().requires_grad_()), x, create_graph=True)
        return torch.autograd.grad(first, x, v)[0]

    def forward_over_backward(f, x, v):
        with forward_ad.dual_level():
            total = f(forward_ad.make_dual(x := x.clone().requires_grad_(), v))
            return forward_ad.unpack_dual(torch.autograd.grad(total, x)[0]).tangent

    ways = [
        backward_twice,
        forward_over_backward,
        lambda f, x, v: grad(lambda x: (grad(f)(x) * v).sum())(x),
        lambda f, x, v: jvp(grad(f), (x,), (v,))[1],
        lambda f, x, v: grad(lambda x: jvp(f, (x,), (v,))[1])(x),
    ]
    xs, rank = torch.stack(inputs(2, device=device_of(engine))), comm.rank
    vs = xs.cos()
    for name, case in cases(2).items():
        own, whole = objectives(case, comm, xs)
        wanted = backward_twice(whole, xs, vs)
        for number, way in enumerate(ways):
            got = way(own, xs[rank], vs[rank])
            torch.testing.assert_close(got, wanted[rank], msg=f"{name}, way {number}")
        twice = jvp(lambda x, f=own: jvp(f, (x,), (vs[rank],))[1], (xs[rank],), (vs[rank],))[1]
        torch.testing.assert_close(comm.all_reduce(twice.clone()), (wanted * vs).sum(), msg=name)


@on_ranks(3, (HOST,))
def test_gradients_and_tangents_match_finite_differences_across_ranks(comm):
    import torch
    from torch.func import grad, jvp

    xs, step = inputs(3), 1e-6
    x, v = xs[comm.rank], xs[comm.rank].cos()
    for name, case in cases(3).items():
        own, _ = objectives(case, comm, xs)
        slope = (own(x + step * v) - own(x - step * v)) / (2 * step)
        close = {"rtol": 1e-5, "atol": 1e-5, "msg": name}
        torch.testing.assert_close(jvp(own, (x,), (v,))[1], slope, **close)
        along = (grad(own)(x) * v).sum()
        torch.testing.assert_close(comm.all_reduce(along), comm.all_reduce(slope), **close)


@on_ranks(2, (HOST,))
def test_vmap_makes_one_call_for_the_batch_wherever_each_rank_has_its_axis(comm):
    import torch
    from torch.func import grad, jacfwd, jacrev, vmap

    def with_calls(work):
        before = comm.history()[-1].number
        return work(), comm.history()[-1].number - before

    comm.barrier()
    xs = inputs(2)
    batch, axis = torch.stack([xs[comm.rank] * n for n in (1, 2, 3)]), 2 * comm.rank
    for name, case in cases(2).items():
        own, _ = objectives(case, comm, xs)
        for f in (lambda x, case=case: case.run(x, comm, comm.rank), grad(own)):
            wanted, calls = with_calls(lambda f=f: torch.stack([f(x) for x in batch]))
            got, fewer = with_calls(lambda f=f: vmap(f, axis)(batch.movedim(0, axis)))
            torch.testing.assert_close(got, wanted, msg=name)
            assert 3 * fewer == calls, name
    for jacobian in (jacrev, jacfwd):
        got = jacobian(lambda x: ncclink.ops.all_reduce(x, comm))(torch.ones(3))
        assert torch.equal(got, 2 * torch.eye(3))
    with pytest.raises(ValueError, match="dim=1 is out of range"):
        vmap(lambda x: ncclink.ops.all_gather(x, comm, 1))(torch.ones(2, 2))


@pytest.mark.parametrize(("answers", "wanted"), [(False, (32, 48)), (True, (1024, 3584))])
@on_ranks(2, (HOST,))
def test_a_pipeline_has_second_derivatives(comm, answers, wanted):
    import torch

    from ncclink import ops

    x = torch.tensor([2.0], requires_grad=True)
    if comm.rank == 0:
        total = ops.send(x * x, comm, 1)
        total = total + ops.recv(x, comm, 1).square().sum() if answers else total
    else:
        square = ops.recv(x, comm, 0).square()
        total = ops.send(square, comm, 0) if answers else square.sum()
    (first,) = torch.autograd.grad(total, x, create_graph=True)
    first.sum().backward()
    assert (first.item(), x.grad.item()) == (wanted if comm.rank == 0 else (0, 0))


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_transforms_work_on_an_exported_program_and_inside_a_compiled_one(comm):
    import torch

    from ncclink import ops
    from tests.ops.test_tracing import as_module

    x = torch.tensor([1.0, 2.0]) * (comm.rank + 1)
    for async_op in (False, True):

        def f(x, async_op=async_op):
            return ops.wait(ops.all_reduce(x, comm, async_op=async_op)).square().sum()

        exported = torch.export.export(as_module(f), (x,)).module()
        compiled = torch.compile(torch.func.grad(f), backend="aot_eager", fullgraph=True)
        for gradient in (torch.func.grad(f), torch.func.grad(exported), compiled):
            assert gradient(x).tolist() == [12, 24]

        for strategy in ("reverse-mode", "forward-mode"):
            jacobian = torch.autograd.functional.jacobian(f, x, vectorize=True, strategy=strategy)
            assert jacobian.tolist() == [12, 24]
        hessian = torch.autograd.functional.hessian(f, x, vectorize=True)
        assert hessian.tolist() == [[8, 0], [0, 8]]
        value, linear = torch.func.linearize(f, x)
        assert [value.item(), linear(x).item(), linear(2 * x).item()] == [45, 90, 180]


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_the_tensor_parallel_pair_communicates_once_each_way(comm):
    import torch

    from ncclink import ops
    from tests.ops.test_tracing import tracers

    def layer(x):
        return ops.reduce_from(ops.copy_to(x, comm) * (comm.rank + 1), comm)

    for name, trace in ({"eager": lambda f, x: f} | tracers()).items():
        torch.compiler.reset()
        run, x = trace(layer, torch.ones(2)), torch.ones(2, requires_grad=True)
        before = len(comm.history())
        (y := run(x)).sum().backward()
        assert (y.tolist(), x.grad.tolist(), len(comm.history()) - before) == ([3, 3], [3, 3], 2), (
            name
        )
