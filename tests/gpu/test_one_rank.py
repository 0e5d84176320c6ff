"""NCCL 2.19 to 2.29.3 drop the tail of a scaled reduction on one rank."""

import numpy as np
from numpy.testing import assert_array_equal

import ncclink
from tests.support.processes import on_ranks


@on_ranks(1)
def test_an_average_and_a_premultiplied_sum_reach_the_last_element(comm, arrays):
    values = np.arange(1, 4098, dtype="f")
    for op, factor in [
        ("avg", 1),
        (ncclink.premul_sum(3.0), 3),
        (ncclink.premul_sum(arrays.put([3.0], "f")), 3),
    ]:
        in_place = comm.all_reduce(arrays.put(values), op=op)
        apart = comm.all_reduce(arrays.put(values), arrays.put(0 * values), op=op)
        scattered = comm.reduce_scatter(arrays.put(values), arrays.put(0 * values), op=op)
        for result in (in_place, apart, scattered):
            assert_array_equal(arrays.get(result), factor * values)
