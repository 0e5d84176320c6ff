"""Numbers, plain data and halos. Expected values come from Python's and NumPy's own arithmetic."""

import enum
import math
import pickle
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import ncclink
from ncclink._transfer import _values
from tests.support.processes import GPU_CUPY, GPU_TORCH, HOST, on_ranks

NAN, HUGE = math.nan, 10**5000  # Python refuses to write an int of so many decimal digits
REDUCTIONS = [  # the three ranks' numbers, the op, and the result with its type
    ((1.5, 2.0, -0.25), "sum", 3.25),
    ((1e16, 1.0, -1e16), "sum", 0.0),
    ((-1.2345678901234567e-100,) * 3, "min", -1.2345678901234567e-100),
    ((2**53, 1, 0), "sum", 2**53 + 1),
    ((HUGE, 1, -HUGE), "sum", 1),
    ((2**62, 2**62, -3), "prod", -3 * 2**124),
    ((2**70, 2**70 + 1, 5), "max", 2**70 + 1),
    ((0, 0.5, 2), "sum", 2.5),
    ((2**60 + 1,) * 3, "avg", 2**60 + 1),
    ((1, 1, 2), "avg", 4 / 3),
    ((True, False, True), "sum", 2),
    ((True, False, True), "min", False),
    ((1, NAN, 3), "max", NAN),
    ((1, 3, NAN), "min", NAN),
    ((math.inf, 1, 1), "avg", math.inf),
    ((1j, 2, 0.5), "sum", 2.5 + 1j),
    ((1j, 1j, 2), "prod", -2 + 0j),
    (np.float64([1, 2, 4]), "sum", np.float64(7)),
    (np.float32([1, 2, 6]), "avg", np.float32(3)),
    (np.longdouble([2**62, 1, 0]), "sum", np.longdouble(2**62) + 1),
    (np.complex64([1j, 2, 3]), "sum", np.complex64(5 + 1j)),
    (np.array([1, 2, 4], ml_dtypes.bfloat16), "max", ml_dtypes.bfloat16(4)),
    (np.uint8([200, 200, 200]), "avg", np.uint8(200)),
    (np.int16([1, 1, 2]), "avg", 4 / 3),
    (np.uint64([2**63, 1, 2]), "sum", np.uint64(2**63 + 3)),
    (np.bool_([True, False, True]), "sum", 2),
    (np.bool_([True, False, True]), "max", np.True_),
    ((np.uint64(2**63), np.int64(1), 0), "sum", 2**63 + 1),
    ((0, np.float32(0.5), np.float32(1)), "sum", 1.5),
]
VALUES = [
    *(None, True, -0.0, NAN, -HUGE, 1 - 2j, "", "é\0\ud800 ", b"\0\xff", [], ((),)),
    *("x" * length for length in range(17, 23)),  # around what fits in a header
    {"a": [1, (2.0, None)], (1, 2): {np.int8(3): np.float64(4)}},
    np.arange(6, dtype=">i2").reshape(2, 3).T,
    *(np.zeros((0, 3)), np.array(1.5), np.array(["ab", "c"]), np.ones(2, ml_dtypes.float8_e5m2)),
    *(np.datetime64("2020-02-29"), np.timedelta64(3, "ns"), np.str_(""), np.bool_(True)),
]


def are_alike(got, wanted):
    if type(got) is not type(wanted):
        return False
    if isinstance(wanted, np.ndarray):
        same = (got.dtype, got.shape, got.tobytes()) == (
            wanted.dtype,
            wanted.shape,
            wanted.tobytes(),
        )
        return same and got.flags.writeable
    return got == wanted if type(wanted) is int else repr(got) == repr(wanted)


class Explodes:
    def __reduce__(self):
        raise SystemExit("it was pickled")


@on_ranks(3, (HOST,))
def test_numbers_are_reduced_exactly_and_keep_their_type(comm):
    for number, (given, op, wanted) in enumerate(REDUCTIONS):
        assert are_alike(comm.all_reduce(given[comm.rank], op=op), wanted), number
    for given in np.uint8([200, 200, 0]), np.int64([2**62] * 3), (HUGE, 1.0, 1):
        with pytest.raises(OverflowError, match="all_reduce: the result of op='sum' overflows"):
            comm.all_reduce(given[comm.rank])
    before = comm.history()[-1].number
    comm.all_reduce([-1.2345678901234567e-100, 2**63 - 1, True][comm.rank])
    assert comm.history()[-1].number == before + 1
    histories = comm.all_gather_object([(call.name, call.count) for call in comm.history()])
    assert histories[0] == histories[1] == histories[2]
    with comm.split(comm.rank) as alone:
        assert alone.all_reduce(3, op="avg") == 3 and alone.all_gather_object("a") == ["a"]


