"""The history, and stalls that name their cause. Ranks on the unkind NCCL are real processes."""

import ctypes
import fcntl
import logging
import os
import pickle
import signal
import socket
import time

import numpy as np
import pytest

import ncclink
from ncclink import Communicator, StallError
from tests.doubles.control import Unkind
from tests.support.processes import HOST, LOOPBACK, TIMEOUT, on_ranks, on_unkind, on_unkind_library
from tests.support.timing import await_file, await_true, in_thread


class DictStore(dict):
    set = dict.__setitem__


def meet(size, **options):
    """All the ranks in this process."""
    store = DictStore()
    ranks = [
        in_thread(lambda r=r: Communicator.from_store(store, size, r, **options))
        for r in range(size)
    ]
    return [rank.result(60) for rank in ranks]


def stall_of(comm):
    with pytest.raises(StallError) as caught:
        comm.synchronize(timeout=0.05)
    return caught.value


@on_ranks(2, [HOST])
def test_the_history_has_the_latest_calls_and_no_refused_one(comm):
    x, peer = np.ones(3, "f"), 1 - comm.rank
    assert comm.history() == []
    comm.all_reduce(x), comm.broadcast(np.ones(2, "i8"), root=1), comm.barrier()
    with pytest.raises(ValueError):
        comm.broadcast(x, root=2)
    with ncclink.group():
        comm.send(x, peer), comm.recv(x.copy(), peer)
        assert len(comm.history()) == 3  # they have not started
    assert comm.history() == [
        (1, "all_reduce", 3, "float32", None),
        (2, "broadcast", 2, "int64", 1),
        (3, "barrier", 0, None, None),
        (4, "send", 3, "float32", peer),
        (5, "recv", 3, "float32", peer),
    ]
    for _ in range(300):
        comm.all_reduce(x, op="max")
    comm.close()
    assert [call.number for call in comm.history()] == list(range(50, 306))


@on_unkind()
def test_the_error_says_who_is_behind_and_who_made_another_call(nccl):
    comms, nccl.peer_dead = meet(4), True
    for comm in comms:
        comm.all_reduce(nccl.cuda.array())
    for comm in comms[:2]:
        comm.all_gather(nccl.cuda.array(), nccl.cuda.array(16))
    stall = stall_of(comms[0])
    assert isinstance(stall, TimeoutError) and isinstance(stall, ncclink.Error)
    assert (stall.call, stall.missing) == ("all_gather", (2, 3))
    assert str(stall).startswith("synchronize: timed out after 0.05 s")
    assert "rank 0 is held up in its call 2, all_gather(count=4, type=float32)" in str(stall)
    assert "ranks 2, 3: each is behind, after all_reduce(count=4, type=float32, op=sum)" in str(
        stall
    )
    copy = pickle.loads(pickle.dumps(stall))
    assert (type(copy), str(copy), copy.missing) == (StallError, str(stall), (2, 3))

    comms[2].broadcast(nccl.cuda.array(), root=1)
    comms[3].all_gather(nccl.cuda.array(), nccl.cuda.array(16))
    stall = stall_of(comms[1])
    assert stall.missing == (2,)
    assert "rank 2 made another call, broadcast(count=4, type=float32, root=1)" in str(stall)
    for comm in comms:
        comm.abort()


@on_unkind()
def test_transfers_that_differ_or_wait_for_each_other_are_named(nccl):
    nccl.peer_dead = True
    first, second = meet(2)
    first.send(nccl.cuda.array(4), 1), second.recv(nccl.cuda.array(2), 0)
    assert "rank 1 made another call, recv(count=2" in str(stall_of(first))
    third, fourth = meet(2)
    third.recv(nccl.cuda.array(), 1), fourth.recv(nccl.cuda.array(), 0)
    stall = stall_of(third)
    assert stall.missing == () and "circle:\n    rank 0 waits for rank 1 in recv(" in str(stall)
    for comm in (first, second, third, fourth):
        comm.abort()


@on_unkind()
def test_the_odd_one_out_does_not_blame_the_majority_nor_a_lost_call_another(nccl):
    comms, nccl.peer_dead = meet(3), True
    for comm in comms[:2]:
        comm.all_reduce(nccl.cuda.array())
    comms[2].broadcast(nccl.cuda.array(), root=0)
    stall = stall_of(comms[2])
    assert stall.missing == () and "odd one out" in str(stall)
    ahead, late = meet(2)
    for _ in range(300):
        ahead.all_reduce(nccl.cuda.array())
    stall = stall_of(ahead)
    assert (stall.call, stall.missing) == (None, (1,))
    for comm in (*comms, ahead, late):
        comm.abort()


