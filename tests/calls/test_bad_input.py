"""Each refusal names the argument and the cure, comes before NCCL, and leaves all usable."""

import copy
import pickle

import numpy as np
import pytest

import ncclink
from ncclink import Communicator
from tests.doubles.control import InterfaceArray
from tests.support.arrays import cupy_over, host_array
from tests.support.processes import HOST, on_ranks, on_unkind


def check_refusals(nccl, comm, cases):
    for call, error, message in cases:
        before = len(nccl.calls())
        with pytest.raises(error, match=message):
            call()
        assert nccl.names(before) == [], message
    comm.all_reduce(nccl.cuda.array())
    comm.close()
    assert nccl.names()[-4:] == ["AllReduce", "launch", "Finalize", "Destroy"]


@pytest.mark.parametrize("blocking", [True, False])
@on_unkind()
def test_bad_arguments_of_collectives(nccl, blocking):
    comm, array = nccl.create(blocking=blocking), nccl.cuda.array
    x, whole = array(), array(8)

    def at(offset, count, **interface):
        return InterfaceArray(whole.pointer + offset, (count,), **interface)

    nccl.cuda.device = 1
    elsewhere = array()
    nccl.cuda.device = 0
    check_refusals(nccl, comm, [
        (lambda: comm.all_reduce([1.0], x), TypeError, "x must be an array, not a list; pass"),
        (lambda: comm.all_gather(None), TypeError, "x must be an array, not None"),
        (lambda: comm.all_reduce(x, "sum"), TypeError, "out must be an array, not 'sum'"),
        (lambda: comm.all_reduce(x, op="mean"), ValueError, "op='mean' .* pass 'sum', "),
        (lambda: comm.all_reduce(x, op=0), TypeError, "op=0"),
        (lambda: comm.all_reduce(np.ones(4)), ValueError, "host memory.*move it to device 0"),
        (lambda: comm.all_reduce(InterfaceArray(np.ones(4).ctypes.data, (4,))), ValueError, "host"),
        (lambda: comm.all_reduce(elsewhere), ValueError, "x is on device 1, .* on device 0; move"),
        (lambda: comm.all_reduce(array(strides=(8,))), ValueError, r"x is not contiguous.*\(8,\)"),
        (lambda: comm.all_reduce(array(read_only=True)), ValueError, "x is read-only"),
        (lambda: comm.recv(array(read_only=True), 1), ValueError, "out is read-only"),
        (lambda: comm.all_reduce(array(mask=x)), ValueError, "x has a mask"),
        (lambda: comm.all_reduce(array(data=None)), ValueError, "x has a broken"),
        (lambda: comm.all_reduce(InterfaceArray(0, (4,))), ValueError, "null pointer"),
        (lambda: comm.all_reduce(at(2, 4)), ValueError, "not aligned for float32"),
        (lambda: comm.all_reduce(array(typestr=">f4")), TypeError, "x has the type >f4"),
        (lambda: comm.all_reduce(array(typestr="<i2")), ValueError, "op='sum' .* int16; convert"),
        (lambda: comm.all_reduce(array(typestr="<c8"), op="max"), ValueError, "'max' .* complex64"),
        (lambda: comm.all_reduce(array(typestr="<c8"), op="prod"), ValueError, "use 'sum' or"),
        (lambda: comm.all_reduce(array(typestr="|b1"), op="avg"), ValueError, "'avg' .* bool"),
        (lambda: comm.all_reduce(x, array(typestr="<i4")), TypeError, "int32, but x .* float32"),
        (lambda: comm.all_reduce(x, array(5)), ValueError, "out has 5 elements.* of size 4"),
        (lambda: comm.all_gather(x, array(4)), ValueError, "out has 4 elements.* of size 8"),
        (lambda: comm.gather(x, array(4), root=1), ValueError, "of size 8"),
        (lambda: comm.reduce_scatter(x, array(4)), ValueError, "of size 2"),
        (lambda: comm.reduce_scatter(array(3), array(1)), ValueError, r"\(3,\).* multiple of 2"),
        (lambda: comm.all_to_all(array(shape=()), array(1)), ValueError, r"shape \(\)"),
        (lambda: comm.scatter(None, root=1), TypeError, "x must be an array"),
        (lambda: comm.scatter(None, x, root=0), TypeError, "x must be an array"),
        (lambda: comm.all_gather(x), TypeError, r"pass out= of shape \(8,\)"),
        (lambda: comm.all_reduce(at(0, 4), at(4, 4)), ValueError, "overlap.*4 bytes"),
        (lambda: comm.all_gather(at(16, 4), whole), ValueError, "overlap.*part 0 of out"),
        (lambda: comm.reduce_scatter(whole, at(16, 4)), ValueError, "overlap.*part 0 of x"),
        (lambda: comm.all_to_all(x, x), ValueError, "cannot work in place"),
        (lambda: comm.broadcast(x, root=2), ValueError, "root=2 .* 2 ranks, so pass 0 to 1"),
        (lambda: comm.reduce(x, root=-1), ValueError, "root=-1"),
        (lambda: comm.broadcast(x, root=2**70), ValueError, "root="),
        (lambda: comm.broadcast(x, root=0.0), TypeError, "root must be an int, not 0.0"),
        (lambda: comm.send(x, 2), ValueError, "peer=2"),
        (lambda: comm.recv(x, None), TypeError, "peer must be an int"),
        (lambda: comm.send(x, 0), ValueError, r"peer=0 is this rank.*group\(\)"),
        (lambda: comm.all_reduce(x, stream="main"), TypeError, "stream must be .*, not 'main'"),
        (lambda: comm.all_reduce(x, stream=True), TypeError, "stream must be"),
        (lambda: comm.barrier(stream=-1), ValueError, "stream=-1"),
        (lambda: comm.split(-1), ValueError, "color=-1 .* None to join no group"),
        (lambda: comm.split(0, "a"), TypeError, "key must be an int"),
        (lambda: comm.synchronize(-1), ValueError, "timeout=-1"),
        (lambda: comm.close(float("nan")), ValueError, "timeout=nan"),
        (lambda: comm.close("1s"), TypeError, "timeout must be seconds"),
    ])  # fmt: skip


