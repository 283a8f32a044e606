# The steps by which `letters.py` moves an item to a dead-letter queue. Each can be repeated after a crash.

@cython.final
@cython.no_gc
cdef class LetterSteps(Queues):
    def take_notice(self):
        """Whether an item has been doomed since the last call."""
        return load(&self.t.has_doomed) != 0 and cas(&self.t.has_doomed, load(&self.t.has_doomed), 0)

    def doomed(self, uint32_t index):
        """Oldest first, each such item's place, cell, message and dead-letter queue; the last two with generations."""
        cdef QueueHeader* queue = self.find(index, QUEUE)
        cdef uint64_t i, cell, generation, target = load(&queue.dead_letter) if queue else 0
        if queue and load(&queue.source):
            target = name_of(index, self.keeper.generation_at(index))
        found = []
        for i in range(self.size(index, queue) if target else 0):
            cell = load(&cells_of(queue)[i])
            generation = self.keeper.generation_at(message_of(cell))
            if cell & (FILLED | TAKER_MASK) == FILLED | DOOMED and load(&cells_of(queue)[i]) == cell:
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
            is_there = fill_cell(self.t, queue, empty, EMPTY, message, message_generation, ARRIVING)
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

    def unread(self):
        """For each dead-letter queue that nobody is reading: a source's block, and the messages in its cells.

        One that a program has chosen is taken to have a reader if it ever had one.
        """
        cdef QueueHeader* source
        cdef QueueHeader* queue
        cdef uint64_t i, cell, name
        found = {}
        for index, generation in self.all():
            source = self.find(index, QUEUE)
            name = load(&source.dead_letter) if source else 0
            queue = self.find(name & BLOCK_MASK, QUEUE) if name else NULL
            if not queue or waiters_of(&queue.items) or (load(&queue.gets) and not load(&queue.source)):
                continue
            cells = [load(&cells_of(queue)[i]) for i in range(self.size(name & BLOCK_MASK, queue))]
            filled = [cell for cell in cells if cell & FILLED]
            if all([is_waiting(cell) for cell in filled]):
                found[name & BLOCK_MASK, name >> KIND_SHIFT] = index, [message_of(cell) for cell in filled]
        return found
