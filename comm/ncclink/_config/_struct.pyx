"""The memory of one of NCCL's config structs: our own, or a view of another library's."""

from cpython.ref cimport Py_INCREF
from libc.limits cimport INT_MIN
from libc.stdint cimport uint64_t

from typing import Final, NamedTuple, TypeAlias

from .._bindings._linker import is_readable

Value: TypeAlias = int | str | None


cdef extern from "call_config.h":
    const unsigned MAGIC "NCCL_MAGIC", NEWEST_CONFIG_VERSION
    enum:
        FLAG, TEXT, PRESET_FLAG, TAG, ADDRESS, CONFIG_FIELD_COUNT, CALL_CONFIG_FIELD_COUNT
    ctypedef struct ncclConfig_t:  # both structs begin like this
        size_t size
        unsigned magic, version
    ctypedef struct ncclCollConfig_t:
        pass
    ctypedef struct ConfigField:
        size_t offset
        const char* name
        const char* c_name
        int kind, since, low, high, usual
        const char* variables
        const char* help
    const ConfigField* config_fields
    const ConfigField* call_config_fields

cdef size_t HEADER_BYTES = 16, LARGEST_STRUCT = 4096
cdef dict interned = {}
NEWEST_VERSION: Final[int] = NEWEST_CONFIG_VERSION


class Field(NamedTuple):
    """A row of the table in `comm/shared/config.h` or `call_config.h`."""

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
    width: int  # in bytes
    unset: int  # what NCCL's initializer puts there
    is_address: bool


class Layout(NamedTuple):
    """One of the two structs."""

    name: str  # of our class
    c_name: str
    initializer: str
    size: int
    fields: dict[str, Field]
    known_bytes: int  # where the last field ends


cdef object describe(const ConfigField* row):
    kind = {FLAG: bool, PRESET_FLAG: bool, TEXT: str}.get(row.kind, int)
    is_wide = row.kind in (TEXT, TAG, ADDRESS)
    # NCCL reserves the tags that have the highest bit set.
    high = 2**63 - 1 if row.kind in (TAG, ADDRESS) else <object>row.high
    return Field(
        row.name.decode(), row.c_name.decode(), kind, row.offset, row.since,
        1 if row.kind == ADDRESS else row.low, high,
        None if row.usual == INT_MIN else kind(row.usual), tuple(row.variables.decode().split()),
        row.help.decode(), 8 if is_wide else 4,
        0 if is_wide else row.usual if row.kind == PRESET_FLAG else INT_MIN, row.kind == ADDRESS,
    )


cdef object lay_out(tuple names, size_t size, const ConfigField* rows, int count):
    fields = {rows[index].name.decode(): describe(&rows[index]) for index in range(count)}
    return Layout(*names, size, fields, max([each.offset + each.width for each in fields.values()]))