@on_unkind()
def test_bad_arguments_of_constructors(nccl):
    comm, uid, create = nccl.create(), ncclink.unique_id(), Communicator.create
    check_refusals(nccl, comm, [
        (lambda: create(2, 2, uid), ValueError, "rank=2 .* size=2, pass a rank from 0 to 1"),
        (lambda: create(2, -1, uid), ValueError, "rank=-1"),
        (lambda: create(0, 0, uid), ValueError, "size=0 .* at least 1"),
        (lambda: create("2", 0, uid), TypeError, "size must be an int, not '2'"),
        (lambda: create(2, 0, uid[:-1]), ValueError, "uid has 127 bytes, not 128"),
        (lambda: create(2, 0, (0,) * 129), ValueError, "uid has 129 bytes"),
        (lambda: create(2, 0, (300,) * 128), ValueError, "uid=300"),
        (lambda: create(2, 0, 128), TypeError, "uid must be bytes, not 128"),
        (lambda: create(2, 0, uid.hex()), TypeError, "uid must be bytes"),
        (lambda: create(2, 0, uid, device=2), ValueError, "device=2 does not exist; pass 0 to 1"),
        (lambda: create(2, 0, uid, device="cpu"), ValueError, "device='cpu' is not a GPU"),
        (lambda: create(2, 0, uid, config={}), TypeError, "config must be"),
        (lambda: Communicator.from_store({}, 2, 0), TypeError, "store must have set and get"),
        (lambda: Communicator.from_process_group(None), TypeError, "pg must be .*WORLD"),
        (lambda: Communicator.from_ptr(0), ValueError, "address=0 .* not null"),
        (lambda: Communicator.from_ptr(4096), ValueError, "address 0x1000 is not readable"),
        (lambda: ncclink.borrow(uid), TypeError, "obj must be .*, not a bytes"),
        (lambda: ncclink.borrow(comm, device=1), ValueError, "device=1, but .* device 0"),
        (lambda: Communicator(), TypeError, "use Communicator.create"),
        (lambda: Communicator.__new__(Communicator).barrier(), ncclink.ClosedError, "closed"),
        (lambda: pickle.dumps(comm), TypeError, "cannot be pickled"),
        (lambda: copy.copy(comm), TypeError, "cannot be pickled or copied"),
    ])  # fmt: skip


