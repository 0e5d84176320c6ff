"""A later torch may rename any private part. That must cost only the feature that needs it.

torch itself would not survive losing a name, so each is renamed in our source instead, which is the
same to us. Every case runs in a fork of one process that has imported torch, and not yet `_compat`.
"""

import ast
import contextlib
import importlib.machinery
import multiprocessing
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest

import ncclink
from tests import doubles
from tests.ops.test_backward_order import on_a_new_thread
from tests.support.processes import STANDIN, on_ranks

COMPAT = doubles.ROOT / "comm" / "ncclink" / "torch" / "_compat"
TRACING = "compile export real"
DISPATCHED = f"{TRACING} transform"
# The features that each name's loss costs. Those in brackets are lost on some releases only.
COSTS = {
    "_cdata": "",
    "_get_sequence_number_for_group": "",
    "_will_engine_execute_node": "compile threads",
    "_AutoDispatchBelowAutograd": DISPATCHED,
    "_after_autograd_keyset": DISPATCHED,
    "_are_functorch_transforms_active": "",
    "_current_level": "",
    "_is_any_autocast_enabled": "",
    "_sequence_nr": "second threads",
    "_set_sequence_nr": "second threads",
    "t_outputs": "threads",
    "create_joint": "compile",
    "PlainAOTOutput": "compile",
    "CompiledFunction": "compile",
    "_dispatch_keys": "",
    "_dispatch_tls_local_include_set": "",
    "_execution_engine": "threads",
    "_symbolic_trace": "",
    "_top_saved_tensors_default_hooks": "",
    "_backward_cls": "",
    "_compiled_autograd_key": "",
    "_is_fwd_grad_enabled": "",
    "_SingleLevelFunction": "transform",
    "enable_single_level_autograd_function": "transform",
    "_set_fwd_grad_enabled": "transform",
    "_input_metadata": "second",
    "_guards": "real [compile] [export]",
    "_pytree": "real",
    "_current_autograd_node": "compile",
    "_forward_cls": "compile",
    "traced_tangents_descs": "compile",
    "_is_profiler_enabled": "",
    "_create_work_from_future": "",
    "_profiler": "",
    "_RecordFunctionFast": "",
    "_autograd": "",
    "_record_function_with_args_enter": "",
    "_record_function_with_args_exit": "",
    "_dynamo": "",
    "_torchdynamo_disable": "",
    "_FrameAction": "",
    "_FrameExecStrategy": "",
    "set_code_exec_strategy": "",
    "_dispatch_keyset_full_after": "barrier [backend] [lend]",
    "_dispatch_get_all_op_names": "[backend] [lend]",
    "_schema": "compile [backend] [lend]",
    "_check_value": TRACING,
    "_tags": TRACING,
    "has_side_effect": TRACING,
    "nondeterministic_seeded": TRACING,
    "_subclasses": TRACING,
    "FunctionalTensorMode": TRACING,
    "_dynamo_marked_constant": "compile",
    "get_proxy_mode": "compile",
    "_CURRENT_MAKE_FX_TRACER": "compile",
    "is_hop_subgraph_tracer": "compile",
    "_functorch": "compile transform",
    "activation_memory_budget": "compile",
    "_current_graph_task_id": "compile gradient second threads",
    "meta": "compile",
    "partitioner_tag": "compile",
    "recompute": "compile",
    "is_forward": "compile",
    "must_be_in_backward": "compile",
    "_parameters": "module",
    "_buffers": "module",
    "_modules": "module",
    "_load_from_state_dict": "load",
    "_load_state_dict_pre_hooks": "load",
    "_load_state_dict_post_hooks": "load",
    "_spec": "shard",
    "_cache": "update",
    "_composable_state": "fsdp [update]",
    "_module_state_mapping": "fsdp [update]",
    "_get_fsdp_state": "fsdp",
    "_fsdp_param_groups": "[fsdp]",
    "_fsdp_param_group": "[fsdp]",
    "_module_info": "fsdp",
    "_type": "unbox",
    "_distributed_rpc": "rpc",
    "_get_current_rpc_agent": "rpc",
    "unsafe_get_ptr": "config borrow",
    "_comm_ptr": "[borrow]",
    "_comm": "nccl4py",
    "_cuda_customAllocator": "allocator",
    "_timeout": "borrow [backend]",
    "_cuda_hasPrimaryContext": "[borrow]",
    "_device_types": "borrow group [backend]",
    "_get_backend": "borrow group batch [backend]",
    "_world": "group lend backend [borrow]",
    "_allgather_base": "[group]",
    "_reduce_scatter_base": "[group]",
    "_start_coalescing": "batch",
    "_end_coalescing": "batch",
    "_new_process_group_helper": "[backend]",
    "p2p_op_list": "[backend] [lend]",
    "batch_isend_irecv": "[backend] [lend]",
    "_coalescing_manager": "[backend] [lend]",
    "_pg_coalesce_state": "backend lend",
    "_DistWrapper": "",
    "get_rank": "lend",
    "from_group": "lend",
    "_distributed_c10d": "lend [backend]",
    "_register_process_group": "lend",
    "_set_group_name": "lend",
    "_set_default_backend": "[lend] [backend]",
    "_register_backend": "[lend] [backend]",
    "pg_to_tag": "lend",
}


