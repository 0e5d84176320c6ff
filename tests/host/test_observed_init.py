"""Configs and initialisation: the answers that NCCL 2.30.7 was observed to give.

A comment marks each place where the host library differs on purpose; comm/host/host.h lists them.
"""

import json
import os
import time
from ctypes import byref, c_int, c_void_p
from pathlib import Path

import pytest

from tests.host.api import (
    ARGUMENT,
    IN_PROGRESS,
    OK,
    REMOTE,
    USAGE,
    UniqueId,
    make_config,
    through_c,
)
from tests.support.timing import in_thread

CONFIG_CASES = json.loads((Path(__file__).parents[1] / "data/observed_configs.json").read_text())[
    "cases"
]
both_modes = pytest.mark.parametrize("blocking", [1, 0])


@through_c(2)
def test_configs_are_accepted_and_refused_as_by_nccl(api):
    for case, observed in CONFIG_CASES.items():
        for fields, expected in observed["results"]:
            alone = {"nranks": 1, "rank": 0, "uid": api.own_id()} if observed["ranks"] == 1 else {}
            result, handle = api.init(**alone, **fields)
            assert (result, bool(handle)) == (expected, expected != ARGUMENT), (case, fields)
            assert not handle or api.poll(handle) == OK
            api.CommAbort(handle)


@through_c(1)
def test_a_null_config_any_name_and_any_number_of_rma_contexts_are_accepted(api):
    assert api.CommInitRankConfig(byref(c_void_p()), 1, api.own_id(), 0, None) == OK
    for name in ("", "ordinary", "größe", "x" * 10_000):
        assert api.init(commName=name)[0] == OK
    assert api.init(numRmaCtx=2**31 - 1)[0] == OK  # NCCL ends the process


@both_modes
@pytest.mark.parametrize("ending", ["CommAbort", "CommDestroy"])
@through_c(1)
def test_an_unknown_network_fails_and_leaves_a_handle(api, blocking, ending):
    result, handle = api.init(netName="nope", blocking=blocking)
    assert handle and result == (USAGE if blocking else IN_PROGRESS)
    assert (api.poll(handle), api.identity(handle)) == (
        (OK, (0, 1)) if blocking else (USAGE, USAGE)
    )
    refused = not blocking and ending == "CommDestroy"
    assert getattr(api, ending)(handle) == (USAGE if refused else OK)
    assert api.GroupEnd() == (OK if refused else USAGE)
    assert api.init()[0] == OK


@pytest.mark.parametrize(
    ("env", "fields", "expected"),
    [
        ({"NCCL_COMM_BLOCKING": "0"}, {"blocking": 1}, IN_PROGRESS),
        ({"NCCL_COMM_BLOCKING": "1"}, {"blocking": 0}, OK),
        ({"NCCL_COMM_BLOCKING": "5"}, {"blocking": 0}, IN_PROGRESS),
        ({"NCCL_COMM_BLOCKING": "1"}, {"blocking": 2}, ARGUMENT),
        ({"NCCL_NET": "Socket"}, {"netName": "nope"}, OK),
        ({"NCCL_NET": "nope"}, {"netName": "Socket"}, USAGE),
        ({"NCCL_MIN_CTAS": "4"}, {}, OK),
        ({"NCCL_MIN_CTAS": "8"}, {"maxCTAs": 2}, OK),
        ({"NCCL_MAX_CTAS": "8"}, {"minCTAs": 2}, ARGUMENT),
        ({"NCCL_MAX_CTAS": "0"}, {}, OK),
    ],
)
@through_c(1)
def test_the_environment_beats_the_config(api, env, fields, expected):
    os.environ.update(env)
    assert api.init(**fields)[0] == expected


@through_c(2, NCCL_COMM_BLOCKING="0")
def test_init_without_a_config_waits_even_when_the_result_is_nonblocking(api):
    handle = c_void_p()
    assert api.CommInitRank(byref(handle), 2, api.shared_id(), api.rank) == OK == api.state(handle)
    assert (api.all_reduce(handle), api.poll(handle)) == (IN_PROGRESS, OK)


@through_c(1)
def test_blocking_is_read_once_and_the_network_every_time(api):
    assert api.init()[0] == OK
    os.environ["NCCL_COMM_BLOCKING"] = "0"
    assert api.init()[0] == OK
    os.environ["NCCL_NET"] = "nope"
    assert api.init()[0] == USAGE


@through_c(1)
def test_a_bad_rank_or_size_clears_the_handle(api):
    for size, rank, blocking in [
        (1, 1, 1),
        (1, -1, 1),
        (2, 2, 1),
        (1, 1, 0),
        (1, 0, 2),
        (0, 0, 1),
        (-1, 0, 1),
    ]:
        handle, config = c_void_p(0x1234), make_config(blocking=blocking)  # NCCL crashes for size 0
        assert api.CommInitRankConfig(byref(handle), size, api.own_id(), rank, config) == ARGUMENT
        assert not handle
    assert api.CommInitRankConfig(None, 1, api.own_id(), 0, None) == ARGUMENT
    assert api.CommInitRank(byref(c_void_p()), 0, api.own_id(), 0) == ARGUMENT
    assert api.init(uid=UniqueId())[0] == ARGUMENT and "not made by the host" in api.last_error()


@through_c(2)
def test_scalable_init_takes_from_one_id_to_one_for_each_rank(api):
    for count, expected in [(0, ARGUMENT), (3, ARGUMENT), (1, OK), (2, OK)]:
        ids = (UniqueId * 3)(api.shared_id(), api.shared_id(), api.shared_id())
        assert (
            api.CommInitRankScalable(byref(c_void_p()), 2, api.rank, count, ids, None) == expected
        )
    api.meet("end")


