// Devices, contexts and versions.
#include <dlfcn.h>

#include "device.hpp"

#pragma GCC visibility push(default)
extern "C" {  // tests read and write these
int standin_compute_major = 9;
std::atomic<int> standin_open_devices{-1};  // a bit for each device that has a context
}
#pragma GCC visibility pop

static const size_t MEMORY_BYTES = 1ul << 34;
static char contexts[MAX_DEVICES];
static thread_local char *context __attribute__((tls_model("initial-exec")));

static int device_count() {
    const char *text = getenv("STANDIN_GPUS");
    return text ? atoi(text) : 2;
}

int current_device() { return context ? context - contexts : 0; }
bool has_context() { return context; }

void fail_the_test(const std::string &message) {
    fprintf(stderr, "CUDA stand-in: %s\n", message.c_str());
    abort();
}

API int cuInit() { return device_count() ? OK : NO_DEVICE; }
API int cuDriverGetVersion(int *version) { return *version = 13000, OK; }
API int cuDeviceGetCount(int *count) { return *count = device_count(), OK; }
API int cuCtxGetCurrent(char **out) { return *out = context, OK; }
API int cuCtxSetCurrent(char *next) { return context = next, OK; }
API int cuCtxGetDevice(int *out) { return context ? (*out = current_device(), OK) : NO_CONTEXT; }
API int cuDeviceGet(int *device, int index) { return *device = index, OK; }
API int cuDeviceGetName(char *name) { return strcpy(name, "CUDA stand-in"), OK; }
API int cuDeviceTotalMem_v2(size_t *bytes) { return *bytes = MEMORY_BYTES, OK; }

API int cuGetErrorName(int error, const char **name) {
    static thread_local char text[32];
    return sprintf(text, "STANDIN_ERROR_%d", error), *name = text, OK;
}

API int cuGetProcAddress_v2(const char *name, void **function) {
    return *function = dlsym(RTLD_DEFAULT, name), OK;
}

API int cuDeviceGetAttribute(int *value, int attribute) {
    enum { MOST_THREADS = 1, WARP_SIZE = 10, PROCESSORS = 16, COMPUTE_MAJOR = 75 };
    *value = attribute == MOST_THREADS ? 1024 : attribute == WARP_SIZE ? 32 : attribute == PROCESSORS;
    if (attribute == COMPUTE_MAJOR) *value = standin_compute_major;
    return OK;
}

API int cuDevicePrimaryCtxRetain(char **out, int device) {
    if (device < 0 || device >= device_count()) return INVALID_DEVICE;
    standin_open_devices |= 1 << device;
    return *out = contexts + device, OK;
}

API int cuDevicePrimaryCtxRelease(int) { return OK; } /* the runtime's own hold keeps it alive */

API int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    return *flags = 0, *active = standin_open_devices >> device & 1, OK;
}

API int cudaGetDevice(int *device) { return *device = current_device(), OK; }
API int cudaSetDevice(int device) { return cuDevicePrimaryCtxRetain(&context, device); }
API int cudaGetLastError() { return OK; }
API int cudaDeviceGetStreamPriorityRange(int *low, int *high) { return *low = 0, *high = -3, OK; }
API int cudaDeviceCanAccessPeer(int *can) { return *can = 1, OK; }

API int cudaMemGetInfo(size_t *unused, size_t *total) {
    return *unused = *total = MEMORY_BYTES, cudaSetDevice(current_device());
}

// The start of cudaDeviceProp, which CUDA 12 and 13 share as far as these members go.
API int cudaGetDeviceProperties(char *properties) {
    memset(properties, 0, 400);
    strcpy(properties, "CUDA stand-in");
    *(size_t *)(properties + 288) = MEMORY_BYTES;        // totalGlobalMem
    *(int *)(properties + 308) = 32;                     // warpSize
    *(int *)(properties + 360) = standin_compute_major;  // major
    return OK;
}

SAME_AS(cuGetErrorString, cuGetErrorName)
SAME_AS(cudaDriverGetVersion, cuDriverGetVersion)
SAME_AS(cudaRuntimeGetVersion, cuDriverGetVersion)
SAME_AS(cudaGetDeviceCount, cuDeviceGetCount)
SAME_AS(cudaDeviceGetAttribute, cuDeviceGetAttribute)
SAME_AS(cudaGetDeviceProperties_v2, cudaGetDeviceProperties)
SAME_AS(cudaPeekAtLastError, cudaGetLastError)
SAME_AS(cudaDeviceEnablePeerAccess, cudaGetLastError)
