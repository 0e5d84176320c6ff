import json
import os
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import packages_distributions, version
from pathlib import Path

import pytest

import ncclink
from ncclink._cli._doctor import _problems, _proof, _report, _variables
from ncclink.testing._ranks import _free_port
from tests import doubles
from tests.support.optional import installed_nccl, require_torch_with_cuda
from tests.support.processes import LOOPBACK, TIMEOUT, on_any_gpus, on_unkind_library

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
BROKEN = {
    "torch": "import os; os.abort()",
    "cupy": "raise OSError('no libcudart')",
    "nccl": "exit(3)",
}


def doctor(*options, env, launcher=(), python=sys.executable):
    command = [python, *launcher, "-m", "ncclink", "doctor", *options]
    return subprocess.run(
        command, env=os.environ | LOOPBACK | env, capture_output=True, text=True, timeout=TIMEOUT
    )


@pytest.fixture
def broken_packages(tmp_path):
    """Also makes the doctor quick, since no real package is imported."""
    for name, code in BROKEN.items():
        (tmp_path / f"{name}.py").write_text(code)
    return {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}


def results(check):
    return {step["name"]: step["result"] for step in check["steps"]}


def test_it_shows_each_librarys_nccl_and_struct_and_proves_the_installation():
    require_torch_with_cuda()
    import nccl.bindings.nccl as bindings

    env = dict(NO_GPU)
    if version(packages_distributions()["cupy"][0]).startswith("13."):  # it ignores NCCL's wheel
        env["LD_LIBRARY_PATH"] = f"{installed_nccl()}/lib"
    done = doctor("--json", "--check", env=env)
    found = json.loads(done.stdout)
    (used,) = (each for each in found["libraries"] if each["used_by"])
    assert used["used_by"] == ["ncclink", "torch", "cupy", "nccl4py"] and not used["is_host"]
    assert used["code"] == bindings.get_version() and used["path"].endswith("libnccl.so.2")
    sizes = {name: facts.get("config_bytes") for name, facts in found["packages"].items()}
    assert sizes["ncclink"] == 120 and sizes["nccl4py"] == bindings.config_dtype.itemsize
    assert 48 <= sizes["torch"] <= 120 and found["gpus"]["devices"] == []

    assert done.returncode == 0 and "host library" in found["check"]["engine"]
    outcomes = results(found["check"])
    assert outcomes.pop("stream order") == "skipped"
    assert len(outcomes) == 12 and set(outcomes.values()) == {"ok"}


def test_with_cupy_alone_it_says_what_is_missing_and_that_the_host_library_works(tmp_path):
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    for pattern in ("cupy*", "numpy*", "cloudpickle", "cuda", "fastrlock"):
        for path in Path(sysconfig.get_path("platlib")).glob(pattern):
            (packages / path.name).symlink_to(path)
    env = NO_GPU | {"PYTHONPATH": str(Path(ncclink.__file__).parents[1])}
    said = doctor(env=env, python=tmp_path / "bin/python").stdout
    assert "There is no NCCL and no GPU. The host library works" in said
    assert said.count("finds no NCCL, and loads on the host library") == 2
    assert "fails to load" not in said


