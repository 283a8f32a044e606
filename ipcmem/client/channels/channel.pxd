from libc.stdint cimport uint64_t
from ipcmem.client.channels.waiting cimport Patience, Want, Wish
from ipcmem.client.memory.base_pool cimport BasePool
from ipcmem.client.objects.parcel cimport Parcel
from ipcmem.client.references.base_session cimport BaseSession
from ipcmem.client.references.reference cimport Reference
from ipcmem.client.transport.limits cimport Destination
from ipcmem.ledger.layout cimport QueueHeader

cpdef enum:
    MAX_SIZE = 4096  # each operation scans the cells
    DEFAULT_DELIVERIES = 3
    SPARE_CELLS = 16

cpdef Reference new_channel(
    BaseSession session, uint64_t size, uint64_t max_deliveries=*, bint is_topic=*,
    bint drop_oldest=*, bint owned=*, Reference source=*, uint64_t role=*,
)
cdef Channel bare_queue(Reference reference)
cdef void stamp(Reference message) noexcept
cdef void note_sent(Reference message) noexcept

cdef class Channel(Destination):
    cdef readonly Reference reference
    cdef readonly BaseSession session
    cdef readonly str label  # for messages
    cdef bint is_topic, is_named
    cdef QueueHeader* queue
    cdef uint64_t size
    cdef Channel upstream  # a subscriber's topic, or dead letters' own queue; it shuts this down once it has run dry
    cdef BasePool messages
    cdef readonly object pool_id  # for copies, or None for the built-in pools
    cdef BasePool chosen  # that pool, once it has been needed
    cdef Patience patience[2]

    cdef int attach(self, Reference reference) except -1
    cpdef Reference dead_letters(self)
    cpdef fetch_parked(self)
    cdef note_drop(self)
    cdef int check_open(self) except -1
    cdef shut_down_error(self)
    cdef Wish wish(self, Want want) noexcept
    cdef int show_waiting(self, bint is_waiting) except -1
    cdef put(self, obj, bint block, timeout, stream)
    cpdef void herald(self) noexcept
    cpdef bint plan(self, Parcel parcel) except -1
    cpdef Reference write(self, Parcel parcel, double until)
    cpdef bint send(self, Reference message, double until) except -1
    cpdef Channel offer(self, Reference message)
    cdef bint push(self, Reference message) noexcept
    cdef uint64_t count(self, bint* is_full) except? 0
    cpdef uint64_t qsize(self) except? 0
    cpdef bint full(self) except -1
    cpdef shut_down(self)

    cdef inline int check(self) except -1:
        self.session.check()
        return self.reference.check()
