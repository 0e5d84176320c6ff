// Two ranks in a program with no Python: an op through the dispatcher, then an AOTInductor package.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/full.h>
#include <link.h>
#include <sys/wait.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "nccl_abi.h"
#include "ncclink_ops.h"

extern "C" int ncclGetUniqueId(ncclUniqueId *), ncclCommDestroy(struct ncclComm *);
extern "C" int ncclCommInitRank(struct ncclComm **, int, ncclUniqueId, int);

#define REQUIRE(condition) \
    if (!(condition)) return std::fprintf(stderr, "failed: %s\n", #condition), 1

static at::Tensor call(const char *name, std::vector<c10::IValue> stack) {
    c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(&stack);
    return stack.empty() ? at::Tensor() : stack[0].toTensor();
}

static bool fails_with(const char *text, std::vector<c10::IValue> stack) {
    try {
        call("ncclink::broadcast", stack);
    } catch (const c10::Error &error) {
        return std::strstr(error.what(), text);
    }
    return false;
}

static int is_python(dl_phdr_info *library, size_t, void *) {
    return std::strstr(basename(library->dlpi_name), "python") != nullptr;
}

static int run(int rank, ncclUniqueId id, const char *package) {
    struct ncclComm *comm = nullptr;
    REQUIRE(ncclCommInitRank(&comm, 2, id, rank) == 0);
    REQUIRE(ncclinkOpsBind("tp", nullptr, nullptr) != 0 && *ncclinkOpsLastError());
    REQUIRE(ncclinkOpsBind("tp", comm, nullptr) == 0);

    at::Tensor x = at::full({2, 3}, rank + 1.0f);
    std::printf("sum %g\n", call("ncclink::all_reduce", {x.t(), "tp", 2, "sum"})[0][0].item<float>());
    call("ncclink::barrier", {"tp", 2});
    at::Tensor result = torch::inductor::AOTIModelPackageLoader(package).run({x})[0];
    std::printf("package %g\n", result.sum().item<float>());

    REQUIRE(fails_with("root=2 is out of range", {x, "tp", 2, 2}));
    ncclinkOpsUnbind(comm);
    REQUIRE(fails_with("no open group has the name 'tp'", {x, "tp", 2, 0}));
    REQUIRE(!dl_iterate_phdr(is_python, nullptr));
    return ncclCommDestroy(comm);
}

int main(int, char **arguments) {
    ncclUniqueId id;
    int status = 0;
    REQUIRE(ncclGetUniqueId(&id) == 0);
    pid_t child = fork();
    alarm(120);
    int failed = run(child == 0, id, arguments[1]);
    if (child) waitpid(child, &status, 0);
    return failed || status;
}