def features():
    """Each asserts its result. They share a default group of torch's own NCCL backend."""
    import torch
    import torch.distributed as dist

    comm, x = ncclink.Communicator.create(1, 0, ncclink.unique_id()), torch.ones(2)

    def doubled(x):
        return ncclink.ops.reduce_scatter(x, comm) * 2

    def gradient(function=doubled):
        leaf = x.clone().requires_grad_()
        assert torch.autograd.grad(function(leaf).sum(), leaf)[0].tolist() == [2, 2]

    def call():
        assert comm.all_gather(x).tolist() == comm.all_reduce(x).tolist() == [1, 1]
        with mock.patch.object(torch.autograd.profiler, "_is_profiler_enabled", True):
            assert comm.all_reduce(x).tolist() == [1, 1]

    def op():
        assert doubled(x).tolist() == [2, 2]

    def barrier():
        assert ncclink.ops.barrier(comm) is None

    def threads():
        def both(x):
            first = ncclink.ops.all_reduce(x.view(-1).view(-1), comm)
            return first + on_a_new_thread(ncclink.ops.all_reduce, x, comm)

        gradient(both)

    def second():
        leaf = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(
            (doubled(leaf) + leaf.square()).sum(), leaf, create_graph=True
        )
        assert torch.autograd.grad(first.sum(), leaf)[0].tolist() == [2, 2]

    def transform():
        assert torch.func.jvp(doubled, (x,), (x,))[1].tolist() == [2, 2]

    def real():
        from torch.fx.experimental.proxy_tensor import make_fx

        assert make_fx(doubled)(x)(x).tolist() == [2, 2]

    def compiled():
        both = torch.compile(
            lambda x: (doubled(x), doubled(3 * x)), backend="aot_eager", fullgraph=True
        )
        gradient(lambda x: both(x)[0])

    def export():
        module = type("Doubled", (torch.nn.Module,), {"forward": lambda _, x: doubled(x)})()
        assert torch.export.export(module, (x,)).module()(x).tolist() == [2, 2]

    def module():
        net = torch.nn.Sequential(torch.nn.Linear(1, 1))
        assert ncclink.refs.of_module(net)["0.bias"].local_value() is net[0].bias

    def update():
        shared, into = ncclink.refs.share(comm, ncclink.refs.Ref(x)), torch.zeros(2)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert ncclink.refs.fetch(comm, shared, into).tolist() == [1, 1]
        if caught:
            raise caught[0].message

    def load():
        from ncclink.torch._compat import loading

        net = torch.nn.Linear(1, 1)
        net.register_load_state_dict_pre_hook(print)
        net.register_load_state_dict_post_hook(print)
        assert loading.sees_values_first(net) and loading.hooks_after_loading(net) == [print]

    def shard():
        from torch.distributed.tensor import DTensor, Shard

        from ncclink.torch._shards import shard_of

        rows = DTensor.from_local(x, dist.init_device_mesh("cpu", (1,)), [Shard(0)])
        assert shard_of(rows)[1:] == ((2,), ((0, 2),))

    def fsdp():
        from torch.distributed.fsdp import fully_shard

        net = fully_shard(torch.nn.Linear(1, 1), mesh=dist.init_device_mesh("cpu", (1,)))
        net.unshard()
        assert len(importlib.import_module("ncclink.torch._compat.fsdp").gathered_parameters()) == 2

    def unbox():
        assert ncclink.ops.unbox(dist.group.WORLD.boxed()) is dist.group.WORLD

    def config():
        assert ncclink.torch.as_options(ncclink.Config(max_ctas=3)).config.max_ctas == 3

    def borrow():
        assert ncclink.borrow(dist.group.WORLD).size == 1

    def group():
        gathered = ncclink.ops.all_gather(x.cuda(), dist.group.WORLD)
        assert ncclink.ops.reduce_scatter(gathered, dist.group.WORLD).tolist() == [1, 1]

    def batch():
        groups = importlib.import_module("ncclink.torch._compat.groups")
        assert len(groups.start_together(dist.group.WORLD, torch.device("cuda", 0), [])) == 1

    def allocator():
        assert importlib.import_module("ncclink.torch._compat.backends").allocator_from(1, 1)

    def nccl4py():
        groups = importlib.import_module("ncclink.torch._compat.groups")
        assert groups.nccl4py_communicator(mock.Mock(["_comm"], _comm=comm)) is comm

    def rpc():
        with pytest.raises(RuntimeError, match="RPC agent is not set"):
            importlib.import_module("ncclink.torch._compat.groups").rpc_workers()

    def exchange(group):
        assert dist.get_rank(group) == 0 and group.group_name
        out = torch.zeros(2)
        pair = [dist.P2POp(dist.isend, x, 0, group), dist.P2POp(dist.irecv, out, 0, group)]
        assert all(work.wait() for work in dist.batch_isend_irecv(pair)) and out.tolist() == [1, 1]

    def backend():
        ncclink.torch.as_options  # noqa: B018  (the import registers the backend)
        exchange(made := dist.new_group(backend="ncclink"))
        assert ncclink.borrow(made).size == 1

    simple = (call, op, gradient, export, module, unbox, config, borrow, group, batch, rpc, backend)
    others = (
        allocator,
        nccl4py,
        barrier,
        update,
        load,
        shard,
        fsdp,
        second,
        threads,
        transform,
        real,
    )
    return {each.__name__: each for each in (*simple, *others)} | {
        "compile": compiled,
        "lend": lambda: exchange(ncclink.torch.as_process_group(comm)),
    }


