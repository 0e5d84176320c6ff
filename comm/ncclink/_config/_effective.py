"""What NCCL makes of a config: overrides, defaults and limits, by the rules of NCCL 2.30."""

from collections.abc import Mapping
from typing import NamedTuple

from ._environment import Variable, parse_int, read_variables
from ._fields import VALUE_SINCE
from ._struct import FIELDS, Field, Value

CONFIG, DEFAULT, UNSUPPORTED = "config", "default", "unsupported"
_POLICY_NAMES = {"DEFAULT": 0, "EFFICIENCY": 1, "ZERO": 2}
_HAS_POLICY_NAMES = 22902
_HAS_64_CHANNELS = 22501
_LARGEST_CLUSTER = 8
# An invalid value in these variables resets the field. In the others it is ignored.
_RESET_WHEN_INVALID = {"split_share", "collnet_enable", "cta_policy", "nvls_ctas"}


class Setting(NamedTuple):
    value: Value
    source: str


def effective_settings(
    fields: Mapping[str, Value], version: int, variables: Mapping[str, Variable] | None = None
) -> dict[str, Setting]:
    variables = read_variables(version) if variables is None else variables
    settings = {}
    for name, field in FIELDS.items():
        if version < field.since:
            settings[name] = Setting(None, UNSUPPORTED)
            continue
        given = Setting(fields[name], CONFIG) if name in fields else Setting(field.default, DEFAULT)
        settings[name] = override(field, variables, version) or given
    _apply_limits(settings, version)
    return settings


def override(field: Field, variables: Mapping[str, Variable], version: int) -> Setting | None:
    for name in field.variables:
        if name not in variables:
            continue
        text, source = variables[name]
        if field.type is str:
            return Setting(text, source)
        number = _translate(field.name, text, version)
        if number is None:
            continue
        if _is_valid(field, number, version):
            return Setting(field.type(number), source)
        if field.name in _RESET_WHEN_INVALID:
            return Setting(field.default, source)
    return None


def _is_valid(field: Field, number: int, version: int) -> bool:
    """NCCL checks two variables less than their fields."""
    if field.name == "shrink_share":
        return True
    if field.name == "n_channels_per_net_peer":
        return field.low <= number
    return field.low <= number <= field.high and version >= VALUE_SINCE.get((field.name, number), 0)


def _translate(name: str, text: str, version: int) -> int | None:
    """The field's value for a variable's text, or None if NCCL ignores it."""
    if name == "cta_policy" and version >= _HAS_POLICY_NAMES:
        if text[:1].isdigit():
            return {"0": 0, "1": 1, "2": 2}.get(text[0])
        flags = {_POLICY_NAMES[word] for word in text.upper().split("|") if word in _POLICY_NAMES}
        return sum(flags) if flags else None
    if name == "collnet_enable":
        return parse_int(text or "0")
    number = parse_int(text)
    if number is None:
        return None
    if name == "graph_usage_mode":
        return {0: 0, 1: 2}.get(number)
    if name == "cga_cluster_size":
        return min(number, _LARGEST_CLUSTER)
    if name == "traffic_class" and number == -1:
        return None
    return number


def _apply_limits(settings: dict[str, Setting], version: int) -> None:
    def cap(name: str, limit: Setting) -> None:
        value = settings[name].value
        if isinstance(value, int) and isinstance(limit.value, int) and value > limit.value:
            settings[name] = limit

    channels = 64 if version >= _HAS_64_CHANNELS else 32
    cap("max_ctas", settings["max_ctas"]._replace(value=channels))
    cap("min_ctas", settings["max_ctas"])
    if settings["cta_policy"].value == 3:  # ZERO wins over EFFICIENCY
        settings["cta_policy"] = settings["cta_policy"]._replace(value=2)
    if settings["graph_usage_mode"].value == 2 and settings["graph_stream_ordering"].value == 0:
        settings["graph_stream_ordering"] = Setting(1, settings["graph_usage_mode"].source)