def test_the_host_library_is_really_tried(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(5)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    tried = _proof.try_host_library(TIMEOUT)
    assert not tried["works"] and "status 5" in tried["error"]


def test_it_survives_broken_packages_and_names_each_problem_with_its_cure(
    broken_packages, tmp_path
):
    require_torch_with_cuda()
    (tmp_path / "nccl.conf").write_text("# NCCL_NOTE=1\nNCCL_MIN_CTAS=2\nNCCL_DEBUG = INFO\n")
    other_copy = os.path.dirname(doubles.unkind_library())
    env = (
        broken_packages
        | doubles.cuda_environment()
        | {
            "LD_LIBRARY_PATH": other_copy,
            "UNKIND_VERSION": "21602",
            "NCCL_CONF_FILE": str(tmp_path / "nccl.conf"),
            "NCCL_MAX_CTAS": "4",
            "NCCL_SOCKET_IFNMAE": "secret-1",
            "NCCL_IB_HCA": "secret-2",
            "NCCL_VENDOR_TOKEN": "secret-3",
            "API_KEY": "secret-4",
        }
    )
    text, data = doctor(env=env), doctor("--json", env=env)
    assert text.returncode == data.returncode == 0
    for expected in (
        f"2.16.2    {other_copy}/libnccl.so.2",
        "copies of NCCL are installed",
        "torch fails to load: it crashed with SIGABRT",
        "cupy fails to load: OSError: no libcudart",
        "nccl4py fails to load: it ended the process, with status 3",
        "driver for CUDA 13.0",
        "1: CUDA stand-in, 16 GiB, capability 9.0",
        "NCCL_MAX_CTAS='4' (environment) overrides max_ctas",
        f"NCCL_MIN_CTAS='2' ({tmp_path}/nccl.conf) overrides min_ctas",
        f"'NCCL_DEBUG ' ({tmp_path}/nccl.conf) looks like NCCL_DEBUG",
        "'NCCL_SOCKET_IFNMAE' (environment) looks like NCCL_SOCKET_IFNAME",
    ):
        assert expected in text.stdout
    for problem in json.loads(data.stdout)["problems"]:
        assert f"{problem['problem']}\n    Cure: {problem['cure']}" in text.stdout
    everything = text.stdout + text.stderr + data.stdout
    assert not any(word in everything for word in ("secret", "API_KEY", "TOKEN", "NCCL_IB_HCA"))


def test_each_kind_of_problem_is_found_only_when_it_is_there():
    def library(path, code, *users):
        return {
            "path": path,
            "is_host": False,
            "version": "x",
            "code": code,
            "used_by": list(users),
        }

    healthy = {
        "libraries": [library("/a", 23007, "torch", "cupy")],
        "packages": {},
        "cuda_packages": {"13": ["torch"]},
        "gpus": {"driver": "13.0", "devices": [{}]},
        "shared_memory": {"free_bytes": 8 << 30},
        "variables": [],
    }
    lost = "ImportError: libnccl.so.2: cannot open shared object file"
    ours = "LibraryError: no NCCL library was found; install one"
    assert _problems.find(healthy) == []
    for kind, cure, change in [
        ("two_copies", "LD_PRELOAD", {"libraries": [library(p, 23007, p) for p in "ab"]}),
        ("no_nccl", "pip install", {"libraries": []}),
        ("no_nccl", "pip install", {"libraries": [], "packages": {"cupy": {"error": lost}}}),
        ("no_nccl", "pip install", {"libraries": [], "packages": {"ncclink": {"error": ours}}}),
        ("broken_host_library", "reinstall", {"host_library": {"error": "all_reduce: wrong"}}),
        ("old_nccl", "2.18.1", {"libraries": [library("/a", 21602, "torch")]}),
        ("mixed_cuda", "CUDA 12", {"cuda_packages": {"12": ["torch"], "13": ["cupy-cuda13x"]}}),
        ("broken_package", "LD_LIBRARY_PATH", {"packages": {"cupy": {"error": lost}}}),
        ("small_shm", "--shm-size", {"shared_memory": {"free_bytes": 64 << 20}}),
        ("no_device", "nvidia-smi", {"gpus": {"driver": "13.0", "devices": [], "status": 100}}),
        ("old_driver", "upgrade", {"gpus": {"driver": "12.4", "devices": [{}]}}),
    ]:
        (problem,) = _problems.find(healthy | change)
        assert problem["kind"] == kind and cure in problem["cure"]


def test_a_file_as_editors_and_shells_write_it_is_explained(tmp_path, monkeypatch):
    lines = ["\ufeffNCCL_DEBUG=INFO", "export NCCL_ALGO=Ring", "  NCCL_PROTO=LL", "nccl_net=IB"]
    lines += ["NCLL_P2P_DISABLE=1", "NCCLINK_CHEK=1", "NCCL_MAX_CTAS=4", "NCCL_SHM_DISABLE=1"]
    lines += ["NCCL_TIMEOUT=100", "NCCL_GID_INDEX=3"]
    (tmp_path / "file").write_bytes("\r\n".join(lines).encode())
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "file"))
    rows = _variables.review(23007, set())
    assert {row.get("probably_meant", row.get("value")) for row in rows} == {
        *("NCCL_DEBUG", "NCCL_ALGO", "NCCL_PROTO", "NCCL_NET", "NCCL_P2P_DISABLE"),
        *("NCCLINK_CHECK", "4"),
    }


