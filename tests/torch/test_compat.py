"""What ncclink relies on in torch's private parts. A failure here names what changed."""

import inspect
import re
from pathlib import Path

import pytest

from tests.support.processes import on_unkind

PACKAGE = Path(__file__).parents[2] / "comm" / "ncclink"
PRIVATE_NAME = re.compile(r"(?<!self)(?<![ .(])\.(_[a-zA-Z]\w*)")


def test_private_parts_of_torch_are_used_in_compat_alone():
    paths = [path for folder in ("torch", "ops") for path in (PACKAGE / folder).glob("*.py")]
    sources = {str(path.relative_to(PACKAGE)): path.read_text() for path in paths}
    assert {"_comm_ptr", "_get_backend"} <= set(
        PRIVATE_NAME.findall(sources.pop("torch/_compat.py"))
    )
    assert {name: PRIVATE_NAME.findall(text) for name, text in sources.items()} == {
        name: [] for name in sources
    }


@on_unkind()
def test_torch_still_has_every_private_part_that_compat_uses():
    import torch
    import torch.distributed as dist

    c10d = dist.distributed_c10d
    for owner, names in [
        (dist.ProcessGroupNCCL, "_comm_ptr eager_connect_single_device options"),
        (dist.ProcessGroupNCCL.Options, "_timeout config"),
        (dist.ProcessGroupNCCL.NCCLConfig, "unsafe_get_ptr"),
        (dist.ProcessGroup, "_get_backend _device_types _set_group_name get_group_store"),
        (dist.ProcessGroup, "_start_coalescing _end_coalescing _has_hooks"),
        (c10d._world, "pg_map pg_names pg_backend_config pg_group_ranks pg_to_tag tags_to_pg"),
        (c10d._world, "pg_coalesce_state"),
        (torch._C, "_cuda_hasPrimaryContext"),
        (torch._C._distributed_c10d, "_register_process_group"),
        (torch.Tensor, "_cdata __dlpack_c_exchange_api__"),
    ]:
        for name in names.split():
            assert hasattr(owner, name), f"torch {torch.__version__} has no {owner}.{name}"
    for function, names in [
        (c10d._new_process_group_helper, {"backend", "device_id"}),
        (c10d.batch_isend_irecv, {"p2p_op_list"}),
        (c10d.get_rank, {"group"}),
        (dist.device_mesh.DeviceMesh.from_group, {"group"}),
    ]:
        assert names <= set(inspect.signature(function).parameters), f"{function} changed"


@on_unkind()
def test_comm_ptr_is_null_until_connected_follows_the_device_and_raises_at_the_end(nccl):
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl")
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    assert backend._comm_ptr() == 0
    backend.eager_connect_single_device(torch.device("cuda", 0))
    assert backend._comm_ptr() == nccl.calls("Init")[0].comm
    with torch.cuda.device(1):
        assert backend._comm_ptr() == 0
    dist.destroy_process_group()
    with pytest.raises(dist.DistBackendError):
        backend._comm_ptr()


@on_unkind()
def test_our_group_overrides_every_call_that_torch_distributed_makes_on_a_group():
    import torch.distributed as dist

    from ncclink.torch._process_group import NcclinkGroup

    called = set(re.findall(r"\bgroup\.(\w+)\(", inspect.getsource(dist.distributed_c10d)))
    inherited = {
        name
        for name in called
        if hasattr(dist.ProcessGroup, name) and not inspect.isfunction(getattr(NcclinkGroup, name))
    }
    assert len(called) > 15 and inherited <= {"rank", "size"}


@on_unkind()
def test_torchs_cpp_reaches_the_overrides_of_a_python_group():
    import torch.distributed as dist

    from ncclink.torch._compat import PythonGroup

    group = PythonGroup(None, 1, 3, "backend")
    group._set_group_name("name")
    assert (group.rank(), group.size(), group.name(), group.group_name) == (1, 3, "backend", "name")
    assert isinstance(group, dist.ProcessGroup)
