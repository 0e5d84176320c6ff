"""Weight sync of whole tensors: on the host library, and on GPUs where there are any.

There are two ranks, and the large model has a transformer's tensors. A sync reads each tensor's
name, shape and type on both sides, and the loop of broadcasts compares nothing. The references are
plain ones; those of `of_module` also follow each name through the module. Peak memory is that of a
first sync.
"""

import collections
import time
from collections.abc import Callable, Iterator
from typing import Any

import ncclink
from bench.report import Row, Samples, compare, interleave
from ncclink import refs, weights
from ncclink._bindings import _cuda
from ncclink._calls._channel import DEFAULT_BUCKET
from ncclink.testing._placement import Placement
from ncclink.testing._ranks import run_on_gpus
from tests.support import LOOPBACK
from tests.support.usage import peak_growth

ROUNDS, SMALL = 21, 2_000
WIDTH, LAYERS, VOCABULARY = 600, 25, 28_000
STREAMED, LARGEST = 60, (2048, 4100)
ALLOWED_NOISE = 1 << 20


def transformer_shapes() -> dict[str, tuple[int, ...]]:
    """302 tensors, 500 MB in float32."""
    shapes: dict[str, tuple[int, ...]] = {"embedding": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
    matrices = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    for layer in range(LAYERS):
        for name, (rows, columns) in matrices.items():
            shapes[f"layers.{layer}.{name}.weight"] = (rows * WIDTH, columns * WIDTH)
            shapes[f"layers.{layer}.{name}.bias"] = (rows * WIDTH,)
            shapes[f"layers.{layer}.{name}.norm"] = (WIDTH,)
    return shapes


def timer(comm: ncclink.Communicator, work: Callable[[], Any]) -> Callable[[], float]:
    def seconds() -> float:
        comm.barrier()
        start = time.perf_counter()
        work()
        comm.barrier()
        return time.perf_counter() - start

    return seconds


def _measure(comm: ncclink.Communicator) -> tuple[Samples, dict[str, int]]:
    import torch

    torch.set_num_threads(1)
    on_gpu = not ncclink.library_info().is_host
    device = f"cuda:{comm.device}" if on_gpu else "cpu"

    def state_of(shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
        return {name: torch.full(s, 1.0 + comm.rank, device=device) for name, s in shapes.items()}

    def fetching(state: dict[str, torch.Tensor]) -> Callable[[], object]:
        own = comm.split(0)  # each keeps its latest plan
        named = refs.share(own, {name: refs.Ref(x) for name, x in state.items()})
        children.append(own)
        return lambda: refs.fetch(own, named, into=state)

    def sending(state: dict[str, torch.Tensor]) -> Callable[[], object]:
        children.append(own := comm.split(0))
        return lambda: (weights.receive if comm.rank else weights.send)(own, state)

    children: list[ncclink.Communicator] = []
    model = state_of(transformer_shapes())
    strided = {name: x.t() for name, x in model.items()}
    small, many = (state_of({f"t{i}": (1024,) for i in range(n)}) for n in (SMALL, 10 * SMALL))
    flat = torch.ones(sum(x.numel() for x in model.values()), device=device)
    contenders = {
        f"{call} {name}": syncing(state)
        for call, syncing in (("weights", sending), ("refs", fetching))
        for name, state in (("model", model), ("small", small), ("many", many))
    } | {
        "flat broadcast": lambda: comm.broadcast(flat, root=0),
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

    def stream() -> Iterator[tuple[str, torch.Tensor]]:
        """It reuses one tensor, so that all growth is ours. Every other one is strided."""
        for number in range(STREAMED):
            yield f"large {number}", largest.t() if number % 2 else largest
            yield from ((f"small {number}.{i}", largest[i]) for i in range(20))

    def streaming(own: ncclink.Communicator) -> None:
        if comm.rank == 0:
            weights.send(own, stream())
        else:
            collections.deque(weights.receive(own), 0)

    largest = torch.ones(LARGEST, device=device)
    syncs = {"every matrix strided": sending(strided)}
    if not on_gpu:  # where torch's allocator would hide what is ours
        children.append(own := comm.split(0))
        syncs["a stream of 2 GB, beyond its largest tensor"] = lambda: streaming(own)
    for child in children:  # the library's own buffers are not the sync's
        child.broadcast(largest, root=0)
    extra = {name: extra_bytes(sync) for name, sync in syncs.items()}
    for name in list(extra)[1:]:
        extra[name] -= largest.nbytes * comm.rank
    samples = interleave({name: timer(comm, work) for name, work in contenders.items()}, ROUNDS)
    if not all(bool((x == 1).all()) for x in (*model.values(), *many.values())):
        raise RuntimeError("the sync gave a wrong result")
    for child in children:
        child.close()
    return samples, extra


def _measure_replicas(comm: ncclink.Communicator) -> Samples:
    """Two senders hold the same model, and the third rank receives."""
    import torch

    torch.set_num_threads(1)
    sends, shapes = comm.rank < 2, transformer_shapes()
    model = {name: torch.full(shape, float(sends)) for name, shape in shapes.items()}

    def syncing(own: ncclink.Communicator, checks: bool) -> Callable[[], object]:
        if sends:
            return lambda: weights.send(own, model, check_replicas=checks)
        return lambda: weights.receive(own, model)

    with comm.split(0) as first, comm.split(0) as second:  # each keeps its latest plan
        works = {"compared": syncing(first, True), "trusted": syncing(second, False)}
        samples = interleave({name: timer(comm, work) for name, work in works.items()}, ROUNDS)
    if not all(bool((x == 1).all()) for x in model.values()):
        raise RuntimeError("the sync gave a wrong result")
    return samples


def _replicas_row() -> Row:
    samples = ncclink.testing.run(_measure_replicas, 3, 900, host=True, env=LOOPBACK)[0]
    ratio, times = compare(samples, "compared", "trusted")
    work = "sync on host: two replicas of the 500 MB"
    return Row(work, f"{ratio:.2f} x the time ({times})", "<= 1.5", ratio <= 1.5)


def _rows_on(place: str, ranks: list[tuple[Samples, dict[str, int]]], shared: bool) -> list[Row]:
    samples, rows = ranks[0][0], []
    comparisons = [
        (f"{call}, {work}", f"{call} {first}", second.format(call), high)
        for call in ("weights", "refs")
        for work, first, second, high in (
            ("302 tensors, 500 MB", "model", "flat broadcast", 1.1),
            ("2,000 tensors of 4 KB", "small", "comm.broadcast loop", 1),
            ("ten times the tensors", "many", "{} small", 12),
        )
    ]
    for work, first, second, high in comparisons:
        if shared:  # the ranks take turns on the GPU, and that is most of what is timed
            high = 0
        ratio, times = compare(samples, first, second)
        target, met = f"<= {high}" if high else "none", not high or ratio <= high
        rows.append(
            Row(f"sync on {place}: {work}", f"{ratio:.2f} x the time ({times})", target, met)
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
    return [*_rows_on("host", on_host, False), _replicas_row(), *on_gpus]
