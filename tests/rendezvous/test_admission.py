"""Who gets into a meeting: secrets, invitations and the ids of jobs."""

import contextlib
import os
import socket
import time
from unittest import mock

import pytest

import ncclink
from ncclink import Communicator
from ncclink._rendezvous import _wire
from ncclink._rendezvous._launchers import read_job
from tests.faults.stalls import free_address
from tests.rendezvous.test_address import is_listening, join, reach
from tests.rendezvous.test_rendezvous import DictStore, use_and_close, use_launcher
from tests.support.processes import HOST, on_ranks, on_unkind
from tests.support.timing import await_file, in_thread

AS_PASTED = ("{}\n", "  {}\t", "{}\r\n", '"{}"', "'{}'\n", "`{}`", "\ufeff{}", "\u201c{}\u201d\xa0")
CHALLENGE = _wire.OWN_OPENING + _wire.framed(bytes(32))


def all_that_is_said(connection):
    with connection, connection.makefile("rb") as stream:
        return stream.read()


def accept_invitation(text, size, rank):
    return in_thread(lambda: Communicator.from_invitation(text, size, rank, timeout=60).close())


@contextlib.contextmanager
def recording():
    """Everything that this process sends through Python's sockets."""
    sent = []

    def noting(name):
        def method(self, data, original=getattr(socket.socket, name)):  # noqa: B008
            sent.append(bytes(data))
            return original(self, data)

        return method

    with mock.patch.multiple(socket.socket, send=noting("send"), sendall=noting("sendall")):
        yield sent


@on_unkind()
def test_a_client_without_the_secret_learns_nothing_and_changes_nothing():
    use_launcher(SLURM_JOB_ID=314159)
    address, ours = free_address(), {"name": "project-x", "secret": "open sesame"}
    leader = join(address, 2, 0, **ours)
    silent, slow, garbled, guessing = (reach(address) for _ in range(4))
    slow.sendall(CHALLENGE[:-1])
    garbled.sendall(_wire.OWN_OPENING + _wire.HEADER.pack(_wire.TAG, 2**60))
    assert all_that_is_said(garbled) == b""
    guessing.sendall(CHALLENGE + _wire.framed(bytes(32)))
    refusal = all_that_is_said(guessing)[len(_wire.framed(bytes(32))) :].decode()
    assert "different secrets" in refusal
    # Whatever else it has right or wrong, the answer is the same.
    for size, rank, options in [
        (2, 1, {"name": "project-x"}),
        (2, 1, {"name": "project-x", "secret": "open sesami"}),
        (3, 1, {"secret": "other"}),
        (2, 0, {}),
    ]:
        error = join(address, size, rank, **options).exception(60)
        assert isinstance(error, ValueError)
        assert str(error).removeprefix("from_address: ") == refusal.partition("] ")[2]
    assert not any(word in refusal for word in ("314159", "project-x", "sesame", "2"))
    with recording() as sent:
        join(address, 2, 1, **ours).result(60), leader.result(60)
    assert len(sent) >= 6 and b"sesame" not in b"".join(sent)
    assert all_that_is_said(silent) == all_that_is_said(slow) == b""

    leader = join(address, 2, 0, **ours)
    with reach(address) as replaying:
        replaying.sendall(sent[0] + sent[2])
        assert b"different secrets" in all_that_is_said(replaying)
    join(address, 2, 1, **ours).result(60), leader.result(60)


@on_unkind()
def test_a_rank_tells_nothing_to_a_server_that_cannot_prove_the_secret():
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempt = join(server.getsockname(), 2, 1, name="project-x", secret="open sesame")
        with server.accept()[0] as connection, connection.makefile("rb") as stream:
            stream.read(len(CHALLENGE))
            connection.sendall(_wire.framed(bytes(32)))
            connection.sendall(stream.read(len(_wire.framed(bytes(32)))))  # its own proof
            assert stream.read() == b""
    assert "cannot prove the secret" in str(attempt.exception(60))


