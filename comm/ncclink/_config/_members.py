"""A config's attributes and keywords, with their help, made from its table of fields."""

import inspect
from typing import ClassVar, Self

from .._base._arguments import INT_MAX
from .._base._errors import UnsupportedError
from .._base._versions import format_version
from ._fields import checked, unknown_field_message
from ._struct import CALL_LAYOUT, LAYOUT, ConfigStruct, Field, Layout, Value


class Members:
    __slots__ = ("_struct",)
    _layout: ClassVar[Layout]
    _struct: ConfigStruct

    def __new__(cls, *_arguments: object, **_fields: object) -> Self:
        # Not in __init__: calling that again must not move memory whose address was handed out.
        config = super().__new__(cls)
        config._struct = ConfigStruct(cls._layout)
        return config

    def __setattr__(self, name: str, value: object) -> None:
        if not hasattr(type(self), name) and not type(self).__dictoffset__:
            raise AttributeError(unknown_field_message(self._layout, name))
        super().__setattr__(name, value)

    def __init__(self, **fields: Value) -> None:
        for name, value in fields.items():
            if name not in self._layout.fields:
                raise TypeError(unknown_field_message(self._layout, name))
            setattr(self, name, value)


class ConfigMembers(Members):
    __slots__ = ()
    _layout = LAYOUT


class CallConfigMembers(Members):
    __slots__ = ()
    _layout = CALL_LAYOUT


def _help(field: Field) -> str:
    default = "" if field.default is None else f" NCCL's default is {field.default}."
    variables = " or ".join(f"`{name}`" for name in field.variables)
    if field.type is int and field.low >= 0 and field.width == 4 and field.name != "nvls_host_mode":
        highest = "or more" if field.high == INT_MAX else f"to {field.high}"
        default = f" It takes {field.low} {highest}.{default}"
    facts = f"This is `{field.c_name}`, from NCCL {format_version(field.since)}.{default}"
    return f"{field.help}\n\n{facts}" + (variables and f" {variables} overrides it.")


def _member(field: Field) -> property:
    def read(config: Members) -> Value:
        value = config._struct.read(field)
        return bool(value) if field.type is bool and value in (0, 1) else value

    def write(config: Members, value: Value) -> None:
        struct, name = config._struct, config._layout.name
        if not struct.write(field, checked(name, field, value)) and value is not None:
            raise UnsupportedError(
                f"{name}: {field.name} needs the struct of NCCL {format_version(field.since)}, but "
                f"the other library's is that of {format_version(struct.version)}; leave it unset, "
                "or create the communicator with ncclink and lend it"
            )

    read.__annotations__["return"] = field.type | None
    return property(read, write, doc=_help(field))


class _Keywords:
    """A class's signature, unless a subclass has an `__init__` of its own."""

    def __get__(self, _config: object, cls: type[Members]) -> inspect.Signature | None:
        keywords = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=field.type | None
            )
            for name, field in cls._layout.fields.items()
        ]
        return inspect.Signature(keywords) if cls.__init__ is Members.__init__ else None


for _class in (ConfigMembers, CallConfigMembers):
    _class.__signature__ = _Keywords()  # type: ignore[attr-defined]
    for _field in _class._layout.fields.values():
        setattr(_class, _field.name, _member(_field))
