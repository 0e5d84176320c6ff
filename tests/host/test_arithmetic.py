"""Reductions, against NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal

from tests.support.processes import HOST, on_ranks

OPERATIONS = {"sum": np.add, "prod": np.multiply, "min": np.fmin, "max": np.fmax}


@on_ranks(2, [HOST])
def test_narrow_floats_round_as_the_reference_does_for_every_code(comm):
    np.seterr(all="ignore")
    codes = np.arange(2**16, dtype=np.uint16)
    shuffled = np.random.default_rng(1).permutation(codes)
    for name in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"):
        dtype = np.dtype(name)
        # Every pair of float8 codes; every 16-bit code, with a neighbour and with a stranger.
        if dtype.itemsize == 1:
            data = codes.view(np.uint8).reshape(-1, 2).T.copy().view(dtype)
        else:
            data = np.array([np.tile(codes, 2), np.concatenate([codes + 1, shuffled])]).view(dtype)
        wide = data.astype(np.float64)
        expected = {op: operation(*wide) for op, operation in OPERATIONS.items()}
        expected["avg"] = wide.sum(0) / 2
        for op, exact in expected.items():
            if dtype.itemsize == 1:  # a GPU saturates float8
                largest = float(ml_dtypes.finfo(dtype).max)
                exact = np.clip(exact, -largest, largest)
            result = comm.all_reduce(data[comm.rank].copy(), op=op)
            assert_array_equal(result.astype("d"), exact.astype(dtype).astype("d"), f"{name} {op}")


@on_ranks(3, [HOST])
def test_integers_wrap_and_their_average_is_cut_towards_zero(comm):
    for name in ("int8", "uint8", "int32", "uint32", "int64", "uint64"):
        limits = np.iinfo(name)
        data = np.random.default_rng(2).integers(limits.min, limits.max, (3, 2001), name, True)
        for op, operation in OPERATIONS.items():
            result = comm.all_reduce(data[comm.rank].copy(), op=op)
            assert_array_equal(result, operation.reduce(data, 0, name), strict=True)
    assert comm.all_reduce(np.array([-(comm.rank**2), comm.rank**2]), op="avg").tolist() == [-1, 1]


@on_ranks(4, [HOST])
def test_every_rank_gets_the_same_bits_although_order_matters(comm):
    for name in ("float16", "bfloat16", "float32", "float64"):
        x = np.random.default_rng(comm.rank).standard_normal(150_001).astype(name)
        inputs = comm.all_gather(x[None]).astype("d")
        results = comm.all_gather(comm.all_reduce(x)[None])
        assert len({row.tobytes() for row in results}) == 1
        assert np.abs(x.astype("d") - inputs.sum(0)).max() < 8 * float(ml_dtypes.finfo(name).eps)


@on_ranks(2, [HOST])
def test_the_average_of_the_largest_numbers_does_not_overflow(comm):
    for name in ("float16", "bfloat16", "float32", "float64"):
        largest = ml_dtypes.finfo(name).max
        assert comm.all_reduce(np.array([largest], name), op="avg")[0] == largest


@on_ranks(2, [HOST])
def test_an_unaligned_array_is_reduced(comm):
    x = np.zeros(8 * 1000 + 1, np.uint8)[1:].view(np.float64)
    x[:] = comm.rank + 1
    assert not x.flags.aligned and (comm.all_reduce(x) == 3).all()
