"""Frees the blocks that nothing names, a short step at a time.

A look notes what the records, the names, the messages and the queues name. Then a block that it has not met is
marked, or freed if it had its mark before the look began: any new reference clears the mark. That holds beside any
client, so it also holds whatever the server does between two steps. But only one sweep may mark at a time.
"""

cimport cython
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset

from ipcmem.ledger.layout cimport BLOCK_MASK, DOOMED, ERASED, FILLED, MARK, MESSAGE, PAGE_RECORDS, POOL_SLOTS, QUEUE
from ipcmem.ledger.layout cimport TAKER_MASK, Entry, Message, QueueHeader, Tables, bit, cells_of, checked_list
from ipcmem.ledger.layout cimport checked_size, count_of, entries_of, generation_of, is_live, kind_of, load, lowest_bit
from ipcmem.ledger.layout cimport message_of
from ipcmem.ledger.queue_steps cimport subtract_listed
from ipcmem.ledger.server_steps cimport free_marked, mark_block
from ipcmem.ledger.steps cimport set_hint
from ipcmem.server.ledger cimport DEAD_LETTER, NAMED, Ledger, Notes

cdef enum:
    STEP_WORK = 1 << 15  # in words of the ledger that are read in a row; a few tenths of a millisecond
    STRAY_WORK = 4  # for one that is not in the cache
    MOST_ROUNDS = 32


@cython.no_gc_clear
cdef class Walk:
    """Its methods that are generators yield between steps."""

    cdef Ledger ledger
    cdef Tables* t
    cdef object pages  # returns those of all clients
    cdef uint64_t work

    def __init__(self, Ledger ledger, pages):
        self.ledger, self.t, self.pages = ledger, ledger.t, pages

    cdef inline bint is_tired(self) noexcept:
        if self.work < STEP_WORK:
            return False
        self.work = 0
        return True

    cdef int meet(self, uint32_t block) except -1:
        self.ledger.notes.met[block >> 6] |= bit(block)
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
        memset(self.ledger.notes.met, 0, self.ledger.groups_used * sizeof(uint64_t))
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

    def __init__(self, Ledger ledger, pages, note_doomed):
        Walk.__init__(self, ledger, pages)
        self.note_doomed = note_doomed

    def in_messages(self, uint32_t pool_id):
        """How often those that are not stored list the pool's blocks, and the bytes that any of them list."""
        return self.queued[pool_id & 0xFF], self.listed_bytes[pool_id & 0xFF]

    def steps(self):
        """A freed queue leaves its messages unnamed, and they their buffers. Marking and freeing take a round each."""
        cdef int rounds = 0, left = 2
        cdef uint32_t group
        while left and rounds < MOST_ROUNDS:
            yield from self.look()
            self.has_marked = self.has_freed_container = False
            for group in range(self.ledger.groups_used):
                self.judge(group)
                if self.is_tired():
                    yield
            rounds, left = rounds + 1, 2 if self.has_freed_container else (left - 1) * self.has_marked

    # Records before cells: a message is put into its cell before its writer's record goes.
    def look(self):
        cdef Ledger ledger = self.ledger
        cdef uint32_t group
        self.has_queues_in_items, self.owned = False, []
        memset(self.queued, 0, sizeof(self.queued))
        memset(self.listed_bytes, 0, sizeof(self.listed_bytes))
        yield from self.begin_with_records()
        for group in range(ledger.groups_used):
            ledger.notes.met[group] |= ledger.notes.held[NAMED][group] | ledger.notes.held[DEAD_LETTER][group]
            if ledger.has_containers(group):
                self.look_into(group)
                if self.is_tired():
                    yield

    cdef int look_into(self, uint32_t group) except -1:
        cdef uint32_t index, key = self.ledger.notes.keys[group]
        cdef uint64_t left = self.ledger.notes.carved[group], named = self.ledger.notes.held[NAMED][group]
        cdef Message* message
        cdef QueueHeader* queue
        while left:
            index, left = group * 64 + lowest_bit(left), left & (left - 1)
            if message := <Message*>self.ledger.container(index, MESSAGE):
                self.look_into_message(message, checked_list(message, key), named & bit(index) != 0)
            elif queue := <QueueHeader*>self.ledger.container(index, QUEUE):
                self.look_into_queue(index, queue, checked_size(queue, key))
            self.work += STRAY_WORK
        return 0

    cdef inline void look_into_message(self, Message* message, uint64_t listed, bint is_stored) noexcept:
        cdef uint64_t i
        cdef uint32_t block, pool
        for i in range(listed):
            block = load(&entries_of(message)[i].index) & BLOCK_MASK
            self.ledger.notes.met[block >> 6] |= bit(block)
            if self.ledger.exists(block) and load(&entries_of(message)[i].value) == self.ledger.generation_at(block):
                pool = self.ledger.key_at(block) >> 8
                self.has_queues_in_items |= pool == self.ledger.message_pool and self.ledger.is_queue(block)
                self.queued[pool & 0xFF] += not is_stored
                self.listed_bytes[pool & 0xFF] += self.ledger.extent_at(block)
        self.work += STRAY_WORK * listed

    cdef int look_into_queue(self, uint32_t index, QueueHeader* queue, uint64_t size) except -1:
        cdef uint64_t i, cell
        cdef uint64_t* met = self.ledger.notes.met
        cdef bint has_doomed = False
        for i in range(size):
            cell = load(&cells_of(queue)[i])
            if cell & FILLED:
                met[message_of(cell) >> 6] |= bit(message_of(cell))
                has_doomed |= cell & TAKER_MASK == DOOMED
        if cell := load(&queue.dead_letter):
            self.meet(cell & BLOCK_MASK)
        if load(&queue.owner):
            self.owned.append((index, self.ledger.generation_at(index)))
        if has_doomed:
            self.note_doomed((index, self.ledger.generation_at(index)))
        self.work += size + 16 * STRAY_WORK
        return 0

    # It also restores the hints that a death has lost.
    cdef int judge(self, uint32_t group) except -1:
        cdef uint64_t word, left = self.ledger.notes.carved[group] & ~self.ledger.notes.met[group]
        cdef uint32_t index
        self.work += 1
        while left:
            index, left = group * 64 + lowest_bit(left), left & (left - 1)
            word = load(&self.t.blocks[index].word)
            self.work += 1
            if count_of(word) == 0:
                set_hint(self.t, index, self.ledger.notes.keys[group])
            elif word & MARK:
                self.free(index, word)
            else:
                self.has_marked |= mark_block(self.t, index, word)
                self.work += STRAY_WORK
        return 0

    cdef int free(self, uint32_t index, uint64_t word) except -1:
        cdef bytes contents = self.ledger.contents_of(index)
        cdef uint64_t size = self.ledger.extent_at(index), listed = len(contents) // sizeof(Entry)
        if free_marked(self.t, index, word, self.ledger.key_at(index)):
            size += subtract_listed(self.t, <Entry*><char*>contents, listed)
            self.ledger.surplus += count_of(word)
            self.ledger.swept_bytes += size
            self.has_freed_container |= listed > 0
        self.work += STRAY_WORK * (4 + listed)
        return 0


