"""Who may import whom. Import checkers such as import-linter do not read Cython."""

import graphlib
import re
import sys

import pytest

import ncclink
from tests.doubles import ROOT

PACKAGE = ROOT / "comm" / "ncclink"
SOURCES = sorted(path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyx", ".pxd"))
# The table in the manual is the rule: {folder or module: floor}.
FLOORS = {
    name: int(floor)
    for floor, names in re.findall(
        r"^\| (\d+) \| (.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.M
    )
    for name in re.findall(r"`(\w+)/?`", names)
}
ADAPTERS = FLOORS["torch"]
PACKAGES_ALLOWED = {
    "_bindings": {"cuda"},
    "_numpy": {"numpy"},
    "cupy": {"cupy", "cupyx"},
    "nccl4py": {"nccl"},
    "torch": {"torch"},
    "ops": {"torch"},
    "weights": {"huggingface_hub"},
    "testing": {"cloudpickle"},
    "_cli": {"cupy", "numpy", "torch"},
}
CYTHON = {"cython", "cpython", "libc", "posix"}
NOT_PRIVATE_TO_TORCH = {
    *("_asdict", "_exit", "_fields", "_getframe", "_replace"),  # Python's
    *("_c_contiguous", "_inspect_function_pointer", "_internal"),  # CuPy's and nccl4py's
    *("_extra_state", "_x2"),  # how torch's documented keys and type names end
}


def module_of(path):
    return path.relative_to(PACKAGE.parent).with_suffix("").parts


MODULES = set(map(module_of, SOURCES))


def imports(path):
    """Each as the parts of a module's name. A package of ours stands for its `__init__`."""
    pattern = r"^\s*(?:from (\.*)([\w.]*) c?import (\([^)]*\)|[\w, ]*)|c?import ([\w.]+))"
    for dots, module, names, plain in re.findall(pattern, path.read_text(), re.M):
        start = module_of(path)[: -len(dots)] if dots else ()
        base = (*start, *filter(None, (module or plain).split(".")))
        for name in re.findall(r"(\w+)(?: as \w+)?", names) or [""]:
            choices = (*base, name), (*base, name, "__init__"), (*base, "__init__")
            yield next((each for each in choices if each in MODULES), base)


def graph(depth):
    """What imports what, with our names cut to `depth` parts."""
    edges = {}
    for path in SOURCES:
        own = module_of(path)[:depth]
        ours = {each[:depth] for each in imports(path) if each[0] == "ncclink"}
        edges.setdefault(own, set()).update(ours - {own})
    return edges


UNITS = {unit[1]: {each[1] for each in used} for unit, used in graph(2).items()}
FLOORED = sorted(UNITS.keys() - {"__init__", "__main__", "_host", "_lib"})


def test_the_manual_gives_each_folder_a_floor():
    assert sorted(FLOORS) == FLOORED


@pytest.mark.parametrize("unit", FLOORED)
def test_a_folder_imports_nothing_from_above_and_no_adapter_another(unit):
    highest = FLOORS[unit] - (FLOORS[unit] == ADAPTERS)
    # The package's `__init__` gathers the public names, which only the command line uses.
    floors = {each: FLOORS.get(each, FLOORS["_cli"]) for each in UNITS[unit]}
    assert {each for each, floor in floors.items() if floor > highest} == set()


@pytest.mark.parametrize("depth", [2, None], ids=["folders", "modules"])
def test_there_is_no_cycle(depth):
    edges = graph(depth)
    del edges["ncclink", "__init__"]  # it names the submodules for editors
    graphlib.TopologicalSorter(edges).prepare()


@pytest.mark.parametrize("unit", FLOORED)
def test_a_folder_imports_only_its_own_outside_packages(unit):
    used = {each[0] for path in SOURCES if module_of(path)[1] == unit for each in imports(path)}
    assert used - sys.stdlib_module_names - CYTHON - {"ncclink"} == PACKAGES_ALLOWED.get(
        unit, set()
    )


def private_names(text):
    """Those used as an attribute, in an import from torch, or as a whole string."""
    imported = " ".join(re.findall(r"^\s*from torch[\w.]* import (\([^)]*\)|.*)", text, re.M))
    code = re.sub(r'""".*?"""|# [^\n]*', "", text, flags=re.S)
    used = re.findall(r'(?<!self)\.(_[a-zA-Z]\w*)|"(_[a-zA-Z]\w*)"', code)
    return {*map("".join, used), *re.findall(r"(?<!as )\b_[a-zA-Z]\w*", imported)}


def test_the_scan_sees_each_way_to_use_a_private_name():
    text = 'from torch._a import _b, c as _own\nx._d, getattr(x, "_e"), self._own  # x._comment'
    assert private_names(text) == {"_a", "_b", "_d", "_e"}


def test_private_names_of_torch_stand_in_compat_alone():
    """A private name is taken for torch's unless we define it, or it is known to be another's."""
    texts = {
        str(path.relative_to(PACKAGE)): path.read_text()
        for path in SOURCES
        if not path.is_relative_to(PACKAGE / "torch/_compat")
    }
    definition = r"(?:\bdef |\bclass |^\s*cp?def [^=(\n]*)(_\w+)|(_\w+)(?:: [^=\n]+)? = "
    ours = {"".join(each) for each in re.findall(definition, "\n".join(texts.values()), re.M)}
    ours |= {part for module in MODULES for part in module}
    for source in (ROOT / "comm/native").glob("*.c"):  # which names our operators
        ours |= set(re.findall(r'(?:"|::)(_[a-z][a-z_]*)', source.read_text()))
    found = {
        file: names
        for file, text in texts.items()
        if not file.startswith(("cupy/", "nccl4py/", "_vllm"))  # other libraries' adapters
        and (names := private_names(text) - ours - NOT_PRIVATE_TO_TORCH)
    }
    assert found == {}


def test_the_scan_sees_both_kinds_of_import():
    seen = set(imports(PACKAGE / "_communicator.pyx"))
    assert {("ncclink", "_handle", "_handle"), ("ncclink", "_lifecycle", "_opening")} <= seen


def test_the_public_surface_is_what_all_lists():
    submodules = {"cupy", "nccl4py", "ops", "refs", "testing", "torch", "weights"}
    assert {name for name in vars(ncclink) if name[0] != "_"} - submodules == set(ncclink.__all__)
