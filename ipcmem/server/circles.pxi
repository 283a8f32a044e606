# Follows what queues hold, to find those that nobody can use: in circles, which counts never free, and in old pickles.

@cython.final
@cython.no_gc_clear
cdef class Circles(Walk):
    """`parked_for` gives the messages of the dead letters that wait for room in a queue."""

    cdef object parked_for
    cdef uint32_t* unread  # containers that have been met
    cdef size_t count
    cdef readonly list found  # the block and the generation of each queue that nobody can reach

    def __cinit__(self):
        self.unread = <uint32_t*>map_sparse(-1, BLOCKS * sizeof(uint32_t))

    def __init__(self, Keeper keeper, pages, parked_for):
        Walk.__init__(self, keeper, pages)
        self.parked_for, self.found = parked_for, []

    def __dealloc__(self):
        if self.unread:
            munmap(self.unread, BLOCKS * sizeof(uint32_t))

    cdef int meet(self, uint32_t block) except -1:
        if self.keeper.has_containers(block >> 6) and not self.has_met(block):
            self.keeper.met[block >> 6] |= bit(block)
            self.unread[self.count] = block
            self.count += 1
        return 0

    cdef inline bint has_met(self, uint32_t block) noexcept:
        return self.keeper.met[block >> 6] & bit(block) != 0

    cdef int read(self, uint32_t index) except -1:
        cdef bytes contents = contents_of(self.keeper, index)
        cdef size_t i, listed = len(contents) // sizeof(Entry)
        for i in range(listed):
            self.meet((<Entry*><char*>contents)[i].index & BLOCK_MASK)
        if self.keeper.is_queue(index):
            for message in self.parked_for((index, self.keeper.generation_at(index))):
                self.meet(message)
        self.work += 4 * STRAY_WORK + listed
        return 0

    def follow(self):
        while self.count:
            self.count -= 1
            self.read(self.unread[self.count])
            if self.is_tired():
                yield

    def follow_roots(self):
        cdef uint32_t shelf
        cdef uint64_t left
        yield from self.begin_with_records()
        for shelf in range(self.keeper.shelves_used):
            left = self.keeper.names.shelves[shelf]
            while left:
                self.meet(shelf * 64 + lowest_bit(left))
                left &= left - 1
        yield from self.follow()

    # The live containers that have not been met, each with its word; and None between steps.
    def unmet(self):
        cdef uint32_t shelf, index
        cdef uint64_t left, word
        for shelf in range(self.keeper.shelves_used):
            left = self.keeper.carved[shelf] & ~self.keeper.met[shelf] if self.keeper.has_containers(shelf) else 0
            while left:
                index, left = shelf * 64 + lowest_bit(left), left & (left - 1)
                word = load(&self.t.blocks[index].word)
                self.work += 1
                if is_live(word):
                    self.work += 8 * STRAY_WORK
                    yield index, word
            if self.is_tired():
                yield None

    # As in the sweep, a first look picks the suspects, and they are marked before the look that counts. A reference can
    # move while we look, and only the count of the block that it names shows that. So whatever is not a suspect, or has
    # lost its mark, counts as reachable, and so does all that it holds.
    def steps(self):
        cdef uint32_t index
        cdef uint64_t word
        cdef dict marked = {}
        cdef bint has_grown = True
        yield from self.follow_roots()
        for found in self.unmet():
            if found is None:
                yield
                continue
            index, word = found
            if cas(&self.t.blocks[index].word, word, word | MARK):
                marked[index] = word | MARK
        if not marked:
            return
        yield from self.follow_roots()
        for found in self.unmet():
            if found is None:
                yield
            elif found[0] not in marked:
                self.meet(found[0])
        while has_grown:
            yield from self.follow()
            self.found, has_grown = [], False
            for index, word in marked.items():
                if self.has_met(index):
                    continue
                if load(&self.t.blocks[index].word) != word:
                    self.meet(index)
                    has_grown |= self.has_met(index)
                elif self.keeper.is_queue(index):
                    self.found.append((index, generation_of(word)))
                self.work += 4 * STRAY_WORK
                if self.is_tired():
                    yield


# Whether a queue holds memory of one of those pools.
cdef bint reaches(Keeper keeper, uint32_t index, pools) except -1:
    cdef list containers = [index]
    cdef bytes contents
    cdef uint32_t block
    cdef size_t i
    keeper.visit += 1
    while containers:
        contents = contents_of(keeper, containers.pop())
        for i in range(len(contents) // sizeof(Entry)):
            block = (<Entry*><char*>contents)[i].index & BLOCK_MASK
            if keeper.exists(block) and keeper.visits[block] != keeper.visit:
                keeper.visits[block] = keeper.visit
                if keeper.has_containers(block >> 6):
                    containers.append(block)
                elif keeper.keys[block >> 6] >> 8 in pools:
                    return True
    return False


cdef int64_t void_queue_tickets(Keeper keeper, list pages, pools) except -1:
    cdef uint32_t page, record, block
    cdef uint64_t word, voided = 0
    cdef dict tickets = {}
    for page in pages:
        for record in range(page * PAGE_RECORDS, (page + 1) * PAGE_RECORDS):
            word = load(&keeper.t.records[record])
            if kind_of(word) == TICKET and keeper.is_queue(word & BLOCK_MASK):
                tickets.setdefault(word & BLOCK_MASK, []).append((record, word))
    for block, found in tickets.items():
        if count_of(load(&keeper.t.blocks[block].word)) <= len(found) and reaches(keeper, block, pools):
            for record, word in found:
                voided += cas(&keeper.t.records[record], word, erased(word))
    keeper.surplus -= voided
    return voided
