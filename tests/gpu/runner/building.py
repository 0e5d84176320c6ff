"""Builds the checkout in a folder of its own, and tells one state of the code from another."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

from . import ROOT, CannotRun

PRODUCT = ("setup.py", "pyproject.toml", "comm")
EVERYTHING = (*PRODUCT, "tests", "bench", "examples", ".ci/gpu")
_SOURCES = {"", ".py", ".pyx", ".pxd", ".c", ".h", ".toml"}


def digest(places: tuple[str, ...], root: Path = ROOT) -> str:
    """From the files themselves, since a copy of the checkout may have no git and other dates."""
    total = hashlib.sha256()
    for path in sorted(p for place in places for p in (root / place, *(root / place).rglob("*"))):
        name = path.relative_to(root)
        if path.is_file() and path.suffix in _SOURCES and path.parent.suffix != ".egg-info":
            total.update(f"{name}\0".encode() + hashlib.sha256(path.read_bytes()).digest())
    return total.hexdigest()[:16]


def build(folder: Path | None) -> None:
    """Makes the result the ncclink of this process and its children. It needs no network.

    An in-place build is left alone: it may be in use, or not optimised.
    """
    folder = folder or ROOT / "build" / "gpu" / digest(PRODUCT)
    library = folder / "lib"
    env = {name: value for name, value in os.environ.items() if name != "CFLAGS"}
    if not library.exists():  # Cython would go by the dates of the files
        env["CYTHON_FORCE_REGEN"] = "1"
    library.mkdir(parents=True, exist_ok=True)
    print(f"Building in {folder}", flush=True)
    command = [sys.executable, "setup.py", "egg_info", f"--egg-base={library}"]  # the entry point
    command += [
        "build_py",
        f"--build-lib={library}",
    ]  # `build` would need a stub generator
    command += ["build_ext", f"--build-lib={library}", f"--build-temp={folder / 'temp'}"]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CannotRun(f"the build failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    sys.path.insert(0, str(library))
    os.environ["PYTHONPATH"] = f"{library}:{os.environ.get('PYTHONPATH', ROOT)}"
