"""Makes backward ops run in the reverse of the order in which their forward ops started.

NCCL matches calls by their order alone, so two ranks that differ would swap gradients. Autograd
runs the ready node with the highest number first, which gives our order only while one thread makes
all the nodes and one thread runs them. Each op therefore has a `Turn`, and is postponed or refused
if autograd reaches it while a later op of the same pass has not run.

Edges from each op to the one before would enforce the order too, but backward would then enter
graphs that the loss does not use, such as those of other microbatches.
"""

cimport cython

from .._dispatch._roles cimport Role, current_role

import weakref
from typing import Any

from ..._base._errors import Error
from ...torch._compat import backward_passes, derivatives
from .._dispatch import _group_names

cdef void* latest = NULL  # the live turns form a list, which does not keep them alive
cdef object current_pass = backward_passes.current_pass
cdef long long count = 0, hidden_ops = 0
cdef enum:
    REMEMBERED_PASSES = 16  # a hook can run more passes through a graph while one is under way


def note_op(x: object) -> None:
    """Notes an op that has no turn, but for which backward may communicate all the same.

    That is so inside a user's `autograd.Function`, and inside a checkpoint, which may repeat it.
    """
    global hidden_ops
    if derivatives.is_in_function_or_checkpoint():
        hidden_ops += 1
        if getattr(x, "is_cuda", False):
            backward_passes.stay_on_calling_thread()


@cython.final
cdef class Turn:
    """An op's place in the order. That of a compiled graph or a custom op has no `group`."""

    cdef void* earlier
    cdef void* later
    cdef long long number, hidden_before
    cdef list taken_in  # the latest backward passes that have issued the op
    cdef object node, channel, group
    cdef readonly tuple in_ledger  # the turns there that its backward names, or None

    def __init__(self, group: str | None, bint is_on_gpu) -> None:
        global latest, count
        cdef Role role = current_role()
        if role is not None:
            self.in_ledger = role.turns[0], role.turns[1]
        if (entry := _group_names.by_name.get(group)) is not None:
            # Backward needs the group, which may be a temporary such as `borrow(pg)`.
            self.group, self.channel = entry.group(), entry.channel
        if is_on_gpu:
            backward_passes.stay_on_calling_thread()
        count += 1
        self.number, self.taken_in, self.earlier = count, [], latest
        self.hidden_before = hidden_ops
        if latest != NULL:
            (<Turn>latest).later = <void*>self
        latest = <void*>self

    def __dealloc__(self) -> None:
        global latest
        if self.earlier != NULL:
            (<Turn>self.earlier).later = self.later
        if self.later != NULL:
            (<Turn>self.later).earlier = self.earlier
        elif latest == <void*>self:
            latest = self.earlier

    def belongs_to(self, node: Any) -> None:
        self.node = weakref.ref(node)

    def is_followed_by_hidden_op(self) -> bool:
        return hidden_ops != self.hidden_before

    cdef bint may_share_communicator(self, Turn other) except -1:
        if self.channel is None or other.channel is None:
            return True
        return self.channel == other.channel or self.channel[0] != other.channel[0]

    cdef bint is_held_up(self, this_pass, bint by_any_group) except -1:
        cdef Turn other = self
        if this_pass < 0 or this_pass in self.taken_in:
            return False
        while other.later != NULL:
            other = <Turn>other.later
            if this_pass in other.taken_in:
                if other.channel is None or other.channel == self.channel:
                    break  # that op has checked all those after it
            elif other.node is not None and (by_any_group or self.may_share_communicator(other)):
                if backward_passes.will_run(other.node()):
                    return True
        return False

    def postpone_if_early(self) -> None:
        """Called just before the op's node becomes ready."""
        if self.later != NULL and self.is_held_up(current_pass(), False):
            backward_passes.run_last(self.node(), self.number, count)

    def take_ahead(self) -> bool:
        """Takes the turn before the op's node runs, if that changes no order at all."""
        return current_pass() >= 0 and not self.is_held_up(current_pass(), True) and self.take()

    def take(self) -> bool:
        """Returns False if this pass has taken it already."""
        if (this_pass := current_pass()) >= 0 and this_pass in self.taken_in:
            return False
        if self.is_held_up(this_pass, False):
            raise Error(
                "backward has reached an op before one that started later, so ranks could swap "
                "gradients; run compiled code, custom ops and all that follows them, backward "
                "included, on one thread"
            )
        self.taken_in = [this_pass] + self.taken_in[:REMEMBERED_PASSES]
        return True
