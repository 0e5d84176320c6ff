"""`.ci/gpu`, rehearsed on the simulated GPU."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ncclink
from tests import doubles
from tests.gpu.runner import CannotRun, building, steps
from tests.gpu.runner.results import ON_GPUS, REHEARSAL, Results
from tests.support.optional import reason_to_skip, require_torch_with_cuda
from tests.testing.test_testing import is_running

REBUILT = "libncclink_alias.so"


def script(*options, **env):
    command, env = [doubles.ROOT / ".ci/gpu", *options], {"PYTHON": sys.executable} | env
    return subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=550
    )


def seed_build(library):
    """With every library but one up to date, the real build takes seconds."""
    package, later = Path(ncclink.__file__).parent, time.time() + 3600
    for built in package.rglob("*.so"):
        if built.name != REBUILT:
            copy = library / "ncclink" / built.relative_to(package)
            copy.parent.mkdir(parents=True, exist_ok=True)
            os.utime(shutil.copy(built, copy), (later, later))


def test_a_rehearsal_builds_runs_skips_by_name_and_goes_on_where_it_stopped(tmp_path):
    require_torch_with_cuda()
    seed_build(tmp_path / "build/lib")
    path = tmp_path / "out/results.json"

    def rehearse(*options):
        done = script("--rehearse", f"--results={path}", f"--build={tmp_path}/build", *options)
        assert path.exists(), done.stdout + done.stderr
        return done, json.loads(path.read_text())

    done, unstarted = rehearse("--minutes=0")
    assert done.returncode == 3 and "Work is left" in done.stdout and not unstarted["steps"]
    assert next((tmp_path / "build/lib").rglob(REBUILT)).exists()
    order = unstarted["left"]
    assert order[0].startswith("tests/cli") and order[-1] == "bench memory" and len(order) > 120

    done, results = rehearse("--only=test_the_demo", "--only=test_a_jax", "--only=bench calls")
    demo, jax, calls = results["steps"].values()
    assert done.returncode == 0 and len(results["left"]) == len(order) - 3, results["steps"]
    assert jax["outcome"] == "skipped" and "needs" in jax["reason"]
    assert any("µs" in row["measured"] for row in calls["rows"])
    assert demo["outcome"] == calls["outcome"] == "rehearsed"
    assert results["ran_on"] == REHEARSAL and "passed" not in path.read_text() + done.stdout
    assert [gpu["name"] for gpu in results["hardware"]["gpus"]] == ["CUDA stand-in"]
    assert {"python", "NCCL", "torch"} <= set(results["versions"])


@pytest.mark.parametrize("stand_in", [False, True])
def test_with_no_gpu_it_says_so_and_writes_nothing(stand_in, tmp_path):
    env = doubles.cuda_environment() if stand_in else {"CUDA_VISIBLE_DEVICES": ""}
    done = script(f"--results={tmp_path}/results.json", f"--build={tmp_path}/build", **env)
    assert done.returncode == 2 and "there is no GPU" in done.stderr
    assert not list(tmp_path.iterdir())


def test_only_results_of_the_same_code_on_the_same_machine_count_as_done(tmp_path):
    def open_results(**changes):
        subject = {"ran_on": ON_GPUS, "code": building.digest(("comm",), tmp_path), "hardware": 1}
        return Results(tmp_path / "results.json", subject | changes, lambda: ["a", "b"])

    (tmp_path / "comm").mkdir()
    open_results().add("a", {"outcome": "passed"})
    (tmp_path / "comm/built.so").touch()
    assert open_results().left == ["b"]
    with pytest.raises(CannotRun, match="is from real GPUs"):
        open_results(ran_on=REHEARSAL)
    (tmp_path / "comm/new.pyx").touch()
    assert open_results().left == ["a", "b"]
    assert "passed" in (tmp_path / "results.json.previous").read_text()
    open_results().add("a", {"outcome": "passed"})
    assert open_results(hardware=2).left == ["a", "b"]
    (tmp_path / "results.json").write_text("notes")
    with pytest.raises(CannotRun, match="not a results file"):
        open_results()


def test_tests_that_the_clock_stops_are_left_and_their_processes_end(tmp_path):
    (tmp_path / "test_two.py").write_text(
        "import subprocess, sys\n"
        "def test_fails(): print('the cause'); assert False\n"
        "def test_hangs(): subprocess.run(['sh', '-c', f'echo $$ >{__file__}.pid; exec sleep 99'])"
    )
    report = tmp_path / "report"
    command = [sys.executable, "-m", "pytest", f"--rootdir={tmp_path}", f"--junitxml={report}"]
    command += ["-ojunit_logging=all", "--disable-plugin-autoload", str(tmp_path / "test_two.py")]
    assert steps.run_until(time.monotonic() + 15, command, tmp_path / "log") is None
    ((name, entry),) = steps.read_tests(report)
    assert name == "test_two.py::test_fails" and entry["outcome"] in steps.BAD
    assert "the cause" in entry["output"]
    assert not is_running(int((tmp_path / "test_two.py.pid").read_text()))


@pytest.mark.parametrize("rows", [None, [{"met": False}]])
def test_a_benchmark_that_ends_badly_is_recorded_so(rows, tmp_path):
    (tmp_path / "log").write_text("the cause")
    if rows:
        (tmp_path / "report").write_text(json.dumps({"rows": rows}))
    entry = steps.read_benchmark(1, tmp_path / "report", tmp_path / "log")
    assert entry["outcome"] == ("missed a target" if rows else "failed")


def test_only_a_missing_package_or_nccl_function_is_a_reason_to_skip():
    with pytest.raises(ncclink.UnsupportedError) as lacking:
        env = {"NCCLINK_LIBRARY": doubles.old_host_library()}
        ncclink.testing.run(lambda comm: comm.grow_id(), 1, env=env)
    assert reason_to_skip(lacking.value).startswith("needs ncclCommGetUniqueId, from NCCL 2.29.2")
    assert "nccl4py" in reason_to_skip(ModuleNotFoundError(name="nccl"))
    others = ncclink.UnsupportedError("float8"), ModuleNotFoundError(name="torch.gone"), OSError()
    assert [reason_to_skip(error) for error in others] == [None] * 3
