"""Installed outside the checkout, with no torch and no NCCL, the package runs its demo."""

import ast
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.doubles import ROOT

pytestmark = [pytest.mark.install, pytest.mark.xdist_group("install")]


def run(*command, cwd, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"CFLAGS": "-O0", "CUDA_VISIBLE_DEVICES": ""} | variables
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


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_the_installed_package_runs_the_demo(form, repository, environment, tmp_path):
    if form == "git":
        source = f"git+file://localhost{repository}"
    else:
        # This builds the sdist, and the wheel from that alone.
        run(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, cwd=repository)
        (built,) = tmp_path.glob("ncclink-*.whl")
        source = as_manylinux(built).as_uri()
    only_its_own = {"PATH": str(environment / "bin")}  # which has no compiler
    tools = only_its_own if form == "wheel" else {}
    pip = (environment / "bin/python", "-m", "pip")
    run(*pip, "uninstall", "--yes", "ncclink", cwd=tmp_path)
    run(*pip, "install", "--no-compile", f"ncclink[cu12] @ {source}", cwd=tmp_path, **tools)
    installed = run(*pip, "freeze", cwd=tmp_path)
    assert "torch" not in installed and "nvidia-nccl" not in installed
    folders = "import ncclink; print(ncclink.get_include(), ncclink.get_library_dir(), sep='\\n')"
    include, lib = run(environment / "bin/python", "-c", folders, cwd=tmp_path).splitlines()
    assert "__init__.pxd" in os.listdir(os.path.dirname(include))
    assert {"ncclink.h", "ncclink_ops.h"} <= set(os.listdir(include))
    assert "libncclink_ops.so" in os.listdir(lib)
    demo = run(environment / "bin/ncclink", "demo", cwd=tmp_path, **only_its_own)
    assert demo.endswith("All results are correct.\n")
    check_stubs(Path(include).parent)


def as_manylinux(wheel):
    """As cibuildwheel does. NCCL and CUDA are opened at run time, so nothing may be copied in."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # for patchelf
    run(sys.executable, "-m", "auditwheel", "repair", wheel, cwd=wheel.parent, PATH=path)
    (repaired,) = wheel.parent.glob("wheelhouse/*manylinux*.whl")
    assert [name for name in zipfile.ZipFile(repaired).namelist() if ".libs/lib" in name] == []
    return repaired


def check_stubs(package):
    """An editor finds help for each public method and field."""
    stub = ast.parse((package / "_communicator.pyi").read_text())
    (communicator,) = (node for node in stub.body if isinstance(node, ast.ClassDef))
    methods = [n for n in communicator.body if isinstance(n, ast.FunctionDef) and n.name[0] != "_"]
    assert len(methods) > 30 and all(ast.get_docstring(m) and m.returns for m in methods)
    assert "max_ctas: int | None\n" in (package / "_config/_members.pyi").read_text()
