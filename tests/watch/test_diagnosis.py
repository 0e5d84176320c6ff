"""Who is blamed and who is not, and the ways to get a report. Each rank is a real process."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import ncclink
from ncclink import StallError
from ncclink._communicator import open_handle
from ncclink._watch import _directory, _history_client, _history_server, _stalls, _watchdog
from ncclink._watch._history_client import Silence
from tests.doubles.control import Unkind
from tests.faults.job import PATIENCE, Job, array, run_ranks
from tests.support.processes import on_unkind
from tests.support.timing import await_true, in_thread, raises_on_ctrl_c


def run_job(size, program, survivors=None):
    """Ranks keep what `program` returns, and stay until all are done, so that none looks dead."""
    survivors = range(size) if survivors is None else survivors

    def rank_main(job, rank):
        try:
            job.kept = program(job, rank)
        finally:
            job.set(f"done {rank}")
        job.wait_for_all("done", survivors)

    with Job(size, rank_main) as job:
        job.expect_success(*survivors)


def play(engine, *job):
    run_ranks(engine, lambda: run_job(*job))


def stall_of(comm):
    with pytest.raises(StallError) as caught:
        comm.synchronize(timeout=0.05)
    return caught.value


def keep_step(job, rank):
    job.set(f"step {rank}")
    job.wait_for_all("step")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_wait_in_another_communicator_is_followed_to_the_rank_that_holds_it_up():
    def program(job, rank):
        world = job.meet(rank)
        first = job.meet(rank, 2, name="first") if rank < 2 else None
        second = job.meet(2 - rank, 2, name="second") if rank > 0 else None
        Unkind().peer_dead = True
        if rank == 0:
            world.recv(array(), 1), first.recv(array(), 1)
        elif rank == 1:
            second.all_reduce(array())
        keep_step(job, rank)
        if rank == 0:
            stall = stall_of(world)
            assert stall.missing == (2,), stall
            assert "rank 1 waits in another communicator, in all_reduce(" in str(stall)
            stall = stall_of(first)  # which the late rank does not belong to
            assert stall.missing == (), stall
            assert "rank 0 of another communicator (2 ranks) on 127.0.0.1 is behind" in str(stall)
        return world, first, second

    play("unkind", 3, program)


def test_a_send_that_is_queued_behind_a_call_on_another_communicator_is_followed():
    def program(job, rank):
        world = job.meet(rank)
        other = world.split(0)
        Unkind().peer_dead = True
        if rank == 0:
            world.recv(array(), 2)
        elif rank == 2:
            other.recv(array(), 1), world.send(array(), 0)
        keep_step(job, rank)
        if rank == 0:
            assert (stall := stall_of(world)).missing == (1,), stall
        return world, other

    play("unkind", 3, program)


def test_a_circle_through_two_communicators_is_reported_as_one_and_blames_nobody():
    def program(job, rank):
        _directory._AFTERMATH = PATIENCE  # for the rank that gives up first
        world = job.meet(rank)
        comms = world, world.split(0)
        Unkind().peer_dead = True
        comms[rank].all_reduce(array())
        keep_step(job, rank)
        report = comms[rank].diagnose()
        assert "the ranks wait for each other in a circle" in report, report
        assert f"rank {1 - rank} waits for rank {rank} in another communicator" in report, report
        assert (stall := stall_of(comms[rank])).missing == (), stall
        return comms

    play("unkind", 2, program)


def test_a_rank_that_waits_in_a_meeting_or_is_still_making_calls_is_not_blamed():
    def program(job, rank):
        world = job.meet(rank)
        other, alone = world.split(0), job.meet(0, 1, name=str(rank))
        keep_step(job, rank)
        if rank == 0:
            Unkind().peer_dead = True
            world.recv(array(), 1), other.recv(array(), 2)
            await_true(lambda: "rank 1 waits in from_store" in world.diagnose())
            assert stall_of(world).missing == ()
            job.wait("busy")
            # It may be descheduled at any one look, and is then simply behind.
            await_true(lambda: "still making calls" in str(investigate(other)))
            job.set("done")
        elif rank == 1:
            in_thread(lambda: job.meet(0, 2, name="never"))
        while rank == 2 and job.get("done") is None:
            alone.all_reduce(array()), job.set("busy"), time.sleep(0.3)
        return world, other, alone

    def investigate(comm):
        stall = _stalls.investigate(open_handle(comm, "test"), "", since=10)
        assert ("still making calls" in str(stall)) == (stall.missing == ()), stall
        return stall

    play("unkind", 3, program)


def test_a_rank_is_not_blamed_as_its_wait_fails_nor_while_it_waits_where_nobody_can_ask():
    def program(job, rank):
        _directory._AFTERMATH = PATIENCE
        world, nccl = job.meet(rank), Unkind()
        other, alone = world.split(0), job.meet(0, 1, name=str(rank))
        if rank == 0:
            other.send(array(), 4), other.synchronize()
        created, nccl.peer_dead = nccl.create(timeout=5 * PATIENCE), True
        if rank == 0:
            world.all_reduce(array())
        elif rank == 1:
            other.recv(array(), 3)
            open_handle(other, "test").mark_cut_short("recv", TimeoutError())  # and no report yet
        elif rank == 4:  # the send may have met a call that no history lists
            other.unsafe_get_ptr(), other.recv(array(), 0)
        else:
            (created if rank == 2 else alone).all_reduce(array())
        keep_step(job, rank)
        if rank == 0:
            assert (stall := stall_of(world)).missing == (3,), stall
            assert "rank 2 waits in another communicator, for ranks that cannot" in str(stall)
            assert "whether the cause is rank 4 cannot be told" in str(stall)
        return world, other, alone, created

    play("unkind", 5, program)


def test_a_rank_whose_answer_has_begun_is_not_called_stopped(monkeypatch):
    monkeypatch.setattr(_history_client, "_BETWEEN_TRIES", 0.2)
    enough, is_begun = _history_client._TRIES_IF_STOPPED + 2, threading.Event()

    def answer_slowly():
        first = server.accept()[0]
        first.sendall((4).to_bytes(8, sys.byteorder) + b"sl")
        is_begun.set()
        others = [server.accept()[0] for _ in range(enough)]
        first.sendall(b"ow")
        return first, *others

    def after_the_beginning(*arguments, silence=_history_client._Query.silence):
        return silence(*arguments) if is_begun.wait(PATIENCE) else None

    monkeypatch.setattr(_history_client._Query, "silence", after_the_beginning)
    with socket.create_server(("127.0.0.1", 0)) as server:
        answering = in_thread(answer_slowly)
        outcomes = dict(_history_client.ask_all({0: (server.getsockname(), b"?")}, PATIENCE))
        assert outcomes == {0: b"slow"}
        for each in answering.result(PATIENCE):
            each.close()


def test_a_late_rank_is_told_that_its_peer_gave_up_waiting_and_where():
    def program(job, rank):
        comm = job.meet(rank)
        if rank == 1:
            open_handle(comm, "test").set_timeout(0.05)
            job.wait("met")
            job.set("line", b"%d" % (sys._getframe().f_lineno + 2))
            with contextlib.suppress(StallError), comm:
                comm.recv(np.ones(1 << 22), 0)
            job.set("gone")
            die()
        job.set("met"), job.wait("gone")
        with pytest.raises(StallError) as caught:
            comm.send(np.ones(1 << 22), 1)  # too much to be left in a buffer
        place = f"{program.__code__.co_filename}:{int(job.get('line'))}"
        assert f"rank 1 gave up waiting, with StallError at {place}" in str(caught.value)
        assert caught.value.missing == ()

    play("host", 2, program, [0])


@pytest.mark.parametrize("ending", ["with", "uncaught"])
def test_a_rank_that_left_by_an_exception_is_named_with_its_type_and_line(ending, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import ncclink, numpy\n"
        "comm = ncclink.init()\n"
        "comm.barrier()\n"
        + ("with comm:\n" if ending == "with" else "if True:\n")
        + "    comm.recv(numpy.ones(1), 1) if comm.rank == 0 else {}['a secret']\n"
    )

    def body():
        ended = subprocess.run([sys.executable, script], capture_output=True, text=True)
        return ended.stderr

    told, _ = ncclink.testing.run(body, 2, 5 * PATIENCE, host=True)
    assert f"rank 1 has left by an exception, KeyError at {script}:5" in told
    assert "secret" not in told.partition("LostPeerError")[2]


def test_ranks_that_joined_and_old_ones_name_each_other_and_so_does_a_blocking_split():
    def program(job, rank):
        if rank == 0:  # alone, so it has not listened so far
            small = job.meet(0, 1)
            job.set("id", small.grow_id())
            grown = small.grow(4)
        else:
            uid = job.wait("id")
            assert len(uid) == 128
            grown = ncclink.Communicator.join(4, rank, uid, timeout=5 * PATIENCE)
        copy = grown.split(0, key=-rank)
        keep_step(job, rank)
        if rank == 2:
            die()
        for call, victim in (lambda: copy.recv(array(), 1), 1), (lambda: grown.split(0), 2):
            with pytest.raises(StallError, match="has exited or died") as caught:
                call()
            assert caught.value.missing == (victim,) and isinstance(caught.value, ncclink.NcclError)
        return grown, copy

    play("host", 4, program, [0, 1, 3])


def test_a_rank_that_was_left_behind_cannot_go_on_in_another_communicator_either():
    def program(job, rank):
        world = job.meet(rank)
        other = world.split(0)
        keep_step(job, rank)
        if rank < 2:
            rest = world.shrink([2], abort=True)
            other.abort()
            job.set(f"shrunk {rank}")
            return rest
        job.wait_for_all("shrunk", [0, 1])
        Unkind().peer_dead = True
        other.all_reduce(array())
        stall = stall_of(other)
        assert stall.missing == () and "ranks 0, 1: each has gone on without" in str(stall), stall
        with pytest.raises(ncclink.Error, match="rank 0 has gone on without this rank"):
            other.shrink([0, 1], abort=True)

    play("unkind", 3, program)


def test_a_rank_that_was_left_out_of_one_communicator_stays_in_those_that_are_still_used():
    def program(job, rank):
        world = job.meet(rank)
        pair = world.split(0)
        if rank == 0:
            pair.shrink([1], abort=True).close()
        world.barrier()
        keep_step(job, rank)
        if rank == 0:
            die()
        with pytest.raises(StallError) as caught:
            world.barrier()
        assert caught.value.missing == (0,), caught.value
        world.shrink([0], abort=True).close()
        return world, pair

    play("host", 2, program, [1])


def test_ranks_may_part_on_purpose_but_after_a_fault_only_one_side_goes_on():
    def program(job, rank):
        world = job.meet(rank)
        world.shrink([1 - rank]).close()
        keep_step(job, rank)
        try:
            world.shrink([1 - rank], abort=True).close()
            job.set(f"outcome {rank}", b"went on")
        except ncclink.Error as error:
            job.set(f"outcome {rank}", str(error).encode())
        assert any(b"second job" in job.wait(f"outcome {each}") for each in range(2))
        return world

    play("unkind", 2, program)


def test_diagnose_changes_nothing_and_ctrl_c_and_the_watchdog_give_the_same_report():
    behind = "rank 1 is behind, after all_reduce(count=4"

    def program(job, rank):
        _watchdog._LONGEST_NAP = 0.1
        os.environ["NCCL_IB_TIMEOUT"] = str(rank + 18)
        comms = [job.meet(rank, name=str(each)) for each in range(2)]
        for comm in comms:
            comm.all_reduce(array())
        keep_step(job, rank)
        comm, interrupted = comms
        if rank == 1:
            job.wait("diagnosed")
            comm.all_reduce(array())
            return comms
        assert comm.diagnose() == "rank 0 has no unfinished call"
        _watchdog._WARNING_AFTER = 0.2  # only now, since the first calls may have been slow
        records, handler = [], logging.Handler()
        handler.emit = records.append
        logging.getLogger("ncclink").addHandler(handler)
        call = in_thread(comm.all_reduce, array())  # which holds the lock
        await_true(lambda: records)
        assert records[0].levelname == "WARNING" and behind in records[0].getMessage()
        report = comm.diagnose()
        assert (
            report.startswith("rank 0 is held up in its call 2, all_reduce(") and behind in report
        )
        assert "were set up differently:" in report and "NCCL_IB_TIMEOUT" in report
        job.set("diagnosed")
        assert (call.result(PATIENCE) == 2).all()
        with raises_on_ctrl_c(0, lambda: len(interrupted.history()) == 2) as caught:
            interrupted.barrier()
        (note,) = caught.value.__notes__
        assert note.startswith("ncclink was waiting; rank 0 is held up in its call 2, barrier()")
        interrupted.abort()
        assert behind in interrupted.diagnose()
        return comms

    play("host", 2, program)


@on_unkind()
def test_ctrl_c_in_synchronize_has_the_note_and_leaves_the_communicator_usable(nccl):
    comm, nccl.peer_dead = nccl.create(timeout=5 * PATIENCE), True
    comm.all_reduce(nccl.cuda.array())
    main = threading.get_ident()
    with raises_on_ctrl_c(
        0, lambda: sys._current_frames()[main].f_code.co_name == "pause"
    ) as caught:
        comm.synchronize()
    assert "held up in its call 1, all_reduce(count=4" in caught.value.__notes__[0]
    nccl.peer_dead = False
    nccl.cuda.complete_all()
    comm.close()


def test_after_a_network_error_the_advice_is_to_start_again_and_not_to_shrink():
    def program(job, rank):
        comm = job.meet(rank)
        keep_step(job, rank)
        if rank == 1:
            die()
        await_true(lambda: "rank 1 has exited or died" in comm.diagnose())
        nccl = Unkind()
        nccl.peer_dead = True
        comm.all_reduce(array())
        nccl.async_error = 6
        for kind in (StallError, ncclink.NcclError):
            with pytest.raises(kind, match="cannot shrink after a network error") as caught:
                comm.synchronize()
            assert "go on with shrink" not in str(caught.value)

    play("unkind", 2, program, [0])


def test_a_neighbour_is_found_after_a_split_and_half_a_question_delays_nobody():
    def program(job, rank):
        world = job.meet(rank)
        child = world.split(rank % 2, key=-rank)
        directory = open_handle(child, "test").directory
        directory.publish("test", rank)
        halves = [
            socket.create_connection(_history_server.listen("")) for _ in range(300 * (not rank))
        ]
        for half in halves:
            half.sendall(b"half")
        keep_step(job, rank)
        following = (child.rank + 1) % child.size
        (answer,) = directory.ask([following]).values()
        assert not isinstance(answer, Silence)
        assert (answer.rank, answer.remarks["test"]) == (following, (rank - 2) % world.size)
        return world, child, halves

    play("host", 10, program)


@on_unkind()
def test_a_borrowed_torch_group_names_a_rank_that_died_with_its_store_and_no_living_one():
    import torch
    import torch.distributed as dist

    def program(job, rank):
        if rank == 0:
            store = dist.TCPStore("127.0.0.1", 0, 4, True, wait_for_workers=False)
            job.set("port", b"%d" % store.port)
        else:
            store = dist.TCPStore("127.0.0.1", int(job.wait("port")), 4)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=4)
        dist.all_reduce(x := torch.empty(4, device="cuda"))
        if rank < 3:  # the last one never borrows, and nobody waits for that
            ncclink.borrow(dist.group.WORLD)
            comm = ncclink.borrow(dist.group.WORLD)
            await_true(lambda: all(map(any, open_handle(comm, "test").directory.cards()[:3])))
            del comm
            children = [ncclink.borrow(dist.group.WORLD).split(0) for _ in range(2)]
            first, second = (open_handle(each, "test").directory.card for each in children)
            assert first != second  # or the other ranks would take one for the other
            children[0].abort(), children[1].abort()
            comm = ncclink.borrow(dist.group.WORLD)
        keep_step(job, rank)
        if rank == 0:
            die()
        elif rank == 1:
            await_true(lambda: "rank 0 has exited or died" in comm.diagnose())
            Unkind().peer_dead = True
            comm.all_reduce(x)
            stall = stall_of(comm)
            assert stall.missing == (0,), stall
            assert "whether the cause is ranks 2, 3 cannot be told" in str(stall), stall
        return comm if rank < 3 else None

    run_job(4, program, [1, 2, 3])
