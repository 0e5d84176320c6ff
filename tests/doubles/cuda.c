/* A stand-in for the public CUDA calls that torch and ncclink make, driver and runtime in one
 * file. Device memory is host memory, kernels do nothing, and a stream is idle unless a test or
 * the unkind NCCL stalls it. Using a destroyed stream ends the process. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID_VALUE = 1, INVALID_DEVICE = 101, NO_CONTEXT = 201, WRONG_DEVICE = 400,
       NOT_READY = 600, CAPTURED_EVENT = 907, MAX_DEVICES = 8 };

typedef struct { int device, destroyed, capturing; long stalled_in; } Stream;
typedef struct { int device, captured; long stalled_in; } Event;
typedef struct Block { struct Block *next; char *start; size_t size; int device; } Block;

/* Tests read and write these. */
int standin_compute_major = 9;
long standin_events_created, standin_events_recorded, standin_stream_waits, standin_forbidden_in_capture;
void *standin_latest_copy_stream;
_Atomic int standin_open_devices = -1; /* a bit for each device that has a context */

static _Atomic long epoch = 1; /* what stalled in an earlier epoch has completed */
static Stream default_streams[MAX_DEVICES];
static _Thread_local Stream per_thread_stream;
static char contexts[MAX_DEVICES];
static _Thread_local char *context;
static _Atomic int captures;
static _Thread_local int capture_mode; /* 0 is global, and 2 relaxed */
static Block *blocks;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

static int device_count(void) {
    const char *text = getenv("STANDIN_GPUS");
    return text ? atoi(text) : 2;
}

static int current(void) { return context ? context - contexts : 0; }

static Stream *resolve(Stream *stream) {
    if ((uintptr_t)stream <= 2) {
        stream = (uintptr_t)stream == 2 ? &per_thread_stream : &default_streams[current()];
        return stream->device = current(), stream;
    }
    if (!stream->destroyed) return stream;
    fprintf(stderr, "CUDA stand-in: stream %p was used after it was destroyed\n", (void *)stream);
    abort();
}

void standin_stall(Stream *stream) { resolve(stream)->stalled_in = epoch; }
void standin_complete_all(void) { epoch++; }
int standin_is_capturing(Stream *stream) { return resolve(stream)->capturing; }

void standin_set_capturing(Stream *stream, int on) {
    captures += on - resolve(stream)->capturing;
    resolve(stream)->capturing = on;
}

/* For a call that would invalidate a capture in any thread. */
static void unsafe_in_capture(void) { standin_forbidden_in_capture += captures && capture_mode != 2; }

/* ---- Driver ---- */

int cuInit(void) { return device_count() ? OK : 100; }
int cuDriverGetVersion(int *version) { return *version = 13000, OK; }
int cuGetErrorName(int error, const char **name) { return (void)error, *name = "STANDIN_ERROR", OK; }
int cuDeviceGetCount(int *count) { return *count = device_count(), OK; }
int cuCtxGetCurrent(char **out) { return *out = context, OK; }
int cuCtxSetCurrent(char *next) { return context = next, OK; }
int cuCtxGetDevice(int *device) { return context ? (*device = current(), OK) : NO_CONTEXT; }

int cuDeviceGet(int *device, int index) { return *device = index, OK; }

int cuDeviceGetName(char *name) { return strcpy(name, "CUDA stand-in"), OK; }
int cuDeviceTotalMem_v2(size_t *bytes) { return *bytes = 1ul << 34, OK; }

int cuGetProcAddress_v2(const char *name, void **function) {
    return *function = dlsym(RTLD_DEFAULT, name), OK;
}

int cuDeviceGetAttribute(int *value, int attribute) {
    return *value = attribute == 75 ? standin_compute_major : 0, OK;
}

int cuDevicePrimaryCtxRetain(char **out, int device) {
    if (device < 0 || device >= device_count()) return INVALID_DEVICE;
    standin_open_devices |= 1 << device;
    return *out = contexts + device, OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    return *flags = 0, *active = standin_open_devices >> device & 1, OK;
}

static int create_stream(Stream **out) {
    *out = calloc(1, sizeof **out);
    return (*out)->device = current(), OK;
}

static int create_event(Event **out) {
    standin_events_created++;
    *out = calloc(1, sizeof **out);
    return (*out)->device = current(), OK;
}

static int allocate(char **out, size_t size) {
    Block *block = malloc(sizeof *block);
    *out = aligned_alloc(4096, (size + 4095) / 4096 * 4096);
    pthread_mutex_lock(&blocks_lock);
    *block = (Block){blocks, *out, size, current()};
    blocks = block;
    pthread_mutex_unlock(&blocks_lock);
    return OK;
}

/* Unlike the runtime, the driver never picks a context by itself. */
int cuStreamCreate(Stream **out) { return context ? create_stream(out) : NO_CONTEXT; }
int cuEventCreate(Event **out) { return context ? create_event(out) : NO_CONTEXT; }
int cuMemAlloc_v2(char **out, size_t size) {
    return unsafe_in_capture(), context ? allocate(out, size) : NO_CONTEXT;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous = capture_mode;
    return capture_mode = *mode, *mode = previous, OK;
}

int cuCtxSynchronize(void) {
    standin_forbidden_in_capture += captures > 0;
    while (resolve(NULL)->stalled_in == epoch) usleep(1000);
    return OK;
}

