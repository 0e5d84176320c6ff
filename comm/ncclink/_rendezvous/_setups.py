"""A rank's NCCL version, config and variables, and how rank 0 compares them.

A setup is a digest of the machine, and then `name=text` items with a zero byte between them. An
item whose name is that of a need lists the rank's options for it. The others are for messages.

Variables that name a machine's own files, interfaces or devices, such as NCCL_DEBUG_FILE, are
expected to differ, and are left out.
"""

import contextlib
import hashlib
import itertools
import re
import socket
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from .._base._versions import format_version
from .._bindings import _nccl
from .._config._effective import CONFIG, Setting, effective_settings
from .._config._environment import read_variables
from .._config._struct import FIELDS
from ._needs import CHECK_MODE, NEEDS, VERSION, Among, Own

LONGEST_SETUP = 1 << 15
_MACHINE_BYTES = 8
_LONGEST_ITEM = 300
_MOST_LINES, _MOST_VALUES, _MOST_RANKS = 10, 4, 8
# These name a machine's own files, interfaces and devices, or say how it was installed.
_RIGHTLY_DIFFERS = re.compile(
    r"comm_name|NCCL_(\w+_)?(FILE|DIR|PATH|LIB|HOME|ROOT|IFNAME|HOSTID|HCA|GID_INDEX|ADDR|CPUSET"
    r"|UUID|CLIQUE_ID)"
)

_Items = dict[str, str]


def describe(settings: Mapping[str, Setting], is_checking: bool) -> bytes:
    """This rank's setup. `settings` is what NCCL will make of its config."""
    version, is_host = _nccl.version(), _nccl.is_host()
    variables = {
        name: each.text
        for name, each in read_variables(version).items()
        if name.startswith("NCCL_")
    }
    config = {name: each.value for name, each in settings.items()}
    most_channels = effective_settings({}, version, {})["max_ctas"].value
    assert isinstance(most_channels, int)
    own = Own(version, is_host, is_checking, variables, config, most_channels)
    items = {name: ",".join(map(str, need.options(own))) for name, need in NEEDS.items()}
    items[VERSION] = format_version(version) + " (the host library)" * is_host
    items[CHECK_MODE] = "enabled" if is_checking else "disabled"
    chosen = {
        name: value
        for name, (value, source) in settings.items()
        if source == CONFIG and value != FIELDS[name].default
    }
    for name, value in (chosen | dict(sorted(variables.items()))).items():
        if not _RIGHTLY_DIFFERS.fullmatch(name):
            items[name] = repr(value)
    encoded = (f"{name}={text}".encode(errors="replace") for name, text in items.items())
    setup = _machine(variables) + b"\0".join(each[:_LONGEST_ITEM] for each in encoded)
    return setup[:LONGEST_SETUP]


def _machine(variables: Mapping[str, str]) -> bytes:
    """Equal for the ranks that NCCL takes to be on one machine."""
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        name += Path("/proc/sys/kernel/random/boot_id").read_text()
    name = variables.get("NCCL_HOSTID", name)
    return hashlib.sha256(name.encode(errors="replace")).digest()[:_MACHINE_BYTES]


def compare(setups: Sequence[bytes]) -> tuple[str, tuple[str, ...]]:
    """Why these ranks cannot work together, or "", and a line for each setting that differs."""
    alike: dict[bytes, list[int]] = {}
    for rank, setup in enumerate(setups):
        alike.setdefault(setup[_MACHINE_BYTES:], []).append(rank)
    if len(alike) == 1:
        return "", ()
    groups = [(_read_items(items), ranks) for items, ranks in alike.items()]
    machines: dict[bytes, list[_Items]] = {}
    for items, ranks in groups:
        for machine in {setups[rank][:_MACHINE_BYTES] for rank in ranks}:
            machines.setdefault(machine, []).append(items)
    names = dict.fromkeys(name for items, _ in groups for name in items if name not in NEEDS)
    for name, need in NEEDS.items():
        if not all(map(_have_one_in_common, _options(name, need.among, machines.values()))):
            found = "; ".join(filter(None, (_difference(each, groups) for each in need.settings)))
            cure = "make this the same on all ranks"
            return f"the ranks cannot work together, since {need.otherwise}: {found}; {cure}", ()
    lines = filter(None, (_difference(name, groups) for name in names))
    listed = tuple(itertools.islice(lines, _MOST_LINES))
    return "", listed + ("more settings differ",) * (next(lines, None) is not None)


def _read_items(data: bytes) -> _Items:
    items = (each[:_LONGEST_ITEM].decode(errors="replace") for each in data.split(b"\0"))
    return {name: text for name, _, text in (item.partition("=") for item in items)}


def _options(name: str, among: Among, machines: Iterable[list[_Items]]) -> list[list[set[str]]]:
    """Lists of parties that must have an option in common. An empty set is one that takes any."""
    by_machine = [
        [set(items.get(name, "").split(",")) - {""} for items in machine] for machine in machines
    ]
    if among is Among.RANKS_OF_A_MACHINE:
        return by_machine
    if among is Among.MACHINES:
        return [[set[str]().union(*machine) for machine in by_machine if all(machine)]]
    return [list(itertools.chain(*by_machine))]


def _have_one_in_common(parties: list[set[str]]) -> bool:
    particular = [options for options in parties if options]
    return not particular or bool(set.intersection(*particular))


def _difference(name: str, groups: list[tuple[_Items, list[int]]]) -> str | None:
    """The rarest value comes first, since it is the likeliest mistake."""
    by_value: dict[str, list[int]] = {}
    for items, ranks in groups:
        by_value.setdefault(items.get(name, "unset"), []).extend(ranks)
    if len(by_value) == 1:
        return None
    parts = [
        f"{value} on {in_words(sorted(ranks), len(ranks))}"
        for value, ranks in sorted(by_value.items(), key=lambda each: len(each[1]))[:_MOST_VALUES]
    ]
    parts += ["something else on the others"] * (len(by_value) > _MOST_VALUES)
    return f"{name} is {', '.join(parts[:-1])}, and {parts[-1]}"


def in_words(ranks: Iterable[int], count: int) -> str:
    """Names the first few of `count` ranks, and reads no further in `ranks`."""
    first = list(itertools.islice(ranks, _MOST_RANKS))
    more = f" and {count - len(first)} more" * (count > len(first))
    return f"rank{'s' * (count > 1)} {', '.join(map(str, first))}{more}"
