"""A queue in shared memory, as this process takes items from it. `Queue` and `Subscription` each wrap one."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t
from ipcmem.client.channels.channel cimport SPARE_CELLS
from ipcmem.client.channels.delivery cimport acknowledge_all, give_all_back, load_batch
from ipcmem.client.channels.waiting cimport ITEM, Wish, await_wishes
from ipcmem.client.objects.contents cimport COMMON, READ
from ipcmem.client.references.reference cimport Reference, reference_to
from ipcmem.client.transport.limits cimport GRACE, Bounds, begin_limit, deadline, end_limit
from ipcmem.ledger.layout cimport DELETED, OPEN, TAKER_MASK, cells_of, generation_of, is_flagged, limit_of, load
from ipcmem.ledger.layout cimport message_of
from ipcmem.ledger.queue_steps cimport ALONE, COMES_ALONE, FIRST, FURTHER, NOTHING, as_taken, can_be_sealed
from ipcmem.ledger.queue_steps cimport count_discarded, delete_queue, has_waiting, seal, shut_down, take
from ipcmem.system.clib cimport monotonic
from ipcmem.system.forking cimport incarnation

from queue import Empty
from ipcmem.errors import Overdue


@cython.no_gc_clear
cdef class Inbox(Channel):
    def get(self, bint block, timeout):
        cdef Delivery delivery
        cdef double until = deadline(timeout) if block else 0
        cdef Bounds outer = begin_limit(until, GRACE, None)
        try:
            delivery = self.next_item(until, ALONE)
            if delivery is not None:
                return delivery.consume()
        except Overdue as error:
            raise Empty(str(error)) from None
        finally:
            end_limit(outer)
        raise Empty

    def get_batch(self, Py_ssize_t most, double until, double linger):
        cdef list batch = []
        try:
            if not self.gather(batch, most, until, linger):
                raise Empty
            items = load_batch(batch, False, None)
            acknowledge_all(batch)
            return items
        finally:
            give_all_back(batch)

    def take(self, double until):
        return self.next_item(until, ALONE)

    cpdef bint gather(self, list batch, Py_ssize_t most, double until, double linger, bint may_ask=True) except -1:
        """Adds deliveries to an empty batch, and returns whether it has any. The caller settles them in any case."""
        cdef Delivery first = self.next_item(until, FIRST if most > 1 else ALONE, may_ask)
        if first is None:
            return False
        batch.append(first)
        until = monotonic() + linger
        while not self.extend(batch, most) and self.await_item(until):
            pass
        return True

    cpdef bint extend(self, list batch, Py_ssize_t most) except -1:
        """Adds what there is, and returns whether the batch can grow no further."""
        cdef Delivery delivery
        cdef Found found = Found(0, NOTHING, 0)
        self.check()
        cdef bint has_ended = self.notice_end()
        most = min(most, <Py_ssize_t>limit_of(self.queue, self.size)) if is_flagged((<Delivery>batch[0]).cell) else 1
        if self.queue.drop_oldest:  # however many batches there are, the newest items must find cells
            most = min(most, len(batch) + self.count_untaken() - SPARE_CELLS)
        while len(batch) < most and (delivery := self.try_take(FURTHER, &found)) is not None:
            batch.append(delivery)
        return len(batch) >= most or found.index == COMES_ALONE or has_ended

    cdef Py_ssize_t count_untaken(self) noexcept:
        cdef uint64_t i
        cdef Py_ssize_t count = 0
        for i in range(self.size):
            count += not load(&cells_of(self.queue)[i]) & TAKER_MASK
        return count

    # The daemon puts a dead letter into a cell before it stops counting it as parked. So read that count first.
    cdef Delivery next_item(self, double until, Company company, bint may_ask=True):
        cdef Delivery delivery
        cdef bint has_parked
        while True:
            self.check()
            has_parked = load(&self.queue.parked) != 0
            delivery = self.try_take(company)
            if delivery is not None:
                return delivery
            if has_parked and may_ask:
                may_ask = False
                self.fetch_parked()
                continue
            if self.is_drained():
                raise self.shut_down_error()
            if not self.await_item(until):
                return None

    cpdef bint await_item(self, double until) except -1:
        """Waits for a nap at most. Returns False if the time is up."""
        cdef Wish wish = self.wish(ITEM)
        return await_wishes(self.session, &wish, 1, &self.patience[<int>ITEM], until)

    cdef bint notice_end(self) noexcept:
        cdef Channel upstream = self.upstream
        if upstream is not None and can_be_sealed(upstream.queue) and load(&self.queue.state) == OPEN:
            if seal(upstream.queue, 0 if upstream.is_topic else upstream.size):
                shut_down(self.session.t, self.queue)
        return can_be_sealed(self.queue)

    cdef bint is_drained(self) noexcept:
        return self.notice_end() and seal(self.queue, self.size)

    # Whether a get would not have to wait.
    cdef bint has_news(self) noexcept:
        return has_waiting(self.queue, self.size) or self.is_drained()

    cdef Delivery try_take(self, Company company, Found* found=NULL):
        cdef Delivery delivery = Delivery.__new__(Delivery)
        cdef Found first = Found(0, NOTHING, 0)
        found = found if found else &first
        if not take(self.queue, self.size, self.session.taker, company, found):
            return None
        return self.hold_taken(delivery, company, found)

    # Hold the message ourselves, then check that the cell is still ours: a deletion can free it under us.
    cdef Delivery hold_taken(self, Delivery delivery, Company company, Found* found):
        delivery.cell, delivery.has_failed = as_taken(found.cell, self.session.taker, company), is_flagged(found.cell)
        delivery.channel, delivery.index, delivery.owner = self, found.index, incarnation
        delivery.access = self.access
        cdef uint32_t block = message_of(found.cell)
        delivery.message = reference_to(self.session, block, generation_of(load(&self.session.t.blocks[block].word)))
        if delivery.message is None or load(&cells_of(self.queue)[found.index]) != delivery.cell:
            count_discarded(self.queue, not delivery.remove())
            return None
        return delivery

    def empty(self):
        return not self.qsize()


cdef class BaseReader:
    """A queue or a subscription, as the program has it."""


def inbox_of(BaseReader reader not None):
    return reader.inbox()


@cython.no_gc_clear
cdef class TopicInbox(Inbox):
    """A subscriber's queue, which ends with this object."""

    def __init__(self, Reference reference, str label, Channel topic, bint writable):
        self.access = COMMON if writable else READ
        Inbox.__init__(self, reference, label, None, False, topic)

    def __del__(self):
        self.end()

    def end(self):
        """Deletes the queue, unless this process is a forked child.

        It frees at once the items that this process can read. The sweep deals with the others.
        """
        cdef Delivery delivery
        if not self.queue or self.session.dead or self.session.owner != incarnation or not self.is_ours:
            return
        if self.reference.error is not None or load(&self.queue.state) == DELETED:
            return
        shut_down(self.session.t, self.queue)
        while (delivery := self.try_take(ALONE)) is not None:
            delivery.discard()
        delete_queue(self.session.t, self.queue, self.size)
