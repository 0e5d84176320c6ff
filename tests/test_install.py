"""Installed outside the checkout, with no torch and no NCCL, the package runs its demo."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.doubles import ROOT

pytestmark = [pytest.mark.install, pytest.mark.xdist_group("install")]


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"CFLAGS": "-O0", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=550)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new repository, so that changes count before they are committed."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run("git", "init", "--quiet", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "commit",
        "-m",
        "All",
        cwd=copy,
    )
    return copy


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with a space ")  # which LD_PRELOAD cannot hold
    venv.create(folder, with_pip=True)
    return folder


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_the_installed_package_runs_the_demo(form, repository, environment, tmp_path):
    if form == "git":
        source = f"git+file://localhost{repository}"
    else:
        run(
            sys.executable,
            "-m",
            "build",
            "--no-isolation",
            f"--{form}",
            "-o",
            tmp_path,
            cwd=repository,
        )
        (source,) = (path.as_uri() for path in tmp_path.glob("ncclink-*"))
    pip = (environment / "bin/python", "-m", "pip")
    run(*pip, "uninstall", "--yes", "ncclink", cwd=tmp_path)
    run(*pip, "install", "--no-compile", f"ncclink[cu12] @ {source}", cwd=tmp_path)
    installed = run(*pip, "freeze", cwd=tmp_path)
    assert "torch" not in installed and "nvidia-nccl" not in installed
    folders = "import ncclink; print(ncclink.get_include(), ncclink.get_library_dir(), sep='\\n')"
    include, lib = run(environment / "bin/python", "-c", folders, cwd=tmp_path).splitlines()
    assert "__init__.pxd" in os.listdir(os.path.dirname(include))
    assert {"ncclink.h", "ncclink_ops.h"} <= set(os.listdir(include))
    assert "libncclink_ops.so" in os.listdir(lib)
    assert run(environment / "bin/ncclink", "demo", cwd=tmp_path).endswith(
        "All results are correct.\n"
    )
