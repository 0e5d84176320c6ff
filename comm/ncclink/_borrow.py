"""`borrow`: a `Communicator` on another library's handle."""

from . import _adapters, _lifecycle
from ._arguments import show
from ._communicator import Communicator, wrap


def borrow(obj: object, *, device: object = None) -> Communicator:
    """Shares the handle of a CuPy communicator, which stays its owner and is kept alive."""
    if isinstance(obj, Communicator):
        found = obj.unsafe_get_ptr(), None
    else:
        found = _adapters.ask("lend_handle", obj)
    if found is None:
        raise TypeError(
            f"borrow: obj must be a CuPy NcclCommunicator or NCCLBackend, not {show(obj)}; for a "
            "torch group use Communicator.from_process_group, and for an address from_ptr"
        )
    address, is_alive = found
    return wrap(_lifecycle.adopt("borrow", address, device, is_alive), False, obj)
