"""What NCCL decides on each rank alone, and must come out alike. The rules follow NCCL's source.

From its own settings, each rank works out the options that NCCL may take for a need. Ranks conflict
only if no option is left to them all. Where that depends on the hardware they are let through,
because refusing a job that works is worse than missing one that does not.
"""

from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from .._config._environment import parse_int

VERSION, CHECK_MODE = "NCCL's version", "NCCLINK_CHECK"
_REFUSES_OTHER_VERSIONS = 22304
_HAS_NO_FALLBACK_TO_RING = 22403
_HAS_ONE_DEFAULT_BUFFER = 21903  # before this, it was smaller on ARM
_DEFAULT_BUFFER = 1 << 22
_UNSET = -2  # NCCL's mark for a variable that is not set
_ALGORITHMS = ("tree", "ring", "collnetdirect", "collnetchain", "nvls", "nvlstree", "pat")
_PROTOCOLS = ("ll", "ll128", "simple")


class Own(NamedTuple):
    """What a rank knows of itself."""

    version: int
    is_host: bool
    is_checking: bool
    variables: Mapping[str, str]
    config: Mapping[str, object]  # the values that NCCL will use
    most_channels: int

    def number(self, *names: str) -> int | None:
        """From the first of these variables that is set."""
        numbers = (parse_int(self.variables.get(name, "")) for name in names)
        return next((each for each in numbers if each not in (None, _UNSET)), None)


class Among(Enum):
    ALL_RANKS = auto()
    RANKS_OF_A_MACHINE = auto()
    MACHINES = auto()


class Need(NamedTuple):
    among: Among
    options: Callable[[Own], Iterable[object]]  # none if we cannot tell
    settings: tuple[str, ...]  # those that decide it
    otherwise: str


def _library(own: Own) -> list[object]:
    return [f"{max(own.version, _REFUSES_OTHER_VERSIONS - 1)} {own.is_host}"]


def _allowed(text: str, known: tuple[str, ...]) -> list[str]:
    """A list that treats collectives differently may leave some that work."""
    if ":" in text or ";" in text:
        return []
    listed = text.removeprefix("^").lower().split(",")
    return [each for each in known if (each in listed) != text.startswith("^")]


def _algorithms(own: Own) -> list[str]:
    is_binding = own.version >= _HAS_NO_FALLBACK_TO_RING
    return _allowed(own.variables.get("NCCL_ALGO", ""), _ALGORITHMS) if is_binding else []


def _protocols(own: Own) -> list[str]:
    return _allowed(own.variables.get("NCCL_PROTO", ""), _PROTOCOLS)


def _channels(own: Own) -> range:
    """NCCL lowers what the hardware suggests to the limits, and then raises it to the floors."""
    floors = own.config["min_ctas"], own.number("NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS")
    limits = own.config["max_ctas"], own.number("NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS")
    fewest = min(max(each for each in floors if isinstance(each, int)), own.most_channels)
    return range(fewest, max(fewest, min(each for each in limits if isinstance(each, int))) + 1)


def _buffer(own: Own) -> list[int]:
    if (size := own.number("NCCL_BUFFSIZE")) is not None:
        return [size]
    return [_DEFAULT_BUFFER] if own.version >= _HAS_ONE_DEFAULT_BUFFER else []


def _network(own: Own) -> list[str]:
    return [str(name).lower()] if (name := own.config["net_name"]) else []


NEEDS = {
    "library": Need(Among.ALL_RANKS, _library, (VERSION,), "they have loaded different NCCLs"),
    "check": Need(
        Among.ALL_RANKS,
        lambda own: [own.is_checking],
        (CHECK_MODE,),
        "only some would send the extra messages of check mode",
    ),
    "algorithm": Need(
        Among.ALL_RANKS, _algorithms, ("NCCL_ALGO",), "they have no algorithm in common"
    ),
    "protocol": Need(
        Among.ALL_RANKS, _protocols, ("NCCL_PROTO",), "they have no protocol in common"
    ),
    "channels": Need(
        Among.ALL_RANKS,
        _channels,
        (
            *("min_ctas", "NCCL_MIN_CTAS", "NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS"),
            *("max_ctas", "NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS"),
        ),
        "they would use different numbers of channels",
    ),
    "buffer": Need(
        Among.RANKS_OF_A_MACHINE,
        _buffer,
        ("NCCL_BUFFSIZE",),
        "ranks on one machine would misread the buffers that they share",
    ),
    "network": Need(
        Among.MACHINES,
        _network,
        ("net_name", "NCCL_NET"),
        "their machines would use different networks",
    ),
}
