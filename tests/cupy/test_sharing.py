"""Data through both libraries, on the host library and on real GPUs."""

import contextlib
import inspect
import sys

import numpy as np
import pytest

import ncclink
from tests.support.arrays import cupy_communicator, cupy_over
from tests.support.processes import GPU_CUPY, HOST, on_ranks

FLOAT32, SUM, MAX = 7, 0, 2
ENGINES = (HOST, GPU_CUPY)


class Buffer:
    """A CuPy array that can be filled and read with or without a GPU."""

    def __init__(self, arrays, values):
        self.arrays, self.source = arrays, arrays.put(values, "f")
        self.array = cupy_over(self.source) if isinstance(self.source, np.ndarray) else self.source
        self.ptr = self.array.data.ptr

    def values(self):
        return self.arrays.get(self.source).tolist()


def check_raw_methods(c, arrays):
    """CuPy's whole interface on two ranks, for one of its own or one that we lent."""
    rank = c.rank_id()
    x, out, big = (Buffer(arrays, v) for v in ([rank + 1, 10], [0, 0], [0] * 4))
    assert c.size() == 2 and c.check_async_error() is None
    c.allReduce(x.ptr, out.ptr, 2, FLOAT32, SUM, 0)
    assert out.values() == [3, 20]
    c.reduce(sendbuf=x.ptr, recvbuf=out.ptr, count=2, datatype=FLOAT32, op=MAX, root=1, stream=0)
    assert out.values() == [[3, 20], [2, 10]][rank]
    c.broadcast(x.ptr, out.ptr, 2, FLOAT32, 0, 0)
    assert out.values() == [1, 10]
    c.allGather(x.ptr, big.ptr, 2, FLOAT32, 0)
    assert big.values() == [1, 10, 2, 10]
    c.reduceScatter(big.ptr, out.ptr, 2, FLOAT32, SUM, 0)
    assert out.values() == [2 * (rank + 1), 20]
    (c.recv if rank else c.send)(out.ptr, 2, FLOAT32, 1 - rank, 0)
    assert out.values() == [2, 20]
    c.bcast(x.ptr, 2, FLOAT32, 1, 0)
    assert x.values() == [2, 10]


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(2, ENGINES)
def test_a_lent_communicator_is_cupys_in_every_method(comm, arrays, blocking):
    import cupy.cuda.nccl as nccl

    with comm.split(0, config=ncclink.Config(blocking=blocking)) as ours:
        lent = ncclink.cupy.as_communicator(ours)
        assert isinstance(lent, nccl.NcclCommunicator) and lent.comm == ours.unsafe_get_ptr()
        assert lent.device_id() == ours.device
        check_raw_methods(lent, arrays)
        child = lent.commSplit(0, -comm.rank)
        assert child.rank_id() == 1 - comm.rank and lent.commSplit(-1, 0) is None
        check_raw_methods(child, arrays)
        child.destroy()


@on_ranks(2, ENGINES)
def test_cupys_own_communicator_works_unmodified_and_can_be_borrowed(comm, arrays):
    import cupy.cuda.nccl as nccl

    uid = np.array(list(nccl.get_unique_id())).astype(np.uint8)
    uid = arrays.get(comm.broadcast(arrays.put(uid), root=0))
    theirs = cupy_communicator(2, comm.rank, uid.tobytes())
    check_raw_methods(theirs, arrays)
    with ncclink.borrow(theirs) as borrowed:
        assert (borrowed.rank, borrowed.size, borrowed.unsafe_get_ptr()) == (
            comm.rank,
            2,
            theirs.comm,
        )
        x = Buffer(arrays, [comm.rank + 1])
        assert borrowed.all_reduce(x.array, stream=0) is x.array and x.values() == [3]
        check_raw_methods(ncclink.cupy.as_communicator(borrowed), arrays)
    check_raw_methods(theirs, arrays)
    theirs.destroy()


@on_ranks(2, ENGINES)
def test_cupys_own_groups_work_around_lent_calls(comm, arrays):
    import cupy.cuda.nccl as nccl

    lent, x, out = (
        ncclink.cupy.as_communicator(comm),
        Buffer(arrays, [comm.rank]),
        Buffer(arrays, [9]),
    )
    nccl.groupStart()
    lent.send(x.ptr, 1, FLOAT32, 1 - comm.rank, 0)
    lent.recv(out.ptr, 1, FLOAT32, 1 - comm.rank, 0)
    nccl.groupEnd()
    assert out.values() == [1 - comm.rank]


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(2, ENGINES)
def test_the_backend_runs_every_call_of_cupyx_distributed(comm, arrays, blocking):
    sys.modules["mpi4py"] = None  # one with no MPI library would break CuPy's import
    import cupy
    from cupyx.distributed import NCCLBackend

    rank, on = comm.rank, {"stream": cupy.cuda.Stream.null}
    with comm.split(0, config=ncclink.Config(blocking=blocking)) as ours:
        backend = ncclink.cupy.as_backend(ours)
        assert isinstance(backend, NCCLBackend) and backend.rank == rank
        assert ncclink.borrow(backend).unsafe_get_ptr() == ours.unsafe_get_ptr()
        x, out = Buffer(arrays, [rank + 1, 10]), Buffer(arrays, [0, 0])
        rows, other = Buffer(arrays, [[0, 0], [0, 0]]), Buffer(arrays, [[0, 0], [0, 0]])
        backend.all_reduce(x.array, out.array, **on)
        assert out.values() == [3, 20]
        backend.reduce(x.array, out.array, 1, "max", **on)
        backend.broadcast(out.array, 1, **on)
        assert out.values() == [2, 10]
        backend.all_gather(x.array, rows.array, 2, **on)
        assert rows.values() == [[1, 10], [2, 10]]
        backend.reduce_scatter(rows.array, out.array, 2, **on)
        assert out.values() == [2 * (rank + 1), 20]
        (backend.recv if rank else backend.send)(out.array, 1 - rank, **on)
        assert out.values() == [2, 20]
        backend.send_recv(x.array, out.array, 1 - rank, **on)
        assert out.values() == [2 - rank, 10]
        backend.scatter(rows.array, out.array, 0, **on)
        assert out.values() == x.values()
        backend.gather(x.array, other.array, 0, **on)
        assert other.values() == (rows.values() if rank == 0 else [[0, 0], [0, 0]])
        backend.all_to_all(rows.array, other.array, **on)
        assert other.values() == [x.values()] * 2
        backend.barrier()
        backend.stop()
        ours.barrier()
    with pytest.raises(ncclink.ClosedError):
        backend.send_recv(x.array, out.array, 1 - rank, **on)
    assert arrays.get(comm.all_reduce(arrays.put([1.0])))[0] == 2  # no group was left open


