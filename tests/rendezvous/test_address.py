"""Meeting at an address, over MPI, and beside torch's own groups."""

import os
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ncclink
from ncclink import Communicator
from tests.faults.stalls import free_address
from tests.rendezvous.test_rendezvous import DictStore, use_and_close, use_launcher
from tests.support.processes import HOST, LOOPBACK, TIMEOUT, on_host_library, on_ranks, on_unkind
from tests.support.timing import in_thread


def join(address, size, rank, timeout=30, **options):
    return in_thread(
        lambda: Communicator.from_address(*address, size, rank, timeout=timeout, **options).close()
    )


def reach(address):
    for _ in range(6000):
        try:
            return socket.create_connection(address, 20)
        except ConnectionError:
            time.sleep(0.01)
    raise AssertionError("nobody listens")


def is_listening(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0 and probe.getsockname() != (host, port)


@on_ranks(3, [HOST])
def test_from_address_needs_no_variable_and_no_torch(rank):
    address = "localhost", int(os.environ["MASTER_PORT"])
    use_launcher()
    for _ in range(3):
        use_and_close(Communicator.from_address(*address, 3, rank), 3)
    assert "torch" not in sys.modules


@on_unkind()
def test_a_second_claim_to_a_rank_stops_all_who_came():
    for ranks, size in [((0, 1, 1), 3), ((0, 0), 2)]:
        address = free_address()
        for attempt in [join(address, size, rank) for rank in ranks]:
            with pytest.raises(ValueError, match=f"two processes claim to be rank {ranks[-1]}"):
                attempt.result(20)
    store = DictStore()
    attempts = [
        in_thread(lambda r=r: Communicator.from_store(store, 3, r, timeout=1)) for r in (0, 1, 1)
    ]
    assert any("claim to be rank 1" in str(attempt.exception(20)) for attempt in attempts)


@on_unkind()
def test_a_rank_that_gave_up_can_come_again():
    leader = join(address := free_address(), 3, 0)
    with pytest.raises(TimeoutError):
        join(address, 3, 1, timeout=0.3).result(20)
    for attempt in (join(address, 3, 1), join(address, 3, 2), leader):
        attempt.result(20)


@pytest.mark.parametrize("variable", ["SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"])
@on_unkind()
def test_a_stranger_is_told_why_and_the_meeting_goes_on(variable):
    use_launcher(**{variable: 7})
    leader = join(address := free_address(), 2, 0)
    with reach(address) as newer:
        newer.sendall(struct.pack("!12sI", b"ncclink1", 99))
        assert b"refused:" in (reply := newer.recv(1000)) and b"version 99 of" in reply
    with pytest.raises(ValueError, match="has the name 'weights', but.*has another"):
        join(address, 2, 1, name="weights").result(20)
    os.environ[variable] = "8"
    for rank in (0, 1):
        with pytest.raises(ValueError, match=f"job {variable}=8, unlike the rank 0"):
            join(address, 2, rank).result(20)
    os.environ[variable] = "7"
    join(address, 2, 1).result(20), leader.result(20)

    leader = join(address, 2, 0, name="both jobs")
    reach(address).close()
    os.environ[variable] = "8"
    join(address, 2, 1, name="both jobs").result(20), leader.result(20)


@on_unkind()
def test_silent_clients_hold_neither_rank_0_nor_its_descriptors():
    leader, before = join(address := free_address(), 2, 0), len(os.listdir("/proc/self/fd"))
    silent = [reach(address) for _ in range(300)]
    assert silent[200].recv(1) == b""
    assert len(os.listdir("/proc/self/fd")) < before + 300 + 110
    join(address, 2, 1).result(20), leader.result(20)
    for client in silent:
        client.close()


@on_unkind()
def test_an_address_as_people_type_it_works_or_is_refused_at_once(nccl):
    port = free_address()[1]
    for host in ("[::1]", " 127.0.0.1 ") if socket.has_dualstack_ipv6() else (" 127.0.0.1 ",):
        for attempt in [join((host, port), 2, rank) for rank in (0, 1)]:
            attempt.result(20)
    for host in ("127.0.0.1:29500", "[::1]:29500", "tcp://localhost", '"localhost"', "a..b"):
        use_launcher(RANK=1, WORLD_SIZE=2, MASTER_ADDR=host, MASTER_PORT=port)
        with pytest.raises(ValueError) as refusal:
            ncclink.init(device=0)
        assert f"MASTER_ADDR={host!r}" in str(refusal.value)
    for error, message, arguments, options in [
        (TypeError, "host must be a str", (None, port, 2, 0), {}),
        (TypeError, "port must be an int", ("localhost", "80", 2, 0), {}),
        (ValueError, "port=0", ("localhost", 0, 2, 0), {}),
        (ValueError, "rank=2", ("localhost", port, 2, 2), {}),
        (ValueError, "too long", ("localhost", port, 2, 0), {"name": "n" * 201}),
    ]:
        with pytest.raises(error, match=f"^from_address: .*{message}"):
            Communicator.from_address(*arguments, **options)


@on_ranks(2, [HOST])
def test_init_joins_torchs_ranks_wherever_they_met(rank, tmp_path):
    import torch.distributed as dist

    from ncclink.torch._hooks import store_on

    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
    mute = socket.create_server(("127.0.0.1", 0))
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": mute.getsockname()[1]}
    mute.detach()  # it stays silent until the process ends
    for variables in ({}, {"RANK": rank, "WORLD_SIZE": 2, **master}):
        use_launcher(**variables)
        use_and_close(ncclink.init(timeout=60), 2)
    # With other ranks than torch's, rank 0 serves a store, and only at its address.
    dist.broadcast_object_list(port := [free_address()[1]])
    use_launcher(RANK=1 - rank, WORLD_SIZE=2, MASTER_ADDR="127.0.0.2", MASTER_PORT=port[0])
    if rank == 0:
        reach(("127.0.0.2", port[0])).close()
        assert not is_listening("127.0.0.3", port[0])
    use_and_close(ncclink.init(timeout=60), 2)
    # In the store of torchrun's agent, only ranks of one run see each other.
    listener = socket.create_server(("127.0.0.1", 0))
    dist.broadcast_object_list(port := [listener.getsockname()[1]])
    agents_store = store_on(*listener.getsockname(), listener.detach())
    use_launcher(RANK=1 - rank, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=port[0])
    with mock.patch.dict(os.environ, TORCHELASTIC_USE_AGENT_STORE="True"):
        os.environ["TORCHELASTIC_RUN_ID"] = f"run {rank}"
        with pytest.raises(TimeoutError):
            ncclink.init(timeout=1)
        os.environ.update(TORCHELASTIC_RUN_ID="both", SLURM_JOB_ID=str(rank))
        use_and_close(ncclink.init(timeout=60), 2)
    dist.barrier()
    del agents_store
    use_launcher(RANK=2, WORLD_SIZE=3, **master)  # these are not torch's ranks
    with pytest.raises(TimeoutError, match="torch's store to answer"):
        ncclink.init(timeout=0.5)
    dist.destroy_process_group()


@on_unkind()
def test_slurms_variables_are_read_as_its_manual_says():
    for variables in [
        {"SLURM_NTASKS": 4},  # the shell of salloc
        {"SLURM_PROCID": 0, "SLURM_LOCALID": 0},  # the script of sbatch
        {"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "SLURM_STEP_NUM_TASKS": 1},  # srun --preserve-env
    ]:
        use_launcher(SLURM_JOB_ID=7, **variables)
        with ncclink.init() as comm:
            assert comm.size == 1
    use_launcher(SLURM_JOB_ID=7, SLURM_PROCID=0, SLURM_NTASKS=4)
    with pytest.warns(UserWarning, match="srun did not start"), pytest.raises(ValueError):
        ncclink.init()


def over_mpi():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    use_and_close(Communicator.from_mpi(world), 3)
    pair = world.Split(MPI.UNDEFINED if world.rank == 1 else 0, -world.rank)
    if world.rank == 1:
        with pytest.raises(ValueError, match="null"):
            Communicator.from_mpi(pair)
        with pytest.raises(TypeError, match="mpi4py communicator"):
            Communicator.from_mpi(0)
    else:
        with Communicator.from_mpi(pair) as comm:
            assert comm.all_gather(np.array(world.rank)).tolist() == [2, 0]
    with pytest.raises(ValueError, match=r"MASTER_PORT is not set.*Communicator\.from_mpi"):
        ncclink.init()
    with (
        mock.patch.dict(os.environ, NCCL_PROTO="LL" if world.rank == 1 else "Simple"),
        pytest.raises(ncclink.MismatchError, match="'LL' on rank 1, and 'Simple' on ranks 0, 2"),
    ):
        Communicator.from_mpi(world)
    comm = Communicator.from_mpi(world)
    if world.rank == 0:
        ncclink._communicator.open_handle(comm, "test").set_timeout(0.2)
        with pytest.raises(ncclink.StallError) as caught:
            comm.recv(np.ones(1), 2)
        assert caught.value.missing == (2,)
    world.Barrier()
    comm.abort()


def test_from_mpi_under_the_real_mpiexec():
    program = f"from {__name__} import over_mpi; over_mpi()"
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "3", sys.executable]
    subprocess.run(
        [*command, "-m", "mpi4py", "-c", program],
        env=on_host_library() | LOOPBACK,
        cwd=Path(__file__).parents[2],
        check=True,
        timeout=TIMEOUT,
    )
