"""A topic in shared memory: one message goes into the queue of every subscriber."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t
from ipcmem.client.channels.channel cimport Channel, bare_queue
from ipcmem.client.channels.waiting cimport nap_on
from ipcmem.client.objects.message cimport note_sent, stamp
from ipcmem.client.references.records cimport Ref
from ipcmem.client.references.reference cimport Reference, reference_to
from ipcmem.ledger.layout cimport BLOCK_MASK, DELETED, EMPTY, KIND_SHIFT, cells_of, load
from ipcmem.ledger.steps cimport arm
from ipcmem.ledger.topic_steps cimport DELIVERED, TOPIC_CLOSED, Subscriber, deliver, enlist, unlist

cpdef enum:
    MAX_SUBSCRIBERS = 1024


@cython.no_gc_clear
cdef class Fanout(Channel):
    def __cinit__(self):
        self.is_topic = True

    # No Python code runs, and nothing can fail, between the first subscriber and the last.
    cpdef Channel offer(self, Reference message):
        cdef Subscriber table[MAX_SUBSCRIBERS]
        cdef Channel subscriber
        cdef Py_ssize_t i
        stamp(message)
        self.check_open()
        cdef list subscribers = self.subscribers()
        self.session.reserve_record()
        for i, subscriber in enumerate(subscribers):
            table[i] = Subscriber(subscriber.queue, subscriber.size, -1)
        cdef Ref* ref = &message.ref
        i = deliver(self.session.t, self.queue, table, len(subscribers), self.session.taker, ref.block, ref.generation)
        if i == TOPIC_CLOSED:
            raise self.shut_down_error()
        if i != DELIVERED:
            return subscribers[i]
        for subscriber in subscribers:
            if subscriber.queue.drop_oldest:
                subscriber.push(message)
        note_sent(message)

    cpdef list subscribers(self):
        cdef uint64_t i, cell
        cdef Reference reference
        cdef Channel subscriber
        cdef list found = []
        for i in range(min(load(&self.queue.sequence), self.size, <uint64_t>MAX_SUBSCRIBERS)):
            if (cell := load(&cells_of(self.queue)[i])) == EMPTY:
                continue
            reference = reference_to(self.session, cell & BLOCK_MASK, cell >> KIND_SHIFT)
            subscriber = None if reference is None else bare_queue(reference)
            if subscriber is not None and load(&subscriber.queue.state) != DELETED:
                subscriber.upstream = self
                found.append(subscriber)
            else:
                unlist(self.queue, i, cell)
        return found

    def enlist(self, Reference queue):
        """Returns False if it has all the subscribers that it can."""
        self.subscribers()  # which frees the cells of those that have ended
        return enlist(self.queue, self.size, queue.ref.block, queue.ref.generation)

    def await_subscribers(self, Py_ssize_t count, double until):
        cdef uint32_t token
        while True:
            token = arm(&self.queue.items.signal)
            self.check_open()
            if len(self.subscribers()) >= count:
                return True
            if not nap_on(&self.queue.items.signal, token, until):
                return False
