import pytest

import ncclink
from tests.ops.cases import NO_CACHES, cases, check_gradient, device_of, inputs, torch_world
from tests.support.processes import GPU_TORCH, HOST, on_ranks, on_unkind


def every_case_at_once(size, group, rank):
    """One graph of all the ops, and what it must compute."""
    import torch

    from ncclink import ops

    everything = list(cases(size).values())
    runs = [case.run for case in everything]

    def run(x):
        ops.barrier(group)
        return torch.cat([each(x, group, rank).flatten() for each in runs])

    return run, lambda xs, r: torch.cat([case.expect(xs, r).flatten() for case in everything])


def as_module(function):
    import torch

    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return Module()


def tracers():
    """Each takes a function and an example, and needs no peer."""
    import torch
    from functorch.compile import aot_function, min_cut_rematerialization_partition, nop
    from torch.fx.experimental.proxy_tensor import make_fx

    def export(function, x, strict=False):
        rows = {0: torch.export.Dim.AUTO}
        return torch.export.export(as_module(function), (x,), dynamic_shapes=[rows], strict=strict)

    return {
        "make_fx fake": lambda f, x: make_fx(f, tracing_mode="fake")(x),
        "make_fx symbolic": lambda f, x: make_fx(f, tracing_mode="symbolic")(x),
        "aot_function": lambda f, x: aot_function(f, nop),
        "aot_function min-cut": lambda f, x: aot_function(
            f, nop, partition_fn=min_cut_rematerialization_partition
        ),
        "aot_eager": lambda f, x: torch.compile(f, backend="aot_eager", fullgraph=True),
        "export": lambda f, x: export(f, x).module(),
        "export strict": lambda f, x: export(f, x, True).module(),
        "export lowered": lambda f, x: export(f, x).run_decompositions().module(),
        "export lowered, compiled": lambda f, x: torch.compile(
            export(f, x).run_decompositions().module(), backend="aot_eager", fullgraph=True
        ),
    }


@pytest.mark.parametrize("kind", ["communicator", "gloo"])
@on_ranks(2, (HOST,), env=NO_CACHES)
def test_one_rank_traces_every_op_while_its_peer_runs_eagerly(comm, kind):
    import torch

    with torch_world() as world:
        run, expect = every_case_at_once(2, world if kind == "gloo" else comm, comm.rank)
        for turn, (name, trace) in enumerate(tracers().items()):
            torch.compiler.reset()
            traced = trace(run, inputs(2)[0]) if turn % 2 == comm.rank else run
            for rows in (2,) if "fake" in name or "aot_function" in name else (2, 5):
                check_gradient(traced, expect, inputs(2, rows=rows), comm.rank, name)


@on_ranks(2, (HOST, GPU_TORCH), env=NO_CACHES)
def test_inductor_compiles_every_op_once_for_all_sizes(comm, engine):
    import torch

    run, expect = every_case_at_once(2, comm, comm.rank)
    compiled = torch.compile(run, fullgraph=True, dynamic=True)
    for rows in (2, 4, 5):
        with torch.compiler.set_stance("default" if rows == 2 else "fail_on_recompile"):
            xs = inputs(2, device=device_of(engine), rows=rows)
            check_gradient(compiled, expect, xs, comm.rank)


@on_ranks(2, (HOST,))
def test_no_way_of_tracing_real_tensors_communicates(comm):
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    from tests.ops.test_custom import define_mean

    def on_a_constant(x):
        ncclink.ops.barrier(comm)
        y = ncclink.ops.wait(ncclink.ops.all_reduce(x, comm, async_op=True))
        return y * ncclink.ops.all_reduce(one, comm)

    (run, expect), one, seen = every_case_at_once(2, comm, comm.rank), torch.ones(()), []
    mean = define_mean(seen)
    graph, symbolic = make_fx(run)(inputs(2)[0]), torch.fx.symbolic_trace(on_a_constant)
    again = make_fx(symbolic)(one)
    assert "start" in make_fx(on_a_constant, pre_dispatch=True)(one).code
    with torch_world() as world:
        assert "mean" in make_fx(lambda x: mean(x, world))(one).code
    assert run(inputs(2)[0].to("meta")).is_meta and len(comm.history()) == 1  # its barrier
    if hasattr(torch.jit, "trace"):  # torch 2.16 has dropped it
        with pytest.raises(ncclink.UnsupportedError, match="jit.trace would communicate"):
            torch.jit.trace(on_a_constant, one)
    assert not seen and len(comm.history()) == 1
    assert symbolic(one).item() == again(one).item() == 4 and len(comm.history()) == 7
    check_gradient(graph, expect, inputs(2), comm.rank)