@on_unkind()
def test_every_form_of_an_id_gives_nccl_the_same_128_bytes(nccl):
    uid = ncclink.unique_id()
    assert len(uid) == 128 and uid[0] == 0 and uid[127] > 127
    signed = tuple(np.frombuffer(uid, np.int8).tolist())
    for form in (uid, bytearray(uid), tuple(uid), signed, np.frombuffer(uid, np.int8)):
        Communicator.create(1, 0, form).close()
    assert [call.uid for call in nccl.calls("Init")] == [uid] * 5


@pytest.mark.parametrize("shortcuts", [True, False])
@on_unkind()
def test_torch_tensors_that_nccl_would_misread(nccl, shortcuts):
    import torch
    from torch._subclasses import FakeTensorMode

    from ncclink.torch._compat import tensors

    assert tensors.find_shortcuts().record_stream, "torch changed: calls are now slower"
    if not shortcuts:
        tensors.find_shortcuts = lambda: None
    comm = nccl.create()

    def empty(*shape, **options):
        return torch.empty(shape, device="cuda", **options)

    freed = empty(100)
    freed_view = freed[8:]
    freed.untyped_storage().resize_(0)
    with FakeTensorMode():
        fake = empty(4)
    weight, complex_one = empty(4, requires_grad=True), empty(1, dtype=torch.cfloat)
    with torch.no_grad():
        comm.all_reduce(weight)
    comm.all_reduce(weight, empty(4))
    comm.all_reduce(empty(4, 1).t())  # an axis of length 1 may have any stride
    check_refusals(nccl, comm, [
        (lambda: comm.all_reduce(empty(3, 4).t()), ValueError,
         r"x is not contiguous \(shape \(4, 3\), strides \(1, 4\)\); pass x.contiguous\(\)"),
        (lambda: comm.broadcast(empty(4, 3)[:, 0], root=0), ValueError, "not contiguous"),
        (lambda: comm.send(empty(1).expand(4), 1), ValueError, "not contiguous"),
        (lambda: comm.all_reduce(empty(4), empty(8)[::2]), ValueError, r"out.contiguous\(\)"),
        (lambda: comm.all_reduce(complex_one.conj()), ValueError, r"conjugate.*x.resolve_conj\(\)"),
        (lambda: comm.send(complex_one.conj().imag, 1), ValueError, r"negative.*x.resolve_neg\(\)"),
        (lambda: comm.all_reduce(freed), ValueError, r"null pointer.*x.to_local\(\)"),
        (lambda: comm.all_reduce(freed_view), ValueError, "null pointer"),
        (lambda: comm.all_reduce(fake), ValueError, "FakeTensor.*null pointer"),
        (lambda: comm.all_reduce(torch.empty(4, device="meta")), ValueError, "meta"),
        (lambda: comm.all_reduce(torch.ones(4).to_sparse()), ValueError, "no plain memory"),
        (lambda: comm.all_reduce(torch.ones(4)), ValueError, "host memory"),
        (lambda: comm.all_reduce(torch.empty(4, device="cuda:1")), ValueError, "on device 1"),
        (lambda: comm.all_reduce(weight), ValueError, "x requires grad.*ncclink.ops"),
        (lambda: comm.recv(torch.nn.Parameter(empty(4)), 1), ValueError, "out requires grad"),
        (lambda: comm.all_reduce(empty(4), stream=torch.cuda.Stream(1)), ValueError, "on device 1"),
    ])  # fmt: skip


@on_ranks(1, [HOST])
def test_a_dtensor_is_refused_and_its_local_part_is_taken(comm):
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo")
    sharded = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
    with pytest.raises(ValueError, match=r"DTensor.*x.to_local\(\)"):
        comm.all_reduce(sharded)
    assert comm.all_gather(sharded.to_local()).tolist() == [1] * 4
    dist.destroy_process_group()


