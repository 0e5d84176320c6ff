"""One NCCL in the process: which, and what happens without one or with two."""

import ctypes
import shutil
import textwrap

import pytest

from ncclink._bindings._locate import HOST_LIBRARY
from tests import doubles
from tests.support.optional import require_torch_with_cuda
from tests.support.processes import on_unkind_library, python

MAPPED = """
def mapped(word):
    return {line.split()[-1] for line in open("/proc/self/maps") if word in line.split("/")[-1]}
"""


def run(program, **env):
    return python(MAPPED + textwrap.dedent(program), env=env).stdout.strip()


def error_from(program, **env):
    return python(program, env=env, check=False).stderr.splitlines()[-1]


def test_import_and_config_load_no_other_library():
    run("""
        import pickle, sys, ncclink
        pickle.dumps(ncclink.Config(max_ctas=4, comm_name="a").replace(blocking=False))
        assert not mapped("libnccl") and not mapped("libcuda")
        assert not {"torch", "cupy", "numpy", "nccl", "cuda.pathfinder"} & set(sys.modules)
    """)


@pytest.mark.parametrize(
    "order",
    [
        "ncclink.unique_id(); import torch, cupy.cuda.nccl",
        "import torch, cupy.cuda.nccl",
        "import ncclink.cupy._binding, torch",
    ],
)
def test_either_import_order_ends_with_torchs_copy_alone(order, tmp_path):
    require_torch_with_cuda()
    # A system NCCL that a search by name would find first, and that is too old for torch.
    (tmp_path / "old.c").write_text("int ncclGetVersion(int *v) { *v = 21801; return 0; }")
    system = doubles.build([tmp_path / "old.c"], "libnccl.so.2")
    program = f"""
        import ncclink
        {order}
        from ncclink.cupy import _binding
        _binding.require_shared_library("test")
        assert mapped("libnccl") == {{ncclink.library_info().path}}
        print(ncclink.library_info().path)
    """
    assert run(program, LD_LIBRARY_PATH=system.rpartition("/")[0]).endswith(
        "nvidia/nccl/lib/libnccl.so.2"
    )


def test_a_copy_that_is_already_loaded_is_reused():
    program = f"""
        import ctypes, ncclink
        ctypes.CDLL({doubles.cuda_library()!r}, ctypes.RTLD_GLOBAL)
        ctypes.CDLL({doubles.unkind_library()!r})
        assert mapped("libnccl") == {{ncclink.library_info().path}}
        print(ncclink.library_info().path)
    """
    assert run(program) == doubles.unkind_library()


def test_without_torch_pathfinders_copy_is_used():
    require_torch_with_cuda()
    program = """
        import sys, ncclink
        sys.modules["torch"] = None
        assert mapped("libnccl") == set() and "cuda.pathfinder" not in sys.modules
        assert ncclink.library_info().version >= (2, 18) and "cuda.pathfinder" in sys.modules
    """
    run(program)


def test_the_version_is_the_one_that_the_loaded_file_reports():
    program = "import torch, ncclink; print(tuple(ncclink.library_info()))"
    answer = run(program, **on_unkind_library(), UNKIND_VERSION="22105")
    assert answer == repr((doubles.unkind_library(), (2, 21, 5), False))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"NCCLINK_LIBRARY": "/no/such/libnccl.so"}, "cannot load NCCL from /no/such/libnccl.so"),
        (
            {"NCCLINK_LIBRARY": "libm.so.6"},
            "libm.so.6 is not a usable NCCL: it lacks ncclGetVersion",
        ),
        ({"UNKIND_VERSION": "21701"}, "is NCCL 2.17.1, but ncclink needs 2.18.1"),
    ],
)
def test_an_unusable_library_is_named_with_the_cure(env, message):
    error = error_from("import ncclink; ncclink.unique_id()", **on_unkind_library() | env)
    assert (
        error.startswith("ncclink.LibraryError") and message in error and "NCCLINK_LIBRARY" in error
    )


def test_a_missing_nccl_says_how_to_get_one_and_the_host_library_is_not_chosen():
    program = """
        import sys, ncclink
        sys.modules["torch"] = sys.modules["cuda.pathfinder"] = None
        ncclink.unique_id()
    """
    error = error_from(program)
    assert "LibraryError: no NCCL" in error and "pip install" in error and "ncclink host" in error


def test_real_nccl_without_a_gpu_fails_cleanly_and_points_to_the_host_library():
    require_torch_with_cuda()
    result = python("import ncclink; ncclink.init()", env={"CUDA_VISIBLE_DEVICES": ""}, check=False)
    assert result.returncode == 1 and "NcclError: init: unhandled cuda error" in result.stderr
    assert "ncclink host COMMAND" in result.stderr


@pytest.mark.parametrize("first", ["import cupy.cuda.nccl", "pass"])
def test_lending_to_a_cupy_on_another_copy_is_refused_with_both_paths(first):
    program = f"{first}; import ncclink; ncclink.cupy.as_communicator(ncclink.init())"
    result = python(program, env=on_unkind_library() | {"NCCLINK_LIBRARY": "host"}, check=False)
    assert "LibraryError" in result.stderr and "`ncclink host COMMAND`" in result.stderr
    assert str(HOST_LIBRARY) in result.stderr and doubles.unkind_library() in result.stderr


def test_what_counts_is_the_copy_that_cupy_was_bound_to(tmp_path):
    later = shutil.copy(HOST_LIBRARY, tmp_path / "later.so")
    program = f"""
        import ctypes, ncclink
        ctypes.CDLL({doubles.cuda_library()!r}, ctypes.RTLD_GLOBAL)
        ctypes.CDLL({doubles.unkind_library()!r})
        import cupy.cuda.nccl as nccl
        theirs = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)
        ctypes.CDLL({str(later)!r}, {ctypes.RTLD_GLOBAL})  # now first in any new look-up
        ncclink.borrow(theirs)
    """
    error = error_from(program)
    assert "LibraryError" in error and str(later) in error and doubles.unkind_library() in error


def test_choosing_the_host_library_for_ncclink_does_not_capture_torch():
    require_torch_with_cuda()
    program = """
        import ncclink
        assert ncclink.library_info().is_host
        import torch
        from ncclink._bindings import _linker
        print(_linker.bound_provider(mapped("libtorch_cuda.so").pop(), "ncclAllReduce"))
    """
    assert run(program, NCCLINK_LIBRARY="host").endswith("nvidia/nccl/lib/libnccl.so.2")


@pytest.mark.parametrize(
    ("adapter", "module", "advice"),
    [
        ("cupy", "cupy", "cupy-cuda12x"),
        ("torch", "torch", "install torch"),
        ("ops", "torch", "install torch"),
        ("nccl4py", "nccl", "install nccl4py"),
    ],
)
def test_an_adapter_without_its_package_says_what_to_install(adapter, module, advice):
    program = f"""
        import sys, ncclink
        sys.modules[{module!r}] = None
        uses = "from ncclink import %s", "import ncclink.%s", "ncclink.%s.f()"
        for use in *uses, "hasattr(ncclink, '%s')":
            try:
                exec(use % {adapter!r})
            except ImportError as error:
                assert isinstance(error, ncclink.LibraryError)
            else:
                raise AssertionError(use)
        try:
            ncclink.{adapter}
        except ImportError as error:
            print(error)
    """
    message = run(program)
    assert message.startswith(f"ncclink.{adapter} needs") and advice in message
