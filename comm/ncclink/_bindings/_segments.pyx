"""NCCL's allocator as two C functions, from which torch's memory pools take their segments.

torch calls them while it holds its allocator's lock, so they must never wait for the GIL.
"""

from libc.stdlib cimport free, malloc
from posix.dlfcn cimport dlsym

from . import _linker, _newer


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)

cdef struct Segment:
    void* address
    void* context
    size_t serial
    Segment* older

cdef Segment* newest = NULL
cdef size_t count = 0
cdef pthread_mutex_t lock
pthread_mutex_init(&lock, NULL)

cdef int (*nccl_allocate)(void**, size_t) noexcept nogil
cdef int (*nccl_free)(void*) noexcept nogil
cdef int (*get_context)(void**) noexcept nogil
cdef int (*set_context)(void*) noexcept nogil
cdef int (*synchronize)() noexcept nogil


cdef Segment** link_to(void* address) noexcept nogil:
    """Needs the lock. The link is NULL for an address that is not ours."""
    cdef Segment** link = &newest
    while link[0] != NULL and link[0].address != address:
        link = &link[0].older
    return link


cdef void* allocate(size_t size, int _device, void* _stream) noexcept nogil:
    """torch has made the device current, and takes NULL to mean that it is out of memory."""
    global newest, count
    cdef Segment* segment = <Segment*>malloc(sizeof(Segment))
    if segment == NULL or nccl_allocate(&segment.address, size) != 0:
        free(segment)
        return NULL
    get_context(&segment.context)
    pthread_mutex_lock(&lock)
    count += 1
    segment.serial, segment.older = count, newest
    newest = segment
    pthread_mutex_unlock(&lock)
    return segment.address


cdef void release(void* address, size_t _size, int _device, void* _stream) noexcept nogil:
    """torch counts on this to wait for the GPU as cudaFree does, which ncclMemFree does not."""
    cdef void* previous = NULL
    pthread_mutex_lock(&lock)
    cdef Segment** link = link_to(address)
    cdef Segment* segment = link[0]
    link[0] = segment.older
    pthread_mutex_unlock(&lock)
    get_context(&previous)
    set_context(segment.context)
    synchronize()
    nccl_free(address)
    set_context(previous)
    free(segment)


def functions(str caller) -> tuple[int, int]:
    """The addresses of the function that allocates and of the one that frees. Needs a GPU."""
    _newer.require(caller, "ncclMemAlloc")
    cdef void* driver = <void*><size_t>_linker.open_library("libcuda.so.1")
    (<size_t*>&nccl_allocate)[0] = _newer.address_of("ncclMemAlloc")
    (<size_t*>&nccl_free)[0] = _newer.address_of("ncclMemFree")
    (<void**>&get_context)[0] = dlsym(driver, b"cuCtxGetCurrent")
    (<void**>&set_context)[0] = dlsym(driver, b"cuCtxSetCurrent")
    (<void**>&synchronize)[0] = dlsym(driver, b"cuCtxSynchronize")
    return <size_t>&allocate, <size_t>&release


def serial_of(size_t address) -> int:
    """Greater for a segment that was allocated later, and 0 for one from another allocator."""
    pthread_mutex_lock(&lock)
    cdef Segment* segment = link_to(<void*>address)[0]
    cdef size_t serial = 0 if segment == NULL else segment.serial
    pthread_mutex_unlock(&lock)
    return serial
