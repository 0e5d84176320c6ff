import runpy

import pytest

from tests.doubles import ROOT
from tests.support.processes import GPU_TORCH, HOST, on_host_library, on_ranks, python

STARTS_ITS_OWN_RANKS = ROOT / "examples" / "weight_sync.py"
EXAMPLES = sorted({*(ROOT / "examples").glob("*.py")} - {STARTS_ITS_OWN_RANKS})


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@on_ranks(2, (HOST, GPU_TORCH))
def test_an_example_runs_and_passes_its_own_checks(path):
    assert "assert " in path.read_text()
    runpy.run_path(str(path), run_name="__main__")


def test_the_weight_sync_examples_processes_agree_after_each_sync():
    start = f"import os, sys; os.execv(sys.executable, [sys.executable, '{STARTS_ITS_OWN_RANKS}'])"
    assert python(start, env=on_host_library()).stdout.count("all 4 processes answer") == 3


@on_ranks(4, (GPU_TORCH,))
def test_the_weight_sync_example_passes_its_own_checks_on_any_number_of_gpus(rank, tmp_path):
    """By itself it needs four, so here its ranks are started for it."""
    runpy.run_path(str(STARTS_ITS_OWN_RANKS))["run"](rank, str(tmp_path))


@on_ranks(2, (HOST, GPU_TORCH))
def test_the_expert_layer_also_compiles_once_with_inductor():
    runpy.run_path(str(ROOT / "examples" / "expert_parallel.py"))["main"]("inductor")


@on_ranks(2, (GPU_TORCH,))
def test_the_cupy_step_stays_in_order_on_a_stream_of_torchs_own(rank):
    """On the default stream, where CuPy is too, it would even without `ncclink.stream`."""
    import torch

    torch.cuda.set_device(rank % torch.cuda.device_count())
    with torch.cuda.stream(torch.cuda.Stream()):
        runpy.run_path(str(ROOT / "examples" / "cupy_step_in_torch_loop.py"), run_name="__main__")
