"""NCCL's variables as NCCL reads them: the environment first, then its configuration files."""

import os
import pwd
import re
from collections.abc import Iterator
from typing import NamedTuple

SYSTEM_FILE = "/etc/nccl.conf"
_HAS_CONF_FILE_VARIABLE = 22304
_TRUSTS_HOME_AND_STRIPS_CR = 23003
_LONGEST_TEXT = 1023
_NUMBER = re.compile(r"[ \t\n\v\f\r]*([+-]?)(?:0[xX]([0-9a-fA-F]+)|(0[0-7]*)|([0-9]+))")


class Variable(NamedTuple):
    text: str
    source: str  # "NCCL_MAX_CTAS", or "NCCL_MAX_CTAS in /etc/nccl.conf"


def read_variables(version: int) -> dict[str, Variable]:
    """The first definition of a name wins, even an empty one."""
    variables = {name: Variable(text, name) for name, text in os.environ.items()}
    for path in filter(None, (_user_file(version), SYSTEM_FILE)):
        for name, text in _assignments(path, version):
            variables.setdefault(name, Variable(text, f"{name} in {path}"))
    return variables


def _user_file(version: int) -> str | None:
    chosen = os.environ.get("NCCL_CONF_FILE")
    if chosen and version >= _HAS_CONF_FILE_VARIABLE:
        return chosen
    if version >= _TRUSTS_HOME_AND_STRIPS_CR:
        home = os.environ.get("HOME")
    else:
        try:
            home = pwd.getpwuid(os.getuid()).pw_dir
        except KeyError:
            home = None
    return None if home is None else f"{home}/.nccl.conf"


def _assignments(path: str, version: int) -> Iterator[tuple[str, str]]:
    """NCCL trims nothing and knows no quotes, so neither do we."""
    try:
        with open(path, "rb") as file:
            lines = file.read().split(b"\n")
    except OSError:
        return
    for line in lines:
        if version >= _TRUSTS_HOME_AND_STRIPS_CR:
            line = line.removesuffix(b"\r")
        name, equals, text = line.partition(b"\0")[0].partition(b"=")
        if equals and not name.startswith(b"#"):
            yield os.fsdecode(name), os.fsdecode(text[:_LONGEST_TEXT])


def parse_int(text: str) -> int | None:
    """C's `(int)strtoll(text, NULL, 0)`: "010" is 8, "4x" is 4 and "true" is 0."""
    if not text:
        return None
    match = _NUMBER.match(text)
    if match is None:
        return 0
    sign, hexadecimal, octal, decimal = match.groups()
    number = int(
        sign + (hexadecimal or octal or decimal), 16 if hexadecimal else 8 if octal else 10
    )
    if not -(2**63) <= number < 2**63:
        return None
    number = (number + 2**31) % 2**32 - 2**31
    return None if number == -(2**31) else number
