"""What a machine may lack, at the cost of only the tests and figures that need it."""

import re
import runpy
from importlib.util import find_spec
from pathlib import Path

import ncclink

_PACKAGES = {"nccl": "nccl4py"} | {
    name: name for name in ("cupy", "jax", "matplotlib", "ml_dtypes", "mpi4py", "numba", "torch")
}


class Missing(Exception):
    """The message says what is needed. Unlike pytest's skip, it can leave a child process."""


def require_torch_with_cuda():
    """Skips the test otherwise. It only reads a file, since importing torch takes seconds."""
    import pytest

    if runpy.run_path(str(Path(find_spec("torch").origin).with_name("version.py")))["cuda"] is None:
        pytest.skip("needs a torch that was built with CUDA")


def installed_nccl():
    """The folder of NVIDIA's wheel, which a torch with CUDA brings. Without it the test skips."""
    import pytest

    return Path(pytest.importorskip("nvidia.nccl", reason="needs NVIDIA's NCCL wheel").__path__[0])


def reason_to_skip(error):
    """The missing thing that caused `error`, or None for any other error."""
    if isinstance(error, Missing):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        # A package that is there, but has lost a module, is a failure.
        name = "nccl" if error.name == "nccl.core" else error.name
        return f"needs {_PACKAGES[name]}, which is not installed" if name in _PACKAGES else None
    if isinstance(error, ncclink.UnsupportedError):
        found = re.search(r"needs nccl\w+, from NCCL .* is loaded", str(error))
        return found and found[0]
    return None
