"""What test_results.py, which checks each op's gradient, leaves out."""

import pytest

import ncclink
from tests.ops.cases import cases, inputs, loss
from tests.support.processes import HOST, on_ranks


@on_ranks(2, (HOST,))
def test_a_gradient_has_a_gradient(comm):
    import torch

    def second_order(losses, xs):
        grads = torch.autograd.grad(losses, xs, create_graph=True, materialize_grads=True)
        return torch.autograd.grad(sum(g.square().sum() for g in grads), xs, materialize_grads=True)

    for name, case in cases(2).items():
        xs = [x.requires_grad_() for x in inputs(2)]
        x = xs[comm.rank]
        got = second_order(loss(case.run(x, comm, comm.rank), comm.rank), [x])
        wanted = second_order(sum(loss(case.expect(xs, r), r) for r in range(2)), xs)
        torch.testing.assert_close(got[0], wanted[comm.rank], msg=name)


@on_ranks(2, (HOST,))
def test_a_gradient_that_does_not_exist_is_refused_and_the_group_stays_usable(comm):
    import torch
    from torch.autograd import forward_ad

    from ncclink import ops

    x = torch.full((2,), comm.rank + 1.0, requires_grad=True)
    for function in (ops.all_reduce, ops.reduce, ops.reduce_scatter):
        for op in ("max", "min", "prod"):
            result = function(x, comm, op=op)
            with pytest.raises(ncclink.UnsupportedError, match=f"op='{op}' has no gradient"):
                result.sum().backward()
    with forward_ad.dual_level(), pytest.raises(ncclink.UnsupportedError, match="no gradient"):
        ops.all_reduce(forward_ad.make_dual(x.detach(), torch.ones(2)), comm, "max")
    assert ops.all_reduce(x, comm, "max").tolist() == [2, 2] and x.grad is None


@on_ranks(2, (HOST,))
def test_a_rank_with_nothing_to_return_gets_zeros_that_take_part_in_backward(comm):
    import torch

    from ncclink import ops

    x = torch.ones(3, requires_grad=True)
    if comm.rank == 0:
        sent = ops.send(x, comm, 1)
        assert sent.shape == () and sent.item() == 0
        sent.backward()
    else:
        (5 * ops.recv(x, comm, 0)).sum().backward()
    assert x.grad.tolist() == ([5] * 3 if comm.rank == 0 else [0] * 3)
    x.grad.add_(1)  # an expanded gradient would refuse this


@on_ranks(1, (HOST,))
def test_a_result_keeps_a_temporary_group_for_its_backward(comm):
    import torch

    x = torch.ones(2, requires_grad=True)
    ncclink.ops.all_reduce(x, ncclink.borrow(comm)).sum().backward()
    assert x.grad.tolist() == [1, 1]
