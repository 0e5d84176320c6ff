import json
import os
import subprocess
import sys

import pytest

from tests.doubles import ROOT
from tests.support.processes import TIMEOUT


def test_the_sweep_writes_its_data_and_plot_with_the_bandwidths_of_nccl_tests(tmp_path):
    data, plot = tmp_path / "sweep.json", tmp_path / "sweep.png"
    options = ["--ranks", "3", "--largest", "16", "--json", data, "--plot", plot]
    command, env = [sys.executable, "-m", "bench.sweep", *options], {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | env, timeout=TIMEOUT)
    rows = json.loads(data.read_text())["rows"]
    assert [(row["bytes"], row["library"]) for row in rows] == [
        (size, library) for size in (4, 16) for library in ("ncclink", "gloo", "MPICH")
    ]
    for row in rows:
        assert row["algbw_gb_s"] == pytest.approx(row["bytes"] / row["latency_us"] / 1000)
        assert row["busbw_gb_s"] == pytest.approx(row["algbw_gb_s"] * 4 / 3)
    assert output.count(b"MPICH") == 2 and plot.read_bytes().startswith(b"\x89PNG")
