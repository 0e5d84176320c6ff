from ._calls._tuning cimport Tuning
from ._handle._handle cimport Handle


cpdef Handle open_handle(object comm, str caller)
cpdef Tuning tuning_of(object comm)
