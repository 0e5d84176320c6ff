/* A torch process group needs tensors, and the dispatcher is the one stable way to hand a tensor
 * to Python. So its requests go to an operator that ncclink.ops implements there. */
#include "native.h"

int run_on_process_group(const Member *member, Request *request) {
    const Call *call = &request->call;
    const char *caller = request->caller;
    Tensor nothing = NULL;
    if (!request->send) TRY(allocate_empty(caller, &nothing));
    void *sizes = NULL; /* the dispatcher frees it */
    int failed = torch.new_list(0, &sizes);
    for (int i = 0; call->sizes && i < 2 * member->size && !failed; i++)
        failed = torch.append(sizes, call->sizes[i]);
    if (failed) {
        if (sizes) torch.delete_list(sizes);
        return release_tensor(nothing), torch_failed(caller, "make a list");
    }
    Value stack[] = {
        (Value)retain_tensor(nothing ? nothing : request->send),
        (Value)retain_tensor(nothing ? nothing : request->recv),
        member->key, request->number, call->op, call->root, call->source, (Value)sizes,
    };
    release_tensor(nothing);
    if (torch.dispatch("ncclink::_on_process_group", "", stack, TORCH_2_11))
        return torch_failed(caller, "reach the process group");
    return stack[0] ? -1 : 0; /* Python has set the failure */
}
