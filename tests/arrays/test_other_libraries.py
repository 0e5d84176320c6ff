"""The objects of libraries that ncclink has no dependency on: JAX, Numba, vLLM and ctypes."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import ncclink
from tests.support.processes import HOST, on_ranks, on_unkind


@on_ranks(2, [HOST], env={"JAX_PLATFORMS": "cpu"})
def test_a_jax_array_is_read_once_it_is_computed_and_never_written(comm):
    import jax
    import jax.numpy as jnp

    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, y: y @ x, x)[0, :2])
    x, out = slow(jnp.eye(400)) * (comm.rank + 1), np.zeros(2, "f")
    assert comm.all_reduce(x, out).tolist() == [3, 0]
    for write in (
        lambda: comm.all_reduce(x),
        lambda: comm.all_reduce(out, x),
        lambda: comm.broadcast(x, root=0),
        lambda: comm.recv(x, 1 - comm.rank),
    ):
        with pytest.raises(ValueError, match="read-only"):
            write()
    with pytest.raises(TypeError, match=r"pass out= of shape \(4,\)"):
        comm.all_gather(x)
    assert x.tolist() == [comm.rank + 1, 0]

    with ncclink.group():
        comm.all_reduce(x, out)
        jax.jit(lambda x: x + 10, donate_argnums=0)(x).block_until_ready()
    assert out.tolist() == [3, 0]


@on_ranks(1, [HOST])
def test_an_old_capsule_does_not_hide_that_a_buffer_is_read_only(comm):
    memory = np.zeros(4, "B")

    class Frozen(bytes):
        __dlpack_device__ = memory.__dlpack_device__

        def __dlpack__(self):
            return memory.__dlpack__()

    assert comm.all_reduce(Frozen(4), np.ones(4, "B")).tolist() == [0] * 4
    with pytest.raises(ValueError, match="read-only"):
        comm.all_reduce(Frozen(4))


@on_unkind()
def test_a_numba_array_follows_its_own_stream_or_the_default_one(nccl):
    from numba.cuda.cudadrv.devicearray import DeviceNDArray
    from numba.cuda.cudadrv.driver import MemoryPointer, Stream

    def numba_array(stream):
        memory = MemoryPointer(None, ctypes.c_void_p(nccl.cuda.array().pointer), 16)
        return DeviceNDArray((4,), (4,), np.float32, stream, memory)

    side = nccl.cuda.new_stream()
    with nccl.create() as comm:
        comm.all_reduce(numba_array(0))
        comm.all_reduce(numba_array(Stream(None, ctypes.c_void_p(side), None)))
        assert [call.stream for call in nccl.calls("AllReduce")] == [0, side]
        with pytest.raises(ValueError, match="order the two"):
            comm.all_reduce(numba_array(0), nccl.cuda.array(stream=side))


@on_unkind()
def test_an_input_that_needs_no_stream_follows_the_result_and_is_held(nccl):
    side, x = nccl.cuda.new_stream(), nccl.cuda.array(stream=None)
    watcher, nccl.peer_dead = weakref.ref(x), True
    with nccl.create() as comm:
        comm.all_reduce(x, nccl.cuda.array(stream=side))
        comm.send(nccl.cuda.array(stream=None), 1)
        del x
        assert [call.stream for call in nccl.calls("AllReduce", "Send")] == [side, 0] and watcher()
        nccl.cuda.complete_all()
    assert watcher() is None


@on_unkind()
def test_an_address_can_be_a_ctypes_pointer(nccl):
    config = ncclink.Config(max_ctas=3)
    assert ncclink.Config.from_ptr(ctypes.c_void_p(config.unsafe_get_ptr())) == config
    with nccl.create(3, 2) as comm:
        assert ncclink.Communicator.from_ptr(ctypes.c_void_p(comm.unsafe_get_ptr())).rank == 2
    with pytest.raises(ValueError, match="not null"):
        ncclink.Communicator.from_ptr(ctypes.c_void_p())


class PyNcclCommunicator:
    """The attributes of vLLM's class, which is too large a package to install for one test."""

    def __init__(self, library):
        class Id(ctypes.Structure):
            _fields_ = [("bytes", ctypes.c_char * 128)]

        self.nccl = type("NCCLLibrary", (), {"lib": ctypes.CDLL(library)})()
        self.comm, self.available, self._suspended = ctypes.c_void_p(), True, False
        assert self.nccl.lib.ncclGetUniqueId(ctypes.byref(uid := Id())) == 0
        assert self.nccl.lib.ncclCommInitRank(ctypes.byref(self.comm), 1, uid, 0) == 0

    def destroy(self):
        self.nccl.lib.ncclCommAbort(self.comm)
        self.available = False


@on_unkind()
def test_vllms_communicator_is_borrowed_for_as_long_as_it_lives(nccl):
    from ncclink._bindings._locate import HOST_LIBRARY

    comm, x = ncclink.borrow(PyNcclCommunicator("libnccl.so.2")), nccl.cuda.array()
    gc.collect()
    comm.all_reduce(x)
    assert nccl.calls("AllReduce")[0].comm == nccl.calls("Init")[0].comm

    comm = ncclink.borrow(theirs := PyNcclCommunicator("libnccl.so.2"))
    theirs._suspended = True
    with pytest.raises(ncclink.Error, match="suspended"):
        comm.all_reduce(x)
    theirs._suspended = False
    comm.all_reduce(x)
    theirs.destroy()
    for use in (lambda: comm.all_reduce(x), lambda: ncclink.borrow(theirs)):
        with pytest.raises(ncclink.ClosedError):
            use()
    with pytest.raises(ncclink.LibraryError, match="vLLM calls the NCCL at"):
        ncclink.borrow(PyNcclCommunicator(HOST_LIBRARY))
