"""Waiting for several queues at once, and waiting on an event loop."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from posix.unistd cimport close, write
from ipcmem.client.channels.channel cimport Channel
from ipcmem.client.channels.inbox cimport BaseReader, Inbox
from ipcmem.client.channels.waiting cimport ITEM, ROOM, Patience, Wish, any_is_ready, await_wishes, end_of, join_end
from ipcmem.client.channels.waiting cimport leave_end
from ipcmem.client.references.base_session cimport BaseSession
from ipcmem.client.transport.limits cimport NAP
from ipcmem.ledger.layout cimport End, Signal, end_of_name, futex_wait, load, load32
from ipcmem.ledger.steps cimport arm, wake
from ipcmem.system.clib cimport private_add, pthread_join, pthread_t, start_thread
from ipcmem.system.forking cimport incarnation

import os

cdef Patience patience_for_several


@cython.final
@cython.no_gc
cdef class Watch:
    """Some channels' items or room, or with a `token` the stored names that have the `checksum`.

    Inside its `with` block, news rings our bell.
    """

    cdef readonly BaseSession session
    cdef list channels, readers
    cdef Wish* wishes
    cdef size_t count, joined
    cdef End* names
    cdef uint32_t token
    cdef uint64_t owner

    def __cinit__(self, BaseSession session, list channels, bint room=False, uint32_t checksum=0, token=None):
        cdef Channel channel
        self.session, self.channels, self.owner = session, channels, incarnation
        self.names, self.token = NULL if token is None else end_of_name(session.t, checksum), token or 0
        self.wishes = <Wish*>malloc((len(channels) + 1) * sizeof(Wish))
        if not self.wishes:
            raise MemoryError
        for channel in channels:
            channel.check()
            self.wishes[self.count] = channel.wish(ROOM if room else ITEM)
            self.count += 1

    def __dealloc__(self):
        self.leave()
        free(self.wishes)

    cdef End* end(self, size_t i) noexcept:
        return end_of(self.wishes[i].queue, self.wishes[i].want) if i < self.count else self.names

    def __enter__(self):
        while self.joined < self.count + (self.names != NULL):
            join_end(self.session, self.end(self.joined))
            self.joined += 1

    def __exit__(self, *exception):
        self.leave()

    cdef leave(self):
        while self.joined and self.owner == incarnation:
            self.joined -= 1
            leave_end(self.session, self.end(self.joined))

    def is_ready(self):
        """Whether it is worth trying again."""
        if self.names and load32(&self.names.signal.word) != self.token:
            return True
        return self.session.dead or any_is_ready(self.wishes, self.count)

    cpdef list readers_with_news(self):
        self.session.check()
        return [self.readers[i] for i in range(len(self.readers)) if (<Inbox>self.channels[i]).has_news()]

    def await_news(self, double until):
        cdef list found
        while not (found := self.readers_with_news()):
            if not await_wishes(self.session, self.wishes, self.count, &patience_for_several, until):
                break
        return found


def watch_readers(list readers):
    cdef Inbox inbox
    cdef list inboxes = []
    for reader in readers:
        if not isinstance(reader, BaseReader):
            advice = ": subscribe() to it" * hasattr(reader, "subscribe")
            raise TypeError(f"readers must be queues and subscriptions, not {reader!r}{advice}")
        inbox = (<BaseReader>reader).inbox()
        inboxes.append(inbox)
        if inbox.session is not (<Channel>inboxes[0]).session:
            raise ValueError(f"readers must be of one daemon, and {reader!r} belongs to another than the first")
    cdef Watch watch = Watch((<Channel>inboxes[0]).session, inboxes)
    watch.readers = readers
    return watch


cdef struct Errand:
    Signal* bell
    uint32_t token
    uint64_t is_over
    int eventfd


# Arm, then tell the loop, which looks at everything that it waits for. So no ring goes unheard.
cdef void* relay(void* argument) noexcept nogil:
    cdef Errand* errand = <Errand*>argument
    cdef uint64_t one = 1
    while not load(&errand.is_over):
        futex_wait(&errand.bell.word, errand.token, NAP)
        if load32(&errand.bell.word) != errand.token:
            errand.token = arm(errand.bell)
            if write(errand.eventfd, &one, sizeof(one)) < 0:
                break
    return NULL


@cython.final
@cython.no_gc
cdef class Relay:
    """Makes `fd` readable when this client's bell rings, on a thread that never takes the GIL."""

    cdef BaseSession session
    cdef Errand errand
    cdef pthread_t thread
    cdef uint64_t owner
    cdef bint is_running
    cdef readonly object fd

    def __cinit__(self, BaseSession session):
        self.errand.eventfd = -1
        self.session, self.owner, self.fd = session, incarnation, os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.errand = Errand(session.bell(), arm(session.bell()), False, self.fd)
        cdef int failure = start_thread(&self.thread, relay, &self.errand)
        if failure:
            raise OSError(failure, f"cannot start a thread for the event loop: {os.strerror(failure)}")
        self.is_running = True

    def __dealloc__(self):
        if self.is_running and self.owner == incarnation:
            private_add(&self.errand.is_over, 1)
            arm(self.errand.bell)
            wake(self.errand.bell)
            pthread_join(self.thread, NULL)
        if self.errand.eventfd >= 0:
            close(self.errand.eventfd)
