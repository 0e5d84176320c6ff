"""Which NCCL is in use, and the rule that shared handles stay within it."""

from typing import NamedTuple

from .._base._errors import LibraryError
from .._base._versions import split_version
from . import _linker, _nccl


class LibraryInfo(NamedTuple):
    path: str
    version: tuple[int, int, int]
    is_host: bool


def library_info() -> LibraryInfo:
    """Loads NCCL, and returns its `path`, the `version` that it reports, and `is_host`."""
    return LibraryInfo(_nccl.path(), split_version(_nccl.version()), _nccl.is_host())


def nccl_called_by(extension_path: str) -> str | None:
    return _linker.bound_provider(extension_path, "ncclAllReduce")


def require_same_nccl(caller: str, package: str, theirs: str | None) -> None:
    """Refuses a package that calls another copy of NCCL, at the path `theirs`."""
    ours = _nccl.path()
    if theirs == ours:
        return
    if _nccl.is_host():
        cure = "run the program with `ncclink host COMMAND`, which gives both the host library"
    else:
        cure = f"unset NCCLINK_LIBRARY, or load the NCCL that you want before {package} does"
    raise LibraryError(
        f"{caller}: {package} calls the NCCL at {theirs or 'an unknown place'}, but ncclink "
        f"uses {ours}, and a handle only works in the copy that made it; {cure}"
    )
