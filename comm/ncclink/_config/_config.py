"""`Config`: one `ncclConfig_t` for every library."""

from typing import Any, Generic, Self, TypeVar, overload

from .._base import _adapters, _arguments
from .._base._errors import UnsupportedError
from .._base._versions import format_version
from .._bindings import _nccl
from ._effective import Setting, effective_settings
from ._fields import FIELDS, Value, checked, unknown_field_message
from ._struct import ConfigStruct

_PICKLE_FORMAT = 1
T = TypeVar("T")


class _Member(Generic[T]):
    def __set_name__(self, owner: type, name: str) -> None:
        self._field = FIELDS[name]
        self.__doc__ = f"`{self._field.c_name}`, from NCCL {format_version(self._field.since)}."

    @overload
    def __get__(self, config: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, config: "Config", owner: type | None = None) -> T | None: ...
    def __get__(self, config: "Config | None", owner: type | None = None) -> object:
        if config is None:
            return self
        value = config._struct.read(self._field)
        return bool(value) if self._field.type is bool and value in (0, 1) else value

    def __set__(self, config: "Config", value: T | None) -> None:
        field, struct = self._field, config._struct
        if not struct.write(field, checked(field, value)) and value is not None:
            raise UnsupportedError(
                f"Config: {field.name} needs the struct of NCCL {format_version(field.since)}, but "
                f"the other library's is that of {format_version(struct.version)}; leave it unset, "
                "or create the communicator with ncclink and lend it"
            )


class Config:
    """NCCL's communicator options. Every field is keyword-only, and None means unset."""

    __module__ = "ncclink"
    __slots__ = ("__weakref__", "_struct")
    __hash__ = None  # type: ignore[assignment]
    _struct: ConfigStruct

    blocking = _Member[bool]()
    cga_cluster_size = _Member[int]()
    min_ctas = _Member[int]()
    max_ctas = _Member[int]()
    net_name = _Member[str]()
    split_share = _Member[bool]()
    traffic_class = _Member[int]()
    comm_name = _Member[str]()
    collnet_enable = _Member[bool]()
    cta_policy = _Member[int]()
    shrink_share = _Member[bool]()
    nvls_ctas = _Member[int]()
    n_channels_per_net_peer = _Member[int]()
    nvlink_centric_sched = _Member[bool]()
    graph_usage_mode = _Member[int]()
    num_rma_ctx = _Member[int]()
    max_p2p_peers = _Member[int]()
    graph_stream_ordering = _Member[int]()
    launch_order_implicit = _Member[bool]()
    num_rma_sig = _Member[int]()
    rma_eager_init = _Member[bool]()
    host_cft_mode = _Member[int]()
    nvls_host_mode = _Member[int]()

    def __new__(cls, *_arguments: object, **_fields: object) -> Self:
        # Not in __init__: calling that again must not move memory whose address was handed out.
        config = super().__new__(cls)
        config._struct = ConfigStruct()
        return config

    def __init__(self, **fields: Value) -> None:
        for name, value in fields.items():
            if name not in FIELDS:
                raise TypeError(unknown_field_message(name))
            setattr(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        if not hasattr(type(self), name) and not hasattr(self, "__dict__"):
            raise AttributeError(unknown_field_message(name))
        super().__setattr__(name, value)

    @staticmethod
    def view(other: object) -> "Config":
        """A live view of a torch `NCCLConfig` or `Options`, or of a CuPy or nccl4py config.

        nccl4py's `NCCLConfig` holds no C struct, so that one is copied.
        """
        config = other if isinstance(other, Config) else _adapters.ask("view_config", other)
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
        """A config with the same fields and memory of its own."""
        return self.replace()

    def replace(self, **changes: Value) -> "Config":
        """A copy with some fields changed."""
        return Config(**self.to_dict() | changes)

    def effective(self) -> dict[str, Setting]:
        """For each field, the value that NCCL will use and where it comes from. Loads NCCL."""
        return effective_settings(self.to_dict(), _nccl.version())

    def __eq__(self, other: object) -> bool:
        return self.to_dict() == other.to_dict() if isinstance(other, Config) else NotImplemented

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{k}={v!r}' for k, v in self.to_dict().items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Config, (), (_PICKLE_FORMAT, self.to_dict())

    def __setstate__(self, state: tuple[int, dict[str, Value]]) -> None:
        if state[0] != _PICKLE_FORMAT or not state[1].keys() <= FIELDS.keys():
            raise UnsupportedError("this Config was pickled by a newer ncclink; upgrade to open it")
        Config.__init__(self, **state[1])
