"""The checks on a `CallConfig` that need to know the NCCL, the communicator or the call."""

import hashlib
from collections.abc import Callable, Mapping

from .._base._errors import UnsupportedError
from .._base._versions import format_version
from .._bindings._linker import is_readable
from .._bindings._tables import COLLECTIVES
from ._algorithms import WITH_ALGORITHMS, collectives_served
from ._config import CallConfig
from ._effective import Setting, effective_settings, override
from ._environment import read_variables
from ._struct import CALL_LAYOUT, NEWEST_VERSION
from ._use import check_ctas, require_known

Warn = Callable[[str, str], None]  # takes the caller and the text
_FIRST_VERSION = CALL_LAYOUT.fields["max_ctas"].since
_CTAS_BITS = 7
# NCCL runs these as the broadcasts and reductions that we make of them.
_IN_PARTS = {
    name: "reduce" if each.reduces else "broadcast"
    for name, each in COLLECTIVES.items()
    if each.takes_dim
}


def prepare_for_calls(
    caller: str, config: object, version: int, settings: Mapping[str, Setting] | None, warn: Warn
) -> CallConfig:
    """A private copy that NCCL will accept. `settings` are the communicator's, if we know them."""
    copy = CallConfig.view(config).copy()
    if version < _FIRST_VERSION:
        raise UnsupportedError(
            f"{caller}: a config for one call needs NCCL {format_version(_FIRST_VERSION)}, but "
            f"{format_version(version)} is loaded; make a second communicator with "
            "split(config=), or upgrade NCCL"
        )
    require_known(caller, copy, version)
    check_ctas(caller, copy)
    variables = read_variables(version)
    most = (settings or effective_settings({}, version, variables))["max_ctas"].value
    for name, value in copy.to_dict().items():
        field = CALL_LAYOUT.fields[name]
        forced = override(field, variables, version)
        if forced is not None and forced.value not in (value, None):
            warn(
                caller,
                f"config field {name}={value!r} is overridden by {forced.source}, so NCCL will "
                f"use {forced.value!r}; unset the variable for the config to apply",
            )
        elif name in ("min_ctas", "max_ctas") and int(value or 0) > int(most or 0):
            raise ValueError(
                f"{caller}: config field {name}={value} is above the communicator's "
                f"max_ctas={most}; lower it, or create the communicator with a higher one"
            )
        elif field.is_address and not is_readable(int(value or 0)):
            raise ValueError(f"{caller}: config field {name}={value:#x} is not a valid address")
    _served(caller, copy, version)
    return copy


def _served(caller: str, config: CallConfig, version: int) -> set[str]:
    """The collectives that NCCL will accept with this config's choice of algorithms."""
    # A later NCCL may have algorithms that we do not know.
    if not config.alg_selection or config.force_alg_selection is False or version > NEWEST_VERSION:
        return set(WITH_ALGORITHMS)
    try:
        return collectives_served(config.alg_selection)
    except ValueError as error:
        raise ValueError(
            f"{caller}: config field alg_selection={config.alg_selection!r}: {error}"
        ) from None


def can_take(
    caller: str, config: CallConfig, version: int, name: str, is_uneven: bool, warn: Warn
) -> bool:
    """Whether NCCL can be given the config with the collective or transfer called `name`."""
    if name == "barrier":
        return False
    if name in ("send", "recv", "sendrecv") or (is_uneven and name not in _IN_PARTS):
        warn(
            caller,
            "a CallConfig has no effect on sends and receives, or on calls that are made of them; "
            "to tune those, make a second communicator with split(config=)",
        )
        return False
    function = _IN_PARTS[name] if is_uneven else name
    if function in WITH_ALGORITHMS and function not in _served(caller, config, version):
        raise ValueError(
            f"{caller}: no algorithm in alg_selection={config.alg_selection!r} can serve a call of "
            f"{function}; add 'ring', or pass force_alg_selection=False"
        )
    if is_uneven and config.launch_completion_event:
        raise ValueError(
            f"{caller}: a call with sizes is several of NCCL's, which cannot share a "
            "launch_completion_event; leave it unset"
        )
    if function not in WITH_ALGORITHMS and config.max_ctas:
        warn(
            caller,
            f"max_ctas={config.max_ctas} has no effect on {name}, which NCCL makes of sends and "
            "receives; to limit those, set NCCL_MAX_P2P_NCHANNELS",
        )
    return True


def mark_of(config: CallConfig) -> int:
    """32 bits that are equal on ranks whose configs fit: `max_ctas`, and a hash of the rest."""
    others = {
        name: bool(value) if CALL_LAYOUT.fields[name].is_address else value
        for name, value in config.to_dict().items()
        if name not in ("max_ctas", "user_profiler_tag", "force_alg_selection")
    }
    if selection := "".join(str(others.pop("alg_selection", "")).lower().split()):
        others["alg_selection"] = f"{selection} {config.force_alg_selection is not False}"
    digest = hashlib.sha256(repr(others).encode()).digest()[:3] if others else b""
    return int.from_bytes(digest) << _CTAS_BITS | (config.max_ctas or 0)


def describe_mark(mark: int) -> str:
    others, most = divmod(mark, 1 << _CTAS_BITS)
    parts = [f"max_ctas={most}"] * bool(most) + [f"…#{others:06x}"] * bool(others)
    return f"CallConfig({', '.join(parts)})"
