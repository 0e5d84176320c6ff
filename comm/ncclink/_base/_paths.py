"""Where a user's compiler finds our headers and libraries."""

import os

_PACKAGE = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))


def get_include() -> str:
    """The folder of ncclink's C headers."""
    return os.path.join(_PACKAGE, "include")


def get_library_dir() -> str:
    """The folder of `libncclink_ops.so`."""
    return os.path.join(_PACKAGE, "_lib")