@on_unkind()
def test_a_secret_as_people_paste_it_works_or_is_refused_by_name():
    address = free_address()
    for form in AS_PASTED:
        os.environ["NCCLINK_SECRET"] = form.format("s\xe9same 1")
        for attempt in (join(address, 2, 0, secret="s\xe9same 1"), join(address, 2, 1)):
            attempt.result(60)
    for empty in ("", " \n", '""'):
        use_launcher(RANK=1, WORLD_SIZE=2, NCCLINK_SECRET=empty)
        with pytest.raises(ValueError, match="init: NCCLINK_SECRET is empty"):
            ncclink.init()
        with pytest.raises(ValueError, match="from_address: secret is empty"):
            Communicator.from_address(*address, 2, 1, secret=empty)
    with pytest.raises(TypeError, match="secret must be a str, not int$"):
        Communicator.from_address(*address, 2, 1, secret=1234)


@on_unkind()
def test_with_a_secret_a_store_never_holds_the_id(nccl):
    store = DictStore()

    def start(rank, timeout=60, **secret):
        use_launcher(RANK=rank, WORLD_SIZE=2, **secret)
        with ncclink.init(store=store, device=0, timeout=timeout):
            pass

    leader = in_thread(lambda: start(0, NCCLINK_SECRET="sesame"))
    while not store:
        assert not leader.done()
        time.sleep(0.005)
    with pytest.raises(ValueError, match="different secrets"):
        start(1, NCCLINK_SECRET="sesami")
    with pytest.raises(TimeoutError, match="announced a meeting with NCCLINK_SECRET"):
        start(1, 0)
    assert list(store) == ["ncclink/init/round"]
    start(1, NCCLINK_SECRET="sesame"), leader.result(60)
    assert list(store) == ["ncclink/init/round"] and len(store["ncclink/init/round"]) == 16
    with pytest.raises(TimeoutError):
        start(0, 0)
    with pytest.raises(TimeoutError, match="announced a meeting without NCCLINK_SECRET"):
        start(1, 0, NCCLINK_SECRET="sesame")
    assert len(nccl.calls("GetUniqueId")) == 1


def under_open_mpi(job):
    return lambda size, rank: {
        "OMPI_COMM_WORLD_SIZE": size,
        "OMPI_COMM_WORLD_RANK": rank,
        "PMIX_NAMESPACE": job,
    }


def under_srun(job, step):
    return lambda size, rank: {
        "SLURM_STEP_NUM_TASKS": size,
        "SLURM_PROCID": rank,
        "SLURM_JOB_ID": job,
        "SLURM_STEP_ID": step,
    }


def plainly(**others):
    return lambda size, rank: {"WORLD_SIZE": size, "RANK": rank, **others}


@on_unkind()
def test_init_admits_only_its_own_job():
    host, port = address = free_address()

    def start(launcher, size, rank):
        use_launcher(MASTER_ADDR=host, MASTER_PORT=port, **launcher(size, rank))
        return in_thread(lambda: ncclink.init(device=0, timeout=60).close())

    torchrun = plainly(TORCHELASTIC_RUN_ID="run-314159", SLURM_JOB_ID=7)
    for ours, strangers in [
        (under_srun(314159, 0), [plainly(), under_srun(8, 0), under_srun(314159, 1)]),
        (under_open_mpi(314159), [plainly(), under_open_mpi(8), under_srun(8, 0)]),
        (torchrun, [plainly(), plainly(TORCHELASTIC_RUN_ID="other", SLURM_JOB_ID=7)]),
        (plainly(), [under_srun(8, 0)]),
    ]:
        leader = start(ours, 2, 0)
        reach(address).close()
        for stranger in strangers:
            for size in (2, 3):
                error = str(start(stranger, size, 1).exception(60))
                assert "unlike the rank 0 on this port" in error
                assert "314159" not in error or "314159.1" in error
        start(ours, 2, 1).result(60), leader.result(60)

    # One job, of which only rank 0 was started by Slurm.
    leader = start(plainly(SLURM_JOB_ID=7, NCCLINK_SECRET="sesame"), 2, 0)
    reach(address).close()
    start(plainly(NCCLINK_SECRET="sesame"), 2, 1).result(60), leader.result(60)


