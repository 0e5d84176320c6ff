"""Chooses the one NCCL that this process uses."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path

from .._base._errors import LibraryError
from . import _linker

SONAME = "libnccl.so.2"
HOST_FOLDER = Path(__file__).resolve().parents[1] / "_host"
HOST_LIBRARY = HOST_FOLDER / "libncclink_host.so"
HOST_ALIAS = HOST_FOLDER / "libncclink_alias.so"


def locate() -> str:
    chosen = os.environ.get("NCCLINK_LIBRARY")
    if chosen:
        return str(HOST_LIBRARY) if chosen == "host" else chosen
    return _in_process() or _beside_torch() or _from_pathfinder()


def _in_process() -> str | None:
    return _linker.provider(0, "ncclGetVersion") or _linker.provider(
        _linker.loaded_library(SONAME), "ncclGetVersion"
    )


def _beside_torch() -> str | None:
    """The copy on torch's run path, found without importing torch."""
    try:
        spec = importlib.util.find_spec("torch")
    except (ImportError, ValueError):
        return None
    if spec is None or spec.origin is None:
        return None
    torch = Path(spec.origin).parent
    candidates = (torch / "lib" / SONAME, torch.parent / "nvidia" / "nccl" / "lib" / SONAME)
    return next((str(path) for path in candidates if path.exists()), None)


def _from_pathfinder() -> str:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return load_nvidia_dynamic_lib("nccl").abs_path or SONAME
    except (ImportError, OSError, RuntimeError) as error:
        raise LibraryError(
            "no NCCL library was found; install one (pip install nvidia-nccl-cu12, or -cu13), or "
            "set NCCLINK_LIBRARY to its path. Without a GPU, set NCCLINK_LIBRARY=host or run "
            "`ncclink host COMMAND`"
        ) from error


def host_environment(base: Mapping[str, str]) -> dict[str, str]:
    """`base`, changed so that the host library stands in for NCCL in every library."""
    environment = dict(base, NCCLINK_LIBRARY="host")

    def prepend(variable: str, *entries: str) -> None:
        others = [entry for entry in base.get(variable, "").split(":") if entry not in entries]
        environment[variable] = ":".join([*entries, *filter(None, others)])

    if " " in str(HOST_FOLDER):  # LD_PRELOAD splits at spaces, and the search path does not
        prepend("LD_LIBRARY_PATH", str(HOST_FOLDER))
        prepend("LD_PRELOAD", HOST_LIBRARY.name, HOST_ALIAS.name)
    else:
        prepend("LD_PRELOAD", str(HOST_LIBRARY), str(HOST_ALIAS))
    return environment
