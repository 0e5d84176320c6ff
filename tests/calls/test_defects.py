"""Right values from the releases of NCCL that compute wrong ones."""

import ctypes
import itertools
from functools import partial

import numpy as np
import pytest

import ncclink
from tests.support.processes import on_unkind

# Counts that one block, two, five and the most, 32, share unevenly; and some that are even.
COUNTS = (0, 1, 4096, 4097, 8192, 5 * 3280 + 4, 32 * 4100 + 31)


def filled(nccl, values):
    """A device array, and a view of its memory."""
    array = nccl.cuda.array(len(values))
    view = np.ctypeslib.as_array((ctypes.c_float * len(values)).from_address(array.pointer))
    view[:] = values
    return array, view


def in_a_group(call, *arrays, op):
    with ncclink.group():
        call(*arrays, op=op)


def assert_scales(nccl, reduce, factor, counts=COUNTS):
    for count in counts:
        values = np.arange(1, count + 1, dtype="f")
        (x, _), (out, result) = filled(nccl, values), filled(nccl, -values)
        reduce(x, out)
        np.testing.assert_array_equal(result, values * factor)


@pytest.mark.parametrize("version", [21901, 22903, 22907])
@on_unkind()
def test_one_rank_averages_and_scales_every_element(nccl, version):
    for blocking, (op, factor) in itertools.product(
        (True, False), [("avg", 1), (ncclink.premul_sum(3), 3)]
    ):
        with nccl.create(1, blocking=blocking) as comm:
            for call in (comm.all_reduce, partial(comm.reduce, root=0)):
                assert_scales(nccl, partial(call, op=op), factor)
            assert_scales(nccl, partial(in_a_group, comm.reduce_scatter, op=op), factor, COUNTS[1:])
            x, result = filled(nccl, np.ones(4097))
            nccl.clear()
            comm.all_reduce(x, op=op)
            assert (result == factor).all()
            assert len(nccl.calls("AllReduce")) == (2 if factor != 1 and version < 22907 else 1)


@on_unkind(22809)
def test_so_does_a_communicator_lent_to_cupy_or_nccl4py(nccl):
    from cupy.cuda.nccl import NCCL_FLOAT32
    from nccl.core import AVG, FLOAT32

    with nccl.create(1) as comm:
        raw, lent = ncclink.cupy.as_communicator(comm), ncclink.nccl4py.as_communicator(comm)

        def average(x, out):
            raw.allReduce(x.pointer, out.pointer, 4097, NCCL_FLOAT32, int(AVG), 0)

        assert_scales(nccl, average, 1, [4097])
        for op, factor in [(AVG, 1), (lent.create_pre_mul_sum(3.0, FLOAT32), 3)]:
            for call in (lent.allreduce, partial(lent.reduce, root=0), lent.reduce_scatter):
                assert_scales(nccl, partial(call, op=op), factor, COUNTS[1:])
        lent.destroy()


@on_unkind(22809)
def test_so_do_the_operators_even_on_torchs_own_group(nccl):
    import torch
    import torch.distributed as dist

    from ncclink import ops

    dist.init_process_group("nccl")
    x = torch.ones(4097).cuda()
    with nccl.create(1) as comm:
        for group in (comm, dist.group.WORLD):
            assert torch.equal(ops.all_reduce(x, group, op="avg").cpu(), torch.ones(4097))
    assert [call.op for call in nccl.calls("AllReduce")] == [0, 0]
    dist.destroy_process_group()
