"""Views with a config: what NCCL gets from each way of calling, and what is refused first."""

import ctypes
import gc
import warnings
import weakref

import numpy as np
import pytest

import ncclink
from ncclink import CallConfig
from tests.support.processes import on_ranks, on_unkind

TWO = {"max_ctas": 2}
COLLECTIVES = [
    *("AllReduce", "Broadcast", "Reduce", "AllGather", "ReduceScatter", "AlltoAll"),
    *("Gather", "Scatter"),
]


def taken(nccl):
    """The data calls since the last look, each with the fields of its config or None."""
    names = [*COLLECTIVES, *(f"{name}Config" for name in COLLECTIVES), "Send", "Recv"]
    calls = []
    for call in nccl.calls(*names):
        memory = ctypes.create_string_buffer(call.config)
        config = CallConfig.from_ptr(ctypes.addressof(memory)).to_dict() if call.config else None
        calls.append((call.name.removesuffix("Config"), config))
    nccl.clear()
    return calls


def warned(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(each.message) for each in caught]


def every_collective(comm, small, large):
    comm.all_reduce(small)
    comm.broadcast(small, root=1)
    comm.reduce(small, root=0, op="max")
    comm.all_gather(small, large[0])
    comm.reduce_scatter(large[0], small)
    comm.all_to_all(*large)
    comm.gather(small, large[0], root=0)
    comm.scatter(large[0], small, root=0)


@on_unkind(23207)
def test_a_view_adds_its_config_to_each_collective_and_changes_nothing_else(nccl):
    fields = {"min_ctas": 2, "alg_selection": "ring", "cta_policy": 1, "user_profiler_tag": 2**40}
    small, large = nccl.cuda.array(4), (nccl.cuda.array(8), nccl.cuda.array(8))
    with nccl.create() as comm:
        config = CallConfig(**fields)
        view = comm.with_config(config)
        config.min_ctas = 3  # the view has its own copy
        logs = []
        for each in (comm, view):
            nccl.clear()
            every_collective(each, small, large)
            logs.append([vars(c) | {"name": "", "config": ""} for c in nccl.calls()])
            assert taken(nccl) == [(name, fields if each is view else None) for name in COLLECTIVES]
        assert logs[0] == logs[1]

        view.all_gather(small, nccl.cuda.array(6), sizes=[4, 2])
        view.all_reduce(small, op=ncclink.premul_sum(2.0))
        view.with_config(CallConfig()).all_reduce(small)
        ncclink.borrow(view).all_reduce(small)
        assert taken(nccl) == [
            *[("Broadcast", fields)] * 2,
            *[("AllReduce", each) for each in (fields, None, fields)],
        ]
        view.barrier()
        with view.split(0) as child:
            child.all_reduce(small)
        assert {config for _, config in taken(nccl)} == {None}

        with ncclink.group():
            comm.with_config(CallConfig(**TWO)).all_reduce(small)
            gc.collect()  # the view has gone before NCCL gets its call
            comm.with_config(CallConfig(max_ctas=7))
            comm.all_reduce(large[0])
        assert taken(nccl) == [("AllReduce", TWO), ("AllReduce", None)]
        assert "min_ctas=2" in repr(view)
        view.close()
        assert view.closed and not comm.closed
        view = comm.with_config(config)
    with pytest.raises(ncclink.ClosedError):
        view.all_reduce(small)


@on_unkind(23102)
def test_what_nccl_would_reject_or_misread_never_reaches_it(nccl):
    x, y = nccl.cuda.array(4), nccl.cuda.array(4)
    with nccl.create(max_ctas=8, blocking=False) as comm:
        for fields, error, message in [
            ({"max_ctas": 9}, ValueError, "max_ctas=9 is above the communicator's max_ctas=8"),
            ({"min_ctas": 9}, ValueError, "min_ctas=9 is above the communicator's"),
            ({"min_ctas": 3, "max_ctas": 2}, ValueError, "min_ctas=3 is above max_ctas=2"),
            ({"alg_selection": "rign"}, ValueError, "no algorithm's name starts with 'rign'"),
            ({"ext": 8}, ValueError, "ext=0x8 is not a valid address"),
            ({"launch_completion_event": id(x)}, ncclink.UnsupportedError, "needs NCCL 2.32"),
        ]:
            with pytest.raises(error, match=f"with_config: .*{message}"):
                comm.with_config(CallConfig(**fields))
        for wrong in (None, ncclink.Config(max_ctas=2)):
            with pytest.raises(TypeError, match="must be an ncclink.CallConfig"):
                comm.with_config(wrong)
        for _ in range(2):
            with pytest.raises(ValueError, match="broadcast: no algorithm in alg_selection='tree'"):
                comm.with_config(CallConfig(alg_selection="tree")).broadcast(x, root=0)
        assert taken(nccl) == []
        lenient = {"alg_selection": "tree", "force_alg_selection": False}
        comm.with_config(CallConfig(**lenient)).broadcast(x, root=0)
        with ncclink.group():
            comm.all_reduce(x)
            with pytest.raises(ValueError, match="same cga_cluster_size"):
                comm.with_config(CallConfig(cga_cluster_size=2)).all_reduce(y)
        assert taken(nccl) == [("Broadcast", lenient), ("AllReduce", None)]


