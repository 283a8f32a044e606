cimport cython
from libc.stdint cimport uint32_t, uint64_t, uintptr_t
from ipcmem.client.references.records cimport Records, Ref
from ipcmem.ledger.layout cimport Counter

cdef struct Release:
    uint64_t value
    uint64_t generation
    uint32_t block
    uint32_t record

@cython.final
@cython.no_gc
cdef class Fencer:
    cdef Records records
    cdef Counter* counter
    cdef readonly uint32_t index
    cdef readonly uintptr_t counter_address, stream
    cdef readonly int device
    cdef readonly uint64_t stream_id
    cdef readonly object stream_owner
    cdef bint can_be_closed  # though we hold it, as cuda.core's streams can
    cdef readonly bint wide, watches, broken
    cdef void** events  # for each of MAX_OUTSTANDING values, one of each GPU
    cdef uint64_t watched  # the values above this have events that have not been seen to pass
    cdef readonly uint64_t promised, issued
    cdef readonly uint64_t last_sent  # the last fence that left this process, or 0
    cdef uint64_t stopped  # after a failure: the work before this value has stopped, finished or not
    cdef readonly int error  # of the last attempt to issue
    cdef readonly Py_ssize_t users
    cdef uint32_t nudges
    cdef Release* releases
    cdef size_t first, end, capacity
    cdef object sources  # of copies in flight: a fence's value, and the arrays to keep until it passes

    cpdef void watch(self) noexcept
    cpdef void watch_if_closed(self) noexcept
    cdef uint64_t promise(self) noexcept
    cpdef uint64_t fence(self) noexcept
    cdef uint64_t fence_after(self, bint all_work) noexcept
    cpdef uint64_t fence_to_send(self) noexcept
    cdef uint64_t fence_copies(self, uintptr_t stream, list sources) except 0
    cpdef keep(self, sources, uint64_t fence)
    cpdef void flush(self) noexcept
    cdef bint must_postpone(self) noexcept
    cdef void issue(self, bint follow) noexcept
    cdef void** events_of(self, uint64_t value) noexcept
    cdef int record_events(self, uint64_t value) noexcept
    cdef void poll(self) noexcept
    cdef void nudge(self, int device) noexcept
    cdef void drop_after(self, Ref* ref, uint64_t fence) noexcept
    cdef bint make_room(self) noexcept
    cdef void collect(self) noexcept
