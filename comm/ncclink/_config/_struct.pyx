"""The memory of one `ncclConfig_t`: our own, or a view of another library's."""

from cpython.ref cimport Py_INCREF
from libc.limits cimport INT_MIN

from typing import Final, NamedTuple, TypeAlias

from .._bindings._linker import is_readable

Value: TypeAlias = int | str | None


cdef extern from "config.h":
    const unsigned MAGIC "NCCL_MAGIC", NEWEST_CONFIG_VERSION
    enum:
        TEXT, CONFIG_FIELD_COUNT
    ctypedef struct ncclConfig_t:
        size_t size
        unsigned magic, version
    ctypedef struct ConfigField:
        size_t offset
        const char* name
        const char* c_name
        int kind, since, low, high, usual
        const char* variables
        const char* help
    const ConfigField* config_fields

cdef size_t HEADER_BYTES = 16, LARGEST_STRUCT = 4096
cdef dict interned = {}
NEWEST_VERSION: Final[int] = NEWEST_CONFIG_VERSION


class Field(NamedTuple):
    """A row of the table in `comm/shared/config.h`."""

    name: str
    c_name: str
    type: type
    offset: int
    since: int  # the first NCCL release whose struct has it
    low: int
    high: int
    default: Value  # None: NCCL decides at run time
    variables: tuple[str, ...]  # the environment variables that override it
    help: str


cdef object describe(const ConfigField* row):
    kind = (bool, int, str)[row.kind]
    return Field(
        row.name.decode(), row.c_name.decode(), kind, row.offset, row.since, row.low, row.high,
        None if row.usual == INT_MIN else kind(row.usual), tuple(row.variables.decode().split()),
        row.help.decode(),
    )


FIELDS: Final[dict[str, Field]] = {
    config_fields[index].name.decode(): describe(&config_fields[index])
    for index in range(CONFIG_FIELD_COUNT)
}
cdef size_t KNOWN_BYTES = max([
    field.offset + (sizeof(char*) if field.type is str else sizeof(int))
    for field in FIELDS.values()
])


cdef void initialise(ncclConfig_t* config) noexcept:
    # The padding is unset too: a later NCCL puts a field there, and zero is a real setting.
    cdef size_t word, index
    for word in range(sizeof(ncclConfig_t) // sizeof(int)):
        (<int*>config)[word] = INT_MIN
    config.size = sizeof(ncclConfig_t)
    config.magic = MAGIC
    config.version = NEWEST_CONFIG_VERSION
    for index in range(CONFIG_FIELD_COUNT):
        if config_fields[index].kind == TEXT:
            (<char**>(<char*>config + config_fields[index].offset))[0] = NULL


cdef const char* intern_forever(str text) except NULL:
    """NCCL and torch keep the pointer with no way to tell us when they are done."""
    cdef bytes data = interned.get(text)
    if data is None:
        data = interned[text] = text.encode("utf-8", "surrogateescape")
        Py_INCREF(data)  # outlive the table too, which interpreter shutdown clears
    return data


def has_magic(size_t address) -> bool:
    """Whether a config starts here. The first 12 bytes must be readable."""
    return (<ncclConfig_t*>address).magic == MAGIC


cdef class ConfigStruct:
    cdef ncclConfig_t own
    cdef char* memory  # `own`, or another library's struct
    cdef size_t size
    cdef readonly unsigned int version
    cdef object owner

    def __cinit__(self) -> None:
        initialise(&self.own)
        self.memory = <char*>&self.own
        self.size = self.own.size
        self.version = self.own.version

    @staticmethod
    def over(size_t address, owner: object) -> ConfigStruct:
        """A view. `owner` must keep the struct at `address` alive and in place."""
        cdef ncclConfig_t* foreign = <ncclConfig_t*>address
        cure = "pass the address of an ncclConfig_t set up with NCCL_CONFIG_INITIALIZER"
        if address % 4 or not (is_readable(address) and is_readable(address + HEADER_BYTES - 1)):
            raise ValueError(f"Config.from_ptr: address {address:#x} is not readable; {cure}")
        if foreign.magic != MAGIC:
            raise ValueError(
                f"Config.from_ptr: the struct at {address:#x} has the magic {foreign.magic:#x}, "
                f"not {MAGIC:#x}; {cure}"
            )
        cdef size_t size = foreign.size
        if not HEADER_BYTES <= size <= LARGEST_STRUCT or not is_readable(address + size - 1):
            raise ValueError(
                f"Config.from_ptr: the struct at {address:#x} has the impossible size "
                f"{foreign.size}; {cure}"
            )
        cdef ConfigStruct view = ConfigStruct()
        view.memory = <char*>address
        view.size = size
        view.version = foreign.version
        view.owner = owner
        return view

    @property
    def address(self) -> int:
        return <size_t>self.memory

    cdef bint is_later(self) noexcept:
        """Whether it may have fields that we do not know. One may lie in our struct's padding."""
        return self.size > (
            KNOWN_BYTES if self.version > NEWEST_CONFIG_VERSION else sizeof(ncclConfig_t)
        )

    def to_copy_into(self) -> ConfigStruct:
        """A struct with memory of its own, and the fields of this one that we do not know."""
        if not self.is_later():
            return ConfigStruct()
        memory = bytearray(self.memory[:self.size])
        # Those fields may point into the owner's memory.
        return ConfigStruct.over(<size_t><char*>memory, (memory, self.owner))

    @property
    def unknown_values(self) -> dict[int, int]:
        """The words that are set beyond our fields, by offset. Zero may be padding, so is not."""
        words = {
            offset: (<int*>(self.memory + offset))[0]
            for offset in range(KNOWN_BYTES, self.size - 3 if self.is_later() else 0, 4)
        }
        return {offset: word for offset, word in words.items() if word not in (0, INT_MIN)}

    cdef char* place(self, field) except? NULL:
        # Size alone is not enough: some fields took over an older struct's padding.
        cdef size_t start = field.offset
        cdef size_t width = sizeof(char*) if field.type is str else sizeof(int)
        if start + width > self.size or self.version < field.since:
            return NULL
        return self.memory + start

    def read(self, field: Field) -> Value:
        cdef char* place = self.place(field)
        cdef const char* text
        if place == NULL:
            return None
        if field.type is not str:
            return None if (<int*>place)[0] == INT_MIN else (<int*>place)[0]
        text = (<const char**>place)[0]
        if text == NULL:
            return None
        if not is_readable(<size_t>text):
            raise ValueError(f"Config: {field.name} points to freed memory; assign it again")
        return text.decode("utf-8", "surrogateescape")

    def write(self, field: Field, value: Value) -> bool:
        """Stores a checked value. Returns False if this struct lacks the field."""
        cdef char* place = self.place(field)
        if place == NULL:
            return False
        if field.type is str and value is None:
            (<const char**>place)[0] = NULL
        elif field.type is str:
            (<const char**>place)[0] = intern_forever(value)
        else:
            (<int*>place)[0] = INT_MIN if value is None else value
        return True