@on_unkind(23007)
def test_an_older_nccl_refuses_and_names_split(nccl):
    with nccl.create() as comm:
        with pytest.raises(ncclink.UnsupportedError, match=r"2\.31.*2\.30\.7.*split\(config=\)"):
            comm.with_config(CallConfig(**TWO))


@on_unkind(23102, env={"NCCL_MIN_CTAS": "2"})
def test_a_config_without_effect_is_reported_once(nccl):
    x, y = nccl.cuda.array(4), nccl.cuda.array(4)
    with nccl.create() as comm:

        def twice(call, **fields):
            return warned(lambda: [call(comm.with_config(CallConfig(**fields))) for _ in "12"])

        (text,) = twice(lambda view: (view.send(x, 1), view.recv(y, 1)), **TWO)
        assert text.startswith("send: a CallConfig has no effect on sends")
        assert taken(nccl) == [("Send", None), ("Recv", None)] * 2
        (text,) = twice(lambda view: view.all_to_all(x, y), **TWO)
        assert text.startswith("all_to_all: max_ctas=2 has no effect")
        assert twice(lambda view: view.all_to_all(x, y), cta_policy=2) == []
        (text,) = twice(lambda view: view.all_reduce(x), min_ctas=1)
        assert "min_ctas=1 is overridden by NCCL_MIN_CTAS, so NCCL will use 2" in text


@on_unkind(23207)
def test_cupy_and_nccl4py_are_tuned_without_an_edit_and_lend_the_config_back(nccl):
    pytest.importorskip("cupy")
    core = pytest.importorskip("nccl.core")
    torch = pytest.importorskip("torch")
    x = torch.empty(4, device="cuda")
    with nccl.create() as comm:
        view = comm.with_config(core.NCCLCollConfig(**TWO))
        for_cupy = ncclink.cupy.as_communicator(view)
        for_nccl4py = ncclink.nccl4py.as_communicator(view)
        for_cupy.allReduce(x.data_ptr(), x.data_ptr(), 4, 7, 0, 0)
        for_nccl4py.allreduce(x, x, core.SUM)
        for lent in (for_cupy, ncclink.cupy.as_backend(view), for_nccl4py):
            ncclink.borrow(lent).all_reduce(x)
        assert taken(nccl) == [("AllReduce", TWO)] * 5
        for_nccl4py.broadcast(x, x, 0, config=core.NCCLCollConfig(min_ctas=3))
        assert taken(nccl) == [("Broadcast", {"min_ctas": 3})]
        (text,) = warned(lambda: for_nccl4py.send(x, 1))
        assert "no effect on sends" in text and taken(nccl) == [("Send", None)]


@on_unkind(23207)
def test_ops_and_torch_groups_carry_the_config(nccl):
    torch = pytest.importorskip("torch")
    import torch.distributed as dist

    from ncclink import ops

    x = torch.empty(4, device="cuda", requires_grad=True)
    with nccl.create() as comm:
        view = comm.with_config(CallConfig(**TWO))
        tuned, plain = map(ncclink.torch.as_process_group, (view, comm))
        compiled = torch.compile(ops.all_gather, backend="aot_eager", fullgraph=True)
        for function, group in [(ops.all_gather, view), (compiled, view), (ops.all_gather, tuned)]:
            y = function(x, group)
            y.backward(torch.empty_like(y))
            assert taken(nccl) == [("AllGather", TWO), ("ReduceScatter", TWO)]
        compiled(x, comm)
        assert taken(nccl) == [("AllGather", None)]
        five = {"max_ctas": 5}
        for function in (ops.all_gather, compiled):
            y = function(x, comm.with_config(CallConfig(**five)))
            gc.collect()  # the user has no reference to this view
            y.backward(torch.empty_like(y))
            assert taken(nccl) == [("AllGather", five), ("ReduceScatter", five)]

        x = x.detach()
        dist.all_reduce(x, group=tuned)
        dist.all_reduce(x, group=tuned, async_op=True).wait()
        ncclink.borrow(tuned).all_reduce(x)
        assert taken(nccl) == [("AllReduce", TWO)] * 3
        if not hasattr(dist.AllreduceOptions(), "config"):
            return  # this torch has no config for one call
        nccl4pys = {"min_ctas": None, "max_ctas": 3, "vendor_options": ()}
        for config in (CallConfig(max_ctas=3), nccl4pys):
            for group in (tuned, plain):
                dist.all_reduce(x, group=group, config=config)
        dist.all_reduce(x, group=plain)
        assert taken(nccl) == [*[("AllReduce", {"max_ctas": 3})] * 4, ("AllReduce", None)]
        with pytest.raises(ncclink.UnsupportedError, match="max_cta, which ncclink does not know"):
            dist.all_reduce(x, group=plain, config={"max_cta": 1})
        with pytest.raises(ValueError, match="max_ctas=65"):
            dist.all_reduce(x, group=plain, config={"max_ctas": 65})