def test_values_that_nccl_misreads_are_named(tmp_path, monkeypatch):
    lines = [
        "NCCL_P2P_DISABLE=true",
        'NCCL_IB_DISABLE="1"',
        "NCCL_MAX_CTAS=010",
        "NCCL_BUFFSIZE=4M",
    ]
    lines += ["NCCL_SHM_DISABLE=false", "NCCL_MIN_CTAS=0x4", "NCCL_CTA_POLICY=ZERO"]
    lines += ["NCCL_P2P_LEVEL=NVL", "NCCLINK_CHECK=true", "NCCL_BLOCKING_WAIT=true"]
    (tmp_path / "file").write_text("\n".join(lines))
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "file"))
    rows = _variables.review(23007, set())
    assert {row["name"]: row["read_as"] for row in rows if "read_as" in row} == {
        "NCCL_P2P_DISABLE": 0,
        "NCCL_IB_DISABLE": 0,
        "NCCL_MAX_CTAS": 8,
        "NCCL_BUFFSIZE": 4,
    }
    assert [kind for kind, _, _ in _problems._variables({"variables": rows})] == ["misread"] * 4


def test_quotes_spaces_and_comments_that_nccl_would_keep_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "file"))
    monkeypatch.setenv("NCCLINK_SECRET", "'never shown' ")

    def cures(line):
        (tmp_path / "file").write_text(line)
        rows = _variables.review(23007, set())
        assert "never shown" not in repr(rows) and all(map(_report._variable, rows))
        return [cure for _, _, cure in _problems._variables({"variables": rows})]

    for name, value in [("NCCL_NET", "Socket"), ("NCCL_IB_HCA", "^mlx5_0"), ("NCCL_PROTO", "LL")]:
        for form in ("{}  ", " {}", '"{}"', "'{}'\t", "{} # the usual"):
            assert cures(f"{name}={form.format(value)}") == [f"write {name}={value} and no more"]
    for harmless in ("NET=Socket\r\n", "NET=AWS Libfabric", "MAX_CTAS=4 ", "P2P_LEVEL= 2 # PXB"):
        assert cures(f"NCCL_{harmless}") == []


@pytest.mark.parametrize("gpus", [1, 2])
def test_the_check_takes_the_path_for_gpus_where_there_are_any(broken_packages, gpus):
    done = doctor("--check", env=doubles.simulated_gpus(gpus) | broken_packages)
    assert done.returncode == 0 and f"with 2 rank(s) on {gpus} GPU(s)" in done.stdout
    assert ("NCCL_HOSTID" in done.stdout) == (gpus == 1)
    assert "ok      stream order" in done.stdout
    assert "skipped sharing with torch: it crashed with SIGABRT" in done.stdout


def test_a_wrong_result_or_a_hang_fails_the_check(broken_packages):
    wrong = doctor("--check", env=broken_packages | on_unkind_library())  # it moves no data
    assert wrong.returncode == 1 and "failed  all_reduce: wrong result" in wrong.stdout
    junk = doctor("--check", env=broken_packages | NO_GPU | {"NCCLINK_LIBRARY": __file__})
    assert junk.returncode == 1 and "failed  loading it" in junk.stdout
    alone = {
        "RANK": "0",
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
    }
    hung = doctor("--check", "--timeout", "3", env=broken_packages | NO_GPU | alone)
    assert hung.returncode == 1 and "timed out" in hung.stdout


def test_the_check_runs_under_torchrun():
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        f"--master-port={_free_port()}",
    ]
    done = doctor("--check", "--json", env=NO_GPU, launcher=launcher)
    check = json.loads(done.stdout)["check"]
    assert done.returncode == 0 and "the launcher's 2 rank(s)" in check["engine"]
    assert list(results(check).values()).count("ok") == 12


@on_any_gpus
def test_the_check_passes_on_gpus(env):
    done = doctor("--check", "--json", env=env)
    check = json.loads(done.stdout)["check"]
    assert "GPU(s)" in check["engine"] and "with 1 rank" not in check["engine"]
    others = {step["detail"] for step in check["steps"] if step["result"] != "ok"}
    assert others <= {"it is not installed"}, done.stderr
