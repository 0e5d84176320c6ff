"""The checks on a config that need to know the NCCL."""

from collections.abc import Mapping
from typing import Any, TypeVar

from .._base._errors import UnsupportedError, warn
from .._base._versions import format_version
from ._config import AnyConfig, CallConfig, Config, refuse_unknown_fields
from ._effective import CONFIG, DEFAULT, Setting, effective_settings
from ._fields import VALUE_SINCE
from ._struct import FIELDS, NEWEST_VERSION

_Kind = TypeVar("_Kind", bound=AnyConfig)
# nccl4py's enums have a DEFAULT of the lowest int, and its vendor options are a tuple.
_UNSET_ELSEWHERE = (None, -(2**31), ())
_MOST_RMA_CONTEXTS = 65536
_WHY_CHANGED = {
    "cta_policy": "joins two policies, of which the zero-CTA one wins",
    "graph_stream_ordering": "needs graph_usage_mode=0 or 1",
}


def from_other_library(kind: type[_Kind], library: str, given: Mapping[str, Any]) -> _Kind:
    values = {name: value for name, value in given.items() if value not in _UNSET_ELSEWHERE}
    if unknown := sorted(values.keys() - kind._layout.fields.keys()):
        raise UnsupportedError(
            f"{library}'s config sets {', '.join(unknown)}, which ncclink does not know; leave it "
            "unset, or upgrade ncclink"
        )
    return kind(**values)


def require_known(caller: str, config: AnyConfig, version: int) -> None:
    """Refuses what this NCCL would silently drop."""
    for name, value in config.to_dict().items():
        needed = VALUE_SINCE.get((name, value), config._layout.fields[name].since)
        if version < needed:
            raise UnsupportedError(
                f"{caller}: config field {name}={value!r} needs NCCL {format_version(needed)}, "
                f"but {format_version(version)} is loaded; leave it unset, or upgrade NCCL"
            )
    if version <= NEWEST_VERSION:
        fate = f"NCCL {format_version(version)} would ignore"
        refuse_unknown_fields(caller, config, fate, "upgrade NCCL")


def prepare(caller: str, config: object, version: int) -> tuple[Config, dict[str, Setting]]:
    """A private copy that this NCCL will accept whole, and what NCCL will make of it."""
    copy = Config() if config is None else Config.view(config).copy()
    fields = copy.to_dict()
    require_known(caller, copy, version)
    _check_combinations(caller, copy)

    settings = effective_settings(fields, version)
    for name, value in fields.items():
        used, source = settings[name]
        if used == value:
            continue
        if source in (CONFIG, DEFAULT):
            cause = _WHY_CHANGED.get(name, "is above NCCL's limit")
            cure = "change it, or leave it unset"
        else:
            cause, cure = f"is overridden by {source}", "unset the variable for the config to apply"
        warn(f"{caller}: config field {name}={value!r} {cause}, so NCCL will use {used!r}; {cure}")
    if copy.min_ctas is not None and copy.max_ctas is None:
        # NCCL compares the two before it applies its defaults.
        most = effective_settings({}, version, {})["max_ctas"].value
        assert isinstance(most, int)
        copy.min_ctas, copy.max_ctas = min(copy.min_ctas, most), most
    return copy, settings


def write_into(caller: str, theirs: object, config: object, version: int) -> None:
    """Makes another library's struct hold exactly the fields of `config`."""
    target = Config.view(theirs)
    source, _ = prepare(caller, Config.view(config), version)
    refuse_unknown_fields(caller, source, "would be lost", "upgrade ncclink")
    for name in FIELDS:
        setattr(target, name, getattr(source, name))


def check_ctas(caller: str, config: Config | CallConfig) -> None:
    if config.min_ctas and config.max_ctas and config.min_ctas > config.max_ctas:
        raise ValueError(
            f"{caller}: config field min_ctas={config.min_ctas} is above "
            f"max_ctas={config.max_ctas}; lower one or raise the other"
        )


def _check_combinations(caller: str, config: Config) -> None:
    check_ctas(caller, config)
    if (config.num_rma_ctx or 0) > _MOST_RMA_CONTEXTS:
        raise ValueError(
            f"{caller}: config field num_rma_ctx={config.num_rma_ctx} could make NCCL end the "
            f"process as it allocates; pass at most {_MOST_RMA_CONTEXTS}"
        )
