"""How a fetch uses NCCL and its streams."""

import ctypes

import pytest

from ncclink import refs
from tests.support.processes import DISGUISED, on_ranks


@on_ranks(2, (DISGUISED,))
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


@on_ranks(2, (DISGUISED,))
def test_a_fetch_waits_for_the_arrays_stream_and_times_out_if_that_never_ends(comm):
    import torch

    other, stream = comm.split(0, timeout=2), torch.cuda.Stream()
    ref = refs.share(other, refs.Ref(x := torch.empty(4, device="cuda")))
    ctypes.CDLL(None).standin_stall(ctypes.c_void_p(stream.cuda_stream))
    refs.fetch(other, ref, x)
    with torch.cuda.stream(stream), pytest.raises(TimeoutError, match="may be partly updated"):
        refs.fetch(other, ref, x)
    other.abort()


@on_ranks(2, (DISGUISED,))
def test_one_half_of_the_bucket_is_packed_on_another_stream_while_the_other_travels(comm):
    import torch

    from ncclink._transfer._moving import Transfer

    # The host waits only for a new event, so while their number stays it has not waited.
    events = ctypes.c_long.in_dll(ctypes.CDLL(None), "standin_events_recorded")
    stream = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "standin_latest_copy_stream")
    moves, copies, move, copy = [(0, -1)], [], Transfer._move, Transfer._copy

    def noted_copy(*call):
        copy(*call)
        address, events_then = moves[-1]
        copies.append((stream.value, address != call[4] and events.value == events_then))

    Transfer._move = lambda *call: (move(*call), moves.append((call[3], events.value)))
    Transfer._copy = noted_copy
    own = [torch.empty(1024, device="cuda") for _ in range(256)]
    shared = refs.share(comm, [refs.Ref(x) for x in own])
    stream_of_calls = stream.value  # on which their headers are copied
    refs.fetch(comm, shared, own)
    streams, overlapped = zip(*copies, strict=True)
    assert stream_of_calls and stream_of_calls not in streams
    assert overlapped == ((True, True, True, False) if comm.rank else (False, True, True, True))