@on_ranks(3, (HOST,), env={"NCCLINK_CHECK": "1"})
def test_plain_data_arrives_with_its_types(comm):
    for start in range(len(VALUES)):
        given = [VALUES[(start + 7 * rank) % len(VALUES)] for rank in range(3)]
        got = comm.all_gather_object(given[comm.rank])
        assert len(got) == 3 and all(map(are_alike, got, given)), start
        own = given[2] if comm.rank == 2 else Explodes()
        assert are_alike(comm.broadcast_object(own, root=2), given[2]), start
    large = [np.arange(400_000 * rank) for rank in range(3)]  # too much for one all-gather
    assert all(map(are_alike, comm.all_gather_object(large[comm.rank]), large))
    assert comm.broadcast_object(comm.rank) == 0


@on_ranks(2, (HOST,))
def test_what_one_rank_passes_wrongly_is_refused_on_every_rank(comm):
    loop, wide = [], [0] * 1000
    loop.append(loop)
    for _ in range(5):
        wide = [wide] * 1000
    number, gather = comm.all_reduce, comm.all_gather_object
    cases = [
        *(
            (number, x, {}, TypeError, "x must be an array or a number, not ")
            for x in (None, "1", [1.0], Fraction(1, 2), np.timedelta64(1, "ns"), np.str_("1"))
        ),
        (number, enum.IntEnum("Colour", "red").red, {}, TypeError, "x must be an array or a n"),
        (number, 1, {"op": "mean"}, ValueError, "op='mean' is not a reduction"),
        (number, 1, {"op": ncclink.premul_sum(2.0)}, TypeError, "op=.* is not a reduction"),
        (number, 1j, {"op": "max"}, ValueError, "op='max' cannot order complex"),
        (number, 1, {"out": np.ones(1)}, TypeError, "x is a number.* omit out and stream"),
        (number, 1, {"stream": 0}, TypeError, "x is a number.* omit out and stream"),
        *(
            (gather, {"key": [x]}, {}, TypeError, "the value holds .*, which cannot travel")
            for x in (Explodes(), {1}, loop, np.array([None]), np.zeros(1, "i4,f4"), np.ma.ones(1))
        ),
        *(
            (gather, x, {}, ValueError, "the value is too large, and the limit is 128 MiB")
            for x in (wide, np.broadcast_to(0.0, (1 << 40,)))
        ),
        (comm.broadcast_object, 1, {"root": 2}, ValueError, "root=2 .* so pass 0 to 1"),
        (comm.broadcast_object, 1, {"root": None}, TypeError, "root must be an int"),
    ]
    for call, x, options, error, message in cases:
        with pytest.raises(error, match=f"refused on every rank.*\n  on rank 1: {message}"):
            call(x, **options) if comm.rank else call(1)
    for call, message in [
        (lambda: number(1, op=["sum", "max"][comm.rank]), "0 called .*'sum'.*1 called .*'max'"),
        (
            lambda: comm.broadcast_object("x" * 99, comm.rank),
            "0 called .*root=0.*1 called .*root=1",
        ),
        (lambda: [number, gather][comm.rank](1), "0 called all_reduce.*1 called all_gather_object"),
    ]:
        with pytest.raises(ncclink.MismatchError, match=message):
            call()
    with ncclink.group():
        for call in number, gather, comm.broadcast_object:
            with pytest.raises(ncclink.Error, match="this call waits.* move it out"):
                call(1)
        with pytest.raises(TypeError, match="x must be an array or a number, not None"):
            number(None)
    assert number(1) == 2


@on_ranks(2, (HOST,), env={"NCCLINK_CHECK": "1"})
def test_a_rank_whose_peer_passed_an_array_is_still_told_what_it_did_wrong(comm):
    error, message = [(ncclink.Error, None), (TypeError, "must be an array or a number, not None")][
        comm.rank
    ]
    with pytest.raises(error, match=message):
        comm.all_reduce(None if comm.rank else np.ones(4))


