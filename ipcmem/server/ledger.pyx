"""The server's side of the ledger: clients' records, its own references, messages and fences."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memset
from posix.mman cimport munmap

from ipcmem.ledger.cache_steps cimport CACHE_HEADER_BYTES, CacheHeader, census_of, is_in_use, mark_emptied
from ipcmem.ledger.layout cimport BLOCKS, BLOCK_MASK, COUNTERS, DRAINING, ERASED, FILLED, GROUPS, HELD, KIND_SHIFT
from ipcmem.ledger.layout cimport MESSAGE, PAGES, PAGE_RECORDS, POOL_SLOTS, QUEUE, TICKET, TOPIC, Entry
from ipcmem.ledger.layout cimport Message, QueueHeader, Tables, bit, cells_of, checked_list, checked_size, class_of
from ipcmem.ledger.layout cimport coarse_milliseconds, count_of, end_of_name, entries_of, is_carved, is_live, kind_of
from ipcmem.ledger.layout cimport load, load32, message_of, size_of
from ipcmem.ledger.mapping cimport map_sparse
from ipcmem.ledger.queue_steps cimport subtract_message
from ipcmem.ledger.server_steps cimport announce_restarts, close_counter, erase_ticket, set_reach
from ipcmem.ledger.steps cimport FAILED, PENDING, add_one, condemn_block, erase_record, outcome_of, rouse, subtract_one
from ipcmem.ledger.steps cimport wake

LEDGER_BYTES = sizeof(Tables)
CACHE_HEADER_SIZE = CACHE_HEADER_BYTES
MAX_GROUPS = GROUPS
MAX_PAGES = PAGES
MAX_COUNTERS = COUNTERS
MAX_POOLS = POOL_SLOTS
KIND_HELD, KIND_TICKET, KIND_DRAINING = HELD, TICKET, DRAINING
AS_NAMED, AS_DEAD_LETTER = NAMED, DEAD_LETTER


def size_class(uint64_t size):
    return class_of(size)


def class_size(uint32_t size_class):
    return size_of(size_class)


def describe_cache(bytes header not None):
    """From a copy of its header: its `CacheStats`, and then its length. None unless it is in use."""
    cdef CacheHeader* cache = <CacheHeader*><char*>header
    if <size_t>len(header) < sizeof(CacheHeader) or not is_in_use(cache):
        return None
    return census_of(cache) + (cache.length,)


def empty_cache(uintptr_t header):
    mark_emptied(<CacheHeader*>header)


cdef struct Tally:
    uint32_t pool
    uint64_t records, bytes
    double oldest


@cython.final
cdef class Ledger:
    def __cinit__(self, int fd):
        self.t, self.segments = <Tables*>map_sparse(fd, sizeof(Tables)), {}
        self.notes = <Notes*>map_sparse(-1, sizeof(Notes))

    def __dealloc__(self):
        if self.t:
            munmap(self.t, sizeof(Tables))
        if self.notes:
            munmap(self.notes, sizeof(Notes))

    def set_reach(self, uint32_t key, uint32_t reach):
        """Lets one pool's size class borrow from so many larger ones."""
        set_reach(self.t, key, reach)

    def note_sparse(self, uint32_t pool_id):
        """Its blocks' sizes are not memory, and count as none."""
        self.sparse_pool = pool_id

    def wake_waiters(self, uint32_t pool_id):
        wake(&self.t.room[pool_id & 0xFF])

    # Taking over

    def announce_restarts(self, uint64_t restarts):
        announce_restarts(self.t, restarts)

    def carved_groups(self):
        """The index, key and segment of each group that has a block."""
        cdef uint32_t group, block
        found = []
        for group in range(min(load(&self.t.groups_used), <uint64_t>GROUPS)):
            for block in range(group * 64, group * 64 + 64):
                if is_carved(load(&self.t.blocks[block].word)):
                    found.append((group, load32(&self.t.blocks[block].key), load32(&self.t.blocks[block].segment)))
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
                    condemn_block(self.t, block)
                    found.setdefault(segment, set()).add((load(&self.t.blocks[block].offset), self.extent_at(block)))
        return found

    def void_tickets(self, list pages, pools, double older_than):
        """Voids the pages' tickets of at least that age that keep memory of those pools. Returns how many.

        One of a queue does if the queue holds such memory, and nothing but these tickets refers to it.
        """
        cdef uint32_t page, record, block
        cdef uint64_t word, voided = 0
        cdef dict of_queues = {}
        for page in pages:
            for record in range(page * PAGE_RECORDS, (page + 1) * PAGE_RECORDS):
                word = load(&self.t.records[record])
                block = word & BLOCK_MASK
                if kind_of(word) != TICKET or ticket_age(self.t, record) < older_than:
                    continue
                if not self.exists(block):
                    erase_ticket(self.t, record, word)
                elif self.key_at(block) >> 8 in pools:
                    voided += erase_ticket(self.t, record, word)
                elif self.is_queue(block):
                    of_queues.setdefault(block, []).append((record, word))
        for block, found in of_queues.items():
            if count_of(load(&self.t.blocks[block].word)) <= len(found) and reaches(self, block, pools):
                for record, word in found:
                    voided += erase_ticket(self.t, record, word)
        self.surplus -= voided
        return voided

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
                key = self.key_at(block)
                total = &totals[key >> 8 & 0xFF]
                total.pool, total.records = key >> 8, total.records + 1
                if self.is_new(block):
                    total.bytes += self.extent_at(block)
                if kind == TICKET:
                    total.oldest = max(total.oldest, ticket_age(self.t, record))
        return {
            total.pool: (total.records, total.bytes, total.oldest) for total in totals[:POOL_SLOTS] if total.records
        }

    # The daemon's own references

    def hold(self, uint32_t reason, uint32_t block, uint64_t generation):
        """Returns False if the block has moved on."""
        if block >= BLOCKS or not self.exists(block) or not add_one(self.t, block, generation):
            return False
        self.adopt(reason, block)
        return True

    def adopt(self, uint32_t reason, uint32_t block):
        """Takes note of a reference that the block's count has already."""
        self.notes.holds[reason][block & BLOCK_MASK] += 1
        self.notes.held[reason][(block & BLOCK_MASK) >> 6] |= bit(block)

    def let_go(self, uint32_t reason, uint32_t block, uint64_t generation):
        self.notes.holds[reason][block] -= 1
        if not self.notes.holds[reason][block]:
            self.notes.held[reason][block >> 6] &= ~bit(block)
        if message := <Message*>self.container(block, MESSAGE):
            subtract_message(self.t, block, generation, message, checked_list(message, self.key_at(block)))
        else:
            subtract_one(self.t, block, generation)

    def announce_value(self, uint32_t checksum):
        """Wakes those who wait for a name with that checksum."""
        rouse(self.t, end_of_name(self.t, checksum))

    # Messages

    def add_message_segment(self, uint32_t pool_id, uint32_t segment, uintptr_t address, size_t size):
        self.message_pool = pool_id
        self.segments[segment] = address, size
        self.look_up(segment)

    def remove_message_segment(self, uint32_t segment):
        self.segments.pop(segment, None)
        self.look_up(segment)

    cdef int look_up(self, uint32_t segment) except -1:
        self.address, self.size = self.segments.get(segment, (0, 0))
        self.segment = segment
        return 0

    # The entries for the blocks that a message or a queue names. They can change while somebody holds it.
    cdef bytes contents_of(self, uint32_t index):
        cdef uint32_t key = self.key_at(index)
        if message := <Message*>self.container(index, MESSAGE):
            return (<char*>entries_of(message))[:checked_list(message, key) * sizeof(Entry)]
        cdef QueueHeader* queue = <QueueHeader*>self.container(index, QUEUE)
        if not queue:
            return PyBytes_FromStringAndSize(NULL, 0)  # Cython 3.3.0 fails on a module whose only bytes are b""
        cdef uint64_t i, cell, count = 0, size = checked_size(queue, key)
        cdef bytes room = PyBytes_FromStringAndSize(NULL, (size + 1) * sizeof(Entry))
        cdef Entry* entries = <Entry*><char*>room
        for i in range(size):
            cell = load(&cells_of(queue)[i])
            if cell & FILLED:
                entries[count] = Entry(message_of(cell), self.generation_at(message_of(cell)))
                count += 1
        if cell := load(&queue.dead_letter):
            entries[count] = Entry(cell & BLOCK_MASK, cell >> KIND_SHIFT)
            count += 1
        return room[:count * sizeof(Entry)]

    def listed_by(self, uint32_t index):
        """The pool id and the size of each block that a message lists."""
        cdef Message* message = <Message*>self.container(index, MESSAGE)
        cdef uint32_t block
        cdef uint64_t i
        cdef list found = []
        for i in range(checked_list(message, self.key_at(index)) if message else 0):
            block = load(&entries_of(message)[i].index) & BLOCK_MASK
            if self.exists(block) and load(&entries_of(message)[i].value) == self.generation_at(block):
                found.append((self.key_at(block) >> 8, self.extent_at(block)))
        return found

    def has_only_channels(self):
        """Whether every block that is in use is a queue or a topic."""
        cdef uint32_t index
        for index in range(self.groups_used * 64):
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
        """Fails the fences that a dead client left pending. Returns whether another may use the counter."""
        return close_counter(self.t, index)

    # The sweep

    def audit(self):
        """How many counts the sweeps have had to repair, and how many records the dead have left.

        Every count that a sweep wipes out is matched by a subtraction that was left to it, unless a process
        died. So a missing drop raises the first figure, and a double drop lowers it.
        """
        return self.surplus - <int64_t>load(&self.t.unsubtracted), self.reaped


cdef double ticket_age(Tables* t, uint32_t record) noexcept:
    return max(0, <double>coarse_milliseconds() - <double>(load(&t.stamps[record]) >> 1)) / 1000


# Whether a queue holds memory of one of those pools.
cdef bint reaches(Ledger ledger, uint32_t queue, pools) except -1:
    cdef list containers = [queue]
    cdef bytes contents
    cdef uint32_t block
    cdef size_t i
    ledger.visit += 1
    while containers:
        contents = ledger.contents_of(containers.pop())
        for i in range(len(contents) // sizeof(Entry)):
            block = (<Entry*><char*>contents)[i].index & BLOCK_MASK
            if not ledger.is_new(block):
                continue
            if ledger.has_containers(block >> 6):
                containers.append(block)
            elif ledger.key_at(block) >> 8 in pools:
                return True
    return False
