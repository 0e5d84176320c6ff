"""One way to use streams, a slow kernel and graphs in torch and in CuPy."""

import numpy as np

from tests.support.processes import GPU_CUPY

A_SECOND = 2_000_000_000  # about, in cycles
A_MOMENT = A_SECOND // 8  # enough for wrong code to go wrong
_SPIN = """
extern "C" __global__ void spin(long long cycles) {
    long long start = clock64();
    while (clock64() - start < cycles) {}
}
"""
COUNT = 1 << 14


def filled(arrays, value):
    return arrays.put(np.full(COUNT, value, "f"))


def distinct(arrays, x):
    return set(arrays.get(x).tolist())


class Torch:
    def __init__(self):
        import torch

        self.cuda = torch.cuda
        self.new_stream, self.using = torch.cuda.Stream, torch.cuda.stream
        self.spin, self.synchronize = torch.cuda._sleep, torch.cuda.synchronize

    def is_busy(self, stream):
        return not stream.query()

    def address(self, x):
        return x.data_ptr()

    def copy(self, target, source):
        target.copy_(source)

    def capture(self, stream, work):
        """Returns a function that replays it. The graph lives as long as that function."""
        graph = self.cuda.CUDAGraph()
        with self.cuda.graph(graph, stream=stream):
            work()
        return graph.replay


class Cupy:
    def __init__(self):
        import cupy

        self.cuda, self.copy = cupy.cuda, cupy.copyto
        self.synchronize = cupy.cuda.runtime.deviceSynchronize
        kernel = cupy.RawKernel(_SPIN, "spin")
        self.spin = lambda cycles: kernel((1,), (1,), (cupy.int64(cycles),))

    def new_stream(self):
        return self.cuda.Stream(non_blocking=True)  # as torch's are: the default one orders nothing

    def address(self, x):
        return x.data.ptr

    def using(self, stream):
        return stream

    def is_busy(self, stream):
        return not stream.done

    def capture(self, stream, work):
        with stream:
            stream.begin_capture()
            work()
            graph = stream.end_capture()
        return lambda: graph.launch(stream)


def library_of(engine):
    return Cupy() if engine == GPU_CUPY else Torch()


def rounds(library, stream, cycles=A_SECOND):
    """Yields whether `stream` is now behind a slow kernel: first not, then so.

    The first round connects the ranks and loads the kernels. Either can wait for the whole GPU,
    which would put even wrong code in order.
    """
    for slow in (False, True):
        library.synchronize()
        with library.using(stream):
            library.spin(cycles if slow else 1)
        yield slow
