"""The few CUDA calls that ncclink makes.

They go to the driver, which every GPU machine has and on which every CUDA runtime in the process
sits: a runtime's current device is the device of the driver's current context.

Once a stream's queue is full, recording an event on it blocks, and any other call can then wait for
the context's lock. So calls about events release the GIL.
"""

cimport cython
from libc.string cimport memcpy
from posix.dlfcn cimport dlsym

from functools import partial

from .._base._errors import Error
from .._base._waiting import Deadline, run_on_helper
from . import _linker

cdef enum:
    NOT_READY = 600
    CAPTURE_IMPLICIT = 906
    RELAXED_CAPTURE = 2
    EVENT_WITHOUT_TIMING = 2
    STREAM_NON_BLOCKING = 1
    COMPUTE_CAPABILITY_MAJOR = 75
    POINTER_MEMORY_TYPE = 2
    POINTER_DEVICE = 9
    HOST_MEMORY = 1

cdef struct Driver:
    int (*init)(unsigned) noexcept nogil
    int (*error_name)(int, const char**) noexcept nogil
    int (*device_count)(int*) noexcept nogil
    int (*device_attribute)(int*, int, int) noexcept nogil
    int (*retain_context)(void**, int) noexcept nogil
    int (*get_context)(void**) noexcept nogil
    int (*set_context)(void*) noexcept nogil
    int (*context_device)(int*) noexcept nogil
    int (*create_event)(void**, unsigned) noexcept nogil
    int (*record_event)(void*, void*) noexcept nogil
    int (*query_event)(void*) noexcept nogil
    int (*create_stream)(void**, unsigned) noexcept nogil
    int (*wait_event)(void*, void*, unsigned) noexcept nogil
    int (*is_capturing)(void*, int*) noexcept nogil
    int (*allocate)(size_t*, size_t) noexcept nogil
    int (*pointer_attribute)(void*, int, size_t) noexcept nogil
    int (*exchange_capture_mode)(int*) noexcept nogil
    # Few programs need these, so they are bound on first use.
    int (*context_state)(int, unsigned*, int*) noexcept nogil
    int (*free)(size_t) noexcept nogil
    int (*synchronize)() noexcept nogil
    int (*copy)(size_t, size_t, size_t, void*) noexcept nogil

cdef Driver driver
cdef int gpus = 0
cdef dict devices = {}


cdef bint bind(size_t library, void* slot, const char* name) noexcept:
    cdef void* function = dlsym(<void*>library, name)
    memcpy(slot, &function, sizeof(function))
    return function != NULL


cdef bint bind_all(size_t library) noexcept:
    bind(library, &driver.exchange_capture_mode, b"cuThreadExchangeStreamCaptureMode")
    return (
        bind(library, &driver.init, b"cuInit")
        and bind(library, &driver.error_name, b"cuGetErrorName")
        and bind(library, &driver.device_count, b"cuDeviceGetCount")
        and bind(library, &driver.device_attribute, b"cuDeviceGetAttribute")
        and bind(library, &driver.retain_context, b"cuDevicePrimaryCtxRetain")
        and bind(library, &driver.get_context, b"cuCtxGetCurrent")
        and bind(library, &driver.set_context, b"cuCtxSetCurrent")
        and bind(library, &driver.context_device, b"cuCtxGetDevice")
        and bind(library, &driver.create_event, b"cuEventCreate")
        and bind(library, &driver.record_event, b"cuEventRecord")
        and bind(library, &driver.query_event, b"cuEventQuery")
        and bind(library, &driver.create_stream, b"cuStreamCreate")
        and bind(library, &driver.wait_event, b"cuStreamWaitEvent")
        and bind(library, &driver.is_capturing, b"cuStreamIsCapturing")
        and bind(library, &driver.allocate, b"cuMemAlloc_v2")
        and bind(library, &driver.pointer_attribute, b"cuPointerGetAttribute")
    )


cdef inline int set_capture_mode(int mode) noexcept nogil:
    """Returns the thread's previous mode. While any stream is being captured, CUDA forbids queries
    and allocations in every mode but the relaxed one. Ours never concern the captured work.
    """
    if driver.exchange_capture_mode != NULL:
        driver.exchange_capture_mode(&mode)
    return mode


