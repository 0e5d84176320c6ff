"""Splitting and ending communicators: the answers that NCCL 2.30.7 was observed to give.

A comment marks each place where the host library differs on purpose; comm/host/host.h lists them.
"""

import os
import time
from ctypes import byref, c_int, c_void_p

import pytest

from tests.host.api import (
    ARGUMENT,
    IN_PROGRESS,
    NO_COLOR,
    OK,
    REMOTE,
    USAGE,
    make_config,
    through_c,
)
from tests.support.timing import in_thread

both_modes = pytest.mark.parametrize("blocking", [1, 0])


def check_life_cycle(api):
    for blocking in (1, 0):
        pending = OK if blocking else IN_PROGRESS
        result, handle = api.init(blocking=blocking)
        assert (result, api.poll(handle), api.identity(handle)) == (
            pending,
            OK,
            (api.rank, api.size),
        )
        for _ in range(2):
            assert (api.all_reduce(handle), api.poll(handle)) == (
                pending if api.size > 1 else OK,
                OK,
            )
        assert (api.CommFinalize(handle), api.poll(handle), api.CommDestroy(handle)) == (
            pending,
            OK,
            OK,
        )


@through_c(1)
def test_life_cycle_of_one_rank(api):
    check_life_cycle(api)


@through_c(2)
def test_life_cycle_of_two_ranks(api):
    check_life_cycle(api)


@through_c(4)
def test_life_cycle_of_four_ranks(api):
    check_life_cycle(api)


@both_modes
@through_c(2)
def test_split_orders_by_key_and_takes_any_color(api, blocking):
    parent, rank = api.ready(blocking=blocking), api.rank
    for color, key, expected in [
        (0, 0, (rank, 2)),
        (0, -rank, (1 - rank, 2)),
        (rank, 0, (0, 1)),
        (-2, 0, (rank, 2)),
        (2**31 - 1, 0, (rank, 2)),
        (NO_COLOR * rank, 0, None if rank else (0, 1)),
        (NO_COLOR, 0, None),
    ]:
        result, child = api.split(parent, color, key)
        assert result == api.poll(parent) == OK
        assert (api.identity(child) if child else None) == expected
    result, child = api.split(parent, NO_COLOR, config=make_config(blocking=2))
    assert result == api.poll(parent) == OK and not child


@through_c(2)
def test_a_refused_split_leaves_the_parent_usable(api):
    parent = api.ready()
    result, child = api.split(parent, config=make_config(blocking=2))
    assert result == ARGUMENT and not child
    assert api.split(None)[0] == api.CommSplit(parent, 0, 0, None, None) == ARGUMENT
    result, child = api.split(parent, config=make_config(netName="nope"))
    assert result == USAGE and api.state(parent) == api.state(child) == OK
    assert api.identity(api.split(parent)[1]) == (api.rank, 2)


@both_modes
@through_c(2)
def test_a_child_inherits_blocking_only_from_a_null_config(api, blocking):
    parent = api.ready(blocking=blocking)
    cases = [
        (None, blocking),
        (make_config(), 1),
        (make_config(blocking=0), 0),
        (make_config(blocking=1), 1),
    ]
    for turn, (config, child_blocks) in enumerate(cases):
        if api.rank == 1 and not blocking:
            api.wait(f"returned-{turn}")
        result, child = api.split(parent, config=config)
        assert result == OK
        if api.rank == 0 and not blocking:
            assert not child and api.state(parent) == IN_PROGRESS
            api.signal(f"returned-{turn}")
            while not child:  # it arrives with no further call
                time.sleep(0.001)
        assert api.poll(parent) == api.state(child) == OK
        assert (api.all_reduce(child), api.poll(child)) == (OK if child_blocks else IN_PROGRESS, OK)


@through_c(2)
def test_a_lone_split_can_be_aborted(api):
    parent = api.ready(blocking=0)
    if api.rank == 0:
        result, child = api.split(parent)
        time.sleep(0.2)
        assert (result, api.state(parent), api.CommAbort(parent)) == (OK, IN_PROGRESS, OK)
        assert not child  # NCCL leaves a handle to abort
    api.meet("end")


@through_c(2)
def test_a_split_in_a_group_delivers_at_its_end_and_the_child_outlives_the_parent(api):
    for share in (0, 1):
        parent = api.ready(splitShare=share)
        api.GroupStart()
        result, child = api.split(parent)
        assert result == OK and not child
        assert api.GroupEnd() == OK and api.identity(child) == (api.rank, 2)
        assert api.CommDestroy(parent) == api.all_reduce(child) == api.CommDestroy(child) == OK


