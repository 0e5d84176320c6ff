"""`Config`: one `ncclConfig_t` for every library."""

from typing import Any

from .._base import _arguments
from .._base._adapters import hooks_for
from .._base._errors import UnsupportedError
from .._base._versions import format_version
from .._bindings import _nccl
from ._effective import Setting, effective_settings
from ._members import Members
from ._struct import FIELDS, ConfigStruct, Value

_PICKLE_FORMAT = 1


class Config(Members):
    """NCCL's options for a communicator, in a real `ncclConfig_t`.

    Each field is a keyword and an attribute, and None means unset. Assignment checks the value.
    Creating a communicator checks that the loaded NCCL has the field, and warns if NCCL will use
    another value.
    """

    __module__ = "ncclink"
    __slots__ = ("__weakref__",)
    __hash__ = None  # type: ignore[assignment]

    @staticmethod
    def view(other: object) -> "Config":
        """Returns a live view of a torch `NCCLConfig` or `Options`, or a CuPy or nccl4py config.

        A field that the other struct lacks reads as None, and cannot be set. nccl4py's `NCCLConfig`
        holds no C struct, so that one is copied.
        """
        config = other if isinstance(other, Config) else hooks_for(other).view_config(other)
        if not isinstance(config, Config):
            raise TypeError(
                f"config must be an ncclink.Config, a torch NCCLConfig or Options, or a CuPy or "
                f"nccl4py config, not {_arguments.show(other)}; for a dict, pass Config(**fields)"
            )
        return config

    @staticmethod
    def from_ptr(address: int, owner: object = None) -> "Config":
        """A live view of the `ncclConfig_t` at `address`. It keeps `owner` alive."""
        config = Config()
        config._struct = ConfigStruct.over(_arguments.address("Config.from_ptr", address), owner)
        return config

    def unsafe_get_ptr(self) -> int:
        """The address of the `ncclConfig_t`, valid while this object lives."""
        return self._struct.address

    def to_dict(self) -> dict[str, Value]:
        """The fields that are set."""
        return {name: value for name in FIELDS if (value := getattr(self, name)) is not None}

    def copy(self) -> "Config":
        """A config with memory of its own and the same fields, even those of a later NCCL."""
        return self.replace()

    def replace(self, **changes: Value) -> "Config":
        """A copy with some fields changed."""
        config = Config()
        config._struct = self._struct.to_copy_into()
        Config.__init__(config, **dict[str, Any](self.to_dict() | changes))
        return config

    def effective(self) -> dict[str, Setting]:
        """Loads NCCL, and returns for each field the `value` that it will use, and its `source`.

        The source is "config", "default", "unsupported", or a variable and the file that sets it. A
        value of None means that NCCL decides at run time.
        """
        return effective_settings(self.to_dict(), _nccl.version())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Config):
            return NotImplemented
        is_rest_equal = self._struct.unknown_values == other._struct.unknown_values
        return is_rest_equal and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{k}={v!r}' for k, v in self.to_dict().items())})"

    def __copy__(self) -> "Config":
        return self.copy()

    def __deepcopy__(self, _memo: object) -> "Config":
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        refuse_unknown_fields("Config", self, "cannot be pickled", "upgrade ncclink")
        return Config, (), (_PICKLE_FORMAT, self.to_dict())

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        if state[0] != _PICKLE_FORMAT or not state[1].keys() <= FIELDS.keys():
            raise UnsupportedError("this Config was pickled by a newer ncclink; upgrade to open it")
        Config.__init__(self, **state[1])


def refuse_unknown_fields(caller: str, config: Config, fate: str, cure: str) -> None:
    """For the uses of a config that would lose a field of a later NCCL's."""
    if config._struct.unknown_values:
        raise UnsupportedError(
            f"{caller}: the config is that of NCCL {format_version(config._struct.version)}, and "
            f"sets a field that ncclink does not know, which {fate}; leave it unset, or {cure}"
        )
