"""The daemon's side of the ledger: carving, reaping and the sweep.

Clients can write anything into the ledger, so every index read from it is masked or checked before use.
"""

from posix.mman cimport munmap

from ipcmem.ledger.layout cimport *
from ipcmem.ledger.mapping cimport map_sparse
from ipcmem.ledger.steps cimport *

LEDGER_BYTES = sizeof(Tables)
MAX_SHELVES = SHELVES
MAX_PAGES = PAGES
MAX_COUNTERS = COUNTERS
MAX_POOLS = POOL_SLOTS
MAX_BLOCK_BYTES = size_of(LARGEST_CLASS)
KIND_HELD, KIND_TICKET, KIND_DRAINING = HELD, TICKET, DRAINING


def size_class(uint64_t size):
    return class_of(size)


def class_size(uint32_t size_class):
    return size_of(size_class)


cdef class Keeper:
    cdef Tables* t
    cdef uint64_t* carved  # per shelf, the blocks that exist
    cdef uint32_t* keys  # per shelf
    cdef uint32_t* visits  # per block, the last pass that met it
    cdef uint32_t visit
    cdef uint32_t shelves_used

    def __cinit__(self, int fd):
        self.t = <Tables*>map_sparse(fd, sizeof(Tables))
        self.carved = <uint64_t*>map_sparse(-1, SHELVES * sizeof(uint64_t))
        self.keys = <uint32_t*>map_sparse(-1, SHELVES * sizeof(uint32_t))
        self.visits = <uint32_t*>map_sparse(-1, BLOCKS * sizeof(uint32_t))

    def __dealloc__(self):
        if self.t:
            munmap(self.t, sizeof(Tables))
        if self.carved:
            munmap(self.carved, SHELVES * sizeof(uint64_t))
        if self.keys:
            munmap(self.keys, SHELVES * sizeof(uint32_t))
        if self.visits:
            munmap(self.visits, BLOCKS * sizeof(uint32_t))

    cdef inline bint exists(self, uint32_t block) noexcept:
        return self.carved[block >> 6] & bit(block) != 0

    # Blocks

    def carve(self, uint32_t shelf, uint32_t key, uint32_t segment, uint64_t offset):
        """Makes a free block in the shelf's first vacant place and returns its index; -1 if there is none."""
        cdef uint32_t index
        cdef Block* block
        cdef uint64_t word, vacant = ~self.carved[shelf]
        while vacant:
            index = shelf * 64 + lowest_bit(vacant)
            vacant &= vacant - 1
            block = &self.t.blocks[index]
            word = load(&block.word)
            if is_worn_out(word):
                continue
            store(&block.word, word | ABSENT)
            block.offset, block.segment = offset, segment
            store32(&block.key, key)
            store(&block.word, (generation_of(word) + 1) << GENERATION_SHIFT)
            self.carved[shelf] |= bit(index)
            self.keys[shelf] = key
            self.shelves_used = max(self.shelves_used, shelf + 1)
            announce_free(self.t, index, key)
            return index
        return -1

    def reclaim(self, uint32_t shelf, spared):
        """Takes back the shelf's free blocks, but for those in `spared`, and lists them."""
        cdef uint32_t index
        cdef uint64_t word
        taken = []
        for index in range(shelf * 64, shelf * 64 + 64):
            word = load(&self.t.blocks[index].word)
            if not self.exists(index) or is_live(word) or index in spared:
                continue
            if cas(&self.t.blocks[index].word, word, word | ABSENT):
                self.carved[shelf] &= ~bit(index)
                taken.append(index)
        return taken

    def count(self, uint32_t shelf):
        """How many of the shelf's blocks are in use, and how many could be allocated."""
        cdef uint32_t index, live = 0, free = 0
        cdef uint64_t word
        for index in range(shelf * 64, shelf * 64 + 64):
            if self.exists(index):
                word = load(&self.t.blocks[index].word)
                live += is_live(word)
                free += count_of(word) == 0 and not is_worn_out(word)
        return live, free

    def generation(self, uint32_t block):
        return generation_of(load(&self.t.blocks[block & BLOCK_MASK].word))

    def wake_waiters(self, uint32_t pool_id):
        wake(&self.t.room[pool_id & 0xFF])

    # Records

    def reap(self, uint32_t page):
        """Erases what a dead client held, and touches no count. Returns whether tickets remain in the page."""
        cdef uint32_t record, kind
        cdef bint tickets = False
        for record in range(page * PAGE_RECORDS, (page + 1) * PAGE_RECORDS):
            kind = kind_of(load(&self.t.records[record]))
            if kind == TICKET:
                tickets = True
            elif kind != ERASED:
                erase_record(self.t, record)
        return tickets

    def void_tickets(self, uint32_t page, pools, double older_than):
        """Voids the page's tickets of at least that age in those pools. Returns how many."""
        cdef uint32_t record, block, key
        cdef uint64_t word, tickets = 0
        for record in range(page * PAGE_RECORDS, (page + 1) * PAGE_RECORDS):
            word = load(&self.t.records[record])
            if kind_of(word) != TICKET:
                continue
            block = word & BLOCK_MASK
            key = self.keys[block >> 6]
            if not self.exists(block):
                cas(&self.t.records[record], word, erased(word))
            elif key >> 8 in pools and self.age(record) >= older_than:
                # A live sender may have written this record and not yet raised the count, so leave the
                # count too high and let the sweep find out.
                tickets += cas(&self.t.records[record], word, erased(word))
        return tickets

    cdef double age(self, uint32_t record) noexcept:
        return max(0, <double>coarse_milliseconds() - <double>load(&self.t.stamps[record])) / 1000

    def tally(self, pages, uint32_t kind):
        """Per pool id, for the records of one kind: their number, their blocks' bytes, the oldest's age."""
        cdef uint32_t page, record, block, key
        cdef uint64_t word
        cdef dict totals = {}
        cdef list total
        self.visit += 1
        for page in pages:
            for record in range(page * PAGE_RECORDS, (page + 1) * PAGE_RECORDS):
                word = load(&self.t.records[record])
                block = word & BLOCK_MASK
                if kind_of(word) != kind or not self.exists(block):
                    continue
                key = self.keys[block >> 6]
                total = totals.get(key >> 8)
                if total is None:
                    total = totals[key >> 8] = [0, 0, 0.0]
                total[0] += 1
                if self.visits[block] != self.visit:
                    self.visits[block] = self.visit
                    total[1] += size_of(key)
                if kind == TICKET:
                    total[2] = max(<double>total[2], self.age(record))
        return totals

    # Fences

    def close_counter(self, uint32_t index):
        """Fails the fences that a dead client left pending. Returns whether another may use the counter.

        One with failed fences stays failed for good. Any other goes on counting from where it stands, so
        that fences in old tickets stay passed.
        """
        cdef Counter* counter = &self.t.counters[index]
        cdef uint64_t reached = load(&counter.reached)
        if load(&counter.promised) <= reached < bit(COUNTER_SHIFT - 1) and not load(&counter.failed):
            return True
        store(&counter.failed, 1)
        return False

    # The sweep

    def sweep(self, list pages):
        """Frees the blocks that nothing names, and restores lost hints. Returns the bytes freed.

        A first look picks the suspects, so that busy blocks are not written to. They are marked, everything
        is read again, and those still marked and still unnamed go: any new reference clears the mark.
        """
        self.visit_named(pages)
        cdef list suspects = self.mark_unvisited()
        if not suspects:
            return 0
        self.visit_named(pages)
        return self.free_marked(suspects)

    cdef visit_named(self, list pages):
        cdef uint32_t page, record
        cdef uint64_t word
        self.visit += 1
        for page in pages:
            for record in range(page * PAGE_RECORDS, (page + 1) * PAGE_RECORDS):
                word = load(&self.t.records[record])
                if kind_of(word) != ERASED:
                    self.visits[word & BLOCK_MASK] = self.visit

    cdef list mark_unvisited(self):
        cdef uint32_t index
        cdef uint64_t word
        cdef list suspects = []
        for index in range(self.shelves_used * 64):
            if not self.exists(index):
                continue
            word = load(&self.t.blocks[index].word)
            if count_of(word) == 0:
                set_hint(self.t, index, self.keys[index >> 6])
            elif self.visits[index] != self.visit and cas(&self.t.blocks[index].word, word, word | MARK):
                suspects.append(index)
        return suspects

    cdef uint64_t free_marked(self, list suspects) except? 0:
        cdef uint32_t index
        cdef uint64_t word, freed = 0
        for index in suspects:
            word = load(&self.t.blocks[index].word)
            if not word & MARK or self.visits[index] == self.visit:
                continue
            if cas(&self.t.blocks[index].word, word, generation_of(word) << GENERATION_SHIFT):
                announce_free(self.t, index, self.keys[index >> 6])
                freed += size_of(self.keys[index >> 6])
        return freed
