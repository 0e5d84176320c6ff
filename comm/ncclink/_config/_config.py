"""`Config` and `CallConfig`: one of NCCL's structs, for every library."""

from typing import Any, ClassVar, Self, cast

from .._base import _arguments
from .._base._adapters import hooks_for
from .._base._errors import UnsupportedError
from .._base._versions import format_version
from .._bindings import _nccl
from ._effective import Setting, effective_settings
from ._members import CallConfigMembers, ConfigMembers, Members
from ._struct import ConfigStruct, Value

_PICKLE_FORMAT = 1


class AnyConfig(Members):
    """What the two classes share."""

    __slots__ = ("__weakref__",)
    __hash__ = None  # type: ignore[assignment]
    _viewable: ClassVar[str]

    @classmethod
    def _kind(cls) -> type[Self]:
        """`Config` or `CallConfig`, since a user's subclass may take other arguments."""
        return cast(type[Self], Config if issubclass(cls, Config) else CallConfig)

    @classmethod
    def view(cls, other: object) -> Self:
        """Returns a live view of another library's config of the same kind.

        A field that the other struct lacks reads as None, and cannot be set. nccl4py's `NCCLConfig`
        and `NCCLCollConfig` hold no C struct, so those are copied.
        """
        kind, name = cls._kind(), cls._layout.name
        config = other if isinstance(other, AnyConfig) else hooks_for(other).view_config(other)
        if not isinstance(config, kind):
            raise TypeError(
                f"config must be an ncclink.{name}, {cls._viewable}, not {_arguments.show(other)}; "
                f"for a dict, pass {name}(**fields)"
            )
        return config

    @classmethod
    def from_ptr(cls, address: int, owner: object = None) -> Self:
        """A live view of the struct at `address`. It keeps `owner` alive."""
        config = cls._kind()()
        address = _arguments.address(f"{cls._layout.name}.from_ptr", address)
        config._struct = ConfigStruct.over(cls._layout, address, owner)
        return config

    def unsafe_get_ptr(self) -> int:
        """The address of the struct, valid while this object lives, so keep that in a variable."""
        return self._struct.address

    def to_dict(self) -> dict[str, Value]:
        """The fields that are set."""
        names = self._layout.fields
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def copy(self) -> Self:
        """A config with memory of its own and the same fields, even those of a later NCCL."""
        return self.replace()

    def replace(self, **changes: Value) -> Self:
        """A copy with some fields changed."""
        config = self._kind()()
        config._struct = self._struct.to_copy_into()
        Members.__init__(config, **self.to_dict() | changes)
        return config

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, self._kind()):
            return NotImplemented
        is_rest_equal = self._struct.unknown_values == other._struct.unknown_values
        return is_rest_equal and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"{self._layout.name}({', '.join(f'{k}={v!r}' for k, v in self.to_dict().items())})"

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, _memo: object) -> Self:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        name = self._layout.name
        refuse_unknown_fields(name, self, "cannot be pickled", "upgrade ncclink")
        if self._struct.holds_addresses():
            raise TypeError(f"{self!r} holds an address, which cannot be pickled; unset it first")
        return self._kind(), (), (_PICKLE_FORMAT, self.to_dict())

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        if state[0] != _PICKLE_FORMAT or not state[1].keys() <= self._layout.fields.keys():
            raise UnsupportedError(
                f"this {self._layout.name} was pickled by a newer ncclink; upgrade to open it"
            )
        Members.__init__(self, **state[1])


class Config(ConfigMembers, AnyConfig):
    """NCCL's options for a communicator, in a real `ncclConfig_t`.

    Each field is a keyword and an attribute, and None means unset. Assignment checks the value.
    Creating a communicator checks that the loaded NCCL has the field, and warns if NCCL will use
    another value. `view` takes a torch `NCCLConfig` or `Options`, or a CuPy or nccl4py config.
    """

    __module__ = "ncclink"
    __slots__ = ()
    _viewable = "a torch NCCLConfig or Options, or a CuPy or nccl4py config"

    def effective(self) -> dict[str, Setting]:
        """Loads NCCL, and returns for each field the `value` that it will use, and its `source`.

        The source is "config", "default", "unsupported", or a variable and the file that sets it. A
        value of None means that NCCL decides at run time.

        NCCL looks for a variable in the environment, then in NCCL_CONF_FILE or else `~/.nccl.conf`,
        and then in `/etc/nccl.conf`. The first definition wins, nothing is trimmed or unquoted, and
        numbers are read as in C, so `010` is 8 and `true` is 0. This follows the source of NCCL
        2.30.7.
        """
        return effective_settings(self.to_dict(), _nccl.version())


class CallConfig(CallConfigMembers, AnyConfig):
    """NCCL's options for single collectives, in a real `ncclCollConfig_t`.

    Pass it to `Communicator.with_config`, or as `config=` to a collective of `torch.distributed`.
    Its fields work as those of `Config` do, and one that is unset takes the communicator's value.
    `view` takes nccl4py's `NCCLCollConfig`, or the `CollConfig` of its bindings.
    """

    __module__ = "ncclink"
    __slots__ = ()
    _viewable = "or nccl4py's NCCLCollConfig"

    @property
    def __dict__(self) -> dict[str, Value]:  # type: ignore[override]
        """torch reads a collective's `config=` from here."""
        return self.to_dict()


def refuse_unknown_fields(caller: str, config: AnyConfig, fate: str, cure: str) -> None:
    """For the uses of a config that would lose a field of a later NCCL's."""
    if config._struct.unknown_values:
        raise UnsupportedError(
            f"{caller}: the config is that of NCCL {format_version(config._struct.version)}, and "
            f"sets a field that ncclink does not know, which {fate}; leave it unset, or {cure}"
        )