LAYOUT: Final[Layout] = lay_out(
    ("Config", "ncclConfig_t", "NCCL_CONFIG_INITIALIZER"), sizeof(ncclConfig_t), config_fields,
    CONFIG_FIELD_COUNT,
)
CALL_LAYOUT: Final[Layout] = lay_out(
    ("CallConfig", "ncclCollConfig_t", "NCCL_COLLCONFIG_INITIALIZER"), sizeof(ncclCollConfig_t),
    call_config_fields, CALL_CONFIG_FIELD_COUNT,
)
FIELDS: Final[dict[str, Field]] = LAYOUT.fields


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
    cdef ncclConfig_t own  # the larger of the two
    cdef char* memory  # `own`, or another library's struct
    cdef size_t size
    cdef readonly unsigned int version
    cdef readonly object layout
    cdef object owner
    cdef set assigned  # tells a value that the user gave from the same one of NCCL's initializer

    def __cinit__(self, layout: Layout) -> None:
        self.layout, self.memory, self.assigned = layout, <char*>&self.own, set()
        self.size, self.version = layout.size, NEWEST_CONFIG_VERSION
        # The padding is unset too: a later NCCL puts a field there, and zero is a real setting.
        for word in range(self.size // sizeof(int)):
            (<int*>self.memory)[word] = INT_MIN
        self.own.size, self.own.magic, self.own.version = self.size, MAGIC, self.version
        for field in layout.fields.values():
            self.write(field, None)

    @staticmethod
    def over(layout: Layout, size_t address, owner: object) -> ConfigStruct:
        """A view. `owner` must keep the struct at `address` alive and in place."""
        cdef ncclConfig_t* foreign = <ncclConfig_t*>address
        caller = f"{layout.name}.from_ptr"
        cure = f"pass the address of an {layout.c_name} set up with {layout.initializer}"
        if address % 4 or not (is_readable(address) and is_readable(address + HEADER_BYTES - 1)):
            raise ValueError(f"{caller}: address {address:#x} is not readable; {cure}")
        if foreign.magic != MAGIC:
            raise ValueError(
                f"{caller}: the struct at {address:#x} has the magic {foreign.magic:#x}, not "
                f"{MAGIC:#x}; {cure}"
            )
        cdef size_t size = foreign.size
        if not HEADER_BYTES <= size <= LARGEST_STRUCT or not is_readable(address + size - 1):
            raise ValueError(
                f"{caller}: the struct at {address:#x} has the impossible size {size}; {cure}"
            )
        cdef ConfigStruct view = ConfigStruct(layout)
        view.memory = <char*>address
        view.size = size
        view.version = foreign.version
        view.owner = owner
        return view

    @property
    def address(self) -> int:
        return <size_t>self.memory

    cdef bint is_later(self) except -1:
        """Whether it may have fields that we do not know. One may lie in our struct's padding."""
        is_newer = self.version > NEWEST_CONFIG_VERSION
        return self.size > (self.layout.known_bytes if is_newer else self.layout.size)

    def to_copy_into(self) -> ConfigStruct:
        """A struct with memory of its own, and the fields of this one that we do not know."""
        cdef ConfigStruct copy
        if not self.is_later():
            copy = ConfigStruct(self.layout)
            copy.owner = self.owner if self.holds_addresses() else None
            return copy
        memory = bytearray(self.memory[:self.size])
        # Those fields may point into the owner's memory.
        return ConfigStruct.over(self.layout, <size_t><char*>memory, (memory, self.owner))

    def holds_addresses(self) -> bool:
        return any([each.is_address and self.read(each) for each in self.layout.fields.values()])

    @property
    def unknown_values(self) -> dict[int, int]:
        """The words that are set beyond our fields, by offset. Zero may be padding, so is not."""
        cdef size_t start = self.layout.known_bytes, offset
        words = {
            offset: (<int*>(self.memory + offset))[0]
            for offset in range(start, self.size - 3 if self.is_later() else 0, 4)
        }
        return {offset: word for offset, word in words.items() if word not in (0, INT_MIN)}

    cdef char* place(self, field) except? NULL:
        # Size alone is not enough: some fields took over an older struct's padding.
        if field.offset + field.width > self.size or self.version < field.since:
            return NULL
        return self.memory + <size_t>field.offset

    def read(self, field: Field) -> Value:
        cdef char* place = self.place(field)
        if place == NULL:
            return None
        value = <object>(<int*>place)[0] if field.width == 4 else <object>(<uint64_t*>place)[0]
        if value == field.unset and field.name not in self.assigned:
            return None
        if field.type is not str:
            return value
        if not is_readable(value):
            raise ValueError(
                f"{self.layout.name}: {field.name} points to freed memory; assign it again"
            )
        return (<const char**>place)[0].decode("utf-8", "surrogateescape")

    def write(self, field: Field, value: Value) -> bool:
        """Stores a checked value. Returns False if this struct lacks the field."""
        cdef char* place = self.place(field)
        if place == NULL:
            return False
        self.assigned.discard(field.name)
        if value == field.unset:
            self.assigned.add(field.name)
        if value is None:
            value = field.unset
        elif field.type is str:
            value = <size_t>intern_forever(value)
        if field.width == 4:
            (<int*>place)[0] = value
        else:
            (<uint64_t*>place)[0] = value
        return True
