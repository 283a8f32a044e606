cimport cython
from libc.stdint cimport uint64_t
from ipcmem.client.channels.channel cimport Channel
from ipcmem.client.objects.contents cimport Access, Contents
from ipcmem.client.references.reference cimport Reference

@cython.final
@cython.no_gc
cdef class Delivery:
    cdef Channel channel  # None once settled
    cdef uint64_t index, cell, owner
    cdef readonly Reference message
    cdef Contents contents
    cdef bint claimed  # it may be delivered again, up to the queue's `max_deliveries`
    cdef bint has_failed  # before
    cdef Access access

    cdef Channel settle(self)
    cpdef give_back(self)
    cdef void leave_batch(self) noexcept
    cdef bint remove(self) except -1
    cpdef acknowledge(self)
    cdef bint discard(self) except -1
    cpdef fail(self)
    cdef abandon(self, error, raised_before)
    cpdef Contents open(self)
    cpdef load(self)
    cpdef consume(self)

cpdef list load_batch(list batch, bint claimed, writable)
cpdef give_all_back(list batch)
cpdef acknowledge_all(list batch)
