# Waiting for several queues at once, and waiting on an event loop.

cdef Patience patience_for_several


@cython.final
@cython.no_gc
cdef class Watch:
    """Some channels' items or room, or with a `token` the stored names that have the `checksum`.

    Inside its `with` block, news rings our bell.
    """

    cdef readonly Session session
    cdef list channels
    cdef Wish* wishes
    cdef size_t count, joined
    cdef End* names
    cdef uint32_t token
    cdef uint64_t owner

    def __cinit__(self, Session session, list channels, bint room=False, uint32_t checksum=0, token=None):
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

    cdef inline End* end(self, size_t i) noexcept:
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
        cdef Reader reader
        self.session.check_alive()
        return [reader for reader in self.channels if reader.has_news()]

    def await_news(self, double until):
        cdef list found
        while not (found := self.readers_with_news()):
            if not await_any(self.session, self.wishes, self.count, &patience_for_several, until):
                break
        return found


def watch_readers(list readers):
    for reader in readers:
        if not isinstance(reader, Reader):
            advice = ": subscribe() to it" * isinstance(reader, Topic)
            raise TypeError(f"readers must be queues and subscriptions, not {reader!r}{advice}")
        if (<Reader>reader).session is not (<Reader>readers[0]).session:
            raise ValueError(f"readers must be of one daemon, and {reader!r} belongs to another than the first")
    return Watch((<Reader>readers[0]).session, readers)


cdef struct Errand:
    Signal* bell
    uint32_t token
    uint32_t is_over
    int eventfd


# Arm, then tell the loop, which looks at everything that it waits for. So no ring goes unheard.
cdef void* relay(void* argument) noexcept nogil:
    cdef Errand* errand = <Errand*>argument
    cdef uint64_t one = 1
    while not load32(&errand.is_over):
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

    cdef Session session
    cdef Errand errand
    cdef pthread_t thread
    cdef uint64_t owner
    cdef bint is_running
    cdef readonly object fd

    def __cinit__(self, Session session):
        self.errand.eventfd = -1
        self.session, self.owner, self.fd = session, incarnation, os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.errand = Errand(session.bell(), arm(session.bell()), False, self.fd)
        cdef int failure = start_thread(&self.thread, relay, &self.errand)
        if failure:
            raise OSError(failure, f"cannot start a thread for the event loop: {os.strerror(failure)}")
        self.is_running = True

    def __dealloc__(self):
        if self.is_running and self.owner == incarnation:
            store32(&self.errand.is_over, True)
            arm(self.errand.bell)
            wake(self.errand.bell)
            pthread_join(self.thread, NULL)
        if self.errand.eventfd >= 0:
            close(self.errand.eventfd)
