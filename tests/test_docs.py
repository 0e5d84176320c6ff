"""The examples run, the site builds, and the manual matches the code."""

import functools
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ncclink
from ncclink._base._versions import OLDEST_SUPPORTED, format_version
from ncclink._bindings._newer import FIRST_VERSIONS
from tests.doubles import ROOT, cuda_environment
from tests.support.forking import with_imported
from tests.support.optional import installed_nccl, require_torch_with_cuda
from tests.support.processes import GPU_TORCH, LOOPBACK, TIMEOUT, on_ranks

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples():
    for page in PAGES:
        if page.stem == "recipes":  # .ci/recipes runs those
            continue
        blocks = re.findall(r"```(python|diff)\n(.*?)```", page.read_text(), re.S)
        for number, (language, code) in enumerate(blocks):
            if language == "python":
                yield f"{page.stem}-{number}", code
                continue
            for side, other in ("before", "+"), ("after", "-"):
                program = "\n".join(line[1:] for line in code.splitlines() if line[:1] != other)
                # The tests do not install vLLM, and cupyx.distributed meets at a fixed port.
                if not re.search(r"from (vllm|cupyx)", program):
                    yield f"{page.stem}-{number}-{side}", program


EXAMPLES = dict(examples())
WITH_MPI = [EXAMPLES.pop(name) for name in list(EXAMPLES) if "from mpi4py" in EXAMPLES[name]]


# CuPy only has memory and kernels in the test after this one.
@pytest.mark.parametrize(
    "name",
    [name for name in EXAMPLES if not re.search(r"cupy.from_dlpack|\.array\(", EXAMPLES[name])],
)
def test_an_example_runs_without_a_gpu(name):
    """As the tutorial says. Those that need GPUs get the host library under the CUDA stand-in."""
    code = EXAMPLES[name].replace('device="cuda"', 'device="cpu"')
    assert "assert" in code and "numpy" not in code
    if "testing.run" in code:
        subprocess.run([sys.executable, "-c", code], check=True, timeout=TIMEOUT)
    else:
        if re.search(r"\.cuda\b|ProcessGroupNCCL", code):
            require_torch_with_cuda()
        env = LOOPBACK | (cuda_environment() if ".cuda()" in code else {"CUDA_VISIBLE_DEVICES": ""})
        with with_imported("torch"):
            ncclink.testing.run(lambda: exec(code, {"__name__": "__main__"}), 2, TIMEOUT, env=env)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if "testing.run" not in EXAMPLES[name]])
@on_ranks(2, (GPU_TORCH,))
def test_an_example_runs_as_written(name):
    exec(EXAMPLES[name], {"__name__": "__main__"})


def test_the_program_that_comes_from_mpi4py_runs_there():
    (code,) = WITH_MPI
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable]
    subprocess.run([*command, "-m", "mpi4py", "-c", code], check=True, timeout=TIMEOUT)


def test_the_site_builds_strictly_and_its_reference_explains_every_public_name(tmp_path):
    command = [sys.executable, "-m", "sphinx", "-qW", "--keep-going", ROOT / "docs", tmp_path]
    subprocess.run(command, check=True, timeout=500)
    listed = set(re.findall(r'id="(ncclink[\w.]+)"', (tmp_path / "reference.html").read_text()))
    submodules = ("cupy", "nccl4py", "ops", "refs", "testing", "torch", "weights")
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (ncclink, *(getattr(ncclink, name) for name in submodules))
        for name in module.__all__
    }
    for owner in (
        "ncclink.Communicator",
        "ncclink.Config",
        "ncclink.refs.Ref",
        "ncclink.weights.VLLM",
    ):
        members = inspect.getmembers(public[owner])
        public |= {f"{owner}.{name}": member for name, member in members if name[0] != "_"}
    assert len(public) > 100 and public.keys() - listed == set()
    assert [name for name, value in public.items() if not value.__doc__] == []


def test_each_function_of_nccls_header_is_listed_with_a_way_that_exists():
    import nccl.core

    page = (ROOT / "docs/nccl-functions.md").read_text()
    rows = re.findall(r"^\| (`nccl.*) \| ?([\d.]*) \| (.*) \|$", page, re.M)
    listed = {name: since for names, since, _ in rows for name in re.findall(r"\w+", names)}
    newest = os.environ.get("NEWEST_NCCL_HEADER")
    header = Path(newest or installed_nccl() / "include/nccl.h")
    declared = set(
        re.findall(r"^ *(?:ncclResult_t|const char\*|void) +(nccl\w+)\(", header.read_text(), re.M)
    )
    assert len(declared) > 35 and (declared == set(listed) if newest else declared <= set(listed))

    newer = {
        name: format_version(code)
        for name, code in FIRST_VERSIONS.items()
        if code > OLDEST_SUPPORTED
    }
    assert {name: since for name, since in listed.items() if since} == newer
    roots = {
        "ncclink": ncclink,
        "Communicator": ncclink.Communicator,
        "nccl": nccl,
        "lent": nccl.core.Communicator,
    }
    ways = [way.split(".") for _, _, text in rows for way in re.findall(r"`(\w+\.[\w.]+)`", text)]
    assert len(ways) > 40
    assert all(functools.reduce(getattr, names, roots[root]) is not None for root, *names in ways)


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w/.-]*)#?([\w-]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], (
                    page,
                    anchor,
                )
