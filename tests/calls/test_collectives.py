"""Results, against NumPy's on one process. The same bodies run on real GPUs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ncclink
from tests.support.arrays import host_array
from tests.support.processes import GPU, GPU_TORCH, HOST, OLD_HOST, STANDIN, TORCH_CPU, on_ranks

EVERYWHERE = (HOST, OLD_HOST, TORCH_CPU, STANDIN, *GPU)
INTEGERS = ["int8", "uint8", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "float32", "float64"]
NARROW_FLOATS = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
REDUCERS = {"sum": np.sum, "prod": np.prod, "min": np.min, "max": np.max, "avg": np.mean}


def inputs(size, shape, dtype="float32"):
    """Every rank's input, the same in every process."""
    return np.random.default_rng(7).integers(0, 100, (size, *shape)).astype(dtype)


def check_every_collective(comm, arrays, shape):
    size, rank, root = comm.size, comm.rank, comm.size - 1
    data = inputs(size, shape)
    total, joined = data.sum(0), np.concatenate(data)

    def result(method, **options):
        out = method(arrays.put(data[rank]), **options)
        comm.synchronize()
        return None if out is None else arrays.get(out)

    def part(whole):
        return np.split(whole, size)[rank]

    assert_array_equal(result(comm.all_reduce), total, strict=True)
    assert_array_equal(result(comm.broadcast, root=root), data[root], strict=True)
    assert_array_equal(result(comm.all_gather), joined, strict=True)
    assert_array_equal(result(comm.reduce_scatter), part(total), strict=True)
    assert_array_equal(result(comm.scatter, root=root), part(data[root]), strict=True)
    assert_array_equal(result(comm.all_to_all), np.concatenate([part(d) for d in data]))
    reduced, gathered = result(comm.reduce, root=root), result(comm.gather, root=root)
    if rank == root:
        assert_array_equal(reduced, total, strict=True)
        assert_array_equal(gathered, joined, strict=True)
    else:
        assert reduced is None and gathered is None


@on_ranks(2, EVERYWHERE)
def test_every_collective_on_small_large_and_empty_arrays(comm, arrays):
    for shape in [(4, 3), (2 * 100_003,), (0, 3), (2, 0)]:
        check_every_collective(comm, arrays, shape)


@on_ranks(1)
def test_every_collective_on_one_rank(comm, arrays):
    check_every_collective(comm, arrays, (4, 3))


@on_ranks(3, (HOST, OLD_HOST, *GPU))
def test_every_collective_on_three_ranks(comm, arrays):
    check_every_collective(comm, arrays, (3 * 50_001,))


@on_ranks(2, (HOST, OLD_HOST, *GPU), blocking=False)
def test_every_collective_on_a_nonblocking_communicator(comm, arrays):
    check_every_collective(comm, arrays, (4, 3))
    comm.barrier()


@on_ranks(2, (HOST, *GPU))
def test_the_array_that_was_written_is_returned(comm, arrays):
    x, out = arrays.put([1.0, 2.0]), arrays.put([0.0, 0.0])
    assert comm.all_reduce(x, out) is out
    assert arrays.get(x).tolist() == [1, 2] and arrays.get(out).tolist() == [2, 4]
    assert comm.all_reduce(x) is x
    assert comm.broadcast(x, root=0) is x
    assert comm.reduce(x, out, root=0) is (out if comm.rank == 0 else None)
    assert arrays.get(out).tolist() == ([4, 8] if comm.rank == 0 else [2, 4])


@on_ranks()
def test_a_part_of_the_output_can_be_the_input(comm, arrays):
    own = slice(2 * comm.rank, 2 * comm.rank + 2)
    whole = arrays.put(np.full(4, comm.rank + 1.0))
    assert arrays.get(comm.all_gather(whole[own], whole)).tolist() == [1, 1, 2, 2]
    comm.reduce_scatter(whole, whole[own])
    assert arrays.get(whole)[own].tolist() == [2 * (comm.rank + 1)] * 2


@on_ranks(2, (HOST, OLD_HOST, *GPU))
def test_scatter_reads_only_shape_and_type_off_the_root(comm, arrays):
    x, out = arrays.put(np.arange(4.0)), arrays.put([9.0, 9.0])
    expected = [2 * comm.rank, 2 * comm.rank + 1]
    comm.scatter(x if comm.rank == 0 else None, out, root=0)
    assert arrays.get(out).tolist() == expected
    strided = arrays.put(np.full(8, -1.0))[::2]
    assert arrays.get(comm.scatter(x if comm.rank == 0 else strided, root=0)).tolist() == expected


def check_reductions(comm, arrays, dtypes):
    # Small powers of two and their sums are exact in every type.
    data = np.array([[1, 2, 4, 0, 2], [1, 4, 2, 2, 0]])
    for dtype in dtypes:
        for op, reducer in REDUCERS.items():
            if op == "avg" and dtype in ("int8", "uint8"):  # which is refused
                continue
            x = comm.all_reduce(arrays.put(data[comm.rank], dtype), op=op)
            assert_array_equal(arrays.get(x), reducer(data, 0).astype(dtype), f"{dtype} {op}")


@on_ranks(2, (HOST, *GPU))
def test_every_reduction_of_every_common_type(comm, arrays):
    check_reductions(comm, arrays, INTEGERS + FLOATS)