cdef int bind_late(void* slot, const char* name) except -1:
    if (<void**>slot)[0] == NULL and not bind(_linker.loaded_library("libcuda.so.1"), slot, name):
        raise Error(f"the CUDA driver lacks {name.decode()}")
    return 0


cdef int check(int result, str action) except -1:
    if result == 0:
        return 0
    cdef const char* name = NULL
    driver.error_name(result, &name)
    raise Error(f"CUDA could not {action}: {name.decode() if name != NULL else result}")


def device_count(bint load=True) -> int:
    """The number of GPUs: 0 with no driver. With `load=False`, only a loaded driver counts."""
    global gpus
    cdef int count = 0
    if gpus:
        return gpus
    try:
        library = (_linker.open_library if load else _linker.loaded_library)("libcuda.so.1")
    except OSError:
        return 0
    if library and bind_all(library):
        with nogil:
            if driver.init(0) == 0:
                driver.device_count(&count)
        gpus = count
    return gpus


def current_device() -> int:
    cdef int index = 0
    return index if gpus and driver.context_device(&index) == 0 else 0


def locate_pointer(size_t pointer) -> int | None:
    """The GPU that holds this memory, -1 for host memory, or None with no driver to ask."""
    cdef int memory_type = HOST_MEMORY, index = -1
    if not gpus:
        return None
    if driver.pointer_attribute(&memory_type, POINTER_MEMORY_TYPE, pointer) == 0:
        if memory_type != HOST_MEMORY:
            driver.pointer_attribute(&index, POINTER_DEVICE, pointer)
    return index


def is_in_use(int index) -> bool:
    """Whether this process has a context on that GPU. Asking creates none."""
    cdef unsigned flags = 0
    cdef int active = 0
    if gpus:
        bind_late(&driver.context_state, b"cuDevicePrimaryCtxGetState")
        driver.context_state(index, &flags, &active)
    return active != 0


def open_device(int index) -> Device | None:
    """The GPU with this index, or None where there are no GPUs."""
    if not gpus:
        return None
    if index in devices:
        return devices[index]
    cdef Device device = Device()
    device.index = index
    device.spare_events = []
    device.spare_scratch = []
    device.spare_buffers = []
    with nogil:
        result = driver.retain_context(&device.context, index)
    check(result, f"open device {index}")
    check(
        driver.device_attribute(&device.compute_major, COMPUTE_CAPABILITY_MAJOR, index),
        f"describe device {index}",
    )
    return devices.setdefault(index, device)