@cython.final
@cython.no_gc_clear
cdef class Circles(Walk):
    """Follows what queues hold, to find those that nobody can use: circles of them, which counts never free.

    `parked_for` gives the messages of the dead letters that wait for room in a queue.
    """

    cdef object parked_for
    cdef size_t count  # of `Notes.unread`
    cdef readonly list found  # the block and the generation of each queue that nobody can reach

    def __init__(self, Ledger ledger, pages, parked_for):
        Walk.__init__(self, ledger, pages)
        self.parked_for, self.found = parked_for, []

    cdef int meet(self, uint32_t block) except -1:
        if self.ledger.has_containers(block >> 6) and not self.has_met(block):
            self.ledger.notes.met[block >> 6] |= bit(block)
            self.ledger.notes.unread[self.count] = block
            self.count += 1
        return 0

    cdef inline bint has_met(self, uint32_t block) noexcept:
        return self.ledger.notes.met[block >> 6] & bit(block) != 0

    cdef int read(self, uint32_t index) except -1:
        cdef bytes contents = self.ledger.contents_of(index)
        cdef size_t i, listed = len(contents) // sizeof(Entry)
        for i in range(listed):
            self.meet((<Entry*><char*>contents)[i].index & BLOCK_MASK)
        if self.ledger.is_queue(index):
            for message in self.parked_for((index, self.ledger.generation_at(index))):
                self.meet(message)
        self.work += 4 * STRAY_WORK + listed
        return 0

    def follow(self):
        while self.count:
            self.count -= 1
            self.read(self.ledger.notes.unread[self.count])
            if self.is_tired():
                yield

    def follow_roots(self):
        cdef uint32_t group
        cdef uint64_t left
        yield from self.begin_with_records()
        for group in range(self.ledger.groups_used):
            left = self.ledger.notes.held[NAMED][group]
            while left:
                self.meet(group * 64 + lowest_bit(left))
                left &= left - 1
        yield from self.follow()

    # The live containers that have not been met, each with its word; and None between steps.
    def unmet(self):
        cdef Notes* notes = self.ledger.notes
        cdef uint32_t group, index
        cdef uint64_t left, word
        for group in range(self.ledger.groups_used):
            left = notes.carved[group] & ~notes.met[group] if self.ledger.has_containers(group) else 0
            while left:
                index, left = group * 64 + lowest_bit(left), left & (left - 1)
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
            if mark_block(self.t, index, word):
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
                elif self.ledger.is_queue(index):
                    self.found.append((index, generation_of(word)))
                self.work += 4 * STRAY_WORK
                if self.is_tired():
                    yield