@on_ranks(2, (HOST, GPU_TORCH))
def test_bfloat16_and_float8_are_taken_directly(comm, arrays):
    x = comm.all_reduce(arrays.put([(1.5, 2.25)[comm.rank]], "bfloat16"))
    assert arrays.get(x).dtype.name == "bfloat16" and float(arrays.get(x)[0]) == 3.75
    check_reductions(comm, arrays, NARROW_FLOATS)


@on_ranks(1, (HOST, GPU_TORCH))
def test_float8_can_be_averaged_on_one_rank(comm, arrays):
    x = comm.all_reduce(arrays.put([1.5], "float8_e4m3fn"), op="avg")
    assert float(arrays.get(x)[0]) == 1.5


@on_ranks(2, (HOST, *GPU))
def test_bool_reduces_as_or_and_and_with_bytes_of_0_or_1(comm, arrays):
    own = [[True, True, False, False], [True, False, True, False]][comm.rank]
    either, both = [1, 1, 1, 0], [1, 0, 0, 0]
    for op, expected in {"sum": either, "max": either, "prod": both, "min": both}.items():
        x = comm.all_reduce(arrays.put(own), op=op)
        assert arrays.get(x).view(np.uint8).tolist() == expected
    assert arrays.get(comm.broadcast(arrays.put(own), root=1)).tolist() == [1, 0, 1, 0]


@on_ranks(2, (HOST, TORCH_CPU, *GPU))
def test_complex_numbers_travel_as_pairs(comm, arrays):
    for dtype in ("complex64", "complex128"):
        data = (inputs(2, (4,)) + 1j * inputs(2, (4,))[::-1]).astype(dtype)
        x = arrays.put(data[comm.rank])
        assert_array_equal(arrays.get(comm.all_gather(x)), data.ravel())
        assert_array_equal(arrays.get(comm.reduce_scatter(x)), np.split(data.sum(0), 2)[comm.rank])
        assert_allclose(arrays.get(comm.all_reduce(x, op="avg")), data.mean(0))


@on_ranks(2, (HOST, OLD_HOST))
def test_types_without_arithmetic_in_nccl_are_moved_as_bytes(comm):
    for dtype in ("int16", "uint16", "float8_e4m3fn", "float8_e5m2fnuz"):
        data = host_array([[1, 2], [3, 4]], dtype)
        assert comm.all_gather(data[comm.rank]).tobytes() == data.tobytes()
        assert comm.all_to_all(data[comm.rank]).tobytes() == data[:, comm.rank].tobytes()


@on_ranks(2, (HOST, *GPU))
def test_scalars_gather_into_a_vector_and_reduce_in_their_shape(comm, arrays):
    x = arrays.put(comm.rank + 1.0)
    assert arrays.get(comm.all_gather(x)).tolist() == [1, 2]
    assert arrays.get(comm.all_reduce(x)).shape == () and arrays.get(x) == 3


@on_ranks(2, (HOST, *GPU))
def test_send_and_recv_move_an_array(comm, arrays):
    for count in (0, 3, 300_001):
        data = inputs(1, (count,))[0]
        if comm.rank == 0:
            assert comm.send(arrays.put(data), 1) is None
        else:
            out = arrays.put(np.zeros_like(data))
            assert comm.recv(out, 0) is out
            assert_array_equal(arrays.get(out), data)


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(3)
def test_a_grouped_ring_does_not_deadlock(comm, arrays, blocking):
    with comm.split(0, config=ncclink.Config(blocking=blocking)) as ring:
        out, own = arrays.put(np.zeros(200_000)), arrays.put(np.zeros(2))
        with ncclink.group():
            ring.send(arrays.put(np.full(200_000, ring.rank + 1.0)), (ring.rank + 1) % 3)
            ring.recv(own, ring.rank)
            with ncclink.group():
                ring.recv(out, (ring.rank - 1) % 3)
            ring.send(arrays.put([5.0, 6.0]), ring.rank)
        assert (arrays.get(out) == (ring.rank - 1) % 3 + 1).all()
        assert arrays.get(own).tolist() == [5, 6]


@on_ranks()
def test_one_group_serves_two_communicators_in_any_order(comm, arrays):
    with comm.split(0) as other:
        x, y = arrays.put([1.0]), arrays.put([10.0])
        calls = [(comm, x), (other, y)]
        with ncclink.group():
            for each, array in calls[:: 1 if comm.rank else -1]:
                each.all_reduce(array)
        assert (arrays.get(x)[0], arrays.get(y)[0]) == (2, 20)


@on_ranks(2, (HOST, *GPU))
def test_barrier_waits_for_the_slowest_rank(comm, tmp_path):
    import time

    if comm.rank == 1:
        time.sleep(0.3)
        (tmp_path / "arrived").touch()
    comm.barrier()
    assert (tmp_path / "arrived").exists()


@on_ranks(3)
def test_split_groups_by_color_and_orders_by_key(comm, arrays):
    with comm.split(comm.rank % 2, key=-comm.rank) as child:
        members = arrays.get(child.all_gather(arrays.put([comm.rank]))).tolist()
        assert members == ([1] if comm.rank == 1 else [2, 0])
        assert (child.size, members[child.rank]) == (len(members), comm.rank)
    child = comm.split(None if comm.rank == 0 else 5)
    if comm.rank == 0:
        assert child is None
    else:
        with child:
            assert (child.size, child.rank) == (2, comm.rank - 1)


@on_ranks(blocking=False)
def test_a_child_of_a_nonblocking_parent_outlives_it(comm, arrays):
    with comm.split(0) as child:
        comm.close()
        assert arrays.get(child.all_reduce(arrays.put([2.0])))[0] == 4
