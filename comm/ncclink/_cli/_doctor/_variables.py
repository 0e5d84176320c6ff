"""The settings that override a config, or look mistyped. No other variable is ever shown."""

import difflib
import re

from ..._config._environment import parse_int, read_variables
from ..._config._struct import FIELDS
from ._probes import Facts

# For a machine with no NCCL to take the names from.
_COMMON = (
    "ALGO BUFFSIZE COMM_ID CONF_FILE CROSS_NIC CUMEM_ENABLE DEBUG DEBUG_FILE DEBUG_SUBSYS "
    "IB_DISABLE IB_GID_INDEX IB_HCA IB_TIMEOUT MAX_NCHANNELS MIN_NCHANNELS NET_GDR_LEVEL "
    "NET_PLUGIN NVLS_ENABLE P2P_DISABLE P2P_LEVEL PROTO SHM_DISABLE SOCKET_FAMILY SOCKET_IFNAME"
)
# Read by frameworks, or set by build tools and container images.
_OTHERS = (
    "ASYNC_ERROR_HANDLING BLOCKING_WAIT DESYNC_DEBUG HOME INCLUDE_DIR LIB_DIR ROOT_DIR VERSION "
    "TIMEOUT"
)
_OURS = ("NCCLINK_CHECK", "NCCLINK_LIBRARY", "NCCLINK_SECRET")
_PREFIX = re.compile(r"(?:NCCLINK|N+C+L+)_(.+)")
_CLOSE_ENOUGH = 0.8
_WORDS_FOR_YES, _WORDS_FOR_NO = ("true", "yes", "on", "y"), ("false", "no", "off", "n")
_NUMERIC = re.compile(r"_(DISABLE|ENABLE|TIMEOUT|NCHANNELS|BUFFSIZE|GID_INDEX|CROSS_NIC)$")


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


def _misread_as(name: str, text: str, is_number: bool) -> int | None:
    """NCCL reads a number with C's strtoll, which takes what it can, and 0 if that is nothing."""
    word = text.strip().strip("'\"").lower()
    meant = 1 if word in _WORDS_FOR_YES else int(word) if re.fullmatch(r"-?\d+", word) else None
    if is_number or _NUMERIC.search(name):
        if meant is None and (word in _WORDS_FOR_NO or re.fullmatch(r"0x[\da-f]+|", word)):
            return None
    elif word not in _WORDS_FOR_YES:
        return None
    read = parse_int(text)
    return None if read == meant else read


def _without_extras(name: str, text: str, is_number: bool) -> str | None:
    """What was meant, if NCCL takes quotes, spaces or a comment as part of a text."""
    bare = re.sub(r"\s+#.*", "", text).strip().strip("'\"").strip()
    if bare == text or is_number or _NUMERIC.search(name):
        return None
    return None if bare.isdecimal() and parse_int(text) == parse_int(bare) else bare


def review(version: int, in_libraries: set[str]) -> list[Facts]:
    fields = {variable: field.name for field in FIELDS.values() for variable in field.variables}
    nccls = {*in_libraries, *fields, *(f"NCCL_{name}" for name in _COMMON.split())} - {*_OURS}
    known = {*nccls, *_OURS, *(f"NCCL_{name}" for name in _OTHERS.split())}
    rows: list[Facts] = []
    for name, (text, source) in sorted(read_variables(version).items()):
        where = source.removeprefix(name).removeprefix(" in ") or "environment"
        row: Facts = {"name": name, "source": where, "value": text}
        if name in fields:
            row["overrides"] = fields[name]
        is_text = name in fields and FIELDS[fields[name]].type is str
        is_number = name in fields and not is_text and fields[name] != "cta_policy"  # it has names
        if name in nccls:
            may_be_number = not is_text and "DEBUG" not in name
            if may_be_number and (read := _misread_as(name, text, is_number)) is not None:
                row["read_as"] = read
            elif (bare := _without_extras(name, text, is_number)) is not None:
                row["without_extras"] = bare
        if row.keys() & {"overrides", "read_as", "without_extras"}:
            rows.append(row)
        elif name not in known and (meant := _probably_meant(name, known)):
            rows.append({"name": name, "source": where, "probably_meant": meant})
    return rows
