import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import ncclink
from ncclink import Communicator
from ncclink._rendezvous._launchers import LAUNCHER_VARIABLES
from tests.support.processes import HOST, LOOPBACK, TIMEOUT, on_host_library, on_ranks, on_unkind
from tests.support.timing import in_thread, raises_on_ctrl_c


class DictStore(dict):
    set = dict.__setitem__


def use_and_close(comm, size):
    with comm:
        assert comm.all_gather(np.array(comm.rank)).tolist() == list(range(size))


def use_launcher(**variables):
    job = ("TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "SLURM_STEP_ID", "SLURM_JOB_ID")
    for name in (*LAUNCHER_VARIABLES, *job, "MASTER_ADDR", "MASTER_PORT", "NCCLINK_SECRET"):
        os.environ.pop(name, None)
    os.environ.update({name: str(value) for name, value in variables.items()})


@on_ranks(3, [HOST])
def test_init_works_again_and_again_without_torch():
    for _ in range(5):
        use_and_close(ncclink.init(), 3)
    assert "torch" not in sys.modules


@on_ranks(2, [HOST])
def test_init_works_before_between_and_after_torchs_groups():
    import torch.distributed as dist

    use_and_close(ncclink.init(), 2)
    dist.init_process_group("gloo")
    for _ in range(2):
        use_and_close(ncclink.init(), 2)
    dist.barrier()
    dist.destroy_process_group()
    use_and_close(ncclink.init(), 2)


def test_init_under_the_real_torchrun(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, numpy, ncclink, torch.distributed as dist\n"
        "first = ncclink.init()\n"
        "dist.init_process_group('gloo')\n"
        "os.environ['NCCLINK_SECRET'] = 'sesame'\n"
        "with first, ncclink.init() as second:\n"
        "    total = second.all_reduce(first.all_reduce(numpy.ones(1)))\n"
        "open(f'total-{first.rank}', 'w').write(str(total[0]))\n"
        "dist.destroy_process_group()\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "job.py"]
    subprocess.run(
        command, cwd=tmp_path, env=on_host_library() | LOOPBACK, check=True, timeout=TIMEOUT
    )
    assert [(tmp_path / f"total-{rank}").read_text() for rank in (0, 1)] == ["4.0"] * 2


@on_ranks(3, [HOST])
def test_from_process_group_makes_a_new_communicator_over_its_ranks(rank):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    pair = dist.new_group([0, 2])
    for _ in range(2):
        use_and_close(Communicator.from_process_group(dist.group.WORLD), 3)
    if rank == 1:
        with pytest.raises(TypeError, match="that this rank belongs to"):
            Communicator.from_process_group(pair)
    else:
        use_and_close(Communicator.from_process_group(pair), 2)
    dist.barrier()
    dist.destroy_process_group()


@on_ranks(2, [HOST])
def test_a_name_in_a_torch_store_can_be_used_again_whoever_is_late(rank, tmp_path):
    import torch.distributed as dist

    store = dist.FileStore(str(tmp_path / "store"), 2)
    for turn in range(4):
        time.sleep(0.1 * (turn % 2 == rank))
        use_and_close(Communicator.from_store(store, 2, rank, name="weights"), 2)
    use_and_close(ncclink.init(store=store), 2)


@on_unkind()
def test_a_stale_id_is_never_read(nccl):
    store = DictStore()

    def join(rank, timeout=20, size=2):
        Communicator.from_store(store, size, rank, timeout=timeout).close()

    def meet():
        follower = in_thread(join, 1)
        time.sleep(0.1)
        assert not follower.done()
        join(0), follower.result(20)
        return {call.uid for call in nccl.calls("Init")[-2:]}

    first = meet()
    # Attempts that only one rank made leave their traces too.
    with pytest.raises(TimeoutError, match="all 2 ranks to reach the store"):
        join(1, 0.1)
    with pytest.raises(TimeoutError, match=r"ranks \[1, 2\] of 3"):
        join(0, 0.1, size=3)
    with pytest.raises(TimeoutError, match="rank 0 last announced size=3"):
        join(1, 0.1)
    second = meet()
    assert len(first) == len(second) == 1 and first != second
    assert len(nccl.calls("GetUniqueId")) == 2  # an unused id would leak a socket


@pytest.mark.parametrize("rank", [0, 1])
@on_unkind()
def test_a_launcher_whose_peer_never_arrives_can_time_out_or_be_interrupted(rank):
    os.environ.update(WORLD_SIZE="2", RANK=str(rank))
    with pytest.raises(TimeoutError, match="rank 1 of 2" if rank == 0 else "rank 0 to listen"):
        ncclink.init(timeout=0.2)
    with raises_on_ctrl_c():
        ncclink.init()
    with raises_on_ctrl_c():
        ncclink.init(store=DictStore())


@on_ranks(2, [HOST])
def test_ranks_with_different_sizes_are_told_so(rank):
    os.environ["WORLD_SIZE"] = str(2 + rank)
    with pytest.raises(ValueError, match="rank 1 has size 3, but rank 0 has size 2"):
        ncclink.init()


@on_unkind()
def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        use_launcher(RANK=0, WORLD_SIZE=2, LOCAL_RANK=0, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        with pytest.raises(ncclink.Error, match=f"MASTER_PORT={port}.*free port"):
            ncclink.init()


@on_unkind()
def test_launchers_are_read_in_order_and_the_device_is_made_current(nccl):
    slurm = {"SLURM_PROCID": 1, "SLURM_NTASKS": 5, "SLURM_LOCALID": 1}
    open_mpi = {f"OMPI_COMM_WORLD_{k}": v for k, v in [("RANK", 2), ("SIZE", 4), ("LOCAL_RANK", 0)]}
    torchrun = {"RANK": 1, "WORLD_SIZE": 3, "LOCAL_RANK": 1}
    for variables, options, expected in [
        ({}, {}, (1, 0, 0)),
        (slurm, {}, (5, 1, 1)),
        (slurm | open_mpi, {}, (4, 2, 0)),
        (slurm | open_mpi | torchrun, {}, (3, 1, 1)),
        (torchrun, {"device": 0}, (3, 1, 0)),
        (slurm | {"PMI_RANK": 1, "PMI_SIZE": 2}, {}, (2, 1, 1)),
        ({"PMI_RANK": 1, "PMI_SIZE": 2, "MPI_LOCALRANKID": 0}, {}, (2, 1, 0)),
    ]:
        use_launcher(**variables)
        size, rank, device = expected
        store = DictStore()
        peers = [
            in_thread(
                lambda r=r, n=size, s=store: Communicator.from_store(s, n, r, name="init").close()
            )
            for r in range(size)
            if r != rank
        ]
        with ncclink.init(store=store, **options) as comm:
            assert (comm.size, comm.rank, comm.device) == expected and nccl.cuda.device == device
        for peer in peers:
            peer.result(20)


@on_unkind(env={"STANDIN_GPUS": "1"})
def test_the_only_visible_gpu_is_device_0():
    os.environ["LOCAL_RANK"] = "5"
    with ncclink.init() as comm:
        assert comm.device == 0


@on_unkind()
def test_half_an_environment_is_an_error(nccl):
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
    for variables, message in [
        ({"RANK": 0}, "RANK is set, but not WORLD_SIZE"),
        ({"LOCAL_RANK": 0}, "not RANK and WORLD_SIZE"),
        ({"SLURM_NTASKS": 2}, "not SLURM_PROCID"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "RANK=2 is out of range"),
        ({"RANK": "one", "WORLD_SIZE": 2}, "RANK='one' is not a number"),
        (
            {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "localhost"},
            "MASTER_PORT is not set.*store=",
        ),
        ({"RANK": 0, "WORLD_SIZE": 2, **master}, "no local rank; pass device="),
        ({"RANK": 0, "WORLD_SIZE": 2, "LOCAL_RANK": 2, **master}, "device=2 does not exist"),
    ]:
        use_launcher(**variables)
        with pytest.raises(ValueError, match=message):
            ncclink.init()
    assert nccl.calls() == []
