"""Whether torch's profiler is running, at the cost of one look-up and with no import of torch."""

import sys

from .._base._adapters import hooks_of

# Until torch is imported, its arrival is what we look for.
switches, switch = sys.modules, sys.intern("torch.profiler")


cpdef bint is_switched_on() except -1:
    global switches, switch
    if switches is sys.modules and switch in switches:
        switches, switch = hooks_of("torch").profiler_switch()
    return switches.get(switch) is True


cdef object profiled(str caller, x):
    return hooks_of("torch").profiled(caller, [x])
