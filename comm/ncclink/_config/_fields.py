"""The rules for the value of one field."""

import difflib

from .._base._arguments import INT_MAX, integer, show
from ._struct import Field, Layout, Value

# Values that NCCL accepted later than their field.
VALUE_SINCE: dict[tuple[str, Value], int] = {
    ("cta_policy", 2): 22803,
    ("cta_policy", 3): 22902,
    ("num_rma_ctx", 0): 23007,
}


def checked(caller: str, field: Field, value: object) -> Value:
    """`value` as it is stored, or an error that names the field."""
    if value is None:
        return None
    if field.type is str:
        if not isinstance(value, str):
            raise TypeError(f"{caller}: {field.name} must be a str or None, not {show(value)}")
        if "\0" in value:
            raise ValueError(f"{caller}: {field.name}={value!r} holds a NUL character; remove it")
        return str(value)
    if isinstance(value, bool) and field.high == 1:
        value = int(value)
    cure = "pass True, False or None" if field.type is bool else ""
    number = integer(caller, field.name, value, field.low, field.high, cure)
    if field.name == "nvls_host_mode" and 3 < number < INT_MAX:
        raise ValueError(
            f"{caller}: nvls_host_mode={number} is not valid; combine the flags 1 and 2, or pass 0 "
            f"or {INT_MAX}"
        )
    return number


def unknown_field_message(layout: Layout, name: str) -> str:
    spellings = {key.replace("_", ""): key for key in layout.fields}
    nearest = difflib.get_close_matches(name.lower().replace("_", ""), spellings, n=1)
    listed = f"it has {', '.join(layout.fields)}"
    cure = f"did you mean {spellings[nearest[0]]!r}?" if nearest else listed
    return f"{layout.name} has no field {name!r}; {cure}"
