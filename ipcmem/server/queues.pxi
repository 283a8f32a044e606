# What the daemon does to queues and topics, and what it can tell of them.

@cython.no_gc
cdef class Queues:
    cdef Keeper keeper
    cdef Tables* t

    def __init__(self, Keeper keeper):
        self.keeper, self.t = keeper, keeper.t

    cdef QueueHeader* find(self, uint32_t index, uint64_t kind) except? NULL:
        if index >= BLOCKS or not self.keeper.exists(index):
            return NULL
        return <QueueHeader*>self.keeper.containers.find(index, self.keeper.keys[index >> 6], kind)

    cdef inline uint64_t size(self, uint32_t index, QueueHeader* queue) noexcept:
        return checked_size(queue, self.keeper.keys[index >> 6])

    # Before writing to a queue, count ourselves in, so that its block cannot become something else.
    cdef QueueHeader* enter(self, uint32_t index, uint64_t generation, uint64_t kind=QUEUE) except? NULL:
        if index >= BLOCKS or not self.keeper.exists(index) or not add_one(self.t, index, generation):
            return NULL
        cdef QueueHeader* queue = self.find(index, kind)
        if not queue:
            subtract_one(self.t, index, generation)
        return queue

    def all(self):
        """Yields the block and the generation of each queue."""
        cdef Keeper keeper = self.keeper
        cdef uint32_t shelf, index
        for shelf in range(keeper.shelves_used):
            if keeper.has_containers(shelf) and size_of(keeper.keys[shelf]) >= sizeof(QueueHeader):
                for index in range(shelf * 64, shelf * 64 + 64):
                    if self.find(index, QUEUE):
                        yield index, keeper.generation_at(index)

    def held_in(self, list pages):
        """The queues that those records name."""
        cdef uint32_t page, record
        cdef uint64_t word
        cdef dict found = {}
        for page in pages:
            for record in range(page * PAGE_RECORDS, (page + 1) * PAGE_RECORDS):
                word = load(&self.t.records[record])
                if kind_of(word) != ERASED and self.keeper.is_queue(word & BLOCK_MASK):
                    found[word & BLOCK_MASK] = self.keeper.generation_at(word & BLOCK_MASK)
        return found.items()

    def reap_taker(self, uint32_t index, uint64_t generation, uint32_t number):
        """Undoes a dead client's part in a queue, and finishes a deletion that it may have begun.

        Returns how many items that dropped, whether to dead letters, and whether any was on its way there before.
        """
        cdef QueueHeader* queue = self.enter(index, generation)
        if not queue:
            return 0, False, False
        cdef Reaped reaped = reap_queue(self.t, queue, self.size(index, queue), number + 1)
        cdef bint has_letters = keeps_failures(queue)
        if load(&queue.state) == DELETED:
            self.delete(index, generation, False)
        subtract_one(self.t, index, generation)
        return reaped.dropped, has_letters, reaped.has_doomed

    def owner(self, uint32_t index):
        """That client's number, or None."""
        cdef QueueHeader* queue = self.find(index, QUEUE)
        return load(&queue.owner) - 1 if queue and load(&queue.owner) else None

    def delete(self, uint32_t index, uint64_t generation, bint topic):
        """A queue's own dead letters go with it."""
        self.delete_one(index, generation, topic)
        if letters := self.own_letters(index, generation):
            self.delete_one(letters[0], letters[1], False)

    cdef delete_one(self, uint32_t index, uint64_t generation, bint topic):
        cdef QueueHeader* queue = self.enter(index, generation, TOPIC if topic else QUEUE)
        if queue:
            delete_queue(self.t, queue, 0 if topic else self.size(index, queue))
            subtract_one(self.t, index, generation)

    cpdef tuple own_letters(self, uint32_t index, uint64_t generation):
        """The block and the generation of that queue's own dead letters, or None."""
        cdef QueueHeader* queue = self.find(index, QUEUE)
        cdef uint64_t name = load(&queue.dead_letter) if queue else 0
        cdef QueueHeader* letters = self.find(name & BLOCK_MASK, QUEUE) if name else NULL
        if letters and load(&letters.source) == name_of(index, generation):
            return name & BLOCK_MASK, name >> KIND_SHIFT
        return None

    def is_own_letters(self, uint32_t index):
        cdef QueueHeader* queue = self.find(index, QUEUE)
        return queue != NULL and load(&queue.source) != 0

    def is_deleted(self, uint32_t index, bint topic):
        cdef QueueHeader* queue = self.find(index, TOPIC if topic else QUEUE)
        return queue != NULL and load(&queue.state) == DELETED

    def subscribers(self, uint32_t index):
        """The blocks of a topic's subscribers' queues."""
        cdef QueueHeader* topic = self.find(index, TOPIC)
        cdef uint64_t i, cell
        found = []
        for i in range(self.size(index, topic) if topic else 0):
            cell = load(&cells_of(topic)[i])
            if cell and self.keeper.generation_at(cell & BLOCK_MASK) == cell >> KIND_SHIFT:
                found.append(cell & BLOCK_MASK)
        return found

    def census(self, uint32_t index, list parked):
        """A queue's figures by name, or None if it is gone. Clients are given by their numbers."""
        cdef QueueHeader* queue = self.find(index, QUEUE)
        if not queue:
            return None
        cdef uint64_t i, cell, taken, size = self.size(index, queue), now = coarse_milliseconds()
        cdef uint64_t target = load(&queue.dead_letter)
        messages, claims = list(parked), []
        for i in range(size):
            cell, taken = load(&cells_of(queue)[i]), load(&cells_of(queue)[2 * size + i])
            if is_waiting(cell):
                messages.append(message_of(cell))
            elif cell & FILLED and cell & TAKER_MASK < ARRIVING:
                taken = (coarse_milliseconds() - taken) % bit(CLAIMED_SHIFT) * (with_sequence(cell, taken) == taken)
                claims.append(((cell & TAKER_MASK) - 1, taken / 1000.0))
        nbytes, first_put = self.weigh(messages, now)
        return dict(
            maxsize=limit_of(queue, size),
            shut_down=load(&queue.state) != OPEN,
            waiting=len(messages),
            nbytes=nbytes,
            oldest_age=(now - <uint64_t>first_put) / 1000.0,
            puts=load(&queue.puts),
            gets=load(&queue.gets),
            redeliveries=load(&queue.redeliveries),
            dropped=load(&queue.dropped),
            owner=self.owner(index),
            dead_letter=f"{target & BLOCK_MASK}.{target >> KIND_SHIFT}" if target else None,
            claims=claims,
            waiting_to_get=waiters_of(&queue.items),
            waiting_to_put=waiters_of(&queue.room),
        )

    # The bytes of those messages and of what they list, each block once, and the earliest time of a put.
    # With a `pool`, only its bytes count.
    cpdef tuple weigh(self, list messages, uint64_t first_put=0, uint32_t pool=0):
        cdef Keeper keeper = self.keeper
        cdef uint32_t index, block
        cdef uint64_t i, nbytes = 0
        cdef Message* message
        keeper.visit += 1
        for index in messages:
            if message := <Message*>self.find(index, MESSAGE):
                nbytes += keeper.extent_at(index) * (pool in (0, keeper.message_pool))
                first_put = min(first_put, load(&message.put_at) or first_put)
                for i in range(checked_list(message, keeper.keys[index >> 6])):
                    block = load(&entries_of(message)[i].index) & BLOCK_MASK
                    if keeper.exists(block) and keeper.visits[block] != keeper.visit:
                        keeper.visits[block] = keeper.visit
                        nbytes += keeper.extent_at(block) * (pool in (0, keeper.keys[block >> 6] >> 8))
        return nbytes, first_put


