"""A captured collective, between kernels, at each replay."""

import gc

import numpy as np
import pytest

import ncclink
from tests.gpu.libraries import library_of
from tests.support.processes import GPU, GPU_TORCH, on_ranks


def check_replays(comm, arrays, engine, reduce):
    library = library_of(engine)
    stream, x = library.new_stream(), arrays.put(np.zeros(1024, "f"))

    def work(x=x):
        x += comm.rank + 1
        reduce(x)
        x *= 2

    library.synchronize()
    with library.using(stream):
        work()  # connects the ranks and loads the kernels, which a capture cannot
    library.synchronize()
    replay = library.capture(stream, work)
    comm.synchronize(60)  # captured work is not awaited, since it may never run
    value = 6
    for _ in range(3):
        assert set(arrays.get(x).tolist()) == {value}
        replay()
        library.synchronize()
        value = 2 * (2 * value + 3)
    assert set(arrays.get(x).tolist()) == {value}
    del replay
    gc.collect()
    comm.close(60)  # which NCCL allows only once the graph is gone


@pytest.mark.parametrize("blocking", [True, False])
@on_ranks(2, GPU)
def test_a_graph_replays_a_call_and_the_kernels_around_it(arrays, engine, blocking):
    comm = ncclink.init(config=ncclink.Config(blocking=blocking))
    check_replays(comm, arrays, engine, comm.all_reduce)


@on_ranks(2, (GPU_TORCH,))
def test_a_graph_replays_an_op(comm, arrays, engine):
    check_replays(comm, arrays, engine, lambda x: x.copy_(ncclink.ops.all_reduce(x, comm)))
