import os
import subprocess
import sys

from ncclink._bindings._locate import HOST_LIBRARY
from ncclink._cli import _demo
from tests.support.optional import require_torch_with_cuda
from tests.support.processes import LOOPBACK, TIMEOUT, on_any_gpus, on_unkind_library, python


def ncclink_command(*arguments, **env):
    command = [sys.executable, "-m", "ncclink", *arguments]
    return subprocess.run(
        command, env=os.environ | LOOPBACK | env, capture_output=True, text=True, timeout=TIMEOUT
    )


def test_the_demo_says_that_it_uses_the_host_library_and_checks_its_sums():
    result = ncclink_command("demo", CUDA_VISIBLE_DEVICES="")
    lines = result.stdout.splitlines()
    assert (result.returncode, result.stderr) == (0, "")
    assert "No GPU" in lines[0] and "host library" in lines[0]
    assert lines.count("  all-reduce through CuPy: [6.0, 12.0, 18.0, 24.0] ok") == 2
    assert lines.count("  all-reduce through torch.distributed: [12.0, 24.0, 36.0, 48.0] ok") == 2


@on_any_gpus
def test_the_demo_uses_nccl_on_a_gpu(env):
    result = ncclink_command("demo", **env)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith("Using NCCL") and "with 2 rank(s)" in result.stdout
    assert "through torch.distributed: [12.0, 24.0, 36.0, 48.0] ok" in result.stdout


def test_the_demo_puts_two_ranks_on_a_lone_gpu_and_says_how():
    program = "from ncclink._cli import _demo; assert _demo._choose_engine() == (2, 1)"
    said = python(program, env=on_unkind_library() | {"STANDIN_GPUS": "1"}).stdout
    assert "2 rank(s) on 1 GPU(s)" in said and "NCCL_HOSTID" in said


def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    report = {
        "config": None,
        "start": [],
        "shared": True,
        "ncclink": [1, 2, 3, 4],
        "CuPy": [1, 2, 3, 5],
        "torch.distributed": [1, 2, 3, 4],
    }
    monkeypatch.setenv("NCCLINK_LIBRARY", "host")
    monkeypatch.setattr(_demo.testing, "run", lambda *_, **__: [report])
    assert _demo.main() == 1
    assert "[1, 2, 3, 5] WRONG" in capsys.readouterr().out


def test_the_demo_without_cupy_says_what_to_install():
    program = """
        import sys
        sys.modules["cupy"] = None
        from ncclink._cli import main
        sys.exit(main(["demo"]))
    """
    result = python(program, check=False)
    assert (
        result.returncode == 1
        and "cupy-cuda12x" in result.stderr
        and "Traceback" not in result.stderr
    )


def test_host_puts_the_host_library_under_every_library():
    require_torch_with_cuda()
    program = (
        "import ctypes, torch, cupy.cuda.nccl as cupy_nccl, nccl.core, ncclink\n"
        "ours = ncclink.unique_id()[:8]\n"
        "assert bytes(cupy_nccl.get_unique_id()[:8]) == ours\n"
        "assert bytes(nccl.core.get_unique_id())[:8] == ours\n"
        "assert torch.cuda.nccl.unique_id()[:8] == ours\n"
        "print(ncclink.library_info().path)"
    )
    result = ncclink_command("host", sys.executable, "-c", program)
    assert result.stdout.strip() == str(HOST_LIBRARY), result.stderr


def test_host_passes_arguments_and_status_through():
    program = "import sys; print(sys.argv[1]); sys.exit(7)"
    result = ncclink_command("host", "--", sys.executable, "-c", program, "--help")
    assert (result.returncode, result.stdout) == (7, "--help\n")
    assert ncclink_command("host", "no-such-command").returncode == 127
    assert "give the command to run" in ncclink_command("host").stderr
