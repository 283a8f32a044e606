# The steps by which `letters.py` moves an item to a dead-letter queue. Each can be repeated after a crash.

@cython.final
@cython.no_gc
cdef class LetterSteps(Queues):
    def doomed(self, uint32_t index, uint64_t own_generation):
        """Oldest first, each such item's place, cell, message and dead-letter queue; the last two with generations."""
        cdef bint is_same = self.keeper.generation_at(index) == own_generation
        cdef QueueHeader* queue = self.find(index, QUEUE) if is_same else NULL
        cdef uint64_t i, cell, generation, target = load(&queue.dead_letter) if queue else 0
        if queue and load(&queue.source):
            target = name_of(index, own_generation)
        found = []
        for i in range(self.size(index, queue) if target else 0):
            cell = load(&cells_of(queue)[i])
            if cell & (FILLED | TAKER_MASK) != FILLED | DOOMED:
                continue
            generation = self.keeper.generation_at(message_of(cell))
            if load(&cells_of(queue)[i]) == cell:
                letter = i, cell, (message_of(cell), generation), (target & BLOCK_MASK, target >> KIND_SHIFT)
                found.append((-age_of(cell, load(&queue.sequence)), letter))
        return [letter for _, letter in sorted(found)]

    def vacate(self, uint32_t index, uint64_t generation, uint64_t place, uint64_t cell):
        cdef QueueHeader* queue = self.enter(index, generation)
        if queue:
            if place < self.size(index, queue):
                acknowledge(self.t, queue, place, cell)
            subtract_one(self.t, index, generation)

    def place(self, uint32_t index, uint64_t generation, uint32_t message, uint64_t message_generation):
        """Puts it where no reader can take it yet. Returns whether it is there, or None if it never can be."""
        cdef QueueHeader* queue = self.enter(index, generation)
        if not queue:
            return None
        cdef uint64_t i, cell, size = self.size(index, queue), sealed = 0
        cdef int64_t empty
        cdef bint is_there = False
        for i in range(size):
            cell = load(&cells_of(queue)[i])
            is_there |= cell & TAKER_MASK == ARRIVING and message_of(cell) == message
            if cell == SEALED and load(&queue.source) and load(&queue.state) != DELETED:
                cas(&cells_of(queue)[i], SEALED, EMPTY)  # a queue's own dead letters refuse none
            else:
                sealed += cell == SEALED
        if not is_there and (empty := find_empty(queue, size)) >= 0:
            is_there = fill_cell(self.t, queue, size, empty, EMPTY, message, message_generation, ARRIVING)
        subtract_one(self.t, index, generation)
        return None if sealed == size else is_there

    def announce(self, uint32_t index, uint64_t generation, uint64_t parked, bint release):
        """Says how many are still to come. First, with `release`, it lets readers take those that are there."""
        cdef QueueHeader* queue = self.enter(index, generation)
        cdef uint64_t i, cell
        if not queue:
            return
        for i in range(self.size(index, queue) * release):
            cell = load(&cells_of(queue)[i])
            if cell & TAKER_MASK == ARRIVING:
                give_back(self.t, queue, i, cell, False)
        if load(&queue.parked) != parked:
            store(&queue.parked, parked)
            rouse(self.t, &queue.items)
        subtract_one(self.t, index, generation)

    def discard_waiting(self, uint32_t index, uint64_t generation):
        """Returns how many."""
        cdef QueueHeader* queue = self.enter(index, generation)
        cdef uint64_t i, cell, count = 0
        if queue:
            for i in range(self.size(index, queue)):
                cell = load(&cells_of(queue)[i])
                count += is_waiting(cell) and acknowledge(self.t, queue, i, cell)
            subtract_one(self.t, index, generation)
        return count

    def target(self, uint32_t index):
        """The block and the generation of a queue's dead-letter queue, or None."""
        cdef QueueHeader* queue = self.find(index, QUEUE)
        cdef uint64_t name = load(&queue.dead_letter) if queue else 0
        return (name & BLOCK_MASK, name >> KIND_SHIFT) if name else None

    def letters_in(self, uint32_t index, uint64_t generation):
        """The messages in the cells of a dead-letter queue, and whether somebody is reading it.

        One that a program has chosen is taken to have a reader if it ever had one.
        """
        cdef QueueHeader* queue = self.find(index, QUEUE)
        cdef uint64_t i, cell
        cdef list messages = []
        if not queue or self.keeper.generation_at(index) != generation:
            return messages, False
        cdef bint is_read = waiters_of(&queue.items) or (load(&queue.gets) and not load(&queue.source))
        for i in range(self.size(index, queue)):
            cell = load(&cells_of(queue)[i])
            if cell & FILLED:
                messages.append(message_of(cell))
                is_read |= not is_waiting(cell)
        return messages, is_read