cdef struct Reaped:
    uint64_t dropped
    bint has_doomed  # before, and the client may have died without saying so


cdef Reaped reap_queue(Tables* t, QueueHeader* queue, uint64_t size, uint64_t taker) except *:
    cdef uint64_t i, cell, sequence = load(&queue.sequence)
    cdef Reaped reaped = Reaped(0, False)
    cdef list claims = []
    leave_waiters(&queue.items, taker - 1)
    leave_waiters(&queue.room, taker - 1)
    for i in range(size):
        cell = load(&cells_of(queue)[i])
        reaped.has_doomed |= cell & TAKER_MASK == DOOMED
        if cell & TAKER_MASK != taker:
            continue
        if cell & FILLED:
            claims.append((-age_of(cell, sequence), i, cell))
        else:
            cancel_reservation(t, queue, i, cell)
    for _, i, cell in sorted(claims):  # oldest first, since a reader may take each at once
        reaped.dropped += fail_delivery(t, queue, size, i, cell, True)
    return reaped


cdef list waiters_of(End* end):
    cdef uint64_t i, waiters
    cdef list found = []
    for i in range(min(load(&end.used), <uint64_t>CLIENT_WORDS)):
        waiters = load(&end.waiters[i])
        while waiters:
            found.append(i * 64 + lowest_bit(waiters))
            waiters &= waiters - 1
    return found
