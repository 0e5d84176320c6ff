"""The memory of one `ncclConfig_t`: our own, or a view of another library's."""

from cpython.ref cimport Py_INCREF
from libc.limits cimport INT_MIN

from .._bindings._linker import is_readable

cdef unsigned int MAGIC = 0xCAFEBEEFU
cdef unsigned int NEWEST_VERSION = 23207
cdef size_t HEADER_BYTES = 16

cdef ncclConfig_t unset
cdef dict interned = {}


cdef size_t offset(void* member) noexcept:
    return <char*>member - <char*>&unset


OFFSETS = {
    "blocking": offset(&unset.blocking),
    "cgaClusterSize": offset(&unset.cgaClusterSize),
    "minCTAs": offset(&unset.minCTAs),
    "maxCTAs": offset(&unset.maxCTAs),
    "netName": offset(&unset.netName),
    "splitShare": offset(&unset.splitShare),
    "trafficClass": offset(&unset.trafficClass),
    "commName": offset(&unset.commName),
    "collnetEnable": offset(&unset.collnetEnable),
    "CTAPolicy": offset(&unset.CTAPolicy),
    "shrinkShare": offset(&unset.shrinkShare),
    "nvlsCTAs": offset(&unset.nvlsCTAs),
    "nChannelsPerNetPeer": offset(&unset.nChannelsPerNetPeer),
    "nvlinkCentricSched": offset(&unset.nvlinkCentricSched),
    "graphUsageMode": offset(&unset.graphUsageMode),
    "numRmaCtx": offset(&unset.numRmaCtx),
    "maxP2pPeers": offset(&unset.maxP2pPeers),
    "graphStreamOrdering": offset(&unset.graphStreamOrdering),
    "launchOrderImplicit": offset(&unset.launchOrderImplicit),
    "numRmaSig": offset(&unset.numRmaSig),
    "rmaEagerInit": offset(&unset.rmaEagerInit),
    "hostCftMode": offset(&unset.hostCftMode),
    "nvlsHostMode": offset(&unset.nvlsHostMode),
}


cdef void initialise(ncclConfig_t* config) noexcept:
    # The padding is unset too: a later NCCL puts a field there, and zero is a real setting.
    cdef size_t word
    for word in range(sizeof(ncclConfig_t) // sizeof(int)):
        (<int*>config)[word] = INT_MIN
    config.size = sizeof(ncclConfig_t)
    config.magic = MAGIC
    config.version = NEWEST_VERSION
    config.netName = config.commName = NULL


cdef const char* intern_forever(str text) except NULL:
    """NCCL and torch keep the pointer with no way to tell us when they are done."""
    cdef bytes data = interned.get(text)
    if data is None:
        data = interned[text] = text.encode("utf-8", "surrogateescape")
        Py_INCREF(data)  # outlive the table too, which interpreter shutdown clears
    return data


def has_magic(size_t address):
    """Whether a config starts here. The first 12 bytes must be readable."""
    return (<ncclConfig_t*>address).magic == MAGIC


cdef class ConfigStruct:
    def __cinit__(self):
        initialise(&self.own)
        self.memory = <char*>&self.own
        self.size = self.own.size
        self.version = self.own.version

    @staticmethod
    def over(size_t address, owner):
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
        cdef size_t size = min(foreign.size, sizeof(ncclConfig_t))
        if size < HEADER_BYTES or not is_readable(address + size - 1):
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
    def address(self):
        return <size_t>self.memory

    cdef char* place(self, field) except? NULL:
        # Size alone is not enough: some fields took over an older struct's padding.
        cdef size_t start = OFFSETS[field.c_name]
        cdef size_t width = sizeof(char*) if field.type is str else sizeof(int)
        if start + width > self.size or self.version < field.since:
            return NULL
        return self.memory + start

    def read(self, field):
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

    def write(self, field, value):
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
