from .._bindings._operators cimport Tensor

cdef struct Edge:  # torch's: a counted reference to a node, and the number of one of its outputs
    void* opaque[8]

cdef Tensor handle_of(x) noexcept
cdef bint is_plain(x) except -1
cdef bint is_grad_enabled() noexcept
cdef bint needs_grad(x) noexcept
cdef object wrap(Tensor result)
cdef Edge borrow_edge(y) noexcept
cdef object new_anchor(ctx, Edge borrowed, device)
