# The daemon's view of messages and queues, which name other blocks.

@cython.final
cdef class Containers:
    cdef Tables* t
    cdef dict segments  # of the message pool: address and size, by id
    # The one that was looked up last, since a scan meets each many times in a row.
    cdef uint32_t segment
    cdef uintptr_t address
    cdef uint64_t size

    cdef int look_up(self, uint32_t segment) except -1:
        self.address, self.size = self.segments.get(segment, (0, 0))
        self.segment = segment
        return 0

    # The bytes of a live block of that type, or NULL.
    cdef inline char* find(self, uint32_t index, uint32_t key, uint64_t kind) except? NULL:
        cdef Block* block = &self.t.blocks[index]
        cdef uint64_t word = load(&block.word), offset = load(&block.offset)
        if not is_live(word) or load(&block.tag) != generation_of(word) << 2 | kind:
            return NULL
        if load32(&block.segment) != self.segment:
            self.look_up(load32(&block.segment))
        if kind != MESSAGE and size_of(key) < sizeof(QueueHeader):
            return NULL
        if offset % ALIGNMENT or self.size < size_of(key) or offset > self.size - size_of(key):
            return NULL
        return <char*>self.address + offset


@cython.final
cdef class Holds:
    """The daemon's own references of one kind."""

    cdef dict counts  # by block
    cdef uint64_t* shelves  # a bit for each of those blocks

    def __cinit__(self):
        self.counts, self.shelves = {}, <uint64_t*>map_sparse(-1, SHELVES * sizeof(uint64_t))

    def __dealloc__(self):
        if self.shelves:
            munmap(self.shelves, SHELVES * sizeof(uint64_t))

    cdef inline bint has(self, uint32_t block) noexcept:
        return self.shelves[block >> 6] & bit(block) != 0

    cpdef adopt(self, uint32_t block):
        """Takes note of one that the block's count has already."""
        self.counts[block] = self.counts.get(block, 0) + 1
        self.shelves[(block & BLOCK_MASK) >> 6] |= bit(block)

    cdef forget(self, uint32_t block):
        self.counts[block] -= 1
        if not self.counts[block]:
            del self.counts[block]
            self.shelves[(block & BLOCK_MASK) >> 6] &= ~bit(block)