@on_unkind()
def test_cupy_arrays_that_nccl_would_misread(nccl):
    comm, host = nccl.create(), np.zeros((4, 3), "f")
    check_refusals(nccl, comm, [
        (lambda: comm.all_reduce(cupy_over(host).T, stream=0), ValueError, "ascontiguousarray"),
        (lambda: comm.all_reduce(cupy_over(host)[:, 0], stream=0), ValueError, "not contiguous"),
        (lambda: comm.all_reduce(cupy_over(host, device=1), stream=0), ValueError, "on device 1"),
        (lambda: comm.all_reduce(cupy_over(host)), ValueError, "cannot tell .* pass stream="),
    ])  # fmt: skip


@on_ranks(2, [HOST])
def test_a_refused_column_view_leaves_its_neighbours_and_the_communicator_alone(comm):
    matrix = np.full((3, 3), comm.rank + 1.0)
    frozen = np.ones(3)
    frozen.flags.writeable = False
    for x, error in [
        (matrix[:, 0], ValueError),
        (matrix[0, ::-1], ValueError),
        (frozen, ValueError),
        (np.ones(3, ">f4"), TypeError),
        (np.array([None]), TypeError),
        (np.zeros(3, "datetime64[s]"), TypeError),
        (np.float32(1), TypeError),
    ]:
        with pytest.raises(error, match="broadcast: x "):
            comm.broadcast(x, root=0)
    with pytest.raises(TypeError, match="has a mask"):
        comm.all_reduce(np.ma.ones(3))
    assert (matrix == comm.rank + 1).all()
    assert comm.all_reduce(frozen, np.empty(3)).tolist() == [2, 2, 2]


@on_ranks(2, [HOST])
def test_anything_with_dlpack_is_an_array(comm):
    class Wrapper:
        def __init__(self, values):
            self.values = values
            self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__

    class Legacy(Wrapper):
        def __init__(self, values):
            super().__init__(values)
            self.__dlpack__ = lambda stream=None: values.__dlpack__()

    for kind in (Wrapper, Legacy):
        x, out = kind(np.arange(4.0)), kind(np.zeros(2))
        assert comm.reduce_scatter(x, out) is out
        assert out.values.tolist() == [4 * comm.rank, 4 * comm.rank + 2]
        with pytest.raises(ValueError, match="not contiguous"):
            comm.all_reduce(kind(np.zeros(4)[::2]))
    with pytest.raises(ValueError, match="read-only"):
        comm.all_reduce(Wrapper(np.frombuffer(bytes(8))))


@on_unkind(22304)
def test_float8_is_moved_but_not_reduced_on_an_nccl_without_it(nccl):
    import torch

    with nccl.create() as comm:
        x = torch.empty(4, dtype=torch.float8_e5m2, device="cuda")
        with pytest.raises(ncclink.UnsupportedError, match="needs NCCL 2.24.3, but 2.23.4"):
            comm.all_reduce(x)
        comm.broadcast(x, root=0)
        assert [(call.type, call.count) for call in nccl.calls("Broadcast")] == [(1, 4)]


@on_unkind()
def test_float8_is_not_reduced_on_a_gpu_without_it(nccl):
    nccl.cuda.compute_major = 8
    comm = nccl.create()
    x = cupy_over(host_array([0] * 4, "float8_e4m3fn"))
    refusal = (lambda: comm.all_reduce(x, stream=0), ncclink.UnsupportedError, "capability 9.0")
    check_refusals(nccl, comm, [refusal])


@pytest.mark.parametrize("version", [21801, 22707, 22803])
@on_unkind()
def test_collectives_that_an_old_nccl_lacks_become_grouped_transfers(nccl, version):
    x, out = nccl.cuda.array(4), nccl.cuda.array(4)
    with nccl.create() as comm:
        start = len(nccl.calls())
        comm.all_to_all(x, out)
        if version >= 22803:
            assert nccl.names(start) == ["AlltoAll", "launch"]
            return
        assert nccl.names(start) == ["GroupStart", *["Send", "Recv"] * 2, "GroupEnd", "launch"]
        sends = [(call.root, call.send - x.pointer, call.count) for call in nccl.calls("Send")]
        assert sends == [(0, 0, 2), (1, 8, 2)]
        nccl.fail_next("Send")
        with pytest.raises(ncclink.NcclError, match="all_to_all"):
            comm.all_to_all(x, out)
        assert nccl.names()[-1] == "GroupEnd"
