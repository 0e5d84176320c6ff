"""Weight sync between shards: timed on the host library, and planned for a large cluster.

The timed matrices are those of `sync`, and go from two shards to two shards in another torch world.
By hand means `full_tensor()` and a broadcast of each, on the same library.

For the cluster, the real planner runs and no data moves. The model has the shapes of Llama 3 70B,
in bfloat16. It goes from 64 FSDP trainers to 8 servers, each with 8 tensor-parallel workers that
call `weights.receive`.
"""

import json
import math
import tempfile
import time
from collections.abc import Callable

import ncclink
from bench.report import Row, Samples, compare, interleave
from bench.sync import timer, transformer_shapes
from ncclink import weights
from ncclink._transfer._spec import Spec
from ncclink.weights._descriptions import Held, Offer, Wish
from ncclink.weights._planning import Planner
from tests.support import LOOPBACK

ROUNDS = 7
CUTS = {"rows to rows": (0, 0), "rows to columns": (0, 1), "columns to columns": (1, 1)}
TRAINERS, SERVERS, GPUS = 64, 8, 8


def _measure(comm: ncclink.Communicator, folder: str) -> Samples:
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.set_num_threads(1)
    ncclink.torch.as_options  # noqa: B018  (the import registers the backend)
    sends, place = comm.rank < 2, comm.rank % 2
    dist.init_process_group("ncclink", f"file://{folder}/{sends}", world_size=2, rank=place)
    mesh, onward = init_device_mesh("cpu", (2,)), comm.split(None if comm.rank == 1 else 0)
    shapes = {name: shape for name, shape in transformer_shapes().items() if len(shape) == 2}
    landing = torch.zeros(max(map(math.prod, shapes.values())))

    def contenders(axis: int) -> dict[str, Callable[[], object]]:
        state = {
            name: distribute_tensor(
                torch.full(shape, float(sends)), mesh, [Shard(axis)], src_data_rank=None
            )
            for name, shape in shapes.items()
        }

        def by_hand() -> None:
            for x in state.values():
                whole = x.full_tensor() if sends else landing[: x.numel()].view(x.shape)
                if onward is not None:
                    onward.broadcast(whole, root=0)
                if not sends:
                    x.to_local().copy_(whole.chunk(2, axis)[place])

        def ours() -> None:
            (weights.send if sends else weights.receive)(comm, state)

        ours()
        if not all(bool((x.to_local() == 1).all()) for x in state.values()):
            raise RuntimeError("the sync gave a wrong result")
        return {"weights": ours, "by hand": by_hand}

    samples: Samples = {}
    for cut, axes in CUTS.items():
        works = contenders(axes[not sends])
        samples |= interleave({f"{n}, {cut}": timer(comm, w) for n, w in works.items()}, ROUNDS)
    if onward is not None:
        onward.close()
    dist.destroy_process_group()
    return samples


def _large_model() -> dict[str, tuple[tuple[int, ...], int | None]]:
    """Llama 3 70B's shapes, each with the axis that tensor parallelism cuts."""
    width, inner, shared, vocabulary = 8192, 28672, 1024, 128256
    layer = {name: ((rows, width), 0) for name, rows in {"q": width, "k": shared}.items()}
    layer |= {"v": layer["k"], "gate": ((inner, width), 0), "up": ((inner, width), 0)}
    layer |= {"o": ((width, width), 1), "down": ((width, inner), 1)}
    layer |= dict.fromkeys(("norm1", "norm2"), ((width,), None))
    model = {f"model.layers.{i}.{n}.weight": each for i in range(80) for n, each in layer.items()}
    ends = dict.fromkeys(("embedding", "head"), ((vocabulary, width), 0))
    return model | ends | {"norm": ((width,), None)}


def _planned_rows() -> list[Row]:
    """FSDP's rows go to tensor-parallel servers, in bfloat16. No data moves."""
    model, size = _large_model(), TRAINERS + SERVERS * GPUS

    def held(at: int, parts: int, is_trainer: bool) -> dict[str, Held]:
        found = {}
        for name, (shape, axis) in model.items():
            cut = 0 if is_trainer else axis
            box = [(0, length) for length in shape]
            if cut is not None:
                box[cut] = shape[cut] * at // parts, shape[cut] * (at + 1) // parts
            found[name] = Held(Spec("bfloat16", shape, "torch", False), tuple(box), False, None)
        return found

    offers = {rank: Offer(held(rank, TRAINERS, True), {}, False) for rank in range(TRAINERS)}
    wishes = {rank: Wish(held(rank % GPUS, GPUS, False), []) for rank in range(TRAINERS, size)}
    described = sum(
        len(json.dumps(each, separators=(",", ":"))) for each in (offers | wishes).values()
    )
    rows, whole = [], sum(2 * math.prod(shape) for shape, _ in model.values())
    for role, rank in (("trainer", 0), ("worker", size - 1)):
        start, planner = time.perf_counter(), Planner(rank, size, wishes)
        (step,) = planner.add(offers).steps
        seconds, messages = time.perf_counter() - start, step.transfer._messages
        busiest = max(planner.sent_bytes) if role == "trainer" else step.transfer.size
        pieces = sum(len(message.parts) for message in messages)
        plan = f"{pieces:,} pieces in {len(messages):,} messages, planned in {seconds:.1f} s"
        moved = f"{busiest / 1e9:.1f} GB, against {whole / 1e9:.1f} by gather and broadcast"
        rows.append(Row(f"shards: 70B, the busiest {role}", f"{moved}; {plan}", "none"))
    return [*rows, Row("shards: 70B, all descriptions", f"{described / 1e6:.1f} MB", "none")]


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        ranks = ncclink.testing.run(
            lambda comm: _measure(comm, folder), 4, 900, host=True, env=LOOPBACK
        )
    timed = []
    for cut in CUTS:
        ratio, times = compare(ranks[0], f"by hand, {cut}", f"weights, {cut}")
        timed.append(
            Row(f"shards: {cut}", f"{ratio:.1f} x faster ({times})", ">= 1.5", ratio >= 1.5)
        )
    return timed + _planned_rows()
