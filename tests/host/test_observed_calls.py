"""Collectives, transfers and groups: the answers that NCCL 2.30.7 was observed to give.

A comment marks each place where the host library differs on purpose; comm/host/host.h lists them.
"""

import time
from ctypes import c_size_t

import pytest

from tests.host.api import ARGUMENT, FLOAT32, IN_PROGRESS, OK, USAGE, through_c
from tests.support.timing import in_thread

one_and_two_ranks = pytest.mark.parametrize("ranks", [1, 2])


def communicator(api, ranks):
    return api.ready() if ranks == 2 else api.ready(nranks=1, rank=0, uid=api.own_id())


@one_and_two_ranks
@through_c(2)
def test_bad_arguments_leave_a_blocking_communicator_usable(api, ranks):
    handle = communicator(api, ranks)
    results = [
        api.rooted(name, handle, ranks) for name in ("Broadcast", "Reduce", "Gather", "Scatter")
    ]
    results += [api.rooted("Broadcast", handle, -1), api.all_reduce(None)]
    results += [api.all_reduce(handle, dtype=dtype) for dtype in (-1, 12)]
    results += [api.all_reduce(handle, op=op) for op in (-1, 5, 2**31 - 1)]
    results += [api.transfer("Send", handle, ranks), api.transfer("Recv", handle, -1)]
    # NCCL does not look at pointers unless NCCL_CHECK_MODE tells it to.
    for buffers in [(None, api.other), (api.data, None), (None, None)]:
        results.append(api.AllReduce(*buffers, c_size_t(4), FLOAT32, 0, handle, None))
    assert set(results) == {ARGUMENT}
    assert api.state(handle) == api.all_reduce(handle) == OK


@one_and_two_ranks
@through_c(2)
def test_an_empty_collective_is_checked_but_needs_no_peer(api, ranks):
    handle = communicator(api, ranks)
    if api.rank == 0:
        assert api.all_reduce(handle, 0) == OK
        assert api.AllReduce(None, None, c_size_t(0), FLOAT32, 0, handle, None) == OK
        assert api.rooted("Broadcast", handle, 9, 0) == api.all_reduce(handle, 0, 12) == ARGUMENT
    api.meet("end")


@one_and_two_ranks
@through_c(2)
def test_only_the_average_of_float8_on_one_rank_is_refused(api, ranks):
    handle = communicator(api, ranks)
    refused = {
        (t, op): r for t in range(12) for op in range(5) if (r := api.all_reduce(handle, 4, t, op))
    }
    assert refused == ({(10, 4): ARGUMENT, (11, 4): ARGUMENT} if ranks == 1 else {})


@one_and_two_ranks
@through_c(2)
def test_a_send_to_self_needs_its_receive_in_the_same_group(api, ranks):
    handle = communicator(api, ranks)
    own = api.identity(handle)[0]
    for name, count in [("Send", 4), ("Recv", 4), ("Send", 0)]:
        assert api.transfer(name, handle, own, count) == USAGE
    # NCCL accepts the unequal counts.
    for receive, expected in [(4, OK), (8, USAGE), (None, USAGE)]:
        assert api.GroupStart() == api.transfer("Send", handle, own) == OK
        assert receive is None or api.transfer("Recv", handle, own, receive) == OK
        assert api.GroupEnd() == expected
    assert api.state(handle) == api.all_reduce(handle) == OK


@one_and_two_ranks
@pytest.mark.parametrize("nested", [False, True])
@through_c(2)
def test_an_error_drops_the_whole_group_except_a_lone_ranks_copies(api, ranks, nested):
    handle, api.data[0] = communicator(api, ranks), 1
    assert api.GroupStart() == api.all_reduce(handle) == OK
    assert not nested or api.GroupStart() == OK
    assert api.rooted("Broadcast", handle, 9) == ARGUMENT
    assert not nested or api.GroupEnd() == OK
    assert (api.all_reduce(handle), api.GroupEnd(), api.GroupEnd()) == (OK, ARGUMENT, USAGE)
    assert api.other[0] == (ranks == 1) and api.state(handle) == OK
    assert api.GroupStart() == api.all_reduce(handle) == OK
    assert api.CommCount(handle, None) == ARGUMENT  # a failed query spoils nothing
    assert api.GroupEnd() == OK and api.other[0] == ranks


@through_c(2)
def test_a_nonblocking_communicator_keeps_an_argument_error(api):
    handle = api.ready(blocking=0)
    assert api.rooted("Broadcast", handle, 9) == api.state(handle) == ARGUMENT
    assert api.all_reduce(handle) == api.identity(handle) == api.CommFinalize(handle) == ARGUMENT
    assert (api.CommDestroy(handle), api.GroupEnd(), api.CommAbort(handle)) == (ARGUMENT, OK, OK)


