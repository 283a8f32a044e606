# Frees the blocks that nothing names, a short step at a time.
#
# A look notes what the records, the names, the messages and the queues name. Then a block that it has not met is
# marked, or freed if it had its mark before the look began: any new reference clears the mark. That holds beside any
# client, so it also holds whatever the server does between two steps. But only one sweep may mark at a time.

cdef enum:
    STEP_WORK = 1 << 15  # in words of the ledger that are read in a row; a few tenths of a millisecond
    STRAY_WORK = 4  # for one that is not in the cache
    MOST_ROUNDS = 32


@cython.no_gc_clear
cdef class Walk:
    """Its methods that are generators yield between steps."""

    cdef Keeper keeper
    cdef Tables* t
    cdef object pages  # returns those of all clients
    cdef uint64_t work

    def __init__(self, Keeper keeper, pages):
        self.keeper, self.t, self.pages = keeper, keeper.t, pages

    cdef inline bint is_tired(self) noexcept:
        if self.work < STEP_WORK:
            return False
        self.work = 0
        return True

    cdef int meet(self, uint32_t block) except -1:
        self.keeper.met[block >> 6] |= bit(block)
        return 0

    cdef int meet_recorded(self, uint32_t page) except -1:
        cdef uint32_t record
        cdef uint64_t word
        for record in range(page * PAGE_RECORDS, (page + 1) * PAGE_RECORDS):
            word = load(&self.t.records[record])
            if kind_of(word) != ERASED:
                self.meet(word & BLOCK_MASK)
        self.work += PAGE_RECORDS
        return 0

    def begin_with_records(self):
        memset(self.keeper.met, 0, self.keeper.shelves_used * sizeof(uint64_t))
        for page in self.pages():
            self.meet_recorded(page)
            if self.is_tired():
                yield


