"""Tells an op's kernel which pass the op belongs to, for the ranks to compare.

Only eager code can be sure of that. A traced graph may hold backward ops and run in no backward
pass at all, so its ops have no role, and fit any.

Nor have ops in a hook, in a user's own backward or in a reentrant checkpoint's second run, or a
communicator's own calls. The backward of `copy_to` cannot tell its forward op.
"""

cimport cython
from cpython.object cimport PyObject

from ..._bindings._call cimport BACKWARD, FORWARD, RECOMPUTED, UNLABELLED

from ...torch._compat import backward_passes, derivatives


cdef extern from *:
    """
    static __thread PyObject *innermost_role; /* its `with` block keeps it alive */
    """
    PyObject* innermost_role

cdef object pass_or_none = backward_passes.pass_or_none


cdef Role current_role():
    return None if innermost_role == NULL else <Role>innermost_role


@cython.final
cdef class Role:
    """A context manager, for the one op that runs inside it."""

    def __enter__(self) -> None:
        global innermost_role
        self.outer, innermost_role = current_role(), <PyObject*>self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        global innermost_role
        innermost_role = NULL if self.outer is None else <PyObject*>self.outer


def role_here() -> Role:
    """For an op that the user calls. In a hook, or in a backward of their own, it is unknown."""
    cdef Role role = Role.__new__(Role)
    running = pass_or_none()
    if running is None:
        role.label = UNLABELLED
    elif running < 0:
        role.label = FORWARD
    else:
        role.label = RECOMPUTED if derivatives.is_in_checkpoint() else UNLABELLED
    return role


def backward_of(turn: object) -> Role:
    """For the backward of the op that has this `Turn`, which may be None."""
    cdef Role role = Role.__new__(Role)
    role.label = BACKWARD
    if turn is not None and turn.in_ledger is not None:
        role.details[0], role.details[1] = turn.in_ledger
    return role
