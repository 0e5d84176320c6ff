"""Who may import whom."""

import re
import sys
from pathlib import Path

import pytest

import ncclink

PACKAGE = Path(__file__).parents[1] / "comm" / "ncclink"
ADAPTERS = {"cupy": {"cupy", "cupyx"}, "torch": {"torch"}, "nccl4py": {"nccl"}, "_numpy": {"numpy"}}
ADAPTERS |= {"_immutable": set(), "_numba": set(), "_vllm": set()}
FEATURES = {
    "_borrow",
    "_init",
    "_tcp",
    "testing",
    "_ranks",
    "_rank_main",
    "__init__",
    "ops",
    "refs",
}
COMMAND_LINE = {"_cli", "_demo", "_doctor", "__main__"}
CYTHON = {"cython", "cpython", "libc", "posix"}
SOURCES = sorted(path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyx", ".pxd"))


def unit_of(path):
    return path.relative_to(PACKAGE).parts[0].partition(".")[0]


CORE = {unit_of(path) for path in SOURCES} - {*ADAPTERS, *FEATURES, *COMMAND_LINE}


def imports(path):
    """Returns (outside packages, units of ours)."""
    outside, ours = set(), set()
    depth = len(path.relative_to(PACKAGE).parts)
    pattern = r"^\s*(?:from (\.*)([\w.]*) c?import ([\w, ]*)|c?import ([\w.]+))"
    text = re.sub(
        r"import \(([\w,\s]*),\s*\)", lambda m: "import " + "".join(m[1].split()), path.read_text()
    )
    for dots, module, names, plain in re.findall(pattern, text, re.M):
        if not dots:
            outside.add((module or plain).partition(".")[0])
        elif len(dots) == depth:
            ours |= {module.partition(".")[0]} if module else set(names.replace(" ", "").split(","))
    return outside - sys.stdlib_module_names - CYTHON, ours


@pytest.mark.parametrize(
    "path",
    [p for p in SOURCES if unit_of(p) not in COMMAND_LINE],
    ids=lambda p: str(p.relative_to(PACKAGE)),
)
def test_a_module_imports_only_what_its_layer_may(path):
    unit, (outside, ours) = unit_of(path), imports(path)
    if unit in FEATURES:
        assert outside <= {
            "cloudpickle",
            "ncclink",
            *(["torch"] if unit == "ops" else []),
        } and ours <= CORE | FEATURES | set(ADAPTERS)
    else:
        assert outside <= ADAPTERS.get(unit, {"cuda"}) and ours <= CORE


def test_the_scan_sees_imports():
    assert imports(PACKAGE / "torch" / "_hooks.py")[0] == {"torch"}
    assert {"_handle", "_opening"} <= imports(PACKAGE / "_communicator.pyx")[1] <= CORE


def test_the_public_surface_is_what_all_lists():
    submodules = {"cupy", "nccl4py", "ops", "refs", "testing", "torch"}
    assert {name for name in vars(ncclink) if name[0] != "_"} - submodules == set(ncclink.__all__)
