"""The nccl4py adapter. Its configs reach it through `Config.view`."""

from .._errors import missing_package as _missing_package

try:
    import nccl.core as _core  # noqa: F401
except ImportError as _error:
    raise _missing_package("nccl4py", "nccl4py", "it with `pip install nccl4py`") from _error

__all__: list[str] = []
