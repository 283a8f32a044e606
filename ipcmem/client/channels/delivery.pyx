"""An item between being taken and being settled."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject
from cpython.ref cimport Py_XDECREF
from ipcmem.client.objects.contents cimport APART, COMMON, LAST, OWN, READ
from ipcmem.client.objects.message cimport read_message
from ipcmem.ledger.layout cimport Message, QueueHeader, cells_of, load
from ipcmem.ledger.queue_steps cimport acknowledge, count_discarded, count_get, drop_item, fail_delivery, failures_in
from ipcmem.ledger.queue_steps cimport give_back, leave_batch, note_claim
from ipcmem.system.forking cimport incarnation

from ipcmem.client.channels.blame import Blame, blame_for, blame_for_load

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
            if self.channel is not None and self.contents is not None and self.contents.unpickling:
                blame = blame_for_load(error, raised_before, self.contents.sizes.body_size, self.load_again)
            elif self.channel is not None:
                blame = blame_for(error, raised_before)
        finally:
            self.claimed |= blame is Blame.UNCLEAR
            if blame is Blame.RECEIVER:
                self.give_back()
            else:
                self.leave_batch()
                self.fail()

    def load_again(self):
        self.contents.load(self.access)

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
