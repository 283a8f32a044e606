cimport cython
from ipcmem.client.references.reference cimport Reference

@cython.final
@cython.no_gc
cdef class PrivateBytes:
    cdef char* data
    cdef size_t size
    cdef void* allocation
    cdef Reference reference  # with the overlay, whose unwritten pages are still the block's
    cdef bint ends_overlay  # with all the others in it

    cdef void detach(self) noexcept

cdef int drop_together(list memories) except -1
cdef int make_own(dict references, bint may_map, bint only_host) except -1
