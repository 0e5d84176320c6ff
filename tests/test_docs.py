"""The examples run, and the reference matches the code."""

import functools
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import ncclink
from ncclink._base._versions import OLDEST_SUPPORTED, format_version
from ncclink._bindings._newer import FIRST_VERSIONS
from ncclink._config._struct import FIELDS
from tests.doubles import ROOT, cuda_environment
from tests.support.processes import LOOPBACK, TIMEOUT

REFERENCE = (ROOT / "docs/reference.md").read_text()
EXAMPLES = {
    f"{page}-{number}": code
    for page in (
        "README.md",
        "docs/tutorial.md",
        "docs/torch.md",
        "docs/ops.md",
        "docs/refs.md",
        "docs/faults.md",
    )
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    )
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name):
    code = EXAMPLES[name]
    assert "assert" in code or "except" in code
    if "testing.run" in code:
        subprocess.run([sys.executable, "-c", code], check=True, timeout=TIMEOUT)
    else:
        env = LOOPBACK | (cuda_environment() if ".cuda()" in code else {"CUDA_VISIBLE_DEVICES": ""})
        ncclink.testing.run(lambda: exec(code, {"__name__": "__main__"}), 2, TIMEOUT, env=env)


def test_the_table_of_fields_matches_the_code():
    rows = re.findall(
        r"^\| `(\w+)` \| `(\w+)` \| ([\d.]+) \|.*\| (.*) \| (.*) \|$", REFERENCE, re.M
    )
    assert rows == [
        (
            field.name,
            field.c_name,
            format_version(field.since),
            "" if field.default is None else str(field.default),
            ", ".join(f"`{variable}`" for variable in field.variables),
        )
        for field in FIELDS.values()
    ]


def test_every_public_name_is_in_the_reference():
    names = [
        *ncclink.__all__,
        *ncclink.cupy.__all__,
        *ncclink.torch.__all__,
        *ncclink.nccl4py.__all__,
        *ncclink.ops.__all__,
        *ncclink.refs.__all__,
        *dir(ncclink.refs.Ref),
        *dir(ncclink.Communicator),
        *dir(ncclink.Config),
    ]
    assert [n for n in names if n[0] != "_" and not re.search(rf"[`.]{n}[`(]", REFERENCE)] == []


def test_each_function_of_nccls_header_is_listed_with_a_way_that_exists():
    import nccl.core

    page = (ROOT / "docs/nccl-functions.md").read_text()
    rows = re.findall(r"^\| (`nccl.*) \| ?([\d.]*) \| (.*) \|$", page, re.M)
    listed = {name: since for names, since, _ in rows for name in re.findall(r"\w+", names)}
    newest = os.environ.get("NEWEST_NCCL_HEADER")
    header = Path(
        newest or Path(find_spec("nvidia.nccl").submodule_search_locations[0], "include/nccl.h")
    )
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
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(r"\]\(([\w/.-]*)#?([\w-]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
                assert anchor in [title.replace(" ", "-") for title in titles], (page, anchor)
