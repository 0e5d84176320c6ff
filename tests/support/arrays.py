"""One way to put NumPy values into each kind of array and to read them back."""

import numpy as np

from ncclink._numpy import dtype_named


def host_array(values, dtype):
    """It imports ml_dtypes only for a name that needs it: that takes each process over a second."""
    return np.array(values, dtype_named(dtype) if isinstance(dtype, str) else dtype)


class NumpyArrays:
    def put(self, values, dtype=None):
        return host_array(values, dtype)

    def get(self, x):
        return x


class TorchArrays:
    """It only copies, because kernels do nothing under the CUDA stand-in."""

    def __init__(self, device):
        self.device = device

    def put(self, values, dtype=None):
        import torch

        host = host_array(values, dtype)
        tensor = torch.empty(host.shape, dtype=getattr(torch, host.dtype.name))
        if host.size:
            tensor.view(-1).view(torch.uint8).numpy()[:] = host.reshape(-1).view(np.uint8)
        return tensor.to(self.device)

    def get(self, x):
        import torch

        dtype = dtype_named(str(x.dtype).removeprefix("torch."))
        if not x.numel():
            return np.empty(x.shape, dtype)
        return x.cpu().view(-1).view(torch.uint8).numpy().view(dtype).reshape(x.shape)


class CupyArrays:
    def put(self, values, dtype=None):
        import cupy

        host = host_array(values, dtype)
        array = cupy.empty(host.shape, host.dtype)
        array.set(host)
        return array

    def get(self, x):
        return x.get()


def cupy_over(host, device=0):
    """A CuPy array on a NumPy array's memory: the only kind that CuPy has without a GPU."""
    import cupy

    memory = cupy.cuda.UnownedMemory(host.ctypes.data, host.nbytes, host, device_id=device)
    return cupy.ndarray(host.shape, host.dtype, cupy.cuda.MemoryPointer(memory, 0))


def cupy_stream(cuda):
    """A `Stream` that owns a stream of the stand-in's. CuPy's own constructor needs a GPU."""
    import cupy

    class Owner(cupy.cuda.Stream):
        def __init__(self):
            self.ptr, self.device_id = cuda.new_stream(), 0

        def __del__(self):
            cuda.destroy_stream(self.ptr)

    return Owner()


def cupy_communicator(size, rank, uid):
    """CuPy's own communicator. CuPy 13 takes the id as a tuple, and CuPy 14 as bytes."""
    import cupy.cuda.nccl as nccl

    if isinstance(nccl.get_unique_id(), tuple):
        uid = tuple(np.frombuffer(uid, np.int8).tolist())
    return nccl.NcclCommunicator(size, uid, rank)
