"""The books of one group of blocks: where they are, and how long each has been idle."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t, uint8_t

from ipcmem.ledger.layout cimport CUT, LOOSE_MASK, Tables, bit, can_be_allocated, class_of, extent_of, generation_of
from ipcmem.ledger.layout cimport is_carved, is_live, is_loose, is_worn_out, load, loose_loans, lowest_bit, size_of
from ipcmem.ledger.server_steps cimport carve_block, cut_tail, open_group, take_back
from ipcmem.ledger.steps cimport condemn_block
from ipcmem.server.ledger cimport Ledger

cdef enum:
    # A sighting is {time: 45, signature: 19}.
    SIGNATURE_BITS = 19
    TICKS_PER_SECOND = 64

cdef struct Figures:
    uint64_t buffers, used, busy, idle, freed, tails


@cython.final
@cython.no_gc
cdef class BlockGroup:
    """Up to 64 blocks of one size class in one segment.

    Methods that take `before` touch only what has been idle since then. Ranges are (offset, size).
    """

    cdef Ledger ledger
    cdef readonly uint32_t index, size_class, blocks
    cdef uint32_t key, segment
    cdef uint64_t size
    cdef uint64_t unused  # a bit for each block that has not been seen in use
    cdef uint64_t offsets[64]
    cdef uint8_t classes[64]  # smaller than the group's once a block is cut

    def __init__(self, Ledger ledger, uint32_t index, uint32_t key, uint32_t segment, uint64_t size):
        self.ledger, self.index, self.key, self.segment, self.size = ledger, index, key, segment, size
        self.size_class, ledger.notes.keys[index] = key & 0xFF, key
        ledger.groups_used = max(ledger.groups_used, index + 1)
        open_group(ledger.t, index)

    cdef inline uint64_t size_at(self, uint32_t block) noexcept:
        return min(size_of(self.classes[block & 63]), self.size)

    cdef inline bint is_cut(self, uint32_t block) noexcept:
        return self.classes[block & 63] != self.size_class

    cdef inline void enter(self, uint32_t block, uint64_t word, uint64_t offset, double idle_from) noexcept:
        self.offsets[block & 63] = offset
        self.ledger.notes.sightings[block] = ticks(idle_from) << SIGNATURE_BITS | self.signature(block, word)
        self.ledger.notes.carved[self.index] |= bit(block)
        self.blocks += 1

    # Of the blocks with those bits, with neighbours merged.
    cdef list ranges_of(self, uint64_t bits):
        cdef uint64_t place, start = 0, end = 0
        ranges = []
        while bits:
            place, bits = lowest_bit(bits), bits & (bits - 1)
            if self.offsets[place] != end:
                ranges.append((start, end - start))
                start = self.offsets[place]
            end = self.offsets[place] + self.size_at(place)
        return [each for each in (*ranges, (start, end - start)) if each[1]]

    def carve(self, uint64_t offset, double idle_from):
        """Makes a free block in the first vacant place. Returns False if there is none."""
        cdef Tables* t = self.ledger.t
        cdef uint32_t block
        cdef uint64_t word, vacant = ~self.ledger.notes.carved[self.index]
        while vacant:
            block = self.index * 64 + lowest_bit(vacant)
            vacant &= vacant - 1
            word = load(&t.blocks[block].word)
            if is_worn_out(word):
                continue
            self.enter(block, carve_block(t, block, word, self.key, self.segment, offset), offset, idle_from)
            self.classes[block & 63] = self.size_class
            self.unused |= bit(block)
            return True
        return False

    def adopt(self, uint64_t segment_size, double now):
        """Takes over the blocks that an earlier server carved. Returns their ranges."""
        cdef Tables* t = self.ledger.t
        cdef uint32_t block
        cdef uint64_t word, offset, size
        for block in range(self.index * 64, self.index * 64 + 64):
            word, offset = load(&t.blocks[block].word), load(&t.blocks[block].offset)
            self.classes[block & 63] = self.size_class
            if word & CUT:
                self.classes[block & 63] = class_of(extent_of(t, block, generation_of(word), self.key))
            size = self.size_at(block)
            if is_carved(word) and size <= segment_size and offset <= segment_size - size:
                self.enter(block, word, offset, now)
        return self.ranges_of(self.ledger.notes.carved[self.index])

    def live_blocks(self):
        cdef uint32_t block
        cdef uint64_t word
        found = []
        for block in range(self.index * 64, self.index * 64 + 64):
            word = load(&self.ledger.t.blocks[block].word)
            if self.ledger.exists(block) and is_live(word):
                found.append((block, generation_of(word)))
        return found

    def disown(self):
        self.ledger.notes.carved[self.index] = self.blocks = 0

    def condemn(self):
        """From now on nobody can allocate its blocks."""
        cdef uint32_t block
        for block in range(self.index * 64, self.index * 64 + 64):
            if self.ledger.exists(block):
                condemn_block(self.ledger.t, block)

    # Changes with each allocation and each release, except those of loans that fill at most half the block.
    cdef inline uint64_t signature(self, uint32_t block, uint64_t word) noexcept:
        cdef uint64_t loan = load(&self.ledger.t.loans[block])
        cdef bint loose = generation_of(loan) == generation_of(word) and is_loose(self.key, loan)
        return ((generation_of(word) - loose_loans(loan)) & LOOSE_MASK) << 1 | (is_live(word) and not loose)

    # Clients keep no time, so a block is idle from when we first saw it as it is now. If it is live, its tail is.
    cdef inline bint observe(self, uint32_t block, uint64_t word, double now, double before) noexcept:
        cdef uint64_t* sighting = &self.ledger.notes.sightings[block]
        cdef uint64_t signature = self.signature(block, word)
        if sighting[0] & (bit(SIGNATURE_BITS) - 1) != signature:
            sighting[0] = ticks(now) << SIGNATURE_BITS | signature
            self.unused &= ~bit(block)
        return <double>(sighting[0] >> SIGNATURE_BITS) <= before * TICKS_PER_SECOND

    cdef inline uint64_t extent(self, uint32_t block, uint64_t word) noexcept:
        return min(extent_of(self.ledger.t, block, generation_of(word), self.key), self.size_at(block))

    cdef bint has_free(self) noexcept:
        cdef uint32_t block
        for block in range(self.index * 64, self.index * 64 + 64):
            if self.ledger.exists(block) and can_be_allocated(load(&self.ledger.t.blocks[block].word)):
                return True
        return False

    cdef uint64_t last_held(self) noexcept:
        cdef uint32_t block
        cdef uint64_t word, total = 0
        for block in range(self.index * 64, self.index * 64 + 64):
            word = load(&self.ledger.t.blocks[block].word)
            if self.ledger.exists(block) and can_be_allocated(word) and not self.unused & bit(block):
                total += self.extent(block, word)
        return total

    cdef void survey(self, double now, double before, Figures* sums) noexcept:
        cdef uint32_t block
        cdef uint64_t word, size, extent, left = self.ledger.notes.carved[self.index]
        cdef bint old
        while left:
            block, left = self.index * 64 + lowest_bit(left), left & (left - 1)
            word, size = load(&self.ledger.t.blocks[block].word), self.size_at(block)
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
        """Takes back the idle blocks, and returns their ranges."""
        cdef uint32_t block
        cdef uint64_t word, taken = 0
        for block in range(self.index * 64, self.index * 64 + 64):
            word = load(&self.ledger.t.blocks[block].word)
            if not self.ledger.exists(block) or is_live(word):
                continue
            if not self.observe(block, word, now, before) or (only_cut and not self.is_cut(block)):
                continue
            if take_back(self.ledger.t, block, word):
                taken |= bit(block)
                self.blocks -= 1
        self.ledger.notes.carved[self.index] &= ~taken
        return self.ranges_of(taken)

    @property
    def has_cut(self):
        cdef uint32_t block
        for block in range(self.index * 64, self.index * 64 + 64):
            if self.ledger.exists(block) and self.is_cut(block):
                return True
        return False

    def cut(self, double now, double before):
        """Takes the idle tails of the loans, and returns their ranges."""
        cdef uint32_t block
        cdef uint64_t word, extent
        ranges = []
        for block in range(self.index * 64, self.index * 64 + 64):
            word = load(&self.ledger.t.blocks[block].word)
            if not self.ledger.exists(block) or not is_live(word) or not self.observe(block, word, now, before):
                continue
            extent = self.extent(block, word)
            if extent < self.size_at(block) and cut_tail(self.ledger.t, block, word):
                ranges.append((self.offsets[block & 63] + extent, self.size_at(block) - extent))
                self.classes[block & 63] = class_of(extent)
        return ranges


def survey(groups, double now, double before):
    """All but the last figure of a `segment.Survey`."""
    cdef Figures sums = Figures(0, 0, 0, 0, 0, 0)
    cdef BlockGroup group
    for group in groups:
        group.survey(now, before, &sums)
    return sums.buffers, sums.used, sums.busy, sums.idle, sums.freed, sums.tails


def has_free(groups, uint32_t size_class):
    cdef BlockGroup group
    for group in groups:
        if group.size_class == size_class and group.has_free():
            return True
    return False


def last_held(groups, uint32_t size_class):
    """The bytes of the buffers that the free blocks of that class last had. Call it after `survey`."""
    cdef BlockGroup group
    cdef uint64_t total = 0
    for group in groups:
        total += group.last_held() if group.size_class == size_class else 0
    return total


cdef inline uint64_t ticks(double seconds) noexcept:
    return <uint64_t>(seconds * TICKS_PER_SECOND)
