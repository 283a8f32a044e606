from ipcmem.client.channels.channel cimport Channel
from ipcmem.client.channels.delivery cimport Delivery
from ipcmem.client.objects.contents cimport Access
from ipcmem.ledger.queue_steps cimport Company, Found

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
