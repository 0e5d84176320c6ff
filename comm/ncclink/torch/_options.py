"""A `Config` as options for torch's own NCCL backend."""

from typing import Any

from .._bindings import _nccl
from .._config._config import Config
from .._config._use import write_into
from ._compat import groups


def make_options(cfg: object) -> Any:
    options = groups.nccl_backend_type("as_options").Options()
    write_into("as_options", Config.view(options), cfg, _nccl.version())
    return options
