"""The daemon's side of the ledger: carving, reaping and the sweep.

Clients can write anything into the ledger, so every index read from it is masked or checked before use.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport uintptr_t
from libc.string cimport memset
from posix.mman cimport munmap

from ipcmem.ledger.layout cimport *
from ipcmem.ledger.mapping cimport map_sparse
from ipcmem.ledger.queue_steps cimport *
from ipcmem.ledger.steps cimport *

include "containers.pxi"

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


cdef struct Tally:
    uint32_t pool
    uint64_t records, bytes
    double oldest


@cython.final
cdef class Keeper:
    cdef Tables* t
    cdef uint64_t* carved  # per shelf, the blocks that exist
    cdef uint32_t* keys  # per shelf
    cdef uint64_t* met  # per shelf, the blocks that the sweep's present look has met
    cdef uint32_t* visits  # per block, the last count of bytes that met it
    cdef uint32_t visit
    cdef uint64_t* sightings  # per block; see `Shelf.observe`
    cdef uint32_t shelves_used
    cdef readonly Holds names, letters
    cdef Containers containers
    cdef readonly uint32_t message_pool
    cdef readonly uint64_t swept_bytes  # freed by all sweeps so far
    cdef int64_t surplus  # counts that sweeps have wiped out, less the tickets that the daemon voided
    cdef uint64_t reaped  # records of dead clients

    def __cinit__(self, int fd):
        self.t = <Tables*>map_sparse(fd, sizeof(Tables))
        self.carved = <uint64_t*>map_sparse(-1, SHELVES * sizeof(uint64_t))
        self.keys = <uint32_t*>map_sparse(-1, SHELVES * sizeof(uint32_t))
        self.visits = <uint32_t*>map_sparse(-1, BLOCKS * sizeof(uint32_t))
        self.sightings = <uint64_t*>map_sparse(-1, BLOCKS * sizeof(uint64_t))
        self.met = <uint64_t*>map_sparse(-1, SHELVES * sizeof(uint64_t))
        self.names, self.letters, self.containers = Holds(), Holds(), Containers()
        self.containers.t, self.containers.segments = self.t, {}

    def __dealloc__(self):
        if self.t:
            munmap(self.t, sizeof(Tables))
        if self.carved:
            munmap(self.carved, SHELVES * sizeof(uint64_t))
        if self.met:
            munmap(self.met, SHELVES * sizeof(uint64_t))
        if self.keys:
            munmap(self.keys, SHELVES * sizeof(uint32_t))
        if self.visits:
            munmap(self.visits, BLOCKS * sizeof(uint32_t))
        if self.sightings:
            munmap(self.sightings, BLOCKS * sizeof(uint64_t))

    cdef inline bint exists(self, uint32_t block) noexcept:
        return self.carved[block >> 6] & bit(block) != 0

    cdef inline uint64_t generation_at(self, uint32_t block) noexcept:
        return generation_of(load(&self.t.blocks[block & BLOCK_MASK].word))

    cdef inline uint64_t extent_at(self, uint32_t block) noexcept:
        return extent_of(self.t, block, self.generation_at(block), self.keys[block >> 6])

    cdef inline bint has_containers(self, uint32_t shelf) noexcept:
        return self.carved[shelf] != 0 and self.keys[shelf] >> 8 == self.message_pool

    cdef inline bint is_queue(self, uint32_t block) noexcept:
        return self.exists(block) and load(&self.t.blocks[block].tag) == self.generation_at(block) << 2 | QUEUE

    def set_reach(self, uint32_t key, uint32_t reach):
        """Lets one pool's size class borrow from so many larger ones."""
        if load32(&self.t.reach[key & 0xFFFF]) != reach:
            store32(&self.t.reach[key & 0xFFFF], reach)

    def wake_waiters(self, uint32_t pool_id):
        wake(&self.t.room[pool_id & 0xFF])

    # Taking over

    def announce_restarts(self, uint64_t restarts):
        store(&self.t.restarts, restarts)

    def carved_shelves(self):
        """The index, key and segment of each shelf that has a block."""
        cdef uint32_t shelf, block
        found = []
        for shelf in range(min(load(&self.t.shelves_used), <uint64_t>SHELVES)):
            for block in range(shelf * 64, shelf * 64 + 64):
                if is_carved(load(&self.t.blocks[block].word)):
                    found.append((shelf, load32(&self.t.blocks[block].key), load32(&self.t.blocks[block].segment)))
                    break
        return found

    # Records

    def reap(self, uint32_t page):
        """Erases what a dead client held, and touches no count. Returns whether tickets remain in the page."""
        cdef uint32_t record, kind
        cdef bint tickets = False
        for record in range(page * PAGE_RECORDS, (page + 1) * PAGE_RECORDS):
            kind = kind_of(load(&self.t.records[record]))
            if kind == TICKET and not load(&self.t.stamps[record]) & 1:
                tickets = True
            elif kind != ERASED:
                erase_record(self.t, record)
                self.reaped += 1
        return tickets

    def condemn_held(self, pages, segments):
        """Nobody can allocate again what a client holds, or has dropped, in those segments.

        Returns the ranges of those blocks, by segment.
        """
        cdef uint32_t page, record, block
        cdef uint64_t word
        found = {}
        for page in pages:
            for record in range(page * PAGE_RECORDS, (page + 1) * PAGE_RECORDS):
                word = load(&self.t.records[record])
                block = word & BLOCK_MASK
                if kind_of(word) in (ERASED, TICKET) or not self.exists(block):
                    continue
                if (segment := load32(&self.t.blocks[block].segment)) in segments:
                    fetch_or(&self.t.blocks[block].word, CUT)
                    found.setdefault(segment, set()).add((load(&self.t.blocks[block].offset), self.extent_at(block)))
        return found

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
        self.surplus -= tickets
        return tickets

    cdef double age(self, uint32_t record) noexcept:
        return max(0, <double>coarse_milliseconds() - <double>(load(&self.t.stamps[record]) >> 1)) / 1000

    def tally(self, pages, uint32_t kind):
        """Per pool id, for the records of one kind: their number, their blocks' bytes, the oldest's age."""
        cdef uint32_t page, record, block, key
        cdef uint64_t word
        cdef Tally totals[POOL_SLOTS]
        cdef Tally* total
        memset(totals, 0, sizeof(totals))
        self.visit += 1
        for page in pages:
            for record in range(page * PAGE_RECORDS, (page + 1) * PAGE_RECORDS):
                word = load(&self.t.records[record])
                block = word & BLOCK_MASK
                if kind_of(word) != kind or not self.exists(block):
                    continue
                key = self.keys[block >> 6]
                total = &totals[key >> 8 & 0xFF]
                total.pool, total.records = key >> 8, total.records + 1
                if self.visits[block] != self.visit:
                    self.visits[block] = self.visit
                    total.bytes += self.extent_at(block)
                if kind == TICKET:
                    total.oldest = max(total.oldest, self.age(record))
        return {
            total.pool: (total.records, total.bytes, total.oldest) for total in totals[:POOL_SLOTS] if total.records
        }

    # The daemon's own references

    def hold(self, Holds holds, uint32_t block, uint64_t generation):
        """Returns False if the block has moved on."""
        if block >= BLOCKS or not self.exists(block) or not add_one(self.t, block, generation):
            return False
        holds.adopt(block)
        return True

    def let_go(self, Holds holds, uint32_t block, uint64_t generation):
        holds.forget(block)
        cdef uint32_t key = self.keys[block >> 6]
        if message := <Message*>self.containers.find(block, key, MESSAGE):
            subtract_message(self.t, block, generation, message, checked_list(message, key))
        else:
            subtract_one(self.t, block, generation)

    def announce_value(self, uint32_t checksum):
        """Wakes those who wait for a name with that checksum."""
        rouse(self.t, end_of_name(self.t, checksum))

    # Messages

    def add_message_segment(self, uint32_t pool_id, uint32_t segment, uintptr_t address, size_t size):
        self.message_pool = pool_id
        self.containers.segments[segment] = address, size
        self.containers.look_up(segment)

    def remove_message_segment(self, uint32_t segment):
        self.containers.segments.pop(segment, None)
        self.containers.look_up(segment)

    cpdef list listed_by(self, uint32_t index):
        """The pool id and the size of each block that a message lists."""
        cdef Message* message = <Message*>self.containers.find(index, self.keys[index >> 6], MESSAGE)
        cdef uint32_t block
        cdef uint64_t i
        cdef list found = []
        for i in range(checked_list(message, self.keys[index >> 6]) if message else 0):
            block = load(&entries_of(message)[i].index) & BLOCK_MASK
            if self.exists(block) and load(&entries_of(message)[i].value) == self.generation_at(block):
                found.append((self.keys[block >> 6] >> 8, self.extent_at(block)))
        return found

    def has_only_channels(self):
        """Whether every block that is in use is a queue or a topic."""
        cdef uint32_t index
        for index in range(self.shelves_used * 64):
            if self.exists(index) and is_live(load(&self.t.blocks[index].word)) and not self.is_queue(index):
                if load(&self.t.blocks[index].tag) != self.generation_at(index) << 2 | TOPIC:
                    return False
        return True

    # Fences

    def have_passed(self, list fences):
        """True if they all have, False if one has failed, and None while that is open."""
        outcomes = {outcome_of(self.t, fence) for fence in fences}
        return False if FAILED in outcomes else None if PENDING in outcomes else True

    def has_failed(self, uint32_t counter):
        return load(&self.t.counters[counter].failed) != 0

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

    def audit(self):
        """How many counts the sweeps have had to repair, and how many records the dead have left.

        Every count that a sweep wipes out is matched by a subtraction that was left to it, unless a process
        died. So a missing drop raises the first figure, and a double drop lowers it.
        """
        return self.surplus - <int64_t>load(&self.t.unsubtracted), self.reaped

    def void_queue_tickets(self, list pages, pools):
        """Voids the pages' tickets of queues that nothing else refers to, and that hold memory of those pools."""
        return void_queue_tickets(self, pages, pools)


include "shelf.pxi"
include "sweep.pxi"
include "circles.pxi"
include "queues.pxi"
include "letters.pxi"
