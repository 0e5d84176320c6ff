"""Gives torch a config or a communicator. Importing this registers the "ncclink" backend.

**Devices and streams.** A group creates its communicator at once, on `device_id=`. Without that it
takes the default group's GPU, the current one if torch has used it, or the local rank's. It orders
streams as torch's NCCL backend does, and `wait(timeout)` also blocks the CPU. An asynchronous call
keeps its tensors until `wait()`, or without one until its work is done. On the host library,
`barrier` blocks even with `async_op=True`.

**Transfers.** Messages match by their order and not by their tags, which are only compared. Sends
are also ordered with collectives, so put transfers that depend on each other in one
`batch_isend_irecv`. If an exception leaves that call or a `_coalescing_manager` block, the calls
that it had collected are dropped, and later ones run as usual.

**Faults.** If work fails or outlives the timeout unnoticed, the watchdog logs that and ends the
process, as torch's does. With TORCH_NCCL_ASYNC_ERROR_HANDLING=2 it aborts the communicator instead,
and with 0 it only logs. With TORCH_NCCL_BLOCKING_WAIT=1, each wait blocks the CPU, and on a stall
it aborts the communicator and raises. `Work.is_success()` does not report a failure, but
`get_future_result()` does. torch's flight recorder lists every call, but on a GPU it learns of the
end only of asynchronous calls outside a batch.

**Configs.** `pg_options=` takes a `Config`. A collective's `config=` takes a `CallConfig`,
nccl4py's `NCCLCollConfig` or a dict of their fields.

**The handle and NCCL's memory.** On every torch, `group._get_backend(device)` has these members of
torch's NCCL backend:

- `comm_ptr` and `_comm_ptr()` give the `ncclComm_t`, as `unsafe_get_ptr` does, or 0 once the group
  has ended.
- `suspend()`, `resume()` and `memory_stats()` free NCCL's memory, restore it and report it. The
  group's calls raise while it is suspended.
- `mem_allocator` makes a `torch.cuda.MemPool` allocate with NCCL.
- `register_mem_pool(pool, symm=False)` registers a pool's memory, with `symm` as windows, and keeps
  the pool alive until `deregister_mem_pool(pool)`. Unlike torch's backend, ours does not notice
  when a pool grows, so register it again after you have allocated. With `symm`, a pool on another
  allocator may gain only one segment of each size in between.
- `allocate_tensor` and `supports_tensor_alloc` give FSDP2 registered memory, also on GPUs without
  multicast.
"""

from collections.abc import Sequence as _Sequence
from typing import Any as _Any

from .._base._errors import missing_package as _missing_package
from .._bindings import _nccl
from .._communicator import Communicator as _Communicator
from .._config._use import write_into as _write_into

try:
    import torch.distributed as _dist
except ImportError as _error:
    raise _missing_package("torch", "PyTorch", "it with `pip install torch`") from _error

__all__ = ["as_options", "as_process_group"]

if _dist.is_available():
    from ._registration import register_backend as _register_backend

    _register_backend()


def as_options(cfg: object) -> _Any:
    """New `ProcessGroupNCCL.Options` with `cfg`'s fields. One that its struct lacks is an error.

    They can have fields that torch hides. torch 2.15 replaces `comm_name`.
    """
    from ._compat import groups

    options = groups.nccl_backend_type("as_options").Options()
    _write_into("as_options", options, cfg, _nccl.version())
    return options


def as_process_group(comm: _Communicator, *, ranks: _Sequence[int] | None = None) -> _Any:
    """Lends `comm` as a `ProcessGroup`, which can never free it. This needs no peer.

    In that group, torch's `src`, `dst` and `get_rank` mean ranks of `comm`. To use the default
    group's numbers instead, as `DeviceMesh` does, list each rank's number in `ranks`.

    `destroy_process_group(group)` ends the loan. Destroying the default group makes torch forget
    every group, so lend it again afterwards. FSDP2, pipelining and
    `torch.distributed.checkpoint.save` raise without a default group; for a checkpoint, a world of
    one is enough.

    A stall is only logged or raised here, so call `comm.abort()` to free the GPU. If `comm` is a
    view from `with_config`, its config serves every call that has none.
    """
    from ._registration import lend

    return lend(comm, ranks)