@on_ranks(2, (HOST,))
def test_every_op_passes_opcheck(comm):
    import torch

    from ncclink import ops

    name, peer = ops.box(comm), 1 - comm.rank
    x = inputs(2)[comm.rank].t().requires_grad_()
    others = {
        "all_reduce": ("sum",),
        "broadcast": (1,),
        "reduce": (1, "avg"),
        "all_gather": (1,),
        "reduce_scatter": (1, "sum"),
        "all_to_all": (),
        "gather": (0,),
        "scatter": (0,),
        "recv" if comm.rank else "send": (peer,),
        "sendrecv": (peer, peer),
        "uneven_all_to_all": ([3, 3], [3, 3]),
        "uneven_reduce_scatter": (comm.rank, [2, 4], "sum"),
        "copy_to": (),
        "reduce_from": (),
    }
    calls = [(op, (x, name, 2, *rest)) for op, rest in others.items()] + [("barrier", (name, 2))]
    for op, arguments in calls:
        results = torch.library.opcheck(getattr(torch.ops.ncclink, op), arguments)
        assert len(results) == 4 and set(results.values()) == {"SUCCESS"}


@on_unkind(env=NO_CACHES)
def test_tracing_never_communicates_even_on_constants(nccl):
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    from ncclink import ops

    def count(x):
        ops.barrier(comm)
        return x * ops.all_reduce(torch.tensor(1.0), comm)

    with nccl.create() as comm:
        nccl.clear()
        graph = make_fx(count, tracing_mode="fake")(torch.ones(2))
        program = torch.export.export(as_module(count), (torch.ones(2),)).run_decompositions()
        assert nccl.names() == []
        for code in (graph.code, program.graph_module.code):
            assert "all_reduce" in code and "barrier" in code


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_a_draft_export_on_one_rank_does_not_communicate(comm):
    import torch

    from ncclink import ops

    def summed(x):
        ops.barrier(comm)
        return ops.all_reduce(x, comm) + ops.all_reduce(x, comm, async_op=True) * 0

    x = torch.tensor([100.0 * (comm.rank + 1)])
    run = summed if comm.rank else torch.export.draft_export(as_module(summed), (x,)).module()
    assert not comm.history() and run(x).item() == 300


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_a_lowered_program_keeps_its_detach(comm):
    import torch

    from ncclink import ops

    def once(x):
        return ops.all_reduce(x.detach(), comm) + ops.all_reduce(x, comm) + x.detach()

    program = torch.export.export(as_module(once), (torch.ones(1),)).run_decompositions()
    (once if comm.rank else program.module())(x := torch.ones(1, requires_grad=True)).backward()
    assert x.grad.item() == 2 and len(comm.history()) == 3


@on_ranks(2, (GPU_TORCH,), env=NO_CACHES)
def test_a_compiled_function_may_begin_with_an_op_on_another_stream(comm):
    import torch

    from ncclink import ops

    def aside(x):
        with torch.cuda.stream(side):
            return ops.all_reduce(x, comm)

    side, x = torch.cuda.Stream(), torch.ones(2, device="cuda")
    torch.cuda.synchronize()
    y = torch.compile(aside)(x)
    side.synchronize()
    assert y.tolist() == [2, 2]


