from ._handle import Handle
from ._waiting import Deadline

def launch_raw(
    handle: Handle,
    caller: str,
    operation: int,
    send: int,
    recv: int,
    count: int,
    nccl_type: int,
    op: int,
    root: int,
    stream: int,
) -> None: ...
def barrier(handle: Handle, stream: object, deadline: Deadline) -> None: ...
