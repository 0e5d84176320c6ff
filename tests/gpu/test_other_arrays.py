"""Arrays of libraries for which ncclink has no adapter."""

import os

import numpy as np
import pytest

from tests.support.optional import Missing
from tests.support.processes import GPU_CUPY, on_ranks


@on_ranks(2, (GPU_CUPY,), env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
def test_a_jax_array_is_read_once_it_is_ready_and_never_written(comm, arrays):
    import jax

    if jax.default_backend() != "gpu":
        raise Missing("needs a JAX that can use the GPU")

    @jax.jit
    def slowly(ones, value):
        """Every product is exactly `ones` again."""
        product = jax.lax.fori_loop(0, 200, lambda _, m: m @ ones / len(ones), ones)
        return product[0] * value

    ones = jax.device_put(np.ones((4096, 4096), "f"), jax.local_devices()[comm.device])
    for scale in (1, 2):  # the first round compiles and connects, which hides a wrong order
        out = arrays.put(np.zeros(4096, "f"))
        x = slowly(ones, scale * (comm.rank + 1.0))
        assert comm.all_reduce(x, out) is out
        comm.synchronize()
        assert set(arrays.get(out).tolist()) == {3 * scale}
    for write in (lambda: comm.all_reduce(x), lambda: comm.all_reduce(out, x)):
        with pytest.raises(ValueError, match="read-only"):
            write()
    assert set(np.asarray(x).tolist()) == {2 * (comm.rank + 1)}


@on_ranks(2, (GPU_CUPY,))
def test_a_numba_array_is_an_input_and_an_output_with_or_without_a_stream(comm, arrays):
    from numba import cuda

    if "STANDIN_SIMULATES" in os.environ or not cuda.is_available():
        raise Missing("needs a Numba that can use the GPU")
    cuda.select_device(comm.device)
    own = np.full(1024, comm.rank + 1, "f")
    x, out = cuda.to_device(own), arrays.put(np.zeros(1024, "f"))
    comm.all_reduce(x, out)
    comm.synchronize()
    assert set(arrays.get(out).tolist()) == {3}
    for stream in (0, cuda.stream()):
        x = comm.all_reduce(cuda.to_device(own, stream=stream))
        comm.synchronize()
        host = x.copy_to_host(stream=stream)
        cuda.synchronize()
        assert set(host.tolist()) == {3}
