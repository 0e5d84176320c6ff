// Launching kernels. A module is a shared library from `simulated/cupy_kernels.py`.
#include <dlfcn.h>
#include <unistd.h>

#include "device.hpp"

// torch's own kernels are machine code for a GPU. The simulated GPU must have replaced them all.
API int cudaLaunchKernel() {
    static bool must_compute = getenv("STANDIN_SIMULATES");
    if (must_compute) fail_the_test("one of torch's kernels has no twin, and would do nothing");
    return OK;
}

API int __cudaGetKernel() { return OK; }
SAME_AS(__cudaLaunchKernel, cudaLaunchKernel)
SAME_AS(cudaLaunchKernelExC, cudaLaunchKernel)

API int standin_sleep(void *stream, long microseconds) {
    auto work = std::make_shared<Work>();
    work->run = [=] { usleep(microseconds); };
    Locked lock;
    return submit(lock, resolve(stream), std::move(work));
}

API int cuModuleLoadData(void **module, const char *path) {
    if (!(*module = dlopen(path, RTLD_NOW))) fail_the_test(dlerror());
    return OK;
}

API int cuModuleUnload() { return OK; }

using Launcher = int(const unsigned *grid_and_block, void *stream, void **arguments);

API int cuModuleGetFunction(Launcher **function, void *module, const char *name) {
    *function = (Launcher *)dlsym(module, (std::string("launch_") + name).c_str());
    return *function ? OK : NOT_FOUND;
}

API int cuLaunchKernel(Launcher *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                       unsigned block_x, unsigned block_y, unsigned block_z, unsigned, void *stream,
                       void **arguments) {
    const unsigned sizes[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z};
    return function(sizes, stream, arguments);
}
