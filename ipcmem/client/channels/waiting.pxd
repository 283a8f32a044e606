from libc.stdint cimport uint32_t, uint64_t
from ipcmem.client.references.base_session cimport BaseSession
from ipcmem.ledger.layout cimport End, QueueHeader, Signal

cdef enum Want:
    ITEM
    ROOM
    NEXT  # an item, or that the queue is shut down
    FEWER  # unread items than there were
    REPLY  # in one cell of a mailbox; never beside another wish

# Spin only while waits are short, and while it pays: spins in vain add to a debt, and too much of that buys a
# rest. Giving up at the first miss would be wrong. Two processes that sleep in turn get packed onto one core,
# by a hypervisor too, and only some milliseconds of both being busy part them again.
cdef struct Patience:
    double longest  # spin
    double debt
    uint32_t rest  # waits that go straight to sleep
    bint slow  # the last wait was long

cdef inline End* end_of(QueueHeader* queue, Want want) noexcept nogil:
    return &queue.items if want == ITEM or want == NEXT else &queue.room

cdef struct Wish:
    QueueHeader* queue
    QueueHeader* upstream  # whose end also ends the wait, or NULL
    uint64_t size, upstream_size
    Want want
    uint64_t unread  # for FEWER
    uint64_t index  # for REPLY

cdef bint any_is_ready(Wish* wishes, size_t count) noexcept nogil
cdef int join_end(BaseSession session, End* end) except -1
cdef int leave_end(BaseSession session, End* end) except -1
cdef bint await_wishes(BaseSession session, Wish* wishes, size_t count, Patience* patience, double until) except -1
cdef bint nap_on(Signal* signal, uint32_t token, double until) except -1
