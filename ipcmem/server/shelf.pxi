# The daemon's books for one shelf: where its blocks are, and how long each has been idle.

cdef enum:
    # A sighting is {time: 45, signature: 19}.
    SIGNATURE_BITS = 19
    TICKS_PER_SECOND = 64

cdef struct Figures:
    uint64_t buffers, used, busy, idle, freed, tails


@cython.final
@cython.no_gc
cdef class Shelf:
    """Up to 64 blocks of one size class in one segment.

    Methods that take `before` touch only what has been idle since then. Ranges are (offset, size).
    """

    cdef Keeper keeper
    cdef readonly uint32_t index, size_class, blocks
    cdef uint32_t key, segment
    cdef uint64_t size
    cdef uint64_t unused  # a bit for each block that has not been seen in use
    cdef uint64_t offsets[64]
    cdef uint8_t classes[64]  # smaller than the shelf's once a block is cut

    def __init__(self, Keeper keeper, uint32_t index, uint32_t key, uint32_t segment, uint64_t size):
        self.keeper, self.index, self.key, self.segment, self.size = keeper, index, key, segment, size
        self.size_class, keeper.keys[index] = key & 0xFF, key
        keeper.shelves_used = max(keeper.shelves_used, index + 1)
        if load(&keeper.t.shelves_used) <= index:
            store(&keeper.t.shelves_used, index + 1)

    cdef inline uint64_t size_at(self, uint32_t block) noexcept:
        return min(size_of(self.classes[block & 63]), self.size)

    cdef inline bint is_cut(self, uint32_t block) noexcept:
        return self.classes[block & 63] != self.size_class

    def carve(self, uint64_t offset, double idle_from):
        """Makes a free block in the first vacant place. Returns False if there is none."""
        cdef Tables* t = self.keeper.t
        cdef uint32_t block
        cdef uint64_t word, vacant = ~self.keeper.carved[self.index]
        while vacant:
            block = self.index * 64 + lowest_bit(vacant)
            vacant &= vacant - 1
            word = load(&t.blocks[block].word)
            if is_worn_out(word):
                continue
            store(&t.blocks[block].word, word | ABSENT)
            t.blocks[block].offset, t.blocks[block].segment = offset, self.segment
            store32(&t.blocks[block].key, self.key)
            word = (generation_of(word) + 1) << GENERATION_SHIFT
            self.keeper.sightings[block] = ticks(idle_from) << SIGNATURE_BITS | self.signature(block, word)
            store(&t.blocks[block].word, word)
            self.offsets[block & 63], self.classes[block & 63] = offset, self.size_class
            self.keeper.carved[self.index] |= bit(block)
            self.unused |= bit(block)
            self.blocks += 1
            announce_free(t, block, self.key)
            return True
        return False

    def adopt(self, uint64_t segment_size, double now):
        """Takes over the blocks that an earlier server carved. Returns their ranges, with neighbours merged."""
        cdef Tables* t = self.keeper.t
        cdef uint32_t block
        cdef uint64_t word, offset, size, start = 0, end = 0
        ranges = []
        for block in range(self.index * 64, self.index * 64 + 64):
            word, offset = load(&t.blocks[block].word), load(&t.blocks[block].offset)
            self.classes[block & 63] = self.size_class
            if word & CUT:
                self.classes[block & 63] = class_of(extent_of(t, block, generation_of(word), self.key))
            size = self.size_at(block)
            if not is_carved(word) or size > segment_size or offset > segment_size - size:
                continue
            self.offsets[block & 63] = offset
            self.keeper.sightings[block] = ticks(now) << SIGNATURE_BITS | self.signature(block, word)
            self.keeper.carved[self.index] |= bit(block)
            self.blocks += 1
            if offset != end:
                ranges.append((start, end - start))
                start = offset
            end = offset + size
        return [piece for piece in (*ranges, (start, end - start)) if piece[1]]

    def disown(self):
        self.keeper.carved[self.index] = self.blocks = 0

    def condemn(self):
        """From now on nobody can allocate its blocks."""
        cdef uint32_t block
        for block in range(self.index * 64, self.index * 64 + 64):
            if self.keeper.exists(block):
                fetch_or(&self.keeper.t.blocks[block].word, CUT)

    # Changes with each allocation and each release, except those of loans that fill at most half the block.
    cdef inline uint64_t signature(self, uint32_t block, uint64_t word) noexcept:
        cdef uint64_t loan = load(&self.keeper.t.loans[block])
        cdef bint loose = generation_of(loan) == generation_of(word) and is_loose(self.key, loan)
        return ((generation_of(word) - loose_loans(loan)) & LOOSE_MASK) << 1 | (is_live(word) and not loose)

    # Clients keep no time, so a block is idle from when we first saw it as it is now. If it is live, its tail is.
    cdef inline bint observe(self, uint32_t block, uint64_t word, double now, double before) noexcept:
        cdef uint64_t* sighting = &self.keeper.sightings[block]
        cdef uint64_t signature = self.signature(block, word)
        if sighting[0] & (bit(SIGNATURE_BITS) - 1) != signature:
            sighting[0] = ticks(now) << SIGNATURE_BITS | signature
            self.unused &= ~bit(block)
        return <double>(sighting[0] >> SIGNATURE_BITS) <= before * TICKS_PER_SECOND

    cdef inline uint64_t extent(self, uint32_t block, uint64_t word) noexcept:
        return min(extent_of(self.keeper.t, block, generation_of(word), self.key), self.size_at(block))

    cdef bint has_free(self) noexcept:
        cdef uint32_t block
        for block in range(self.index * 64, self.index * 64 + 64):
            if self.keeper.exists(block) and can_be_allocated(load(&self.keeper.t.blocks[block].word)):
                return True
        return False

    cdef uint64_t last_held(self) noexcept:
        cdef uint32_t block
        cdef uint64_t word, total = 0
        for block in range(self.index * 64, self.index * 64 + 64):
            word = load(&self.keeper.t.blocks[block].word)
            if self.keeper.exists(block) and can_be_allocated(word) and not self.unused & bit(block):
                total += self.extent(block, word)
        return total

    cdef void survey(self, double now, double before, Figures* sums) noexcept:
        cdef uint32_t block
        cdef uint64_t word, size, extent, left = self.keeper.carved[self.index]
        cdef bint old
        while left:
            block, left = self.index * 64 + lowest_bit(left), left & (left - 1)
            word, size = load(&self.keeper.t.blocks[block].word), self.size_at(block)
            old = self.observe(block, word, now, before)
            sums.busy += size * (not old)
            if is_live(word):
                extent = self.extent(block, word)
                sums.buffers += 1
                sums.used += extent
                sums.tails += (size - extent) * old
            elif old:
                sums.idle += size
                sums.freed += size * (self.unused & bit(block) == 0)

    def reclaim(self, double now, double before, bint only_cut):
        """Takes back the idle blocks, and returns their ranges, with neighbours merged."""
        cdef uint32_t block
        cdef uint64_t word, start = 0, end = 0
        ranges = []
        for block in range(self.index * 64, self.index * 64 + 64):
            word = load(&self.keeper.t.blocks[block].word)
            if not self.keeper.exists(block) or is_live(word):
                continue
            if not self.observe(block, word, now, before) or (only_cut and not self.is_cut(block)):
                continue
            if cas(&self.keeper.t.blocks[block].word, word, word | ABSENT):
                self.keeper.carved[self.index] &= ~bit(block)
                self.blocks -= 1
                if self.offsets[block & 63] != end:
                    ranges.append((start, end - start))
                    start = self.offsets[block & 63]
                end = self.offsets[block & 63] + self.size_at(block)
        return [piece for piece in (*ranges, (start, end - start)) if piece[1]]

    @property
    def has_cut(self):
        cdef uint32_t block
        for block in range(self.index * 64, self.index * 64 + 64):
            if self.keeper.exists(block) and self.is_cut(block):
                return True
        return False

    # The loan is read first, and the swap fails if its generation has ended, so the tail is no buffer's.
    def cut(self, double now, double before):
        """Takes the idle tails of the loans, and returns their ranges."""
        cdef uint32_t block
        cdef uint64_t word, extent
        ranges = []
        for block in range(self.index * 64, self.index * 64 + 64):
            word = load(&self.keeper.t.blocks[block].word)
            if not self.keeper.exists(block) or not is_live(word) or not self.observe(block, word, now, before):
                continue
            extent = self.extent(block, word)
            if extent < self.size_at(block) and cas(&self.keeper.t.blocks[block].word, word, word | CUT):
                ranges.append((self.offsets[block & 63] + extent, self.size_at(block) - extent))
                self.classes[block & 63] = class_of(extent)
        return ranges


def survey(shelves, double now, double before):
    """All but the last figure of a `segment.Survey`."""
    cdef Figures sums = Figures(0, 0, 0, 0, 0, 0)
    cdef Shelf shelf
    for shelf in shelves:
        shelf.survey(now, before, &sums)
    return sums.buffers, sums.used, sums.busy, sums.idle, sums.freed, sums.tails


def has_free(shelves, uint32_t size_class):
    cdef Shelf shelf
    for shelf in shelves:
        if shelf.size_class == size_class and shelf.has_free():
            return True
    return False


def last_held(shelves, uint32_t size_class):
    """The bytes of the buffers that the free blocks of that class last had. Call it after `survey`."""
    cdef Shelf shelf
    cdef uint64_t total = 0
    for shelf in shelves:
        total += shelf.last_held() if shelf.size_class == size_class else 0
    return total


cdef inline uint64_t ticks(double seconds) noexcept:
    return <uint64_t>(seconds * TICKS_PER_SECOND)