@on_ranks(2, (HOST,), env=NO_CACHES | {"TORCHINDUCTOR_FREEZING": "1"})
def test_a_frozen_model_still_communicates_its_weights_at_each_call(comm):
    import torch

    from ncclink import ops

    class Gathers(torch.nn.Linear):
        def forward(self, x):
            return ops.all_gather(self.weight, comm) @ x

    model = Gathers(2, 1, bias=False)
    torch.nn.init.constant_(model.weight, comm.rank + 1)
    run = torch.compile(model, fullgraph=True) if comm.rank == 0 else model
    with torch.no_grad():
        assert [run(torch.ones(2)).tolist() for _ in range(3)] == [[2, 4]] * 3


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_a_compiled_function_never_gives_another_groups_result(comm):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    from ncclink import ops

    class Holder(torch.nn.Module):
        def forward(self, x):
            return ops.all_reduce(x, self.group)

    def compiled(function):
        torch.compiler.reset()  # torch 2.11 counts the traces of all these functions together
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    x, own = torch.tensor([comm.rank + 1.0]), comm.rank + 1
    with torch_world() as world, comm.split(comm.rank) as alone, comm.split(0, -own) as swapped:
        gloo_alone = [dist.new_group([rank]) for rank in range(2)][comm.rank]
        ours, ours_swapped = map(ncclink.torch.as_process_group, (comm, swapped))
        groups = [(comm, 1), (swapped, 2), (alone, own), (world, 1), (gloo_alone, own)]
        groups += [(ours, 1), (ours_swapped, 2)]
        first = compiled(lambda x, group: ops.broadcast(x, group))
        assert [first(x, group).item() for group, _ in groups * 2] == [v for _, v in groups * 2]

        holder = Holder()
        module = compiled(holder)
        for holder.group, total in [(comm, 3), (alone, own), (world, 3), (gloo_alone, own)]:
            assert module(x).item() == total

        both = compiled(lambda x, a, b: torch.cat([ops.broadcast(x, a), ops.broadcast(x, b)]))
        assert both(x, comm, swapped).tolist() == [1, 2]
        assert both(x, swapped, comm).tolist() == [2, 1]

        assert compiled(lambda x: ops.all_reduce(x, dist.group.WORLD))(x).item() == 3
        of_mesh = compiled(lambda x, mesh: ops.all_reduce(x, mesh.get_group(0)))
        for shape, total in [((2, 1), 3), ((1, 2), own)]:
            assert of_mesh(x, init_device_mesh("cpu", shape)).item() == total


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_a_compiled_function_does_not_follow_its_name_to_the_next_group(comm):
    import torch

    from ncclink import ops

    x = torch.tensor([comm.rank + 1.0])
    gather = torch.compile(lambda x, g: ops.all_gather(x, g), backend="aot_eager", fullgraph=True)
    with comm.split(0) as first:
        ops.register(first, "tp")
        assert gather(x, first).tolist() == gather(x, "tp").tolist() == [1, 2]
    with pytest.raises(ncclink.ClosedError, match="all_gather: the communicator is closed"):
        gather(x, first)
    with comm.split(comm.rank) as second:
        ops.register(second, "tp")
        assert gather(x, second).tolist() == gather(x, "tp").tolist() == [comm.rank + 1]
        with pytest.raises(Exception, match="all_gather: the communicator is closed"):
            gather(x, first)
    with torch.compiler.set_stance("fail_on_recompile"), comm.split(comm.rank) as third:
        assert gather(x, ops.register(third, "tp")).tolist() == [comm.rank + 1]


@on_ranks(2, (HOST,), env=NO_CACHES)
def test_a_group_passed_through_an_autograd_function_compiles_as_one_graph(comm):
    import torch

    from ncclink import ops

    class Exchange(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, group):
            ctx.group = group
            return ops.all_to_all(x, group)

        @staticmethod
        def backward(ctx, grad):
            return ops.all_to_all(grad, ctx.group), None

    compiled = torch.compile(lambda x, g: Exchange.apply(x, g), backend="aot_eager", fullgraph=True)
    with torch_world() as world:
        for group in (comm, world, ops.box(world)):
            run = lambda x: compiled(x, group)  # noqa: B023, E731
            check_gradient(run, cases(2)["all_to_all"].expect, inputs(2), comm.rank)