@on_ranks(2, (HOST,))
def test_a_peers_malformed_value_is_refused_and_never_unpickled(comm):
    def long(text):
        return _values._LENGTH + len(text).to_bytes(8), text

    write, eight_bytes = _values._write, b'"AAAAAAAAAAA="'
    for forged in (
        long(pickle.dumps(print)),
        long(b'["numpy",["|O",[1],%s]]' % eight_bytes),
        long(b'["numpy",["<f8",[1000000000000],%s]]' % eight_bytes),
        long(b'"a string, for a reduction"'),
        (_values._LENGTH + (1 << 60).to_bytes(8), b""),
    ):
        _values._write = (lambda _, forged=forged: forged) if comm.rank else write
        with pytest.raises(ncclink.Error, match="from rank 1 is malformed"):
            comm.all_reduce(1)


@on_ranks(2, (GPU_TORCH,))
def test_values_travel_between_gpus_but_not_in_a_capture(comm):
    import torch

    x = torch.ones(4, device=f"cuda:{comm.device}")
    comm.all_reduce(x)
    assert comm.all_reduce([1, 0.5][comm.rank]) == 1.5
    assert comm.all_gather_object("x" * 99 + str(comm.rank)) == ["x" * 99 + "0", "x" * 99 + "1"]
    assert comm.broadcast_object(np.arange(9) + comm.rank, 1).tolist() == [*range(1, 10)]
    graph, received = torch.cuda.CUDAGraph(), comm.sendrecv(x, dst=1 - comm.rank, src=1 - comm.rank)
    comm.synchronize()
    with torch.cuda.graph(graph):
        with pytest.raises(ncclink.UnsupportedError, match="a CUDA graph cannot capture"):
            comm.all_reduce(1.0)
        comm.sendrecv(x, received, dst=1 - comm.rank, src=1 - comm.rank)
    x.fill_(comm.rank)
    graph.replay()
    assert received.tolist() == [1 - comm.rank] * 4
    del graph


@on_ranks(3, (HOST, GPU_CUPY))
def test_sendrecv_shifts_along_a_ring_or_a_line(comm, arrays):
    rank = comm.rank
    right, left = (rank + 1) % 3, (rank - 1) % 3
    x, out = arrays.put(np.full(1 + rank, rank)), arrays.put(np.full(1 + left, -1))
    assert comm.sendrecv(x, out, dst=right or None, src=left if rank else None) is out
    assert out.tolist() == [left if rank else -1] * (1 + left)
    assert comm.sendrecv(x, out, dst=right, src=left).tolist() == [left] * (1 + left)
    assert comm.sendrecv(x[:1], dst=left, src=right).tolist() == [right]
    assert comm.sendrecv(x, dst=rank, src=rank).tolist() == x.tolist()
    assert comm.sendrecv(x, x, dst=rank, src=rank).tolist() == [rank] * (1 + rank)
    assert comm.sendrecv(None, None, dst=None, src=None) is None


@on_ranks(2, (HOST,))
def test_a_refused_sendrecv_leaves_no_half_behind(comm):
    own, peer = comm.rank, 1 - comm.rank
    x, out = np.full(4, own), np.zeros(4, int)
    for error, message, arguments in [
        (ValueError, "out is not contiguous", (x, out[::2], peer, peer)),
        (ValueError, "src=2 is out of range", (x, out, peer, 2)),
        (ValueError, "dst=-1 is out of range", (x, out, -1, peer)),
        (TypeError, "x must be an array, not None", (None, out, peer, peer)),
        (TypeError, "out must be an array, not None", (None, None, None, peer)),
        (ValueError, "x and out overlap", (x, x, peer, peer)),
        (ValueError, "x and out overlap", (x[:3], x[1:], own, own)),
        (ValueError, "only one of dst=. and src=. is this rank", (x, out, peer, own)),
        (ValueError, "only one of dst=. and src=None is this rank", (x, out, own, None)),
        (ValueError, "this rank sends to itself.* 4 elements.* 3 of", (x, out[:3], own, own)),
    ]:
        with pytest.raises(error, match=f"sendrecv: {message}"):
            comm.sendrecv(*arguments[:2], dst=arguments[2], src=arguments[3])
    assert comm.history() == []
    with ncclink.group():
        comm.sendrecv(x, out[:2], dst=peer, src=own)
        comm.sendrecv(x[:2], received := np.empty(4, int), dst=own, src=peer)
    assert out.tolist() == [own, own, 0, 0] and received.tolist() == [peer] * 4
