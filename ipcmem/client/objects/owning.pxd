cimport cython
from ipcmem.client.references.reference cimport Reference

@cython.final
@cython.no_gc
cdef class PrivateBytes:
    cdef char* data
    cdef size_t size
    cdef void* allocation
    cdef Reference reference  # with the overlay, whose unwritten pages are still the block's

    cdef void detach(self) noexcept

cdef int make_own(dict references, bint may_map, bint only_host) except -1