@on_ranks(2, ["host"])
def test_a_view_gives_the_same_results_and_shares_its_communicators_references(comm, rank):
    from ncclink import refs, weights

    view = comm.with_config(CallConfig(max_ctas=2, user_profiler_tag=rank + 1))
    assert view.all_reduce(np.array([rank + 1.0])).tolist() == [3]
    assert view.all_gather(np.full(rank + 1, rank), sizes=[1, 2]).tolist() == [0, 1, 1]
    assert view.all_reduce(1.5) == 3 and view.all_gather_object(rank) == [0, 1]
    (text,) = warned(lambda: view.sendrecv(np.ones(1), dst=1 - rank, src=1 - rank))
    assert text.startswith("sendrecv: a CallConfig has no effect")
    model = {"w": np.full(3, 7.0 * (1 - rank))}
    shared = refs.share(comm, refs.Ref(np.arange(4.0)) if rank == 0 else None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*has no effect on")
        assert view.all_to_all(np.arange(2) + 2 * rank).tolist() == [rank, rank + 2]
        assert refs.fetch(view, shared).tolist() == [0, 1, 2, 3]
        weights.receive(view, into=model) if rank else weights.send(view, model)
    assert model["w"].tolist() == [7] * 3
    view.barrier()


@on_ranks(2, ["host"])
def test_ddp_averages_its_gradients_on_a_view(comm, rank):
    torch = pytest.importorskip("torch")

    group = ncclink.torch.as_process_group(comm.with_config(CallConfig(**TWO)))
    net = torch.nn.Linear(2, 1, bias=False)
    model = torch.nn.parallel.DistributedDataParallel(net, process_group=group)
    model(torch.full((2,), rank + 1.0)).backward()
    assert net.weight.grad.tolist() == [[1.5, 1.5]]


@on_ranks(1, ["host"])
def test_a_view_keeps_the_owner_when_the_borrower_that_it_came_from_closes():
    comm = ncclink.init()
    owner = weakref.ref(comm)
    with ncclink.borrow(comm) as borrowed:
        view = borrowed.with_config(CallConfig(**TWO))
    del comm
    assert owner() is not None and view.all_reduce(1) == 1
    owner().close()


@on_ranks(3, ["host"])
def test_weights_that_go_to_every_worker_take_the_config(comm, rank):
    from ncclink import weights

    view, model = comm.with_config(CallConfig(alg_selection="tree")), {"w": np.ones(3)}
    with pytest.raises(ValueError, match="can serve a call of broadcast"):
        weights.receive(view, into=model) if rank else weights.send(view, model)


@on_ranks(2, ["host"], env={"NCCLINK_CHECK": "1"})
def test_check_mode_stops_ranks_whose_configs_differ(comm, rank):
    x = np.ones(2)
    for first, second, shown in [
        (TWO, {}, r"rank 0 called all_reduce\(.*CallConfig\(max_ctas=2\)"),
        (TWO, {"max_ctas": 3}, r"rank 1 called all_reduce\(.*CallConfig\(max_ctas=3\)"),
        ({"alg_selection": "ring"}, {"alg_selection": "tree"}, r"CallConfig\(…#"),
    ]:
        with pytest.raises(ncclink.MismatchError, match=shown):
            comm.with_config(CallConfig(**(first, second)[rank])).all_reduce(x)
    with ncclink.group():
        comm.with_config(CallConfig(alg_selection=("ring", " Ring")[rank])).all_reduce(x)
    assert x.tolist() == [2, 2]


@on_ranks(2, ["host"])
def test_the_config_is_part_of_the_fingerprint(rank):
    comm = ncclink.init()
    with pytest.raises(ncclink.MismatchError, match=r"(?s)max_ctas=1\).*max_ctas=2\)"):
        comm.with_config(CallConfig(max_ctas=rank + 1)).all_reduce(np.ones(2))
        comm.barrier()
    comm.abort()
