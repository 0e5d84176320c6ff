import runpy

import pytest

from tests.doubles import ROOT
from tests.support.processes import GPU_TORCH, HOST, on_ranks

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@on_ranks(2, (HOST, GPU_TORCH))
def test_an_example_runs_and_passes_its_own_checks(path):
    assert "assert " in path.read_text()
    runpy.run_path(str(path), run_name="__main__")