@both_modes
@through_c(2)
def test_a_second_finalize_is_refused(api, blocking):
    handle = api.ready(blocking=blocking)
    assert (api.CommFinalize(handle), api.poll(handle)) == (OK if blocking else IN_PROGRESS, OK)
    assert api.CommFinalize(handle) == ARGUMENT
    assert api.state(handle) == api.CommDestroy(handle) == (OK if blocking else ARGUMENT)
    if not blocking:
        assert api.GroupEnd() == api.CommAbort(handle) == OK


@through_c(2)
def test_a_finalized_communicator_answers_queries_but_runs_nothing(api):
    for handle in (api.used(), api.ready(), api.used(nranks=1, rank=0, uid=api.own_id())):
        assert api.CommFinalize(handle) == OK and isinstance(api.identity(handle), tuple)
        assert api.all_reduce(handle) == USAGE  # NCCL runs it if it ran before, else fails late
        assert api.state(handle) == api.CommDestroy(handle) == OK


@pytest.mark.parametrize(
    ("used", "blocking", "calls", "waits"),
    [
        *((False, 1, [call], False) for call in ("CommFinalize", "CommDestroy", "CommAbort")),
        (True, 1, ["CommFinalize"], False),
        (True, 1, ["CommAbort"], False),
        (True, 1, ["CommDestroy"], True),
        (True, 0, ["CommDestroy"], True),
        (True, 1, ["CommFinalize", "CommDestroy"], True),
    ],
)
@through_c(2)
def test_only_destroying_a_used_communicator_waits_for_the_peer(api, used, blocking, calls, waits):
    handle = (api.used if used else api.ready)(blocking=blocking)
    if api.rank == 1:
        time.sleep(0.3) if waits else api.wait("done-0")
        assert api.was_signalled("done-0") != waits
    assert [getattr(api, call)(handle) for call in calls] == [OK] * len(calls)
    api.signal(f"done-{api.rank}")


@pytest.mark.parametrize("first", ["CommFinalize", "CommAbort"])
@through_c(2)
def test_opposite_orders_work_with_abort_or_after_finalizing_all(api, first):
    handles = [api.used(), api.used()][:: 1 if api.rank else -1]
    assert [getattr(api, first)(handle) for handle in handles] == [OK, OK]
    if first == "CommFinalize":
        if api.rank == 1:
            api.wait("destroyed")
        assert [api.CommDestroy(handle) for handle in handles] == [OK, OK]
        api.signal("destroyed")


@through_c(2)
def test_destroying_in_opposite_orders_deadlocks_as_in_nccl(api):
    handles = [api.used(), api.used()]
    destroying = in_thread(api.CommDestroy, handles[api.rank])
    time.sleep(0.3)
    assert not destroying.done()
    api.meet("checked")
    assert api.CommAbort(handles[1 - api.rank]) == destroying.result(20) == OK


@pytest.mark.parametrize("ending", ["CommAbort", "CommDestroy"])
@through_c(1)
def test_a_peer_that_exited_fails_collectives_but_not_the_teardown(api, ending):
    uid = api.own_id()
    if os.fork() == 0:
        api.used(nranks=2, rank=1, uid=uid)
        os._exit(0)
    handle = api.used(nranks=2, rank=0, uid=uid)
    if ending == "CommAbort":
        assert api.all_reduce(handle) == api.state(handle) == REMOTE  # NCCL reports success
        assert "rank 1 has exited" in api.last_error()
    assert getattr(api, ending)(handle) == OK


@through_c(1)
def test_null_and_destroyed_handles(api):
    assert api.CommDestroy(None) == api.CommAbort(None) == api.CommFinalize(None) == OK
    assert api.GetVersion(None) == api.GetUniqueId(None) == ARGUMENT
    handle = api.ready()
    assert api.CommDestroy(handle) == OK and api.ready().value != handle.value
    for query in ("CommCount", "CommUserRank", "CommCuDevice", "CommGetAsyncError"):
        for bad in (None, handle, c_void_p(8)):
            assert getattr(api, query)(bad, byref(c_int())) == ARGUMENT
    for call in (api.all_reduce, api.CommDestroy, api.CommAbort):  # NCCL uses freed memory
        assert call(handle) == ARGUMENT and "was destroyed" in api.last_error()


@through_c(1)
def test_the_last_error_is_shared_by_threads_and_never_cleared(api):
    assert api.last_error() == "" and api.GroupEnd() == USAGE
    text = api.last_error()
    assert api.init()[0] == OK and api.GetVersion(None) == ARGUMENT
    assert "ncclGroupEnd" in text == api.last_error() == in_thread(api.last_error).result(20)
