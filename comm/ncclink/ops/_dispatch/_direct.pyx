"""torch's C++ side, as far as an op needs it to go past the dispatcher.

Nothing else here may be used unless `is_plain` has been true.
"""

from libc.stdint cimport uint16_t, uint64_t

from .._calls._profiling cimport is_profiling

import torch

from ..torch._compat import bypass


cdef extern from "<stdbool.h>":
    ctypedef bint c_bool "bool"

cdef struct Functions:  # in the order of `Bypass.functions`
    object (*wrap)(Tensor)
    c_bool (*is_key_included)(uint16_t) noexcept
    c_bool (*has_function_mode)() noexcept
    c_bool (*is_grad_enabled)() noexcept
    Edge (*get_edge)(Tensor) noexcept  # which adds a reference
    void (*set_edge)(Tensor, Edge*) noexcept  # which takes one over
    c_bool (*requires_grad)(void*) noexcept

cdef Functions call
cdef size_t member_offset = 0, keys_offset
cdef bytes tracing_keys
cdef dict fx, forward_mode
cdef object fx_switch, level, NO_LEVEL = -1
cdef object PlainTensor = torch.Tensor, Parameter = torch.nn.Parameter
cdef dict is_ordinary = {}  # by a tensor's dispatch keys
cdef uint64_t latest_ordinary = <uint64_t>-1


cdef link(addresses):
    for slot, address in enumerate(addresses):
        (<size_t*>&call)[slot] = address


if (found := bypass.find()) is not None:
    link(found.functions)
    member_offset, keys_offset, tracing_keys = found.member, found.keys, found.tracing_keys
    (fx, fx_switch), (forward_mode, level) = found.fx_switch, found.forward_level


cdef Tensor handle_of(x) noexcept:
    return <Tensor>(<char*><void*>x + member_offset)


cdef inline char* implementation_of(x) noexcept:
    return (<char**>handle_of(x))[0]


cdef bint is_plain(x) except -1:
    """Whether the dispatcher would only pass a call on `x` to its kernel."""
    cdef unsigned char key
    if not member_offset or (type(x) is not PlainTensor and type(x) is not Parameter):
        return False
    if is_profiling() or call.has_function_mode():
        return False
    for key in tracing_keys:
        if call.is_key_included(key):
            return False
    if fx.get(fx_switch, True) is not None or forward_mode.get(level) is not NO_LEVEL:
        return False
    return has_ordinary_keys(x)


cdef bint has_ordinary_keys(x) except -1:
    global latest_ordinary
    keys = (<uint64_t*>(implementation_of(x) + keys_offset))[0]
    if keys != latest_ordinary:
        if keys not in is_ordinary:
            is_ordinary[keys] = bypass.has_ordinary_keys(x)
        if not is_ordinary[keys]:
            return False
        latest_ordinary = keys
    return True


cdef bint is_grad_enabled() noexcept:
    return call.is_grad_enabled()


cdef bint needs_grad(x) noexcept:
    return call.is_grad_enabled() and call.requires_grad(implementation_of(x))


cdef object wrap(Tensor result):
    """Leaves the handle empty."""
    return call.wrap(result)


cdef Edge borrow_edge(y) noexcept:
    """The edge from `y` to its node. It holds no reference, so that node itself can keep it."""
    cdef Edge edge = call.get_edge(handle_of(y))
    cdef Edge spent = edge
    call.set_edge(handle_of(y), &spent)  # `y` gives up the same reference for it
    return edge


cdef object new_anchor(ctx, Edge borrowed, device):
    """An empty tensor whose backward runs the node of `ctx`, with None for its gradient.

    That edge is the result's own, so the user's hooks would take any other gradient for real.
    """
    with found.below_transforms():
        output = torch.empty(0, dtype=torch.float32, device=device)
        if not issubclass(type(output), PlainTensor):
            raise TypeError(f"a torch mode made a {type(output).__name__} in place of a tensor")
        ctx.name()  # raises if the node is gone, as it can be when it is called by hand
        call.set_edge(handle_of(output), &borrowed)
        call.get_edge(handle_of(output))  # the reference that it was to take over
        output.grad_fn.materialize_grads = False  # under compiled autograd, `ctx` is a stand-in
        return found.no_gradient()(output)
