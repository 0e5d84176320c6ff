"""The settings that override a config or look misspelt. No other variable is ever shown."""

import difflib
import re

from ..._config._environment import read_variables
from ..._config._struct import FIELDS
from ._probes import Facts

# For a machine with no NCCL to take the names from.
_COMMON = (
    "ALGO BUFFSIZE COMM_ID CONF_FILE CROSS_NIC CUMEM_ENABLE DEBUG DEBUG_FILE DEBUG_SUBSYS "
    "IB_DISABLE IB_GID_INDEX IB_HCA IB_TIMEOUT MAX_NCHANNELS MIN_NCHANNELS NET_GDR_LEVEL "
    "NET_PLUGIN NVLS_ENABLE P2P_DISABLE P2P_LEVEL PROTO SHM_DISABLE SOCKET_FAMILY SOCKET_IFNAME "
    # Read by frameworks, or set by build tools and container images.
    "ASYNC_ERROR_HANDLING BLOCKING_WAIT DESYNC_DEBUG HOME INCLUDE_DIR LIB_DIR ROOT_DIR VERSION "
    "TIMEOUT"
)
_OURS = ("NCCLINK_CHECK", "NCCLINK_LIBRARY")
_PREFIX = re.compile(r"(?:NCCLINK|N+C+L+)_(.+)")
_CLOSE_ENOUGH = 0.8


def _probably_meant(name: str, known: set[str]) -> str | None:
    """A plugin has names of its own, so one that is merely unknown is no mistake."""
    # NCCL takes a line of its file as it is, so these make it another name.
    bare = name.strip("\ufeff \t").removeprefix("export ").strip().upper()
    if bare in known:
        return bare
    if (match := _PREFIX.fullmatch(bare)) is None:
        return None
    by_tail = {
        each.partition("_")[2]: each for each in known if (each in _OURS) == ("INK_" in bare[:9])
    }
    close = difflib.get_close_matches(match[1], by_tail, 1, _CLOSE_ENOUGH)
    # A whole word more or less is another setting, and following our advice could do harm.
    return by_tail[close[0]] if close and abs(len(close[0]) - len(match[1])) <= 2 else None


def review(version: int, in_libraries: set[str]) -> list[Facts]:
    fields = {variable: field.name for field in FIELDS.values() for variable in field.variables}
    known = {*in_libraries, *fields, *_OURS, *(f"NCCL_{name}" for name in _COMMON.split())}
    rows: list[Facts] = []
    for name, (text, source) in sorted(read_variables(version).items()):
        where = source.removeprefix(name).removeprefix(" in ") or "environment"
        if name in fields:
            rows.append({"name": name, "source": where, "value": text, "overrides": fields[name]})
        elif name not in known and (meant := _probably_meant(name, known)):
            rows.append({"name": name, "source": where, "probably_meant": meant})
    return rows