@on_unkind()
def test_a_launcher_that_started_only_some_ranks_does_not_name_the_job():
    for launcher in (under_srun(7, 3), under_open_mpi(5)):
        use_launcher(**{"SLURM_JOB_ID": 7, "TORCHELASTIC_RUN_ID": "none", **launcher(1, 0)})
        assert read_job((2, 0)) == read_job() == {"SLURM_JOB_ID": "7"} != read_job((1, 0))


@on_unkind()
def test_from_address_lets_a_process_of_no_job_into_a_slurm_job_only_on_purpose():
    address = free_address()
    for job, options in [
        ({"SLURM_JOB_ID": 7}, {"secret": "sesame"}),
        ({"SLURM_JOB_ID": 7}, {"name": "weights"}),
        ({"TORCHELASTIC_RUN_ID": "trainer"}, {}),
    ]:
        use_launcher(**job)
        leader = join(address, 2, 0, **options)
        reach(address).close()
        use_launcher()
        join(address, 2, 1, **options).result(60), leader.result(60)
    use_launcher(SLURM_JOB_ID=7)
    leader = join(address, 2, 0)
    reach(address).close()
    use_launcher()
    assert "belongs to no job" in str(join(address, 2, 1).exception(60))
    use_launcher(SLURM_JOB_ID=7)
    join(address, 2, 1).result(60), leader.result(60)


@on_ranks(3, [HOST])
def test_an_invitation_joins_ranks_of_any_job_that_can_then_ask_each_other(rank, tmp_path):
    use_launcher(SLURM_JOB_ID=rank, NCCLINK_SECRET=f"unrelated {rank}")
    if rank == 0:
        (tmp_path / "draft").write_text(ncclink.invite() + "\n")
        (tmp_path / "draft").rename(tmp_path / "invitation")
    await_file(tmp_path / "invitation")
    for _ in range(2):
        comm = Communicator.from_invitation((tmp_path / "invitation").read_text(), 3, rank)
        assert ncclink._communicator.open_handle(comm, "test").directory is not None
        use_and_close(comm, 3)


@on_unkind()
def test_an_invitation_holds_its_port_and_survives_pasting():
    text = ncclink.invite(" 127.0.0.2 ")
    _, host, port, secret = text.split(":")
    assert host == "127.0.0.2" and secret != ncclink.invite().rpartition(":")[2]
    with pytest.raises(OSError, match="in use"):
        socket.create_server((host, int(port)))
    leader = accept_invitation(text, 2, 0)
    reach((host, int(port))).close()
    assert not is_listening("127.0.0.3", int(port))
    mistyped = text[:-1] + ("0" if text[-1] != "0" else "1")
    assert "different secrets" in str(accept_invitation(mistyped, 2, 1).exception(60))
    accept_invitation(f"{text[:30]}\n  {text[30:]}", 2, 1).result(60), leader.result(60)

    for form in AS_PASTED:
        pasted = form.format(ncclink.invite())
        for attempt in [accept_invitation(pasted, 2, rank) for rank in (1, 0)]:
            attempt.result(60)
    longer = text + "0", f"use {text}", f"{text}\n{text}"
    for broken in (*longer, text[:-1], text[1:], "", text.replace(port, "0", 1)):
        with pytest.raises(ValueError, match="not a whole invitation") as caught:
            Communicator.from_invitation(broken, 2, 1)
        assert secret[:-1] not in str(caught.value)
    with pytest.raises(TypeError, match="not bytes$"):
        Communicator.from_invitation(text.encode(), 2, 1)
    with pytest.raises(ValueError, match="does not tell other ranks where to go"):
        ncclink.invite("0.0.0.0")
    with (
        mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME="=nothing"),
        pytest.raises(ValueError, match="invite: .*NCCL_SOCKET_IFNAME"),
    ):
        ncclink.invite()
    text = ncclink.invite()
    with (
        mock.patch("ncclink._rendezvous._invitations._reserved", {}),
        pytest.raises(ncclink.Error, match="the process that called invite"),
    ):
        Communicator.from_invitation(text, 2, 0, timeout=0)
