"""The PyTorch adapter. Tensors, streams, configs and groups reach it through the core's calls."""

from .._errors import missing_package as _missing_package

try:
    import torch as _torch  # noqa: F401
except ImportError as _error:
    raise _missing_package("torch", "PyTorch", "it with `pip install torch`") from _error

__all__: list[str] = []
