# The native half of `Queue`.

@cython.no_gc_clear
cdef class Queue(Reader):
    def put(self, obj, block=True, timeout=None, *, stream=None):
        """Adds any picklable object. Raises queue.Full if there is no room in time, and ShutDown once closed.

        With `stream`, the send follows that CUDA stream and touches no other.
        """
        cdef double until = deadline_of(block, timeout)
        self.check_open()
        if not block and not self.queue.drop_oldest and not self._count()[1]:
            raise Full  # before copying anything
        self.herald()
        if not self.post(obj, until, stream):
            raise Full

    cpdef Channel _offer(self, Reference message):
        stamp(message)
        if self.queue.drop_oldest:
            self.check_open()
            if push_out_oldest(self, message):
                return note_sent(message)
        elif put(self.session.t, self.queue, self.size, message.ref.block, message.ref.generation):
            return note_sent(message)
        self.check_open()
        return self


# Before each attempt to send it.
cdef inline void stamp(Reference message) noexcept:
    if message.message:
        message.message.put_at = coarse_milliseconds()
    if message.tickets is not None:
        message.tickets.is_unsent = True


cdef inline Channel note_sent(Reference message):
    if message.tickets is not None:
        message.tickets.is_unsent = False
    return None


# Make room first, so that a race with a reader costs an old item and never the newest. Returns False if it is closed.
cdef bint push_out_oldest(Reader reader, Reference message) except -1:
    cdef Delivery oldest
    cdef QueueHeader* queue = reader.queue
    while load(&queue.state) == OPEN:
        if reader._count()[1]:
            if put(reader.session.t, queue, reader.size, message.ref.block, message.ref.generation):
                return True
        elif (oldest := reader.try_take(FIRST)) is not None:  # so that our death here does not count against it
            fetch_add(&queue.dropped, oldest.discard())
        elif not any(reader._count()):  # every cell is claimed
            fetch_add(&queue.puts, 1)
            fetch_add(&queue.dropped, 1)
            return True
    return False