@cython.final
@cython.no_gc_clear
cdef class Sweep(Walk):
    """`note_doomed` is called with the block and the generation of each queue that has an item for its dead letters."""

    cdef object note_doomed
    cdef bint has_marked, has_freed_container
    # The rest is as the last look saw it.
    cdef readonly bint has_queues_in_items  # otherwise none can hold itself
    cdef readonly list owned  # the block and the generation of each queue that has an owner
    cdef uint64_t queued[POOL_SLOTS]
    cdef uint64_t listed_bytes[POOL_SLOTS]

    def __init__(self, Keeper keeper, pages, note_doomed):
        Walk.__init__(self, keeper, pages)
        self.note_doomed = note_doomed

    def in_messages(self, uint32_t pool_id):
        """How often those that are not stored list the pool's blocks, and the bytes that any of them list."""
        return self.queued[pool_id & 0xFF], self.listed_bytes[pool_id & 0xFF]

    def steps(self):
        """A freed queue leaves its messages unnamed, and they their buffers. Marking and freeing take a round each."""
        cdef int rounds = 0, left = 2
        cdef uint32_t shelf
        while left and rounds < MOST_ROUNDS:
            yield from self.look()
            self.has_marked = self.has_freed_container = False
            for shelf in range(self.keeper.shelves_used):
                self.judge(shelf)
                if self.is_tired():
                    yield
            rounds, left = rounds + 1, 2 if self.has_freed_container else (left - 1) * self.has_marked

    # Records before cells: a message is put into its cell before its writer's record goes.
    def look(self):
        cdef Keeper keeper = self.keeper
        cdef uint32_t shelf
        self.has_queues_in_items, self.owned = False, []
        memset(self.queued, 0, sizeof(self.queued))
        memset(self.listed_bytes, 0, sizeof(self.listed_bytes))
        yield from self.begin_with_records()
        for shelf in range(keeper.shelves_used):
            keeper.met[shelf] |= keeper.names.shelves[shelf] | keeper.letters.shelves[shelf]
            if keeper.has_containers(shelf):
                self.look_into(shelf)
                if self.is_tired():
                    yield

    cdef int look_into(self, uint32_t shelf) except -1:
        cdef Containers containers = self.keeper.containers
        cdef uint32_t index, key = self.keeper.keys[shelf]
        cdef uint64_t left = self.keeper.carved[shelf]
        cdef Message* message
        cdef QueueHeader* queue
        while left:
            index, left = shelf * 64 + lowest_bit(left), left & (left - 1)
            if message := <Message*>containers.find(index, key, MESSAGE):
                self.look_into_message(message, checked_list(message, key), self.keeper.names.has(index))
            elif queue := <QueueHeader*>containers.find(index, key, QUEUE):
                self.look_into_queue(index, queue, checked_size(queue, key))
            self.work += STRAY_WORK
        return 0

    cdef inline void look_into_message(self, Message* message, uint64_t listed, bint is_stored) noexcept:
        cdef uint64_t i
        cdef uint32_t block, pool
        for i in range(listed):
            block = load(&entries_of(message)[i].index) & BLOCK_MASK
            self.keeper.met[block >> 6] |= bit(block)
            if self.keeper.exists(block) and load(&entries_of(message)[i].value) == self.keeper.generation_at(block):
                pool = self.keeper.keys[block >> 6] >> 8
                self.has_queues_in_items |= pool == self.keeper.message_pool and self.keeper.is_queue(block)
                self.queued[pool & 0xFF] += not is_stored
                self.listed_bytes[pool & 0xFF] += self.keeper.extent_at(block)
        self.work += STRAY_WORK * listed

    cdef int look_into_queue(self, uint32_t index, QueueHeader* queue, uint64_t size) except -1:
        cdef uint64_t i, cell
        cdef uint64_t* met = self.keeper.met
        cdef bint has_doomed = False
        for i in range(size):
            cell = load(&cells_of(queue)[i])
            if cell & FILLED:
                met[message_of(cell) >> 6] |= bit(message_of(cell))
                has_doomed |= cell & TAKER_MASK == DOOMED
        if cell := load(&queue.dead_letter):
            self.meet(cell & BLOCK_MASK)
        if load(&queue.owner):
            self.owned.append((index, self.keeper.generation_at(index)))
        if has_doomed:
            self.note_doomed((index, self.keeper.generation_at(index)))
        self.work += size + 16 * STRAY_WORK
        return 0

    # It also restores the hints that a death has lost.
    cdef int judge(self, uint32_t shelf) except -1:
        cdef uint64_t word, left = self.keeper.carved[shelf] & ~self.keeper.met[shelf]
        cdef uint32_t index
        self.work += 1
        while left:
            index, left = shelf * 64 + lowest_bit(left), left & (left - 1)
            word = load(&self.t.blocks[index].word)
            self.work += 1
            if count_of(word) == 0:
                set_hint(self.t, index, self.keeper.keys[shelf])
            elif word & MARK:
                self.free(index, word)
            else:
                self.has_marked |= cas(&self.t.blocks[index].word, word, word | MARK)
                self.work += STRAY_WORK
        return 0

    cdef int free(self, uint32_t index, uint64_t word) except -1:
        cdef bytes contents = contents_of(self.keeper, index)  # first: a free block can be written anew at once
        cdef uint64_t size = self.keeper.extent_at(index), listed = len(contents) // sizeof(Entry)
        if cas(&self.t.blocks[index].word, word, word & ~(<uint64_t>(MARK | COUNT_MASK))):
            announce_free(self.t, index, self.keeper.keys[index >> 6])
            size += subtract_listed(self.t, <Entry*><char*>contents, listed)
            self.keeper.surplus += count_of(word)
            self.keeper.swept_bytes += size
            self.has_freed_container |= listed > 0
        self.work += STRAY_WORK * (4 + listed)
        return 0


# The entries for the blocks that a message or a queue names. They can change while somebody holds it.
cdef bytes contents_of(Keeper keeper, uint32_t index):
    cdef uint32_t key = keeper.keys[index >> 6]
    if message := <Message*>keeper.containers.find(index, key, MESSAGE):
        return (<char*>entries_of(message))[:checked_list(message, key) * sizeof(Entry)]
    cdef QueueHeader* queue = <QueueHeader*>keeper.containers.find(index, key, QUEUE)
    if not queue:
        return b""
    cdef uint64_t i, cell, count = 0, size = checked_size(queue, key)
    cdef bytes room = PyBytes_FromStringAndSize(NULL, (size + 1) * sizeof(Entry))
    cdef Entry* entries = <Entry*><char*>room
    for i in range(size):
        cell = load(&cells_of(queue)[i])
        if cell & FILLED:
            entries[count] = Entry(message_of(cell), keeper.generation_at(message_of(cell)))
            count += 1
    if cell := load(&queue.dead_letter):
        entries[count] = Entry(cell & BLOCK_MASK, cell >> KIND_SHIFT)
        count += 1
    return room[:count * sizeof(Entry)]
