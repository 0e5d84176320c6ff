"""Growth in memory, descriptors and threads, on two ranks of the host library.

Each figure is taken after a warm-up, on the worse of the two.
"""

import itertools

import ncclink
from bench.report import Row
from tests.support.usage import Usage, growth

ALLOWED_KIBIBYTES = 256  # the allocator's own noise


def _measure(comm: ncclink.Communicator) -> dict[str, Usage]:
    import numpy
    import torch

    small, large = numpy.zeros(1, "f"), numpy.ones(64 << 20, "f")

    def cycle() -> None:
        uid = comm.broadcast(numpy.frombuffer(ncclink.unique_id(), "B").copy(), root=0)
        with ncclink.Communicator.create(comm.size, comm.rank, uid.tobytes()) as other:
            other.all_reduce(small)

    def named_cycle() -> None:
        with comm.split(0) as other:
            ncclink.ops.register(other, next(names))
            ncclink.ops.all_reduce(tensor, other)

    tensor, names = torch.zeros(1), (f"group {number}" for number in itertools.count())
    messages = iter([large[: 1 << 20], large])
    return {
        "a million calls": growth(lambda: comm.all_reduce(small), 1_000_000, 1000),
        "a thousand create/close cycles": growth(cycle, 1000, 50),
        "100,000 ops": growth(lambda: ncclink.ops.all_reduce(tensor, comm), 100_000, 1000),
        "a thousand registered and closed groups": growth(named_cycle, 1000, 1000),
        "a 256 MiB message after a 4 MiB one": growth(
            lambda: comm.all_reduce(next(messages)), 1, 1
        ),
    }


def rows() -> list[Row]:
    ranks = ncclink.testing.run(_measure, 2, 600, host=True)
    results = []
    for work in ranks[0]:
        worst = Usage(*map(max, *(rank[work] for rank in ranks)))
        flat = (
            worst.kibibytes <= ALLOWED_KIBIBYTES and worst.descriptors <= 0 and worst.threads <= 0
        )
        measured = (
            f"{worst.kibibytes:+} KiB, {worst.descriptors:+} descriptors, {worst.threads:+} threads"
        )
        results.append(Row(f"memory: {work}", measured, "flat", flat))
    return results
