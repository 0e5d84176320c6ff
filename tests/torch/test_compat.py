"""What ncclink relies on in torch's private parts. A failure here names what changed."""

import inspect
import re

import pytest

import ncclink
from tests.support.processes import on_unkind
from tests.torch.test_borrowing import lazy_options


@on_unkind()
def test_comm_ptr_is_null_until_connected_and_tells_when_the_group_has_ended(nccl):
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl", pg_options=lazy_options())
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    assert backend._comm_ptr() == 0
    assert ncclink.borrow(dist.group.WORLD).unsafe_get_ptr() == nccl.calls("Init")[0].comm
    with torch.cuda.device(1):
        assert (backend._comm_ptr() == 0) == (backend.name() == "nccl")
    dist.destroy_process_group()
    if backend.name() == "nccl":
        with pytest.raises(dist.DistBackendError):
            backend._comm_ptr()
    else:
        assert (backend.name(), backend.comm_ptr) == ("nccl2", 0)


@on_unkind()
def test_our_backend_overrides_every_call_that_torch_makes_on_it(nccl):
    import torch
    import torch.distributed as dist

    from ncclink.torch._backend._versions import NcclinkBackend

    (base,) = (cls for cls in NcclinkBackend.__mro__ if "_pybind11_conduit_v1_" in vars(cls))
    assert (base is not dist.ProcessGroup) == (torch.__version__ >= "2.16")
    called = set(re.findall(r"\bgroup\.(\w+)\(", inspect.getsource(dist.distributed_c10d)))
    inherited = {
        name
        for name in called
        if hasattr(base, name) and not inspect.isfunction(getattr(NcclinkBackend, name))
    }
    # The last two reach `start_coalescing` and `end_coalescing`.
    assert len(called) > 15
    assert inherited <= {"rank", "size", "_start_coalescing", "_end_coalescing"}

    with nccl.create(3, 1) as comm:
        group = ncclink.torch.as_process_group(comm)
        facts = group.rank(), group.size(), group.name(), group.group_name
        assert facts == (1, 3, "ncclink", "ncclink_0")
