"""Which GPU a communicator is on."""

from .._base import _arguments
from . import _cuda, _nccl


def gpu_count() -> int:
    """The host library needs no GPU, so it only sees those of a program that uses CUDA."""
    return _cuda.device_count(load=not _nccl.is_host())


def choose_device(caller: str, device: object) -> int:
    index = _arguments.device_index(caller, device)
    count = gpu_count()
    if index is None:
        return _cuda.current_device()
    if 0 < count <= index:
        raise ValueError(
            f"{caller}: device={index} does not exist; pass 0 to {count - 1}, or check "
            "CUDA_VISIBLE_DEVICES"
        )
    return index


def open_gpu(device: int) -> "_cuda.Device | None":
    """A context takes GPU memory, so the host library only uses one that the program has made."""
    return None if _nccl.is_host() and not _cuda.is_in_use(device) else _cuda.open_device(device)


def make_current(device: int) -> None:
    gpu = open_gpu(device)
    if gpu is not None:
        gpu.make_current()