def lose(name, wanted):
    """Tries the `wanted` features without `name`, and returns those that were refused."""
    import torch
    import torch.distributed as dist

    loader, get_code = (
        importlib.machinery.SourceFileLoader,
        importlib.machinery.SourceFileLoader.get_code,
    )

    def get_renamed_code(self, module):
        if not module.startswith("ncclink.torch._compat"):
            return get_code(self, module)
        # Our own overrides keep their names.
        source = re.sub(rf"(?<!def )\b{name}\b", f"{name}_gone", self.get_source(module))
        return compile(source, self.path, "exec")

    loader.get_code = get_renamed_code
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    lost = set()
    for feature, use in features().items():
        try:
            if wanted(feature):
                use()
        except Exception as error:
            if f"is not available with torch {torch.__version__}" not in str(error):
                raise
            lost.add(feature)
    return lost


def modules_after_use():
    assert not lose("nothing at all", lambda _: True)
    return [name for name in sys.modules if not name.startswith("ncclink")]


def check(name):
    costs = COSTS[name].split()
    certain = {feature for feature in costs if feature.isalpha()}
    # Tracing is slow, so it is only tried for the names of the modules that it uses.
    files = "backward_passes compiler dispatcher frames joint_graphs real_tracing"
    traced = any(name in (COMPAT / f"{file}.py").read_text() for file in files.split())
    lost = lose(name, lambda feature: traced or feature not in TRACING)
    assert certain <= lost <= {feature.strip("[]") for feature in costs}, f"{name} cost {lost}"


@on_ranks(1, [STANDIN], env={"PYTHONWARNINGS": "ignore", "STANDIN_GPUS": "1"})
def test_each_private_name_costs_only_its_own_feature():
    # torch cannot fork after it has traced, so one fork finds out what all the others would import.
    forks = multiprocessing.get_context("fork")
    with forks.Pool(1) as pool:
        modules = pool.apply(modules_after_use)
    with mock.patch("torch.cuda.is_available", return_value=False):  # asking would start CUDA
        for module in modules:
            with contextlib.suppress(ImportError):  # some are made at run time
                importlib.import_module(module)
    failed = []
    for name in COSTS:
        child = forks.Process(target=check, args=[name])
        child.start()
        child.join()
        failed += [name] * (child.exitcode != 0)
    assert not failed


def private_attributes(path):
    """Of anything but our own objects."""
    return {
        node.attr
        for node in ast.walk(ast.parse(Path(path).read_text()))
        if isinstance(node, ast.Attribute)
        and re.fullmatch(r"_[a-zA-Z]\w*", node.attr)
        and ast.unparse(node.value) not in ("self", "super()", "sys")
    }


def test_private_parts_of_torch_are_used_in_compat_alone_and_each_is_listed():
    used = set().union(*map(private_attributes, COMPAT.glob("*.py")))
    assert "_get_backend" in used and used - {"_C", "_replace"} <= COSTS.keys()
    for folder in (COMPAT.parent, COMPAT.parent / "_backend", COMPAT.parents[1] / "ops"):
        assert {path.name: private_attributes(path) for path in folder.glob("*.py")} == {
            path.name: set() for path in folder.glob("*.py")
        }
