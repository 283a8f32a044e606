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
            self.session.reserve_record()
            if put_over_oldest(self, message):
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
# It needs one spare record, and runs no Python code, so it cannot fail between two subscribers.
cdef bint put_over_oldest(Reader reader, Reference message) noexcept:
    cdef Session session = reader.session
    cdef QueueHeader* queue = reader.queue
    cdef uint64_t waiting, held
    cdef uint32_t record = session.spare[session.spare_count - 1]
    while load(&queue.state) == OPEN:
        if reader.has_room(&waiting):
            if put(session.t, queue, reader.size, message.ref.block, message.ref.generation):
                return True
        elif not waiting:  # every cell is claimed
            fetch_add(&queue.puts, 1)
            fetch_add(&queue.dropped, 1)
            return True
        elif push_out_oldest(session.t, queue, reader.size, session.taker, record, &held) and held:
            drop_message(session, record, held & BLOCK_MASK, held >> KIND_SHIFT)
    return False


# One that this process has not mapped is left to the sweep.
cdef void drop_message(Session session, uint32_t record, uint32_t index, uint64_t generation) noexcept:
    cdef Block* block = &session.t.blocks[index]
    cdef Mapping mapping = session.mappings.get(2 * <uint64_t>block.segment)
    cdef Message* message
    if mapping is None or load(&block.tag) != generation << 2 | MESSAGE:
        subtract_one(session.t, index, generation)
    else:
        message = <Message*>(mapping.address + block.offset)
        subtract_message(session.t, index, generation, message, checked_list(message, block.key))
    erase_record(session.t, record)
