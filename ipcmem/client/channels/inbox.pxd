cimport cython
from libc.stdint cimport uint64_t
from ipcmem.client.channels.channel cimport Channel
from ipcmem.client.objects.contents cimport Access, Contents
from ipcmem.client.references.reference cimport Reference
from ipcmem.ledger.queue_steps cimport Company, Found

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
    cdef Delivery move(self)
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

cpdef prepare_batch(list batch, bint claimed, writable)
cpdef give_all_back(list batch)

cdef class Inbox(Channel):
    cdef Access access

    cpdef bint gather(self, list batch, Py_ssize_t most, double until, double linger, bint may_ask=*) except -1
    cpdef bint extend(self, list batch, Py_ssize_t most) except -1
    cdef Py_ssize_t count_untaken(self) noexcept
    cdef Delivery next_item(self, double until, Company company, bint may_ask=*)
    cpdef bint await_item(self, double until) except -1
    cdef bint notice_end(self) noexcept
    cdef bint is_drained(self) noexcept
    cdef bint has_news(self) noexcept
    cdef Delivery try_take(self, Company company, Found* found=*)
    cdef Delivery hold_taken(self, Delivery delivery, Company company, Found* found)

cdef class BaseReader:
    cdef public Inbox _channel

    cdef inline Inbox inbox(self):
        return <Inbox?>self._channel