@through_c(2)
def test_an_error_in_a_group_fails_every_nonblocking_communicator_in_it(api):
    valid, invalid = api.ready(blocking=0), api.ready(blocking=0)
    assert api.GroupStart() == api.all_reduce(valid) == api.all_reduce(invalid) == OK
    assert (
        api.rooted("Broadcast", invalid, 9) == api.all_reduce(invalid) == api.GroupEnd() == ARGUMENT
    )
    assert api.state(valid) == api.state(invalid) == api.all_reduce(valid) == ARGUMENT
    assert api.CommAbort(valid) == api.CommAbort(invalid) == OK


@through_c(2)
def test_a_second_call_in_progress_is_refused_until_the_first_ends(api):
    handle = api.ready(blocking=0)
    if api.rank == 1:
        api.wait("tried")
    assert api.all_reduce(handle) == IN_PROGRESS
    if api.rank == 0:
        assert api.all_reduce(handle) == api.state(handle) == ARGUMENT
        api.signal("tried")
    while api.state(handle) != OK:
        time.sleep(0.001)


@through_c(2)
def test_a_pending_collective_can_be_aborted(api):
    handle = api.ready(blocking=0)
    if api.rank == 0:
        assert api.all_reduce(handle) == IN_PROGRESS
        time.sleep(0.2)
        assert (api.state(handle), api.CommAbort(handle)) == (IN_PROGRESS, OK)
    api.meet("aborted")
    assert api.rank == 0 or api.state(handle) == api.CommAbort(handle) == OK


@through_c(2)
def test_every_call_waits_for_its_peer_however_small(api):
    handle = api.ready()
    transfer = "Recv" if api.rank else "Send"
    calls = [
        lambda: api.all_reduce(handle),
        *(lambda n=n: api.transfer(transfer, handle, 1 - api.rank, n) for n in (1, 0)),
    ]
    for turn, call in enumerate(calls * 2):  # NCCL only waits the first time
        if api.rank == 1:
            time.sleep(0.1)
            api.signal(f"posting-{turn}")
        assert call() == OK and api.was_signalled(f"posting-{turn}")


@through_c(2)
def test_ranks_that_disagree_all_fail_and_stay_in_step(api):
    handle, rank = api.ready(), api.rank
    for call, cause in [  # NCCL reports success, and then hangs or corrupts
        (lambda: api.all_reduce(handle, 4 + rank), "count 5"),
        (lambda: api.all_reduce(handle, dtype=7 + rank), "type float64"),
        (lambda: api.all_reduce(handle, op=rank), "op prod"),
        (lambda: api.rooted("Broadcast", handle, rank), "root 1"),
        (lambda: api.rooted(("Gather", "Scatter")[rank], handle, 0), "Scatter"),
        (lambda: api.transfer(("Send", "Recv")[rank], handle, 1 - rank, 4 + rank), "count 5"),
    ]:
        assert call() == USAGE and "disagree" in api.last_error() and cause in api.last_error()
    assert api.state(handle) == api.all_reduce(handle) == OK


@through_c(1)
def test_groups_nest_and_belong_to_their_thread(api):
    assert api.GroupEnd() == USAGE
    assert api.GroupStart() == api.GroupStart() == api.GroupEnd() == OK
    assert in_thread(api.GroupEnd).result(20) == USAGE
    assert (api.GroupEnd(), api.GroupEnd()) == (OK, USAGE)


@through_c(2)
def test_a_nonblocking_group_ends_in_progress(api):
    handle, peer = api.ready(blocking=0), 1 - api.rank
    assert (
        api.GroupStart()
        == api.transfer("Send", handle, peer)
        == api.transfer("Recv", handle, peer)
        == OK
    )
    assert (api.GroupEnd(), api.poll(handle)) == (IN_PROGRESS, OK)


@pytest.mark.parametrize("first", [1, 0])
@through_c(2)
def test_a_group_cannot_mix_modes(api, first):
    handles = [api.ready(blocking=first), api.ready(blocking=1 - first)]
    api.GroupStart()
    # NCCL misses this for collectives, and can leave the blocking one in progress for ever.
    assert [*map(api.all_reduce, handles), api.GroupEnd()] == [OK, ARGUMENT, ARGUMENT]
    api.GroupStart()
    inits = [api.init(nranks=1, rank=0, uid=api.own_id(), blocking=mode) for mode in (1, 0)]
    assert [(result, bool(handle)) for result, handle in inits] == [(OK, True), (ARGUMENT, False)]
    assert api.GroupEnd() == ARGUMENT
