# The steps that only the server takes. It too may die between any two writes, and its successor goes on from there.

from libc.stdint cimport uint32_t, uint64_t
from ipcmem.ledger.atomics cimport cas, store, store32
from ipcmem.ledger.layout cimport ABSENT, COUNTER_SHIFT, COUNT_MASK, CUT, EMPTY, GENERATION_SHIFT, MARK, SEALED, Counter
from ipcmem.ledger.layout cimport QueueHeader, Tables, bit, cells_of, generation_of, load, load32
from ipcmem.ledger.steps cimport announce_free, erased, rouse


# Only once the server has restored everything, since clients then send their calls again.
cdef inline void announce_restarts(Tables* t, uint64_t restarts) noexcept nogil:
    store(&t.restarts, restarts)

# At any time: a loan is safe whatever reach its borrower has read.
cdef inline void set_reach(Tables* t, uint32_t key, uint32_t reach) noexcept nogil:
    if load32(&t.reach[key & 0xFFFF]) != reach:
        store32(&t.reach[key & 0xFFFF], reach)

# Before the group's first block is carved, so that a successor looks far enough to find it.
cdef inline void open_group(Tables* t, uint32_t group) noexcept nogil:
    if load(&t.groups_used) <= group:
        store(&t.groups_used, group + 1)

# ABSENT while its place is written, then free in a new generation, then the hint. Returns that free word.
cdef inline uint64_t carve_block(
    Tables* t, uint32_t block, uint64_t word, uint32_t key, uint32_t segment, uint64_t offset
) noexcept nogil:
    store(&t.blocks[block].word, word | ABSENT)
    t.blocks[block].offset, t.blocks[block].segment = offset, segment
    store32(&t.blocks[block].key, key)
    word = (generation_of(word) + 1) << GENERATION_SHIFT
    store(&t.blocks[block].word, word)
    announce_free(t, block, key)
    return word

# From the free word that the caller has read, so it fails if a client has allocated the block since.
cdef inline bint take_back(Tables* t, uint32_t block, uint64_t word) noexcept nogil:
    return cas(&t.blocks[block].word, word, word | ABSENT)

# The caller reads the word, then the loan. The swap fails if that generation has ended, so the tail is no buffer's.
cdef inline bint cut_tail(Tables* t, uint32_t block, uint64_t word) noexcept nogil:
    return cas(&t.blocks[block].word, word, word | CUT)

# Before the look that decides. Any change of the count clears the mark, or makes this swap fail.
cdef inline bint mark_block(Tables* t, uint32_t block, uint64_t word) noexcept nogil:
    return cas(&t.blocks[block].word, word, word | MARK)

# Only if it has kept its mark through a whole look. Read what it names first: a free block can be written anew at once.
cdef inline bint free_marked(Tables* t, uint32_t block, uint64_t word, uint32_t key) noexcept nogil:
    if not cas(&t.blocks[block].word, word, word & ~(<uint64_t>(MARK | COUNT_MASK))):
        return False
    announce_free(t, block, key)
    return True

# The record alone. A live sender may have written it and not yet raised the count, so that is left to the sweep.
cdef inline bint erase_ticket(Tables* t, uint32_t record, uint64_t word) noexcept nogil:
    return cas(&t.records[record], word, erased(word))

# Only after its client's death, when `reached` stands still. One with pending fences stays failed for good. Any other
# goes on counting from where it stands, so that fences in old tickets stay passed. Returns whether it can.
cdef inline bint close_counter(Tables* t, uint32_t index) noexcept nogil:
    cdef Counter* counter = &t.counters[index]
    cdef uint64_t reached = load(&counter.reached)
    if load(&counter.promised) <= reached < bit(COUNTER_SHIFT - 1) and not load(&counter.failed):
        return True
    store(&counter.failed, 1)
    return False

# Raise it before a dead letter leaves its cell, and lower it once that is in this queue, so that no reader finds the
# queue drained in between. The count, then the wake.
cdef inline void set_parked(Tables* t, QueueHeader* queue, uint64_t parked) noexcept nogil:
    if load(&queue.parked) != parked:
        store(&queue.parked, parked)
        rouse(t, &queue.items)

# After `set_parked`, which keeps readers from sealing it again. A queue's own dead letters refuse none.
cdef inline void unseal(QueueHeader* queue, uint64_t index) noexcept nogil:
    cas(&cells_of(queue)[index], SEALED, EMPTY)
