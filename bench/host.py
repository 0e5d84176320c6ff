"""All-reduce on two ranks: the host library beside gloo."""

import time
from collections.abc import Callable

import ncclink
from bench.report import Row, Samples, compare, interleave

ROUNDS = 15
# (label, bytes, calls in a round, how many times faster than gloo we must be)
SIZES = (("4 B", 4, 300, 10), ("64 KiB", 64 << 10, 200, 10), ("16 MiB", 16 << 20, 5, 2))


def _measure(comm: ncclink.Communicator) -> list[Samples]:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("gloo")

    def timer(
        reduce: Callable[[torch.Tensor], object], size: int, calls: int
    ) -> Callable[[], float]:
        x = torch.ones(size // 4)
        reduce(x)
        if not bool((x == comm.size).all()):
            raise RuntimeError("the all-reduce gave a wrong result")
        x.zero_()

        def seconds_per_call() -> float:
            comm.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                reduce(x)
            return (time.perf_counter() - start) / calls

        return seconds_per_call

    contenders = {"gloo": dist.all_reduce, "host library": comm.all_reduce}
    results = [
        interleave({name: timer(f, size, calls) for name, f in contenders.items()}, ROUNDS)
        for _, size, calls, _ in SIZES
    ]
    dist.destroy_process_group()
    return results


def rows() -> list[Row]:
    measured = ncclink.testing.run(_measure, 2, 600, host=True, env={"GLOO_SOCKET_IFNAME": "lo"})
    results = []
    for (label, _, _, needed), samples in zip(SIZES, measured[0], strict=True):
        ratio, times = compare(samples, "gloo", "host library")
        results.append(
            Row(
                f"host: {label}", f"{ratio:.1f} x faster ({times})", f">= {needed}", ratio >= needed
            )
        )
    return results
