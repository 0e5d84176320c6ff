import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import ncclink
from ncclink.testing._placement import Placement
from ncclink.testing._ranks import run_on_gpus
from tests.support.timing import await_file


def test_results_come_back_in_rank_order_from_a_closure():
    scale = 10
    results = ncclink.testing.run(
        lambda comm: comm.all_reduce(np.array([scale])) + comm.rank, ranks=3
    )
    assert [result.tolist() for result in results] == [[30], [31], [32]]


def test_a_function_without_arguments_gets_a_launchers_environment():
    def body():
        with ncclink.init() as comm:
            return comm.rank, comm.size, os.environ["EXTRA"], ncclink.library_info().is_host

    assert ncclink.testing.run(body, env={"EXTRA": "x"}) == [(0, 2, "x", True), (1, 2, "x", True)]


def test_ranks_look_like_separate_machines_only_where_they_share_a_gpu():
    def body():
        return [os.environ.get(n) for n in ("LOCAL_RANK", "NCCL_HOSTID", "NCCL_SOCKET_IFNAME")]

    assert run_on_gpus(body, Placement(2, 2), 60) == [["0", None, None], ["1", None, None]]
    devices, hosts, interfaces = zip(*run_on_gpus(body, Placement(3, 2), 60), strict=True)
    assert devices == ("0", "1", "0") and len(set(hosts)) == 3 and set(interfaces) == {"lo"}


def test_a_parameter_with_a_default_keeps_it():
    assert ncclink.testing.run(lambda n=3: 2 * n, 1) == [6]


def test_the_first_failure_is_raised_not_the_ones_that_it_causes():
    def body(comm):
        if comm.rank == 1:
            raise KeyError("the cause")
        comm.barrier()

    with pytest.raises(KeyError, match="the cause") as caught:
        ncclink.testing.run(body)
    assert "Raised on rank 1" in caught.value.__notes__[0]


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def raise_unpicklable():
    raise Unpicklable("hard", "case")


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 was killed by SIGKILL"),
        (lambda: os._exit(0), "rank 1 exited early, with status 0"),
        (lambda: sys.exit(3), r"SystemExit\(3\)"),
        (raise_unpicklable, "Unpicklable: hard case"),
    ],
)
def test_a_rank_that_ends_badly_is_named(ending, message):
    with pytest.raises(ncclink.Error, match=message):
        ncclink.testing.run(lambda comm: ending() if comm.rank else comm.barrier())


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_timeout_names_the_ranks_that_hang():
    with pytest.raises(TimeoutError, match=r"ranks \[(0, )?1\] to finish"):
        ncclink.testing.run(lambda: time.sleep(100 * int(os.environ["RANK"])), timeout=2)


def test_no_rank_outlives_a_killed_caller(tmp_path):
    program = (
        "import ncclink, os, time\n"
        "def body():\n"
        "    open('draft', 'w').write(str(os.getpid())); os.rename('draft', 'pid')\n"
        "    time.sleep(100)\n"
        "ncclink.testing.run(body, 1)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as caller:
        await_file(tmp_path / "pid")
        caller.kill()
    pid, deadline = (tmp_path / "pid").read_text(), time.monotonic() + 20
    while is_running(pid):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_bad_arguments_start_no_process():
    with pytest.raises(TypeError, match="fn must be callable"):
        ncclink.testing.run(2)
    with pytest.raises(ValueError, match="ranks=0"):
        ncclink.testing.run(print, ranks=0)
