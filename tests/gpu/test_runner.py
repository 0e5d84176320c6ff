"""`.ci/gpu`, rehearsed over the stand-ins."""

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
from tests.gpu.runner import CannotRun, building, outcomes, plan, running
from tests.gpu.runner.results import ON_GPUS, REHEARSAL, Results
from tests.support.optional import reason_to_skip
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


def test_a_rehearsal_builds_runs_in_order_skips_by_name_and_goes_on_where_it_stopped(tmp_path):
    seed_build(tmp_path / "build/lib")
    hidden = "import sys; sys.modules.update(nccl=None, jax=None, mpi4py=None, matplotlib=None)"
    (tmp_path / "sitecustomize.py").write_text(hidden)
    path = tmp_path / "out/results.json"

    def rehearse(*options):
        places = [f"--results={path}", f"--build={tmp_path}/build"]
        done = script("--rehearse", "--jobs=1", *places, *options, PYTHONPATH=str(tmp_path))
        assert path.exists(), done.stdout + done.stderr
        return done, json.loads(path.read_text())

    done, unstarted = rehearse("--minutes=0")
    assert done.returncode == 3 and "Work is left" in done.stdout and not unstarted["steps"]
    assert next((tmp_path / "build/lib").rglob(REBUILT)).exists()
    order = unstarted["left"]
    assert order[0] == plan.DEMO and order[-1] == "bench memory" and len(order) > 120
    assert [s for s in plan.ORDER if not any(n.startswith(s) for n in order)] == [plan.REST]

    _, first = rehearse("--only", plan.DEMO)
    done, results = rehearse()
    assert done.returncode == 0, json.dumps(results["steps"], indent=1)
    assert plan.DEMO not in done.stdout and results["steps"][plan.DEMO] == first["steps"][plan.DEMO]
    assert list(results["steps"]) == [name for name in order if name not in results["left"]]
    demo, jax, calls, sweep, test = results["steps"].values()
    assert demo["output"][-1] == "All results are correct."
    assert (jax["outcome"], jax["reason"]) == ("skipped", "needs jax, which is not installed")
    assert any("µs" in row["measured"] for row in calls["rows"])
    assert [row["library"] for row in sweep["rows"]] == ["ncclink", "torch.distributed", "CuPy"]
    assert list(sweep["skipped"]) == ["nccl4py", "the plot"] and "NCCL_HOSTID" in sweep["engine"]

    assert {each["outcome"] for each in (demo, calls, sweep, test)} == {"rehearsed"}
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


def shell_step(folder, name, command, alone=False):
    return running.Step(name, ["sh", "-c", f"cd {folder}; {command}"], {}, folder / name, alone)


def test_a_step_that_hangs_fails_but_one_that_the_clock_stops_is_left(tmp_path):
    hangs = shell_step(tmp_path, "hangs", "sleep 100 & echo $!; wait")
    assert list(running.run([hangs], 1, time.monotonic() + 1)) == []
    child, deadline = int(hangs.log.read_text()), time.monotonic() + 20
    while is_running(child):
        assert time.monotonic() < deadline
    (ended,) = running.run([hangs], 1, time.monotonic() + 60, limit=0.1)
    assert outcomes.entry_of(ended, tmp_path / "report")["outcome"] == "failed"


def test_tests_run_side_by_side_and_a_benchmark_alone(tmp_path):
    steps = [
        shell_step(tmp_path, "a", "until [ -e b ]; do sleep 0.01; done; sleep 0.2; touch a.done"),
        shell_step(tmp_path, "b", "true"),
        shell_step(tmp_path, "benchmark", "[ -e a.done ] && sleep 0.2 && [ ! -e c ]", alone=True),
        shell_step(tmp_path, "c", "true"),
    ]
    assert [each.status for each in running.run(steps, 4, time.monotonic() + 60)] == [0] * 4


@pytest.mark.parametrize(
    ("name", "report", "outcome"),
    [
        (plan.DEMO, None, "failed"),
        ("tests/a.py::test", None, "failed"),
        ("tests/a.py::test", "<testcase><failure/></testcase>", "failed"),
        ("bench calls", '{"rows": [{"met": false}]}', "missed a target"),
    ],
)
def test_a_bad_ending_is_recorded_as_one(name, report, outcome, tmp_path):
    step = shell_step(tmp_path, "log", "echo the cause; exit 1")._replace(name=name)
    if report:
        (tmp_path / "report").write_text(report)
    (ended,) = running.run([step], 1, time.monotonic() + 60)
    entry = outcomes.entry_of(ended, tmp_path / "report")
    assert entry["outcome"] == outcome and outcome in outcomes.BAD
    assert outcome != "failed" or entry["output"] == ["the cause"]


def test_only_a_missing_package_or_nccl_function_is_a_reason_to_skip():
    with pytest.raises(ncclink.UnsupportedError) as lacking:
        env = {"NCCLINK_LIBRARY": doubles.old_host_library()}
        ncclink.testing.run(lambda comm: comm.grow_id(), 1, env=env)
    assert reason_to_skip(lacking.value).startswith("needs ncclCommGetUniqueId, from NCCL 2.29.2")
    assert "nccl4py" in reason_to_skip(ModuleNotFoundError(name="nccl"))
    others = ncclink.UnsupportedError("float8"), ModuleNotFoundError(name="torch.gone"), OSError()
    assert [reason_to_skip(error) for error in others] == [None] * 3
