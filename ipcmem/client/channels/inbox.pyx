"""Taking items from a queue, loading them, and settling them. The public `get` and `put` come last."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject
from cpython.ref cimport Py_XDECREF
from libc.stdint cimport uint32_t
from ipcmem.client.channels.channel cimport SPARE_CELLS
from ipcmem.client.channels.waiting cimport ITEM, Wish, await_wishes
from ipcmem.client.objects.contents cimport APART, COMMON, LAST, OWN, READ, read_message
from ipcmem.client.references.reference cimport reference_to
from ipcmem.client.transport.limits cimport GRACE, Bounds, begin_limit, deadline, end_limit
from ipcmem.ledger.layout cimport DELETED, OPEN, TAKER_MASK, Message, QueueHeader, cells_of, generation_of, is_flagged
from ipcmem.ledger.layout cimport limit_of, load, message_of
from ipcmem.ledger.queue_steps cimport ALONE, COMES_ALONE, FIRST, FURTHER, NOTHING, acknowledge, as_taken, can_be_sealed
from ipcmem.ledger.queue_steps cimport count_discarded, count_get, delete_queue, drop_item, fail_delivery, failures_in
from ipcmem.ledger.queue_steps cimport give_back, has_waiting, leave_batch, note_claim, seal, shut_down, take
from ipcmem.system.clib cimport monotonic
from ipcmem.system.forking cimport incarnation

from queue import Empty
from ipcmem.client.channels.blame import Blame, blame_for
from ipcmem.errors import Overdue

cdef extern from "Python.h":
    PyObject* PyErr_GetHandledException()


cdef inline being_handled():
    cdef PyObject* found = PyErr_GetHandledException()
    error = <object>found if found else None
    Py_XDECREF(found)
    return error


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Delivery:
    """An item that this process has taken. If it is dropped before it is settled, the item goes back."""

    def __dealloc__(self):
        self.give_back()

    # A forked child inherits the object, but not the claim.
    cdef Channel settle(self):
        cdef Channel channel = self.channel
        self.channel = None
        return channel if self.owner == incarnation else None

    # Leaves this one settled.
    cdef Delivery move(self):
        cdef Delivery moved = Delivery.__new__(Delivery)
        moved.index, moved.cell, moved.owner, moved.message = self.index, self.cell, self.owner, self.message
        moved.claimed, moved.has_failed, moved.channel = self.claimed, self.has_failed, self.settle()
        self.message = self.contents = None
        return moved

    cpdef give_back(self):
        cdef Channel channel = self.settle()
        if channel is None:
            return
        if not give_back(channel.session.t, channel.queue, self.index, self.cell, self.has_failed):
            count_discarded(channel.queue, not self.claimed)  # a deletion has counted the claims itself

    @property
    def attempt(self):
        return failures_in(load(&cells_of(self.channel.queue)[self.channel.size + self.index]), self.cell) + 1

    cdef void leave_batch(self) noexcept:
        if self.channel is not None and self.owner == incarnation:
            self.cell = leave_batch(self.channel.queue, self.index, self.cell)

    cdef bint remove(self) except -1:
        cdef Channel channel = self.settle()
        cdef bint removed = channel is not None and acknowledge(channel.session.t, channel.queue, self.index, self.cell)
        self.message = self.contents = None
        return removed

    cpdef acknowledge(self):
        cdef Channel channel = self.channel
        if self.remove():
            count_get(channel.queue)

    cdef bint discard(self) except -1:
        if self.message.is_mapped(False):
            self.message.message = <Message*>self.message.host_bytes()
        return self.remove()

    cpdef fail(self):
        cdef Channel channel = self.settle()
        self.message = self.contents = None
        if channel is not None and (
            fail_delivery(channel.session.t, channel.queue, channel.size, self.index, self.cell) if self.claimed
            else drop_item(channel.session.t, channel.queue, self.index, self.cell)
        ):
            channel.note_drop()

    # The one rule for an error between taking an item and handing it over, on every path. The receiver's own trouble
    # says nothing against the item, so it stays in its place. Any other error is a failed delivery, or the item would
    # stop every reader in turn. A `get` allows only one, unless it is unclear whose fault that was.
    cdef abandon(self, error, raised_before):
        blame = Blame.RECEIVER
        try:
            if self.channel is not None:
                blame = blame_for(error, raised_before, 0 if self.contents is None else self.contents.unpickling)
        finally:
            self.claimed |= blame is Blame.UNCLEAR
            if blame is Blame.RECEIVER:
                self.give_back()
            else:
                self.leave_batch()
                self.fail()

    def is_quick(self):
        return self.open().is_quick(self.access)

    cpdef Contents open(self):
        """Takes a reference to each of the item's blocks."""
        raised_before = being_handled()
        try:
            if self.contents is None:
                self.contents = read_message(self.message)
            return self.contents
        except BaseException as error:
            self.abandon(error, raised_before)
            raise

    cpdef load(self):
        if self.channel is None:  # a cancelled `aget` has given it back, and its thread came late
            return None
        cdef Contents contents = self.open()
        raised_before = being_handled()
        try:
            obj = contents.load(self.access)
            PyErr_CheckSignals()  # or a signal that came meanwhile would raise with the item already gone
            return obj
        except BaseException as error:
            self.abandon(error, raised_before)
            raise

    cpdef consume(self):
        obj = self.load()
        self.acknowledge()
        return obj


