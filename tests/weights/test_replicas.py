"""Senders that hold one name are compared."""

import tracemalloc

import numpy as np
import pytest

from ncclink import weights
from ncclink._arrays._views import View
from ncclink._calls._channel import Channel
from ncclink._communicator import open_handle
from ncclink._transfer import _checksums, _summing
from ncclink._transfer._schedule import Part
from tests.gpu.libraries import A_MOMENT, library_of
from tests.refs.test_refusals import refused
from tests.support.processes import GPU, HOST, TORCH_CPU, on_ranks

LARGE, ROW = 1 << 20, _summing.ROW_BYTES


def checksums_of(comm, arrays, dtype=None):
    views = dict(enumerate(map(View, arrays)))
    parts = [
        Part(
            slot,
            dtype or view.dtype,
            view.size // view.item_size * np.dtype(dtype or view.dtype).itemsize,
        )
        for slot, view in views.items()
    ]
    with Channel(open_handle(comm, "test"), "test") as channel:
        return _checksums.checksums(channel, views, parts)


def by_definition(x):
    keys, data = np.frombuffer(_summing.keys_as_int64(), np.uint64), x.tobytes()
    words = np.frombuffer(data + bytes(-len(data) % ROW), np.uint32).reshape(-1, len(keys))
    return _summing.continued(0, (words * keys).sum(1).tolist())


@on_ranks(1, (HOST, TORCH_CPU, *GPU))
def test_the_checksum_is_the_same_in_every_library_and_layout(comm, arrays):
    _checksums._MOST_ROWS = 3  # so that small arrays fill the workspace several times
    generator, sizes = np.random.default_rng(0), (2 * ROW + 6, 2, ROW, 10, 4 * ROW - 2, 6)
    values = [generator.integers(0, 256, (size // 2, 2), np.uint8) for size in sizes]
    put = [arrays.put(x) for x in values]
    assert checksums_of(comm, put) == [*map(by_definition, values)]
    mixed = [put[0].T, put[1][0, 1:], values[2], values[3].T, put[4][1:]]
    wanted = [values[0].T, values[1][0, 1:], values[2], values[3].T, values[4][1:]]
    assert checksums_of(comm, mixed) == [*map(by_definition, wanted)]
    assert checksums_of(comm, put[:2], "float32") == [
        by_definition(x.astype("f")) for x in values[:2]
    ]


@on_ranks(1, (HOST,))
def test_the_checksum_notices_any_one_change_and_any_change_of_order(comm):
    keys = np.frombuffer(_summing.keys_as_int64(), np.int64)
    assert len(set(keys)) == len(keys) and (keys % 2).all()
    x = np.random.default_rng(0).standard_normal((3, ROW // 4), "f")
    others = [x, -x, x[::-1], x[:, ::-1], x.T, x[[1, 0, 2]], np.roll(x, 1), np.roll(x, 2), 0 * x]
    for bit in range(64):
        for place in (0, 777, x.size // 2 - 1):
            others.append(changed := x.copy())
            changed.view(np.uint64).reshape(-1)[place] ^= np.uint64(1 << bit)
    assert len(set(checksums_of(comm, others))) == len(others)
    large = np.ones((4096, 4096), "f").T
    tracemalloc.start()
    checksums_of(comm, [large, large.T])
    assert 8 << 20 <= tracemalloc.get_traced_memory()[1] < 16 << 20


@on_ranks(1, GPU)
def test_the_checksum_is_in_order_with_late_work_on_the_arrays_stream(comm, arrays, engine):
    library, values = library_of(engine), np.arange(100, dtype="f")
    stream, late = library.new_stream(), arrays.put(values)
    for _ in range(2):  # the first loads the kernels, which can wait for the whole GPU
        x = arrays.put(0 * values)
        library.synchronize()
        with library.using(stream):
            freed = [arrays.put(np.zeros(ROW, "f")) for _ in range(4)]
            library.spin(A_MOMENT)
            library.copy(x, late)
            for each in freed[1:]:  # the workspace gets this memory, while it is still in use
                library.copy(each, freed[0])
            del each, freed
            assert checksums_of(comm, [x]) == [by_definition(values)]


def sync(comm, source, into, **options):
    """The last rank receives."""
    if comm.rank < comm.size - 1:
        return weights.send(comm, source, **options)
    return dict(weights.receive(comm)) if into is None else weights.receive(comm, into)


@on_ranks(3, (HOST, *GPU))
def test_replicas_that_differ_are_refused_by_name_at_every_sync(comm, arrays):
    def state(odd=None):
        found = {name: np.arange(5000, dtype="f") for name in ("first", "second")}
        if odd and comm.rank == 1:
            found[odd][4321] = 0
        return {name: arrays.put(x) for name, x in found.items()}

    for odd in (None, "second", None, "first"):  # all but the first use a kept plan
        into = {name: arrays.put(np.zeros(5000, "f")) for name in state()}
        if odd is None:
            sync(comm, state(), into)
        else:
            with pytest.raises(
                ValueError, match=f"changed:\n  '{odd}' differs[^\n]*0 and 1\n  give"
            ):
                sync(comm, state(odd), into)
        assert [arrays.get(x)[4321] for x in into.values()] == [
            4321 * (comm.rank == 2 and not odd)
        ] * 2


@on_ranks(4, (HOST,))
def test_every_way_to_hold_one_name_twice_is_compared(comm):
    rank, one, two = comm.rank, np.ones(LARGE, "f"), np.full(LARGE, 2, "f")

    def differs(source, name="'a'", state="nothing has changed", **options):
        with refused(comm, ValueError, f"{name} differs between the senders", state):
            sync(comm, source, None, **options)

    differs({"a": two if rank == 2 else one})
    differs({"a": one, "b": two} if rank else {"a": two, "b": one})
    differs([{"a": one}, {"b": one}, {"a": two}, {}][rank])
    differs({"_extra_state": {"step": rank}}, "'_extra_state'")
    differs({"a": one * rank}, check_replicas=rank == 1)
    got = sync(comm, {"a": np.full(2, 1 + rank)}, None, check_replicas=False)
    assert rank < 3 or got["a"].tolist() == [1, 1]
    with refused(comm, TypeError, "check_replicas must be True or False"):
        sync(comm, {"a": one}, None, check_replicas="no")

    # Replicas of different types are compared as they travel.
    own = np.full(3, 0.1, "dfe"[rank % 3])
    got = sync(comm, {"a": own}, None, dtype="float16")
    assert rank < 3 or got["a"].tolist() == [np.float16(0.1)] * 3
    differs({"a": own + rank}, dtype="float16")

    # The last stage of a pipeline has the embedding again, long after the first has sent it.
    def stage(last):
        return iter([[("a", one)], [("b", one), ("c", one), ("a", last)], [], []][rank])

    got = sync(comm, stage(one), None)
    assert rank < 3 or sorted(got) == ["a", "b", "c"]
    differs(stage(two), state="partly written")
    with refused(comm, ValueError, "'a' later than another sender"):
        sync(comm, stage(one.astype("d")), None, dtype="float16")