@through_c(1)
def test_init_all_makes_every_rank_in_one_process(api):
    handles = (c_void_p * 2)()
    assert api.CommInitAll(handles, 2, (c_int * 2)(0, 0)) == USAGE
    assert api.CommInitAll(handles, -1, None) == ARGUMENT
    assert api.CommInitAll(handles, 0, None) == OK  # NCCL may crash
    for devices in [(0, 1), (0, 9)]:  # NCCL refuses a device that does not exist
        assert api.CommInitAll(handles, 2, (c_int * 2)(*devices)) == OK
        assert [api.identity(c_void_p(handle)) for handle in handles] == [(0, 2), (1, 2)]


@through_c(1)
def test_one_thread_initialises_and_drives_two_ranks_in_a_group(api):
    uid = api.own_id()
    api.GroupStart()
    (first, zero), (second, one) = (api.init(nranks=2, rank=rank, uid=uid) for rank in (0, 1))
    assert first == second == OK and api.identity(one) == (0, 0)
    assert api.GroupEnd() == OK and api.identity(one) == (1, 2)
    api.data[0] = 3
    api.GroupStart()
    assert api.all_reduce(zero) == api.all_reduce(one) == api.GroupEnd() == OK
    assert api.other[0] == 6
    assert api.CommDestroy(zero) == api.CommDestroy(one) == OK


@both_modes
@pytest.mark.parametrize("fault", ["claim rank 0", "disagree on their number"])
@through_c(2)
def test_ranks_that_cannot_form_a_communicator_are_told_why(api, blocking, fault):
    claim = {"rank": 0} if "claim" in fault else {"nranks": 2 + api.rank}
    result, handle = api.init(blocking=blocking, **claim)
    assert (result if blocking else api.poll(handle)) == USAGE  # NCCL hangs
    assert fault in api.last_error() and api.CommAbort(handle) == OK


@both_modes
@through_c(2)
def test_ranks_may_share_a_device(api, blocking):
    handle, device = api.used(blocking=blocking), c_int(-1)  # NCCL needs a variable for this
    assert api.CommCuDevice(handle, byref(device)) == OK == device.value == api.CommDestroy(handle)


@both_modes
@through_c(2)
def test_an_id_serves_one_communicator(api, blocking):
    uid = api.shared_id()
    assert api.init(uid=uid, blocking=2)[0] == ARGUMENT
    assert api.init(uid=uid)[0] == OK
    result, handle = api.init(uid=uid, blocking=blocking)
    assert handle and (result if blocking else api.poll(handle)) == REMOTE  # NCCL takes a minute
    assert api.CommAbort(handle) == OK


@through_c(2)
def test_ranks_may_differ_in_blocking_but_not_in_max_ctas(api):
    result, handle = api.init(blocking=1 - api.rank)
    expected = (OK, IN_PROGRESS)[api.rank]
    assert (result, api.poll(handle), api.all_reduce(handle), api.poll(handle)) == (
        expected,
        OK,
    ) * 2
    assert api.all_reduce(api.ready(maxCTAs=(1, 4)[api.rank])) == USAGE  # NCCL fails or hangs
    assert "maxCTAs" in api.last_error()


@pytest.mark.parametrize("call", ["query", "all_reduce", "CommFinalize"])
@through_c(2)
def test_a_communicator_in_progress_refuses_calls_and_then_recovers(api, call):
    uid = api.shared_id()
    if api.rank == 1:
        api.wait("tried")
    result, handle = api.init(uid=uid, blocking=0)
    assert result == IN_PROGRESS and handle
    if api.rank == 0:
        if call == "query":
            assert api.identity(handle) == api.CommCuDevice(handle, byref(c_int())) == ARGUMENT
            assert api.split(handle)[0] == ARGUMENT and api.state(handle) == IN_PROGRESS
        else:
            assert getattr(api, call)(handle) == api.state(handle) == ARGUMENT
        api.signal("tried")
    while api.state(handle) != OK:
        time.sleep(0.001)
    assert (api.all_reduce(handle), api.poll(handle), api.CommAbort(handle)) == (
        IN_PROGRESS,
        OK,
        OK,
    )


@through_c(1)
def test_destroying_a_communicator_in_progress_is_refused_and_leaves_a_group_open(api):
    for then_init in (False, True):
        result, handle = api.init(nranks=2, blocking=0)
        assert (result, api.state(handle), api.CommDestroy(handle)) == (
            IN_PROGRESS,
            IN_PROGRESS,
            ARGUMENT,
        )
        assert api.CommAbort(handle) == OK
        if then_init:
            result, handle = api.init()
            assert (result, api.identity(handle)) == (OK, (0, 0))
        assert (api.GroupEnd(), api.GroupEnd()) == (OK, USAGE)
    assert api.identity(handle) == (0, 1)


@through_c(1)
def test_an_init_whose_peer_never_comes_waits_and_can_be_aborted_if_nonblocking(api):
    for delay in (0, 0.2):
        handle = api.init(nranks=2, blocking=0)[1]
        time.sleep(delay)
        assert (api.state(handle), api.CommAbort(handle), api.init()[0]) == (IN_PROGRESS, OK, OK)
    handle = c_void_p()
    waiting = in_thread(api.CommInitRankConfig, byref(handle), 2, api.own_id(), 0, None)
    time.sleep(0.3)
    assert not waiting.done() and handle and api.state(handle) == OK
