"""`Config`'s attributes and keywords, with their help, made from the table of fields."""

import inspect
from typing import Self

from .._base._arguments import INT_MAX
from .._base._errors import UnsupportedError
from .._base._versions import format_version
from ._fields import checked, unknown_field_message
from ._struct import FIELDS, ConfigStruct, Field, Value


class Members:
    __slots__ = ("_struct",)
    _struct: ConfigStruct

    def __new__(cls, *_arguments: object, **_fields: object) -> Self:
        # Not in __init__: calling that again must not move memory whose address was handed out.
        config = super().__new__(cls)
        config._struct = ConfigStruct()
        return config

    def __setattr__(self, name: str, value: object) -> None:
        if not hasattr(type(self), name) and not hasattr(self, "__dict__"):
            raise AttributeError(unknown_field_message(name))
        super().__setattr__(name, value)

    def __init__(self, **fields: Value) -> None:
        for name, value in fields.items():
            if name not in FIELDS:
                raise TypeError(unknown_field_message(name))
            setattr(self, name, value)


def _help(field: Field) -> str:
    default = "" if field.default is None else f" NCCL's default is {field.default}."
    variables = " or ".join(f"`{name}`" for name in field.variables)
    if field.type is int and field.low >= 0 and field.name != "nvls_host_mode":
        highest = "or more" if field.high == INT_MAX else f"to {field.high}"
        default = f" It takes {field.low} {highest}.{default}"
    facts = f"This is `{field.c_name}`, from NCCL {format_version(field.since)}.{default}"
    return f"{field.help}\n\n{facts}" + (variables and f" {variables} overrides it.")


def _member(field: Field) -> property:
    def read(config: Members) -> Value:
        value = config._struct.read(field)
        return bool(value) if field.type is bool and value in (0, 1) else value

    def write(config: Members, value: Value) -> None:
        struct = config._struct
        if not struct.write(field, checked(field, value)) and value is not None:
            raise UnsupportedError(
                f"Config: {field.name} needs the struct of NCCL {format_version(field.since)}, but "
                f"the other library's is that of {format_version(struct.version)}; leave it unset, "
                "or create the communicator with ncclink and lend it"
            )

    read.__annotations__["return"] = field.type | None
    return property(read, write, doc=_help(field))


class _Keywords:
    """A class's signature, unless a subclass has an `__init__` of its own."""

    def __get__(self, _config: object, cls: type[Members]) -> inspect.Signature | None:
        return _SIGNATURE if cls.__init__ is Members.__init__ else None


_SIGNATURE = inspect.Signature(
    [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=field.type | None
        )
        for name, field in FIELDS.items()
    ]
)
Members.__signature__ = _Keywords()  # type: ignore[attr-defined]
for _field in FIELDS.values():
    setattr(Members, _field.name, _member(_field))
