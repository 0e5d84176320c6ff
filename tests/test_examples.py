import runpy

import numpy as np
import pytest

import ncclink
from tests.doubles import ROOT
from tests.support.processes import (
    GPU_CUPY,
    GPU_TORCH,
    HOST,
    LOOPBACK,
    TIMEOUT,
    on_host_library,
    on_ranks,
    python,
)

STARTS_ITS_OWN_RANKS = ROOT / "examples" / "weight_sync.py"
SCRIPTS = [ROOT / "examples" / name for name in ("heat_stencil.py", "conjugate_gradients.py")]
EXAMPLES = sorted({*(ROOT / "examples").glob("*.py")} - {STARTS_ITS_OWN_RANKS, *SCRIPTS})


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@on_ranks(2, (HOST, GPU_TORCH))
def test_an_example_runs_and_passes_its_own_checks(path):
    assert "assert " in path.read_text()
    runpy.run_path(str(path), run_name="__main__")


@on_ranks(2, (HOST, GPU_CUPY))
def test_the_scripts_agree_with_one_process(engine):
    for path in SCRIPTS:
        names = runpy.run_path(str(path), run_name="__main__")
        assert names["xp"].__name__ == ("numpy" if engine == HOST else "cupy")


@pytest.mark.parametrize("size", [1, 3])
def test_the_scripts_also_do_so_on_other_numbers_of_ranks(size):
    def body():
        for path in SCRIPTS:
            runpy.run_path(str(path), run_name="__main__")

    ncclink.testing.run(body, size, TIMEOUT, host=True, env=LOOPBACK)


@on_ranks(2, (HOST,))
def test_the_order_that_the_manual_warns_of_does_swap_the_halos(comm):
    u, peer = np.array([0, 1, 2, 0]), 1 - comm.rank
    comm.sendrecv(u[1:2], u[:1], dst=peer, src=peer)
    comm.sendrecv(u[2:3], u[3:], dst=peer, src=peer)
    assert u.tolist() == [1, 1, 2, 2]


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
