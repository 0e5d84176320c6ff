"""Shrink, grow, revoke, suspend, reductions and memory, against what NCCL 2.30.7 was seen to do."""

import ctypes
import time
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p

import pytest

from tests.host.api import ARGUMENT, FLOAT32, IN_PROGRESS, OK, USAGE, UniqueId, through_c

CUDA_ERROR, INTERNAL, HOST_SCALAR, PAGE = 1, 3, 1, c_size_t(4096)


def shrink(api, handle, ranks, flags=0):
    listed, child = (c_int * len(ranks))(*ranks), c_void_p()
    return api.CommShrink(handle, listed, len(ranks), byref(child), None, flags), child, listed


@pytest.mark.parametrize("blocking", [1, 0])
@through_c(3)
def test_the_survivors_shrink_with_any_flags_and_the_parent_goes_on(api, blocking):
    handle = api.used(blocking=blocking)
    for flags in (0, 1, 8) if api.rank != 1 else ():
        result, child, _ = shrink(api, handle, [1], flags)
        assert result == api.poll(handle) == OK and api.identity(child) == (api.rank // 2, 2)
        assert api.all_reduce(child) in (OK, IN_PROGRESS) and api.poll(child) == OK
        assert api.CommDestroy(child) == OK
    assert api.all_reduce(handle) in (OK, IN_PROGRESS) and api.poll(handle) == OK


@through_c(3)
def test_shrink_sorts_its_list_and_refuses_a_bad_one(api):
    handle = api.ready()
    for ranks in ([], [api.rank], [7], [api.rank - 1] * 2):
        assert shrink(api, handle, ranks)[0] == ARGUMENT
    assert api.CommShrink(handle, None, 1, byref(c_void_p()), None, 0) == ARGUMENT
    assert shrink(api, None, [1])[0] == ARGUMENT and api.state(handle) == OK
    if api.rank == 0:
        result, child, listed = shrink(api, handle, [2, 1])
        assert (result, api.identity(child), list(listed)) == (OK, (0, 1), [1, 2])


@pytest.mark.parametrize("blocking", [1, 0])
@through_c(3)
def test_grow_adds_a_rank_and_leaves_the_parent(api, blocking):
    first, uid, grown = api.shared_id(), UniqueId(), c_void_p()
    parent = api.ready(nranks=2, uid=first, blocking=blocking) if api.rank < 2 else None
    if api.rank == 0:
        assert api.CommGetUniqueId(parent, byref(uid)) == OK
    api.own_id = lambda: uid
    uid = api.shared_id()
    given, rank = None if api.rank == 1 else byref(uid), -1 if parent else 2
    assert api.CommGrow(parent, 3, given, rank, byref(grown), None) == OK and grown
    assert api.poll(grown) == OK and api.identity(grown) == (api.rank, 3)
    assert api.all_reduce(grown) in (OK, IN_PROGRESS) and api.poll(grown) == OK
    if parent:
        assert api.identity(parent) == (api.rank, 2) and api.CommDestroy(parent) == OK


@through_c(1)
def test_a_refused_grow_treats_the_handle_as_nccl_does(api):
    parent, uid = api.ready(), byref(api.own_id())
    for arguments, left in [
        ((parent, 0, uid, -1), 99),
        ((parent, 1, uid, -1), 99),
        ((parent, 2, uid, 0), None),
        ((None, 2, uid, -1), None),
        ((None, 2, None, 1), None),
        ((None, 2, uid, 2), None),
    ]:
        handle = c_void_p(99)
        assert api.CommGrow(*arguments, byref(handle), None) == ARGUMENT and handle.value == left


@pytest.mark.parametrize("blocking", [1, 0])
@through_c(2)
def test_a_revoked_communicator_runs_nothing_but_can_be_split(api, blocking):
    handle = api.used(blocking=blocking)
    assert api.CommRevoke(handle, 1) == ARGUMENT and api.CommRevoke(None, 0) == OK
    assert api.CommRevoke(handle, 0) == (OK if blocking else IN_PROGRESS)
    assert api.poll(handle) == OK and api.identity(handle) == (api.rank, 2)
    assert api.all_reduce(handle) == api.transfer("Send", handle, 1 - api.rank) == USAGE
    assert "revoked" in api.last_error() and api.state(handle) == OK
    assert api.CommRevoke(handle, 0) == ARGUMENT
    if blocking:
        assert api.CommFinalize(handle) == ARGUMENT
    result, child = api.split(handle, key=api.rank)
    assert result == api.poll(handle) == OK and api.identity(child) == (api.rank, 2)
    assert api.all_reduce(child) in (OK, IN_PROGRESS) and api.poll(child) == OK
    assert api.CommDestroy(handle) == OK


@through_c(2)
def test_one_rank_can_revoke_a_pending_call_and_shrink(api):
    handle = api.used(blocking=0)
    if api.rank == 0:
        assert api.all_reduce(handle) == IN_PROGRESS and shrink(api, handle, [1])[0] == ARGUMENT
        assert api.CommRevoke(handle, 0) == IN_PROGRESS and api.poll(handle) == OK
        result, child, _ = shrink(api, handle, [1])
        assert result == api.poll(handle) == OK and api.identity(child) == (0, 1)
    api.meet("done")
    assert api.state(handle) == api.CommAbort(handle) == OK


def statistics(api, handle):
    values = [c_uint64() for _ in range(4)]
    assert all(api.CommMemStats(handle, i, byref(value)) == OK for i, value in enumerate(values))
    return [value.value for value in values]


@through_c(2)
def test_suspend_and_resume_wait_for_every_rank_and_must_alternate(api):
    handle = api.used()
    suspendable, suspended, persistent, total = before = statistics(api, handle)
    assert suspended == 0 and total == suspendable + persistent > persistent > 0
    assert api.CommResume(handle) == USAGE
    assert api.CommSuspend(handle, 0) == api.CommSuspend(handle, 2) == OK
    assert statistics(api, handle) == before
    if api.rank == 1:
        time.sleep(0.2)
        api.signal("late")
    assert api.CommSuspend(handle, 1) == OK and api.was_signalled("late")
    assert statistics(api, handle) == [suspendable, 1, persistent, total]
    assert api.CommSuspend(handle, 1) == api.all_reduce(handle) == USAGE
    assert api.CommResume(handle) == api.all_reduce(handle) == OK
    assert api.CommMemStats(handle, 9, byref(c_uint64())) == ARGUMENT
    assert api.CommSuspend(None, 1) == api.CommResume(None) == ARGUMENT

    nonblocking, sharing = api.used(blocking=0), api.ready(splitShare=1)
    assert api.CommSuspend(nonblocking, 1) == IN_PROGRESS and api.poll(nonblocking) == OK
    assert api.CommResume(nonblocking) == IN_PROGRESS and api.poll(nonblocking) == OK
    assert api.split(sharing)[0] == OK and api.CommSuspend(sharing, 1) == USAGE


@through_c(2)
def test_a_premultiplied_sum_belongs_to_one_communicator_and_type(api):
    def create(handle, dtype=FLOAT32, scalar=None):
        op, scalar = c_int(), scalar or byref(c_float(api.rank + 2))
        return api.RedOpCreatePreMulSum(byref(op), scalar, dtype, HOST_SCALAR, handle) or op.value

    handle, other = api.ready(), api.ready()
    op = create(handle)
    assert 65535 < op != create(other)
    api.data[0] = 10
    assert api.all_reduce(handle, op=op) == OK and api.other[0] == 50
    assert api.all_reduce(handle, dtype=2, op=op) == api.all_reduce(other, op=op) == ARGUMENT
    assert api.all_reduce(handle, 0, dtype=2, op=op) == OK
    for wrong in ((op, other), (op, None), (0, handle), (-1, handle)):
        assert api.RedOpDestroy(*wrong) == ARGUMENT
    assert api.RedOpDestroy(op, handle) == OK and create(handle) == op
    assert (create(None), create(handle, 12)) == (ARGUMENT, INTERNAL)
    assert api.CommDestroy(handle) == OK


def allocate(api, size=8192):
    pointer = c_void_p(1)
    assert api.MemAlloc(byref(pointer), c_size_t(size)) == OK
    return pointer


@through_c(1)
def test_the_allocator_and_buffer_registration(api):
    assert allocate(api, 0).value is None and api.MemAlloc(None, PAGE) == CUDA_ERROR
    assert api.MemFree(allocate(api, 1)) == api.MemFree(None) == OK
    handle, other, first, second = api.ready(), api.ready(), c_void_p(), c_void_p()
    for registration in (first, second):
        assert api.CommRegister(handle, api.data, c_size_t(8), byref(registration)) == OK
    assert first.value == second.value is not None
    assert api.CommDeregister(other, first) == USAGE
    assert [api.CommDeregister(handle, each) for each in (first, second, None)] == [OK] * 3
    assert api.CommRegister(handle, None, PAGE, byref(first)) == CUDA_ERROR
    assert api.CommRegister(None, api.data, PAGE, byref(first)) == ARGUMENT
    assert api.CommRegister(handle, allocate(api), PAGE, byref(first)) == OK
    assert api.CommDestroy(handle) == OK


def window(api, handle, pointer, size=PAGE, flags=1):
    made = c_void_p(1)
    return api.CommWindowRegister(handle, pointer, size, byref(made), flags), made


@through_c(2)
def test_a_window_needs_aligned_memory_from_the_allocator_and_every_rank(api):
    handle, memory, found = api.ready(), allocate(api), c_void_p()
    for pointer, size, error in [
        (None, PAGE, ARGUMENT),
        (memory, c_size_t(0), ARGUMENT),
        (c_void_p(memory.value + 8), PAGE, ARGUMENT),
        (ctypes.create_string_buffer(4096), PAGE, CUDA_ERROR),
    ]:
        result, made = window(api, handle, pointer, size)
        assert (result, made.value, api.state(handle)) == (error, None, OK)
    result, made = window(api, handle, memory, c_size_t(100 + api.rank), flags=128)
    assert result == api.WinGetUserPtr(handle, made, byref(found)) == OK
    assert found.value == memory.value
    assert api.CommWindowDeregister(handle, made) == api.CommWindowDeregister(handle, None) == OK

    api.GroupStart()
    result, made = window(api, handle, memory)
    assert (result, made.value) == (OK, None) and api.GroupEnd() == OK and made

    nonblocking = api.ready(blocking=0)
    if api.rank == 1:
        api.wait("started")
    result, made = window(api, nonblocking, memory)
    if api.rank == 0:
        assert (result, made.value, api.state(nonblocking)) == (OK, None, IN_PROGRESS)
        api.signal("started")
    assert api.poll(nonblocking) == OK and made


@through_c(1, NCCL_WIN_ENABLE="0", NCCL_LOCAL_REGISTER="0")
def test_registration_that_is_turned_off_gives_null(api):
    handle, registration = api.ready(), c_void_p(1)
    assert api.CommRegister(handle, api.data, PAGE, byref(registration)) == OK
    result, made = window(api, handle, allocate(api))
    assert (result, made.value, registration.value) == (OK, None, None)
