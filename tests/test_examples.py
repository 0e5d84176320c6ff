import runpy

import pytest

from tests.doubles import ROOT
from tests.support.processes import (
    GPU_TORCH,
    HOST,
    gpu_environment,
    on_host_library,
    on_ranks,
    python,
)

STARTS_ITS_OWN_RANKS = ROOT / "examples" / "weight_sync.py"
EXAMPLES = sorted({*(ROOT / "examples").glob("*.py")} - {STARTS_ITS_OWN_RANKS})


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@on_ranks(2, (HOST, GPU_TORCH))
def test_an_example_runs_and_passes_its_own_checks(path):
    assert "assert " in path.read_text()
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("engine", [HOST, pytest.param(GPU_TORCH, marks=pytest.mark.gpu)])
def test_the_weight_sync_examples_processes_agree_after_each_sync(engine):
    env = on_host_library() if engine == HOST else gpu_environment(3)
    start = f"import os, sys; os.execv(sys.executable, [sys.executable, '{STARTS_ITS_OWN_RANKS}'])"
    assert python(start, env=env).stdout.count("all 3 processes answer") == 3
