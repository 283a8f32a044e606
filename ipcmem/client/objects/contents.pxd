cimport cython
from libc.stdint cimport uint64_t
from ipcmem.client.objects.payload cimport Payload
from ipcmem.client.references.reference cimport Reference

# How a reader gets the values. What is shared is the same bytes in each case.
cpdef enum Access:
    LAST = 0  # nobody will read them again, so they are its own where they lie
    LAST_MAPPED = 1  # but those on the host are private memory, which a fork does not share
    LAST_COPIED = 2  # and keep no block
    OWN = 3  # others may read them, so it gets copies
    APART = 4  # others may also write to them, so no copy can be a mapping
    READ = 5  # read-only, and so is what is shared
    COMMON = 6  # as if they were shared

@cython.final
@cython.no_gc
cdef class Contents:
    cdef readonly list references
    cdef object owner  # of the payload's memory
    cdef Payload sizes
    cdef const char* data
    cdef list rows
    cdef dict own  # as `own_bytes` has last returned it
    cdef bint is_prepared  # by `own_together`
    cdef uint64_t unpickling  # the pickle's size, once the object's own code may be running

    cpdef load(self, Access access)
    cdef const char* spilled_data(self, bint readonly) except NULL
    cdef bint needs_own(self, tuple row, Access access) except -1
    cdef dict to_own(self, Access access)
    cdef int adopt(self, dict own) except -1
    cdef dict own_bytes(self, Access access)
    cdef list build(self, const char* data, Access access)
    cdef rider(self, tuple row, const char* data, Access access)
    cdef rider_in_place(self, tuple row, const char* start, bint readonly)
    cpdef list values(self)
    cpdef bint is_quick(self, Access access) except -1

cdef list own_together(list batch)
cdef with_flags(tensor, int flags)
cpdef Contents read_message(Reference reference)
