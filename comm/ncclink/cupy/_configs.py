"""CuPy's `NcclConfig`, which holds a whole `ncclConfig_t` but shows one field of it."""

from typing import Any

import cupy

from .._base._errors import UnsupportedError
from .._config._config import Config
from .._config._struct import has_magic
from .._config._use import write_into
from ._binding import nccl

_HEADER_BYTES = 16


def view(config: Any) -> Config:
    """CuPy has no getter for the struct. It lies inside the object, and `id` is an address."""
    last_start = nccl.NcclConfig.__basicsize__ - _HEADER_BYTES
    for offset in range(object.__basicsize__, last_start + 1, 8):
        if has_magic(id(config) + offset):
            return Config.from_ptr(id(config) + offset, owner=config)
    raise UnsupportedError(
        f"the NcclConfig of CuPy {cupy.__version__} holds no struct that ncclink can find; pass "
        "an ncclink.Config, and lend the communicator"
    )


def make_config(cfg: object) -> Any:
    if not hasattr(nccl, "NcclConfig"):
        raise UnsupportedError(
            f"as_config: NcclConfig needs CuPy 14, but {cupy.__version__} is installed; create "
            "the communicator with ncclink and lend it with as_communicator"
        )
    config = nccl.NcclConfig()
    write_into("as_config", config, cfg, nccl.get_version())
    return config
