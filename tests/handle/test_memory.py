"""Nothing grows with use. `bench/` repeats this at full length."""

import numpy as np

import ncclink
from tests.support.processes import HOST, on_ranks
from tests.support.usage import assert_no_leak, growth


@on_ranks(2, [HOST])
def test_calls_groups_and_refusals_leak_nothing(comm):
    x, out = np.zeros(2), np.zeros(2)

    def step():
        comm.all_gather(x)
        with ncclink.group():
            comm.send(x, 1 - comm.rank)
            comm.recv(out, 1 - comm.rank)
        try:
            comm.all_reduce(x, op="none")
        except ValueError:
            ncclink.borrow(comm).close()

    assert_no_leak(step, 20_000, 500)


@on_ranks(2, [HOST])
def test_creating_splitting_and_ending_leak_nothing(comm):
    def step():
        with ncclink.init(config=ncclink.Config(comm_name="same", blocking=False)) as other:
            other.barrier()
            comm.split(0).abort()

    assert_no_leak(step, 200, 50)


@on_ranks(2, [HOST])
def test_the_host_library_needs_no_more_memory_for_a_larger_message(comm):
    x = np.ones(32 << 20, np.uint8)
    messages = iter([x[: 1 << 20], x])

    def step():
        message = comm.all_reduce(next(messages))
        (comm.recv if comm.rank else comm.send)(message, 1 - comm.rank)

    assert growth(step, 1, 1).kibibytes < 4096  # the second message has 31 MiB more
