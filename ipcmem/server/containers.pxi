# The daemon's view of messages and queues, which name other blocks.

@cython.final
cdef class Containers:
    cdef Tables* t
    cdef dict segments  # of the message pool: address and size, by id

    # The bytes of a live block of that type, or NULL.
    cdef char* find(self, uint32_t index, uint32_t key, uint64_t kind) except? NULL:
        cdef Block* block = &self.t.blocks[index]
        cdef uint64_t word = load(&block.word), offset = load(&block.offset)
        if not is_live(word) or load(&block.tag) != generation_of(word) << 2 | kind:
            return NULL
        address, size = self.segments.get(load32(&block.segment), (0, 0))
        if kind != MESSAGE and size_of(key) < sizeof(QueueHeader):
            return NULL
        if offset % ALIGNMENT or size < size_of(key) or offset > <uint64_t>size - size_of(key):
            return NULL
        return <char*><uintptr_t>address + offset


# Undoes a dead client's part in one queue. Returns how many items that dropped.
cdef int64_t reap_queue(Tables* t, QueueHeader* queue, uint64_t size, uint64_t taker) except -1:
    cdef uint64_t i, cell, dropped = 0, sequence = load(&queue.sequence)
    cdef list claims = []
    leave_waiters(&queue.items, taker - 1)
    leave_waiters(&queue.room, taker - 1)
    for i in range(size):
        cell = load(&cells_of(queue)[i])
        if cell & TAKER_MASK == DOOMED:
            store(&t.has_doomed, 1)  # it may have died before saying so
        elif cell & (FILLED | TAKER_MASK) == FILLED | taker:
            claims.append((-age_of(cell, sequence), i, cell))
        elif cell & TAKER_MASK == taker and cas(&cells_of(queue)[i], cell, EMPTY):
            announce_empty(t, queue)
    for _, i, cell in sorted(claims):  # oldest first, since a reader may take each at once
        dropped += fail_delivery(t, queue, size, i, cell, True)
    return dropped
