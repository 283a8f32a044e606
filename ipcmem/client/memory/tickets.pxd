cimport cython
from libc.stdint cimport uint64_t
from ipcmem.client.memory.base_buffer cimport BaseBuffer

@cython.final
@cython.no_gc
cdef class Tickets:
    cdef list written
    cdef Py_ssize_t most  # before those that have been loaded are forgotten
    cdef bint is_unsent  # so they end with this
    cdef uint64_t owner

    cdef collect(self, function, target, obj)
    cdef list own(self)
    cdef int add(self, list others) except -1
    cpdef give_back(self)

cpdef reduce_buffer(BaseBuffer buffer)