def test_a_sender_that_finished_and_exited_is_not_blamed_for_a_late_one(tmp_path):
    def body():
        nccl = Unkind()
        if os.environ["RANK"] == "2":
            fcntl.flock(os.open(tmp_path / "alive", os.O_CREAT), fcntl.LOCK_EX)
        comm = ncclink.init(device=0)
        if comm.rank == 2:
            comm.send(nccl.cuda.array(), 0), comm.synchronize()
        elif comm.rank == 1:
            await_file(tmp_path / "done")
        else:
            with open(tmp_path / "alive") as alive:
                fcntl.flock(alive, fcntl.LOCK_SH)
            nccl.peer_dead = True
            with ncclink.group():
                comm.recv(nccl.cuda.array(), 2), comm.recv(nccl.cuda.array(), 1)
            assert stall_of(comm).missing == (1,)
            (tmp_path / "done").touch()
        comm.abort()

    ncclink.testing.run(body, 3, TIMEOUT, host=False, env=LOOPBACK | on_unkind_library())


@on_ranks(1, [HOST], env={"NCCLINK_CHECK": "1"})
def test_check_mode_counts_each_call_of_a_long_group_once(comm):
    with ncclink.group():
        for _ in range(300):
            comm.all_reduce(np.ones(1))
    assert [call.number for call in comm.history()] == list(range(45, 301))


@on_unkind()
def test_no_rank_is_blamed_when_the_histories_cannot_tell(nccl):
    nccl.peer_dead = True
    everyone, direct, alone = meet(2), meet(2), nccl.create()
    for comm in (*everyone, direct[0], alone):
        comm.all_reduce(nccl.cuda.array())
    direct[1].unsafe_get_ptr()  # through which it may have made the call
    for comm, missing in [(everyone[0], ()), (direct[0], ()), (alone, None)]:
        stall = stall_of(comm)
        assert (stall.call, stall.missing) == ("all_reduce", missing)
        assert "cannot be told" in str(stall)
    for comm in (*everyone, *direct, alone):
        comm.abort()


def test_a_rank_that_holds_the_gil_or_gave_up_and_exited_is_not_blamed(tmp_path):
    def body():
        if held := {"0": "first", "1": "gate"}.get(os.environ["RANK"]):
            fcntl.flock(os.open(tmp_path / held, os.O_CREAT), fcntl.LOCK_EX)  # until it exits
        nccl, comm = Unkind(), ncclink.init(device=0)
        nccl.peer_dead = True
        if comm.rank != 3:
            comm.all_reduce(nccl.cuda.array())
        (tmp_path / f"ready-{comm.rank}").touch()
        for rank in range(4):
            await_file(tmp_path / f"ready-{rank}")
        if comm.rank >= 2:
            with open(tmp_path / "gate") as gate:
                ctypes.PyDLL(None).flock(gate.fileno(), fcntl.LOCK_SH)  # which keeps the GIL
        elif comm.rank == 0:
            assert stall_of(comm).missing == (3,)
        else:
            with open(tmp_path / "first") as first:
                fcntl.flock(first, fcntl.LOCK_SH)  # free once rank 0 has exited
            assert stall_of(comm).missing == (3,)
        comm.abort()

    ncclink.testing.run(body, 4, TIMEOUT, host=False, env=LOOPBACK | on_unkind_library())


@pytest.mark.parametrize("check", ["0", "1"])
@on_ranks(2, [HOST])
def test_the_error_begins_with_the_users_call_in_a_group_and_in_check_mode(rank, check):
    os.environ["NCCLINK_CHECK"] = check
    with ncclink.init() as world:
        comm = world.split(0, timeout=1)
        if rank == 0:
            with pytest.raises(StallError, match=r"^recv: ") as caught, ncclink.group():
                comm.recv(np.ones(2), 1)
            assert (caught.value.call, caught.value.missing) == ("recv", (1,))
        world.barrier()
        comm.abort()


@on_ranks(2, [HOST])
def test_a_split_that_a_rank_does_not_join_names_it(comm):
    child = comm.split(0)
    if comm.rank == 0:
        with pytest.raises(StallError, match=r"^split: ") as caught:
            child.split(0, timeout=0.2)
        assert (caught.value.call, caught.value.missing) == ("split", (1,))
    comm.barrier()
    child.abort()