cpdef prepare_batch(list batch, bint claimed, writable):
    """Once it has stopped growing. `writable` is a claim's."""
    cdef Delivery delivery
    cdef QueueHeader* queue
    for delivery in batch if claimed else ():
        delivery.claimed = True
        queue = delivery.channel.queue
        note_claim(queue, delivery.channel.size, delivery.index)
        count_discarded(queue, load(&cells_of(queue)[delivery.index]) != delivery.cell)  # a deletion came too early
        if writable is None and delivery.access != READ:
            delivery.access = OWN if delivery.access == LAST else APART
        elif delivery.access != READ:
            delivery.access = COMMON if writable else READ
    if len(batch) == 1:
        (<Delivery>batch[0]).leave_batch()


cpdef list load_batch(list batch, bint claimed, writable):
    cdef Delivery delivery
    prepare_batch(batch, claimed, writable)
    return [delivery.load() for delivery in batch]


cpdef give_all_back(list batch):
    """Those that are not settled. The oldest goes first, so that another reader gets them in order."""
    cdef Delivery delivery
    for delivery in batch:
        delivery.give_back()


cpdef acknowledge_all(list batch):
    cdef Delivery delivery
    for delivery in batch:
        delivery.acknowledge()


def acknowledge_after(list batch, tuple fences):
    """Acknowledges once those fences of this process have passed. If one fails, so do the deliveries."""
    cdef Delivery delivery
    if not fences:
        return acknowledge_all(batch)
    for delivery in batch:
        if delivery.channel is not None:
            delivery.contents = None
            delivery.channel.session.claims.append((fences, delivery.acknowledge, delivery.fail))
            delivery.channel.session.draining += 1


@cython.no_gc_clear
cdef class Inbox(Channel):
    """A queue that this process may also take from. `Queue` and `Subscription` each wrap one."""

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


cdef class BaseReader:
    """A queue or a subscription, as the program has it."""

    @cython.binding(True)
    def get(self, block=True, timeout=None):
        """Takes the oldest item. Raises queue.Empty if none comes in time, and ShutDown once it is drained."""
        cdef Delivery delivery
        cdef double until = deadline(timeout) if block else 0
        cdef Bounds outer = begin_limit(until, GRACE, None)
        try:
            delivery = self.inbox().next_item(until, ALONE)
            if delivery is not None:
                return delivery.consume()
        except Overdue as error:
            raise Empty(str(error)) from None
        finally:
            end_limit(outer)
        raise Empty


cdef class BaseQueue(BaseReader):
    @cython.binding(True)
    def put(self, obj, block=True, timeout=None, *, stream=None):
        """Adds any picklable object. Raises queue.Full if there is no room in time, and ShutDown once closed.

        With `stream`, the send follows that CUDA stream and touches no other.
        """
        self.inbox().put(obj, block, timeout, stream)


def inbox_of(BaseReader reader not None):
    return reader.inbox()
