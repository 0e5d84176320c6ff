"""Weight sync on two ranks: on the host library, and on GPUs where there are any."""

import time
from collections.abc import Callable
from typing import Any

import ncclink
from bench.report import Row, Samples, compare, interleave
from ncclink import refs
from ncclink._bindings import _cuda
from ncclink._calls._channel import DEFAULT_BUCKET
from ncclink.testing._placement import Placement
from ncclink.testing._ranks import run_on_gpus
from tests.support import LOOPBACK
from tests.support.usage import peak_growth

ROUNDS, SMALL = 11, 2_000
WIDTH, LAYERS, VOCABULARY = 600, 25, 28_000
ALLOWED_NOISE = 1 << 20


def _transformer_shapes() -> dict[str, tuple[int, ...]]:
    """302 tensors, 500 MB in float32."""
    shapes: dict[str, tuple[int, ...]] = {"embedding": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
    matrices = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    for layer in range(LAYERS):
        for name, (rows, columns) in matrices.items():
            shapes[f"layers.{layer}.{name}.weight"] = (rows * WIDTH, columns * WIDTH)
            shapes[f"layers.{layer}.{name}.bias"] = (rows * WIDTH,)
            shapes[f"layers.{layer}.{name}.norm"] = (WIDTH,)
    return shapes


def _measure(comm: ncclink.Communicator) -> tuple[Samples, dict[str, int]]:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    on_gpu = not ncclink.library_info().is_host
    device = f"cuda:{comm.device}" if on_gpu else "cpu"

    def state_of(shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
        return {name: torch.full(s, 1.0 + comm.rank, device=device) for name, s in shapes.items()}

    def syncing(state: dict[str, torch.Tensor]) -> Callable[[], object]:
        named = refs.share(comm, {name: refs.Ref(x) for name, x in state.items()})
        return lambda: refs.fetch(comm, named, into=state)

    def timer(work: Callable[[], Any]) -> Callable[[], float]:
        def seconds() -> float:
            comm.barrier()
            start = time.perf_counter()
            work()
            comm.barrier()
            return time.perf_counter() - start

        return seconds

    model = state_of(_transformer_shapes())
    strided = {name: x.t() for name, x in model.items()}
    small, many = (state_of({f"t{i}": (1024,) for i in range(n)}) for n in (SMALL, 10 * SMALL))
    flat = torch.ones(sum(x.numel() for x in model.values()), device=device)
    contenders = {
        "model": syncing(model),
        "flat broadcast": lambda: comm.broadcast(flat, root=0),
        "small": syncing(small),
        "ten times as many": syncing(many),
        "gloo loop": lambda: [dist.broadcast(x, 0) for x in small.values()],
        "comm.broadcast loop": lambda: [comm.broadcast(x, root=0) for x in small.values()],
    }

    def free_bytes() -> int:
        """Of the whole GPU, so a rank that shares it must stand still meanwhile."""
        comm.barrier()
        free, _ = torch.cuda.mem_get_info(device)
        comm.barrier()
        return free

    def extra_bytes(sync: Callable[[], object]) -> int:
        if not on_gpu:
            return peak_growth(sync)
        before = free_bytes()
        sync()
        return before - free_bytes()

    comm.broadcast(flat, root=0)  # the library's own buffers are not the fetch's
    extra = {"contiguous": extra_bytes(contenders["model"])}
    extra["every matrix strided"] = extra["contiguous"] + extra_bytes(syncing(strided))
    samples = interleave({name: timer(work) for name, work in contenders.items()}, ROUNDS)
    if not all(bool((x == 1).all()) for x in (*model.values(), *many.values())):
        raise RuntimeError("the sync gave a wrong result")
    dist.destroy_process_group()
    return samples, extra


def _rows_on(place: str, ranks: list[tuple[Samples, dict[str, int]]], shared: bool) -> list[Row]:
    samples, rows = ranks[0][0], []
    for work, first, second, wording, low, high in (
        ("302 tensors, 500 MB", "model", "flat broadcast", "the time", 0, 1.25),
        ("2,000 of 4 KB, beside gloo", "gloo loop", "small", "faster", 10, 0),
        ("the same, beside a loop", "comm.broadcast loop", "small", "faster", 0, 0),
        ("ten times the tensors", "ten times as many", "small", "the time", 0, 13),
    ):
        if shared:  # the ranks take turns on the GPU, and that is most of what is timed
            low = high = 0
        ratio, times = compare(samples, first, second)
        target = f">= {low}" if low else f"<= {high}" if high else "none"
        met = ratio >= low and (not high or ratio <= high)
        rows.append(
            Row(f"sync on {place}: {work}", f"{ratio:.2f} x {wording} ({times})", target, met)
        )
    for layout in ranks[0][1]:
        extra = max(rank[1][layout] for rank in ranks) / (len(ranks) if shared else 1)
        met = extra <= 2 * DEFAULT_BUCKET + ALLOWED_NOISE
        measured = f"{extra / DEFAULT_BUCKET:.2f} buckets extra"
        rows.append(Row(f"sync on {place}: {layout}", measured, "<= 2", met))
    return rows


def rows() -> list[Row]:
    on_gpus = []
    if gpus := _cuda.device_count():
        placement = Placement(2, gpus)
        ranks = run_on_gpus(_measure, placement, 900, LOOPBACK)
        on_gpus = [Row("sync on GPUs: ran with", str(placement), "none")]
        on_gpus += _rows_on("GPUs", ranks, placement.shares)
    on_host = ncclink.testing.run(_measure, 2, 900, host=True, env=LOOPBACK)
    return _rows_on("host", on_host, False) + on_gpus