@on_ranks(1, [HOST])
def test_every_method_of_this_cupy_is_covered(comm):
    import cupy.cuda.nccl as nccl
    from cupyx.distributed import NCCLBackend

    def public(cls):
        return {name for name in dir(cls) if not name.startswith("_")}

    lent = type(ncclink.cupy.as_communicator(comm))
    assert public(nccl.NcclCommunicator) - set(vars(lent)) == set(), "override CuPy's new methods"
    assert "__init__" in vars(lent)
    for name in public(nccl.NcclCommunicator) - {"comm"}:
        theirs = getattr(nccl.NcclCommunicator, name)
        if signature := (theirs.__doc__ or "").partition("\n")[0].partition(f"{name}(")[2]:
            arguments = [
                a.split("=")[0].split()[-1] for a in signature.rpartition(")")[0].split(",")
            ]
            assert list(inspect.signature(getattr(lent, name)).parameters) == arguments
    assert public(NCCLBackend) == {
        *("all_reduce", "reduce", "broadcast", "reduce_scatter", "all_gather", "send", "recv"),
        *("send_recv", "scatter", "gather", "all_to_all", "barrier", "stop"),
    }, "check whether the new method uses CuPy's groups or its store"


@on_ranks(2, ENGINES)
def test_the_backend_checks_its_arrays_against_each_other(comm, arrays):
    sys.modules["mpi4py"] = None
    import cupy

    backend, on = ncclink.cupy.as_backend(comm), {"stream": cupy.cuda.Stream.null}
    x, out = Buffer(arrays, [[1, 2], [3, 4]]), Buffer(arrays, [[0, 0], [0, 0]])
    flat, peer = x.array.reshape(4), 1 - comm.rank
    comm.unsafe_get_ptr()  # after which NCCL gets each call of a group at once
    for error, message, call, arguments in [
        (ValueError, "C order", backend.all_reduce, (x.array.T, out.array)),
        (ValueError, "C order", backend.all_reduce, (x.array.T, out.array.T)),
        (ValueError, "C order", backend.reduce, (x.array.T, out.array)),
        (ValueError, "C order", backend.broadcast, (x.array.T,)),
        (ValueError, "C order", backend.send, (x.array.T, peer)),
        (ValueError, "C order", backend.recv, (out.array.T, peer)),
        (ValueError, "not contiguous", backend.send_recv, (x.array[0], out.array[:, 0], peer)),
        (ValueError, "C order", backend.send_recv, (x.array, out.array.T, peer)),
        (ValueError, "C order", backend.all_gather, (x.array[0], out.array.T, 2)),
        (ValueError, "count=-1", backend.all_gather, (x.array, out.array, -1)),
        (TypeError, "CuPy array", backend.all_reduce, (np.ones(4, "f"), out.array)),
        (TypeError, "type", backend.all_reduce, (x.array, out.array.view("i"))),
        (ValueError, "larger", backend.all_reduce, (x.array, out.array[0])),
        (ValueError, "larger", backend.reduce_scatter, (x.array, out.array, 4)),
        (ValueError, "overlap", backend.all_reduce, (flat[:3], flat[1:])),
        (ValueError, "overlap", backend.send_recv, (x.array, x.array, peer)),
    ]:
        with pytest.raises(error, match=message):
            call(*arguments, **on)
    assert comm.history() == []
    backend.all_reduce(x.array[0], out.array, **on)  # it may use only the start of an array
    assert out.values() == [[2, 4], [0, 0]]
    backend.reduce_scatter(x.array, out.array, 1, **on)
    assert out.values() == [[2 + 2 * comm.rank, 4], [0, 0]]


@pytest.mark.parametrize("ending", ["close", "abort"])
@on_ranks(2, ENGINES)
def test_a_communicator_may_end_inside_cupys_group(comm, arrays, ending):
    import cupy.cuda.nccl as nccl

    ours, x = comm.split(0), Buffer(arrays, [comm.rank + 1])
    lent = ncclink.cupy.as_communicator(ours)
    nccl.groupStart(), nccl.groupStart()
    lent.allReduce(x.ptr, x.ptr, 1, FLOAT32, SUM, 0)
    getattr(ours, ending)()
    if ending == "close":
        nccl.groupEnd(), nccl.groupEnd()
        assert x.values() == [3]
    else:
        with contextlib.suppress(nccl.NcclError):
            nccl.groupEnd(), nccl.groupEnd()
    assert arrays.get(comm.all_reduce(arrays.put([1.0])))[0] == 2