@on_unkind()
def test_strangers_at_the_port_learn_nothing_and_delay_nobody(nccl):
    comms, nccl.peer_dead = meet(2), True
    address = ncclink._watch._history_server.listen("")
    assert address[0] == "127.0.0.1"  # as NCCL_SOCKET_IFNAME says
    silent = [socket.create_connection(address) for _ in range(200)]
    for junk in (b"GET / HTTP/1.0\r\n\r\n", bytes(24), b"\xff" * 5000):
        with socket.create_connection(address, 5) as stranger:
            try:
                stranger.sendall(junk), stranger.shutdown(socket.SHUT_WR)
                assert stranger.recv(100) in (b"", bytes(8))
            except OSError:
                continue
    comms[0].all_reduce(nccl.cuda.array())
    assert "rank 1 is behind, and has made no call yet" in str(stall_of(comms[0]))
    for each in silent:
        each.close()
    for comm in comms:
        comm.abort()


def collect_logs():
    records = []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("ncclink").addHandler(handler)
    return records


@pytest.mark.parametrize("inside_nccl", [False, True])
@on_unkind()
def test_the_watchdog_logs_a_stall_once_and_aborts_nothing(nccl, inside_nccl):
    records, (comm, late) = collect_logs(), meet(2)
    ncclink._communicator.open_handle(comm, "test").set_timeout(0.1)
    nccl.create(1, timeout=0.5).close()  # which wakes the watchdog
    comm.all_reduce(nccl.cuda.array()), late.all_reduce(nccl.cuda.array())
    time.sleep(1)
    assert records == []  # that work has finished, although nobody waited for it
    setattr(nccl, "peer_absent" if inside_nccl else "peer_dead", True)
    call = in_thread(comm.all_reduce, nccl.cuda.array())
    await_true(lambda: records)
    time.sleep(0.8)
    (record,) = records
    assert "call 2, all_reduce(count=4" in record and "rank 1 is behind" in record
    nccl.peer_absent = nccl.peer_dead = False
    call.result(20)
    nccl.cuda.complete_all()
    comm.close(), late.close()
    assert {name for name, _ in nccl.endings()} == {"Destroy"}


@pytest.mark.parametrize("handling", ["2", "3"])
@on_unkind()
def test_the_backends_watchdog_aborts_or_ends_the_process_as_torchs_does(nccl, handling):
    import datetime

    import torch
    import torch.distributed as dist

    import ncclink.torch  # noqa: F401

    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = handling
    records = collect_logs()
    os.abort = lambda: records.append(signal.SIGABRT)
    dist.init_process_group("ncclink", timeout=datetime.timedelta(seconds=60))
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=0.2))
    nccl.peer_dead = True
    dist.all_reduce(x := torch.empty(4, device="cuda"))
    if handling == "2":
        nccl.await_call("Abort")
        with pytest.raises(RuntimeError, match="aborted"):
            dist.all_reduce(x)
    else:
        await_true(lambda: signal.SIGABRT in records)
        assert not nccl.endings()
    assert "all_reduce(count=4" in records[0]
    dist.group.WORLD.abort()


@on_unkind()
def test_the_backends_watchdog_spares_waits_that_are_meant_but_not_an_error(nccl):
    from datetime import timedelta

    import torch
    import torch.distributed as dist

    import ncclink.torch  # noqa: F401

    records, x = collect_logs(), torch.empty(4, device="cuda")
    os.abort = lambda: records.append(signal.SIGABRT)
    dist.init_process_group("ncclink")
    patient, options = dist.new_group(), dist.BarrierOptions()
    dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
    dist.all_reduce(x)
    nccl.peer_dead = True
    dist.all_reduce(x, group=patient)  # on the same stream
    time.sleep(1)
    options.timeout, options.device = timedelta(seconds=100), x.device
    dist.group.WORLD.barrier(options)
    time.sleep(1)
    assert records == []
    nccl.async_error = 6
    await_true(lambda: records)
    assert records[0].startswith("work has failed")
    patient.abort(), dist.group.WORLD.abort()


@on_ranks(1, [HOST])
def test_calls_appear_in_torchs_profiler_with_their_shapes(comm):
    import torch

    comm.all_reduce(x := torch.ones(2, 3))
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        comm.all_reduce(x), comm.broadcast(np.ones(1), root=0), comm.barrier()
        with ncclink.group():
            comm.send(x, 0), comm.recv(torch.ones(6), 0)
    seen = [(e.name, e.input_shapes) for e in profile.function_events if "ncclink" in e.name]
    assert seen == [
        ("ncclink:all_reduce", [[2, 3]]),
        ("ncclink:broadcast", []),
        ("ncclink:barrier", []),
        ("ncclink:send", [[2, 3]]),
        ("ncclink:recv", [[6]]),
    ]
