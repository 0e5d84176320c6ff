"""A `CallConfig` that has been checked for one handle, in the form that calls carry."""

cimport cython

from .._bindings._nccl cimport nccl
from .._handle._handle cimport Handle

import weakref
from functools import partial

from .._base._errors import warn
from .._bindings._tables import BY_CODE
from .._config._call_use import can_take, mark_of, prepare_for_calls
from .._config._config import CallConfig

cdef object warnings_given = weakref.WeakKeyDictionary()  # by handle


def _warn_once(set given, str caller, str text):
    if text not in given:
        warn(f"{caller}: {text}")
        given.add(text)


@cython.final
cdef class Tuning:
    """Its `config` is a private copy, which never changes."""

    def __init__(self, Handle handle not None, str caller, config: object) -> None:
        self.warn = partial(_warn_once, warnings_given.setdefault(handle, set()))
        self.config = prepare_for_calls(caller, config, nccl.version, handle.settings, self.warn)
        self.facts.config = <void*><size_t>self.config.unsafe_get_ptr()
        self.facts.mark, self.facts.owner = mark_of(self.config), <void*>self
        size = self.config.cga_cluster_size
        self.facts.cluster_size = -1 if size is None else size
        if self.config == CallConfig():
            for operation in range(<int>OPERATIONS):
                self.verdicts[0][operation] = self.verdicts[1][operation] = LEFT_OUT

    cpdef bint applies_to(self, str caller, int operation, bint is_uneven) except -1:
        """Judges each kind of call once. It may warn, or refuse the call."""
        if self.verdicts[is_uneven][operation] == UNJUDGED:
            name = BY_CODE[operation].name
            applies = can_take(caller, self.config, nccl.version, name, is_uneven, self.warn)
            self.verdicts[is_uneven][operation] = APPLIES if applies else LEFT_OUT
        return self.verdicts[is_uneven][operation] == APPLIES