static int record_event(Event *event, Stream *given) {
    Stream *stream = resolve(given);
    if (stream->device != event->device) return WRONG_DEVICE;
    event->captured = stream->capturing;
    return event->stalled_in = stream->stalled_in, OK;
}

/* Only ncclink uses the driver's form. */
int cuEventRecord(Event *event, Stream *stream) {
    return standin_events_recorded++, record_event(event, stream);
}

int cuEventQuery(Event *event) {
    unsafe_in_capture();
    return event->captured ? CAPTURED_EVENT : event->stalled_in == epoch ? NOT_READY : OK;
}

int cuStreamWaitEvent(Stream *stream, Event *event) {
    standin_stream_waits++;
    standin_forbidden_in_capture += event->captured != resolve(stream)->capturing;
    if (event->stalled_in == epoch) standin_stall(stream);
    return OK;
}

int cuStreamIsCapturing(Stream *stream, int *status) {
    return *status = resolve(stream)->capturing, OK;
}

int cuPointerGetAttribute(int *value, int attribute, char *pointer) {
    int result = INVALID_VALUE;
    pthread_mutex_lock(&blocks_lock);
    for (Block *block = blocks; block; block = block->next) {
        if (pointer < block->start || pointer >= block->start + block->size) continue;
        *value = attribute == 9 ? block->device : 2; /* the ordinal, or "device memory" */
        result = OK;
    }
    pthread_mutex_unlock(&blocks_lock);
    return result;
}

/* ---- Runtime ---- */

#define SAME_AS(name, other) int name() __attribute__((alias(#other)));
static int succeed(void) { return OK; }

SAME_AS(cudaDriverGetVersion, cuDriverGetVersion)
SAME_AS(cudaRuntimeGetVersion, cuDriverGetVersion)
SAME_AS(cudaGetDeviceCount, cuDeviceGetCount)
SAME_AS(cudaDeviceGetAttribute, cuDeviceGetAttribute)
SAME_AS(cudaMalloc, allocate)
SAME_AS(cudaStreamCreate, create_stream)
SAME_AS(cudaStreamCreateWithFlags, create_stream)
SAME_AS(cudaStreamCreateWithPriority, create_stream)
SAME_AS(cudaEventCreateWithFlags, create_event)
SAME_AS(cudaEventRecord, record_event)
SAME_AS(cudaEventRecordWithFlags, record_event)
SAME_AS(cudaEventQuery, cuEventQuery)
SAME_AS(cudaStreamWaitEvent, cuStreamWaitEvent)
SAME_AS(cudaStreamIsCapturing, cuStreamIsCapturing)
SAME_AS(cudaStreamGetCaptureInfo, cuStreamIsCapturing)
SAME_AS(cudaEventDestroy, succeed)
SAME_AS(cudaGetLastError, succeed)
SAME_AS(cudaPeekAtLastError, succeed)
SAME_AS(cudaLaunchKernel, succeed)
SAME_AS(__cudaLaunchKernel, succeed)
SAME_AS(__cudaGetKernel, succeed)
SAME_AS(cudaThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode)
SAME_AS(cudaDeviceSynchronize, succeed)

int cudaGetDevice(int *device) { return *device = current(), OK; }
int cudaSetDevice(int device) { return cuDevicePrimaryCtxRetain(&context, device); }
int cudaStreamDestroy(Stream *stream) { return resolve(stream)->destroyed = 1, OK; }
int cudaStreamQuery(Stream *stream) { return resolve(stream)->stalled_in == epoch ? NOT_READY : OK; }
int cudaDeviceGetStreamPriorityRange(int *low, int *high) { return *low = 0, *high = -3, OK; }
int cudaMemGetInfo(size_t *unused, size_t *total) { return *unused = *total = 1ul << 34, OK; }
int cudaMemcpy(void *to, const void *from, size_t size) { return memmove(to, from, size), OK; }
int cudaMemset(void *to, int value, size_t size) { return memset(to, value, size), OK; }
SAME_AS(cudaMemcpyAsync, cudaMemcpy)
SAME_AS(cudaMemsetAsync, cudaMemset)

int cuMemcpyAsync(void *to, const void *from, size_t size, Stream *stream) {
    return standin_latest_copy_stream = stream, cudaMemcpy(to, from, size);
}

int cudaStreamSynchronize(Stream *stream) {
    while (cudaStreamQuery(stream) == NOT_READY) usleep(1000);
    return OK;
}

int cudaEventSynchronize(Event *event) {
    while (cuEventQuery(event) == NOT_READY) usleep(1000);
    return OK;
}

int cudaFree(char *pointer) {
    pthread_mutex_lock(&blocks_lock);
    for (Block *block = blocks; block; block = block->next)
        if (block->start == pointer) block->size = 0;
    pthread_mutex_unlock(&blocks_lock);
    return free(pointer), OK;
}

SAME_AS(cuMemFree_v2, cudaFree)

/* The start of cudaDeviceProp, which CUDA 12 and 13 share as far as these members go. */
int cudaGetDeviceProperties(char *properties) {
    memset(properties, 0, 400);
    strcpy(properties, "CUDA stand-in");
    *(size_t *)(properties + 288) = 1ul << 34;          /* totalGlobalMem */
    *(int *)(properties + 308) = 32;                    /* warpSize */
    *(int *)(properties + 360) = standin_compute_major; /* major */
    return OK;
}
SAME_AS(cudaGetDeviceProperties_v2, cudaGetDeviceProperties)
