from ._handle._handle cimport Handle


cpdef Handle open_handle(object comm, str caller)
