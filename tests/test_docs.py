"""The examples run, and the reference matches the code."""

import re
import subprocess
import sys

import pytest

import ncclink
from ncclink._fields import FIELDS
from ncclink._versions import format_version
from tests.doubles import ROOT, cuda_environment
from tests.support.processes import LOOPBACK, TIMEOUT

REFERENCE = (ROOT / "docs/reference.md").read_text()
EXAMPLES = {
    f"{page}-{number}": code
    for page in ("README.md", "docs/tutorial.md", "docs/torch.md", "docs/ops.md", "docs/refs.md")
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


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\(([\w/.-]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
