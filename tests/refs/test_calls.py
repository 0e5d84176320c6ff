"""How a fetch uses NCCL and its streams."""

import ctypes
from types import SimpleNamespace

import pytest

from ncclink import refs
from tests.doubles.control import Cuda
from tests.support.processes import SIMULATED_TORCH, on_ranks


@on_ranks(2, (SIMULATED_TORCH,))
def test_small_arrays_share_a_few_calls_and_large_ones_go_directly(comm):
    import torch

    from ncclink._transfer._moving import Transfer

    moves, move = [], Transfer._move
    Transfer._move = lambda *call: (moves.append((call[3], call[2].size)), move(*call))
    own = [torch.empty(1024, device="cuda") for _ in range(2000)]
    own.append(large := torch.empty(5 << 20, device="cuda"))
    refs.fetch(comm, refs.share(comm, [refs.Ref(x) for x in own]), own)
    assert sorted(size for _, size in moves) == [16 * 4096, *[64 * 4096] * 31, 20 << 20]
    assert (large.data_ptr(), 20 << 20) in moves


@on_ranks(2, (SIMULATED_TORCH,))
def test_a_fetch_waits_for_the_arrays_stream_and_times_out_if_that_never_ends(comm):
    import torch

    other, stream = comm.split(0, timeout=2), torch.cuda.Stream()
    ref = refs.share(other, refs.Ref(x := torch.empty(4, device="cuda")))
    Cuda().stall(stream.cuda_stream)
    refs.fetch(other, ref, x)
    with torch.cuda.stream(stream), pytest.raises(TimeoutError, match="may be partly updated"):
        refs.fetch(other, ref, x)
    Cuda().complete_all()
    other.abort()


@on_ranks(2, (SIMULATED_TORCH,))
def test_the_bucket_is_packed_on_another_stream_while_calls_run_but_never_under_one(comm):
    import torch

    from ncclink._transfer._moving import Transfer

    stream = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "standin_latest_copy_stream")
    running, copies, move_all, copy = set(), [], Transfer._move_all, Transfer._copy

    def watched_move_all(transfer, channel, *others):
        """The stand-ins finish a call at once, where a GPU may run it until the next wait."""
        watched = SimpleNamespace(real=channel, bucket=channel.bucket, on_gpu=channel.on_gpu)
        watched.wait = lambda: (running.clear(), channel.wait())
        watched.issue = lambda *call: (running.add(call[1]), channel.issue(*call))
        move_all(transfer, watched, *others)

    def watched_copy(transfer, channel, views, parts, address, packs):
        assert address not in running
        copy(transfer, channel.real, views, parts, address, packs)
        copies.append((stream.value, bool(running)))

    def fetch(sizes):
        own = [torch.empty(size, device="cuda") for size in sizes]
        shared = refs.share(comm, [refs.Ref(x) for x in own])
        stream_of_calls = stream.value  # on which their headers are copied
        copies.clear()
        refs.fetch(comm, shared, own)
        streams, overlapped = zip(*copies, strict=True)
        assert stream_of_calls and stream_of_calls not in streams
        return overlapped

    Transfer._move_all, Transfer._copy = watched_move_all, watched_copy
    assert fetch([1024] * 256) == ((True, True, True, False) if comm.rank else (False, *[True] * 3))
    for large in range(4):  # which go directly, between two that are packed
        fetch([8] * 65 + [1 << 17] * large + [8] * 65)
