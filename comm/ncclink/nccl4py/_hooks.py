"""What the core asks about nccl4py's objects."""

import nccl.bindings.nccl
import nccl.core

from .._config import Config
from .._fields import FIELDS

_UNSET = -(2**31)  # the value of nccl4py's DEFAULT enum members


def view_config(obj: object) -> Config | None:
    if isinstance(obj, nccl.bindings.nccl.Config):
        return Config.from_ptr(obj.ptr, owner=obj)
    if isinstance(obj, nccl.core.NCCLConfig):  # a dataclass with no C struct, so this is a copy
        values = {name: getattr(obj, name, None) for name in FIELDS}
        return Config(**{name: value for name, value in values.items() if value != _UNSET})
    return None
