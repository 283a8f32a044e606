from cpython.object cimport PyObject
from libc.stdint cimport uint32_t, uint64_t
from ipcmem.ledger.layout cimport CLIENTS, Signal, Tables
from ipcmem.system.forking cimport incarnation

cdef struct Ref:
    Ref* before
    Ref* after
    PyObject* reference
    uint64_t generation
    uint32_t block
    uint32_t record
    uint32_t heir_record
    bint held  # `record` is ours and the count includes us
    uint64_t owner  # the incarnation that `record` belongs to
    uint64_t heir  # and `heir_record`
    bint needs_cuda  # its bytes are mapped through CUDA, so they would be of no use to such a child

cdef class Records:
    cdef Tables* t
    cdef readonly bytes identity
    cdef bytes path
    cdef public bint dead
    cdef public bint orphaned  # its daemon is known to have ended
    cdef public str failure  # why it is dead, if not because the daemon has stopped
    cdef public int doorbell  # an eventfd that wakes the background thread
    cdef public bint dozing  # that thread waits with no timeout
    cdef readonly size_t draining  # releases and claims that wait for a fence
    cdef public uint64_t taker  # this client's number plus one
    cdef uint64_t owner  # the incarnation that the records belong to
    cdef Ref refs  # the head of a ring
    cdef uint32_t* spare  # erased records
    cdef uint32_t* tickets  # records that held a ticket when we last looked
    cdef size_t spare_count, ticket_count
    cdef readonly size_t ref_count, record_count

    cpdef more_pages(self)
    cpdef int check_alive(self) except -1
    cdef void rouse(self) noexcept
    cpdef bint is_live(self, uint32_t block, uint64_t generation) noexcept
    cpdef add_pages(self, pages)
    cdef void recover_tickets(self) noexcept

    cdef inline int check(self) except -1:
        return self.check_alive() if self.dead else self.check_owner()

    cdef inline int check_owner(self) except -1:
        return 0 if self.owner == incarnation else self.check_alive()

    cdef inline Signal* bell(self) noexcept:
        return &self.t.bells[(self.taker - 1) % CLIENTS]

    # After this, `take_record` is good for one record, until Python code runs again.
    cdef inline int reserve_record(self) except -1:
        while not self.spare_count:
            self.recover_tickets()
            # Growing while most tickets are still out keeps the cost of that scan constant per ticket.
            if self.spare_count <= self.ticket_count // 4 and not (self.dead and self.spare_count):
                self.more_pages()
        return 0

    cdef inline uint32_t take_record(self) noexcept:
        self.spare_count -= 1
        return self.spare[self.spare_count]

    cdef inline void return_record(self, uint32_t record) noexcept:
        self.spare[self.spare_count] = record
        self.spare_count += 1

    cdef inline void link_ref(self, Ref* ref) noexcept:
        ref.before, ref.after, ref.held, ref.owner = &self.refs, self.refs.after, True, incarnation
        ref.after.before = self.refs.after = ref
        self.ref_count += 1

    cdef inline void unlink_ref(self, Ref* ref) noexcept:
        ref.before.after = ref.after
        ref.after.before = ref.before
        ref.held = False
        self.ref_count -= 1
