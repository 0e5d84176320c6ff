"""Collectives whose parts differ in length."""

import random

import numpy as np
import pytest

import ncclink
from tests.support.processes import GPU, HOST, OLD_HOST, TORCH_CPU, on_ranks, on_unkind


def rows_of(rank, count, row=(2,), dtype="f"):
    return (
        (100 * rank + np.arange(count * np.prod(row, dtype=int))).reshape(count, *row).astype(dtype)
    )


def cut(whole, sizes):
    return np.split(whole, np.cumsum(sizes)[:-1])


def try_drawn_sizes(comm, arrays):
    draw, ranks, own = random.Random(0), range(comm.size), comm.rank

    def same(got, wanted):
        assert got is None if wanted is None else np.array_equal(arrays.get(got), wanted)

    for _ in range(25):
        sizes, root = [draw.randrange(4) for _ in ranks], draw.choice(ranks)
        form = draw.choice([(), (2,), (3, 2), (0,)]), draw.choice(["f", "i8", "c8"])
        parts = [rows_of(rank, sizes[rank], *form) for rank in ranks]
        wholes = [rows_of(rank, sum(sizes), *form) for rank in ranks]
        part, whole, joined = arrays.put(parts[own]), arrays.put(wholes[own]), np.concatenate(parts)
        same(comm.all_gather(part, sizes=sizes), joined)
        same(comm.gather(part, root=root, sizes=tuple(sizes)), joined if own == root else None)
        same(comm.reduce_scatter(whole, sizes=np.array(sizes)), cut(sum(wholes), sizes)[own])
        same(comm.scatter(whole, root=root, sizes=sizes), cut(wholes[root], sizes)[own])
        comm.scatter(whole if own == root else None, part, root=root, sizes=sizes)
        same(part, cut(wholes[root], sizes)[own])

        routes = [[draw.randrange(4) for _ in ranks] for _ in ranks]
        sent = [rows_of(rank, sum(routes[rank]), *form) for rank in ranks]
        lists = {"send_sizes": routes[own], "recv_sizes": [each[own] for each in routes]}
        with ncclink.group():
            got = comm.all_to_all(arrays.put(sent[own]), **lists)
            lists["recv_sizes"].clear()  # the call has not started, and must not read it again
        same(got, np.concatenate([cut(sent[rank], routes[rank])[own] for rank in ranks]))


@on_ranks(3, (HOST, OLD_HOST, TORCH_CPU, *GPU))
def test_each_gives_what_one_process_would(comm, arrays):
    try_drawn_sizes(comm, arrays)
    with comm.split(comm.rank) as alone:
        try_drawn_sizes(alone, arrays)


@on_ranks(2, (HOST,))
def test_a_rank_can_work_in_place_on_its_own_part_alone(comm):
    whole, sizes = np.full(3, comm.rank + 1.0), [1, 2]
    own = cut(whole, sizes)[comm.rank]
    assert comm.all_gather(own, whole, sizes=sizes).tolist() == [1, 2, 2]
    comm.reduce_scatter(whole, own, sizes=sizes, op=ncclink.premul_sum(2))
    assert own.tolist() == [[4], [8, 8]][comm.rank]
    with pytest.raises(ValueError, match="x and out overlap"):
        comm.all_gather(whole[1:2] if comm.rank == 0 else whole[:2], whole, sizes=sizes)
    with pytest.raises(ValueError, match="another call in this group"), ncclink.group():
        comm.all_gather(own.copy(), whole, sizes=sizes), comm.all_reduce(whole[2:])


@on_unkind()
def test_bad_sizes_are_refused_before_nccl(nccl):
    import torch

    from ncclink import ops

    comm, x = nccl.create(), torch.empty(3, 2, device="cuda")
    nccl.clear()
    refusals = [
        ([3], ValueError, "has 1 entries; pass one for each of the 2 ranks"),
        ([], ValueError, "has 0 entries"),
        ([4, -1], ValueError, r"sizes\[1\]=-1 is negative"),
        ([1, 1], ValueError, "x has length 3"),
        ([2**62, 2**62], ValueError, "more than any memory"),
        ([3, 2**70], ValueError, "out of range"),
        ([3.0, 0], TypeError, "must be an int"),
        ([True, 2], TypeError, "must be an int"),
        (3, TypeError, "must be a list"),
        ("30", TypeError, "must be a list"),
    ]
    calls = [
        lambda sizes: comm.all_gather(x, sizes=sizes),
        lambda sizes: comm.gather(x, root=1, sizes=sizes),
        lambda sizes: comm.scatter(x, root=1, sizes=sizes),
        lambda sizes: comm.reduce_scatter(x, sizes=sizes),
        lambda sizes: comm.all_to_all(x, send_sizes=sizes, recv_sizes=sizes),
        lambda sizes: ops.all_gather(x, comm, sizes=sizes),
        lambda sizes: ops.reduce_scatter(x, comm, sizes=sizes, async_op=True),
        lambda sizes: ops.all_to_all(x, comm, send_sizes=sizes, recv_sizes=sizes),
    ]
    for call in calls:
        for sizes, kind, text in refusals:
            with pytest.raises(kind, match=text):
                call(sizes)
    for all_to_all in (comm.all_to_all, lambda x, **lists: ops.all_to_all(x, comm, **lists)):
        with pytest.raises(TypeError, match="recv_sizes must be a list"):
            all_to_all(x, send_sizes=[1, 2])
        with pytest.raises(ValueError, match="both are what this rank keeps"):
            all_to_all(x, send_sizes=[1, 2], recv_sizes=[2, 2])
        with pytest.raises(ValueError, match="has no axis"):
            all_to_all(x[0, 0], send_sizes=[1, 0], recv_sizes=[1, 0])
    with pytest.raises(ValueError, match="pass an out of size 8"):
        comm.all_gather(x, torch.empty(6, device="cuda"), sizes=[3, 1])
    with pytest.raises(ValueError, match="made for rank 1, but this is rank 0"):
        torch.ops.ncclink.uneven_all_gather(x, ops.box(comm), 2, 1, [3, 3])
    assert nccl.names() == []
    comm.all_gather(x, sizes=[3, 1])
    assert [(call.count, call.root) for call in nccl.calls("Broadcast")] == [(6, 0), (2, 1)]
    comm.close()


@on_ranks(3, (HOST,), env={"NCCLINK_CHECK": "1"})
def test_check_mode_compares_the_sizes(comm, arrays):
    x, odd = rows_of(comm.rank, 1), comm.rank == 2
    with pytest.raises(ncclink.Error, match=r"rank 2 called all_gather\(sizes=\[1, 2, 1"):
        comm.all_gather(x, sizes=[1, 1 + odd, 1])
    with pytest.raises(ncclink.Error, match=r"ranks 0, 1 called all_gather\(sizes=…"):
        comm.all_gather(x, sizes=None if odd else [1, 1, 1])
    with pytest.raises(ncclink.Error, match=r"rank 0 has send_sizes\[2\]=1, but rank 2"):
        comm.all_to_all(rows_of(0, 3), send_sizes=[1, 1, 1], recv_sizes=[1 + odd, 1, 1])
    try_drawn_sizes(comm, arrays)