@cython.final
cdef class Device:
    """One GPU. What it lends is pooled and never freed, since freeing can wait for the GPU."""

    def make_current(self) -> None:
        check(driver.set_context(self.context), f"make device {self.index} current")

    def synchronize(self) -> None:
        """Waits for all the device's work, with no limit, and leaves it current."""
        bind_late(&driver.synchronize, b"cuCtxSynchronize")
        self.make_current()
        with nogil:
            driver.synchronize()

    cdef void* enter(self) noexcept:
        """Makes this device current, and returns what `leave` needs to undo that."""
        cdef void* previous = NULL
        driver.get_context(&previous)
        if previous != self.context:
            driver.set_context(self.context)
        return previous

    cdef void leave(self, void* previous) noexcept:
        if previous != self.context:
            driver.set_context(previous)

    cdef void* take_event(self) except NULL:
        cdef void* event = NULL
        if self.spare_events:
            return <void*><size_t>self.spare_events.pop()
        with nogil:
            result = driver.create_event(&event, EVENT_WITHOUT_TIMING)
        check(result, "create an event")
        return event

    cdef int return_event(self, void* event) except -1:
        self.spare_events.append(<size_t>event)
        return 0

    cpdef int order(self, size_t first, size_t then) except -1:
        """Makes stream `then` wait for what stream `first` holds now."""
        cdef void* event
        cdef void* previous = self.enter()
        try:
            event = self.take_event()
            record(event, first)
            with nogil:
                result = driver.wait_event(<void*>then, event, 0)
            check(result, "order two streams")
            self.return_event(event)
        finally:
            self.leave(previous)
        return 0

    def take_scratch(self) -> tuple[int, int]:
        """A private stream and a few bytes of device memory, as (stream, pointer)."""
        cdef void* stream = NULL
        cdef size_t pointer = 0
        if self.spare_scratch:
            return self.spare_scratch.pop()
        cdef void* previous = self.enter()
        with nogil:
            mode = set_capture_mode(RELAXED_CAPTURE)
            result = driver.create_stream(&stream, STREAM_NON_BLOCKING)
            if result == 0:
                result = driver.allocate(&pointer, 8)
            set_capture_mode(mode)
        self.leave(previous)
        check(result, "prepare a barrier")
        return <size_t>stream, pointer

    def return_scratch(self, scratch: tuple[int, int]) -> None:
        self.spare_scratch.append(scratch)

    def take_buffer(self, size_t size, deadline: Deadline) -> tuple[int, int]:
        """At least `size` bytes of device memory, as (pointer, size). It replaces a smaller one."""
        cdef size_t pointer = 0
        if self.spare_buffers:
            spare = self.spare_buffers.pop()
            if spare[1] >= size:
                return spare
            run_on_helper(partial(self._free, spare[0]), deadline, "the device's work to end")
        cdef void* previous = self.enter()
        with nogil:
            mode = set_capture_mode(RELAXED_CAPTURE)
            result = driver.allocate(&pointer, size)
            set_capture_mode(mode)
        self.leave(previous)
        check(result, f"allocate {size} bytes")
        return pointer, size

    def _free(self, size_t pointer, _abandoned: object) -> None:
        bind_late(&driver.free, b"cuMemFree_v2")
        self.make_current()
        with nogil:
            mode = set_capture_mode(RELAXED_CAPTURE)
            driver.free(pointer)
            set_capture_mode(mode)

    def return_buffer(self, buffer: tuple[int, int]) -> None:
        self.spare_buffers.append(buffer)

    cpdef int copy(self, size_t target, size_t source, size_t size, size_t stream) except -1:
        """Between any two kinds of memory. With pageable memory it may wait for the stream."""
        bind_late(&driver.copy, b"cuMemcpyAsync")
        cdef void* previous = self.enter()
        with nogil:
            result = driver.copy(target, source, size, <void*>stream)
        self.leave(previous)
        return check(result, "copy memory")


cdef int record(void* event, size_t stream) except -1:
    with nogil:
        result = driver.record_event(event, <void*>stream)
    return check(result, "record an event")


cdef int has_happened(void* event) except -1:
    with nogil:
        mode = set_capture_mode(RELAXED_CAPTURE)
        result = driver.query_event(event)
        set_capture_mode(mode)
    if result == NOT_READY:
        return 0
    check(result, "finish the work on a stream")
    return 1


@cython.no_gc
@cython.final
cdef class Event:
    """The end of the work that `stream` holds now. Any thread may ask about it or drop it."""

    cdef Device gpu
    cdef void* event
    cdef readonly bint is_captured  # it then never happens, and CUDA forbids asking

    def __cinit__(self, Device gpu not None, size_t stream) -> None:
        cdef void* previous = gpu.enter()
        try:
            self.gpu, self.event = gpu, gpu.take_event()
            record(self.event, stream)
            self.is_captured = is_capturing(stream)
        finally:
            gpu.leave(previous)

    def __dealloc__(self) -> None:
        if self.event != NULL:
            self.gpu.return_event(self.event)

    def is_done(self) -> bool:
        """Unlike torch's `query`, it cannot invalidate a capture that another thread is making."""
        return bool(has_happened(self.event))

    def order(self, size_t then) -> None:
        """Makes stream `then` wait for it."""
        cdef void* previous = self.gpu.enter()
        with nogil:
            result = driver.wait_event(<void*>then, self.event, 0)
        self.gpu.leave(previous)
        check(result, "order two streams")


cpdef bint is_capturing(size_t stream) except -1:
    cdef int status = 0, result
    if stream > LEGACY_STREAM and (result := driver.is_capturing(<void*>stream, &status)):
        check(result, "use the stream")
    return status != 0


cdef bint default_stream_is_forbidden() noexcept:
    """True while a stream that synchronises with it is being captured."""
    cdef int status = 0
    return driver.is_capturing(<void*>LEGACY_STREAM, &status) == CAPTURE_IMPLICIT
