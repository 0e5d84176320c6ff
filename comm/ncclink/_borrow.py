"""`borrow`: a `Communicator` on another library's handle."""

from . import _adapters, _opening, _vllm
from ._arguments import device_index, is_torch_non_member, show
from ._communicator import Communicator, open_handle, wrap


def borrow(obj: object, *, device: object = None) -> Communicator:
    """Shares the handle of a torch process group, or a CuPy, nccl4py or vLLM communicator.

    `obj` stays its owner, and is kept alive. If a torch group has no communicator yet, torch
    creates it now, so all the group's ranks must make this call.
    """
    index = device_index("borrow", device)
    loan: _adapters.Loan | None
    if isinstance(obj, Communicator):
        loan = _adapters.Loan(open_handle(obj, "borrow").pointer)
    elif is_torch_non_member(obj):
        raise ValueError(
            "borrow: this rank is not a member of the torch group, so it has no handle; call "
            "borrow, or Communicator.from_process_group, on the group's own ranks only"
        )
    else:
        loan = _adapters.ask("lend_handle", obj, index) or _vllm.lend_handle(obj)
    if loan is None:
        raise TypeError(
            f"borrow: obj must be a torch ProcessGroup, or a CuPy, nccl4py or vLLM communicator, "
            f"not {show(obj)}; torch's default group is torch.distributed.group.WORLD, a mesh's is "
            "mesh.get_group(dim), and an address goes to Communicator.from_ptr"
        )
    return wrap(_opening.adopt("borrow", loan, index), False, obj)
