# Every step that changes a block or a record. A process may die or stop between any two shared writes.
#
# Records are the truth. A count is a shortcut that a death can leave too high, never too low: a record is
# written before its count goes up and erased after it goes down. The daemon's sweep repairs the rest.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from ipcmem.ledger.atomics cimport cas, cas32, fetch_add, fetch_and, fetch_or, fetch_or32, futex_wake, publish, store
from ipcmem.ledger.layout cimport ABSENT, BLOCK_MASK, CLIENT_WORDS, COUNTER_SHIFT, CUT, GENERATION_SHIFT, HELD
from ipcmem.ledger.layout cimport KIND_SHIFT, LARGEST_CLASS, LENDING_SHIFT, LOOSE_MASK, LOOSE_SHIFT, MARK, MESSAGE, QUEUE
from ipcmem.ledger.layout cimport SERIAL_SHIFT, TICKET, Block, Counter, End, Hints, Signal, Tables, bit
from ipcmem.ledger.layout cimport can_be_allocated, coarse_milliseconds, count_of, generation_of, is_live, is_loose
from ipcmem.ledger.layout cimport kind_of, load, load32, loose_loans, lowest_bit


# Arm, check the condition again, and only then sleep on the value that this returns.
cdef inline uint32_t arm(Signal* signal) noexcept nogil:
    return fetch_or32(&signal.word, 1) | 1

# Sleepers are a flag and not a count, so a dead one costs a single needless wake.
cdef inline void wake(Signal* signal) noexcept nogil:
    cdef uint32_t word = load32(&signal.word)
    if word & 1 and cas32(&signal.word, word, word + 1):
        futex_wake(&signal.word)

# After the change that the waiters wait for.
cdef inline void rouse(Tables* t, End* end) noexcept nogil:
    cdef uint64_t i, waiters
    wake(&end.signal)
    for i in range(min(load(&end.used), <uint64_t>CLIENT_WORDS)):
        waiters = load(&end.waiters[i])
        while waiters:
            wake(&t.bells[i * 64 + lowest_bit(waiters)])
            waiters &= waiters - 1

# As with `arm`, check the condition again afterwards.
cdef inline void join_waiters(End* end, uint64_t client) noexcept nogil:
    cdef uint64_t used
    while (used := load(&end.used)) <= client // 64:
        cas(&end.used, used, client // 64 + 1)
    fetch_or(&end.waiters[client // 64], bit(client))

# At any time: a bit that stays costs only a needless wake.
cdef inline void leave_waiters(End* end, uint64_t client) noexcept nogil:
    if load(&end.waiters[client // 64]) & bit(client):
        fetch_and(&end.waiters[client // 64], ~bit(client))


# Only the owner of a page writes into an erased record. The serial tells one ticket from the next.
cdef inline uint64_t write_record(Tables* t, uint32_t record, uint64_t kind, uint32_t block) noexcept nogil:
    cdef uint64_t serial = (load(&t.records[record]) >> SERIAL_SHIFT) + 1
    cdef uint64_t word = serial << SERIAL_SHIFT | kind << KIND_SHIFT | block
    publish(&t.records[record], word)
    return word

cdef inline uint64_t erased(uint64_t word) noexcept nogil:
    return word >> SERIAL_SHIFT << SERIAL_SHIFT

# After its count has gone down.
cdef inline void erase_record(Tables* t, uint32_t record) noexcept nogil:
    publish(&t.records[record], erased(load(&t.records[record])))


# Look first, so that a bit that is set already costs no write.
cdef inline void set_bit(uint64_t* word, uint32_t index) noexcept nogil:
    if not load(word) & bit(index):
        fetch_or(word, bit(index))

# Bottom up. A hint may be wrong either way: `allocate` checks it, and the sweep restores a lost one.
cdef inline void set_hint(Tables* t, uint32_t block, uint32_t key) noexcept nogil:
    cdef Hints* hints = &t.hints[key & 0xFFFF]
    set_bit(&t.groups[block >> 6], block)
    set_bit(&hints.middle[block >> 12], block >> 6)
    set_bit(&hints.top[block >> 18], block >> 12)

# Clear, then look below again: whoever set a bit there in between may have seen ours still standing.
cdef inline void clear_summary(uint64_t* summary, uint32_t index, uint64_t* below) noexcept nogil:
    fetch_and(summary, ~bit(index))
    if load(below):
        fetch_or(summary, bit(index))

cdef inline int64_t find_hint(Tables* t, uint32_t key) noexcept nogil:
    cdef Hints* hints = &t.hints[key & 0xFFFF]
    cdef uint32_t top = 0, middle, group
    cdef uint64_t word
    while top < 16:
        word = load(&hints.top[top])
        if not word:
            top += 1
            continue
        middle = top * 64 + lowest_bit(word)
        word = load(&hints.middle[middle])
        if not word:
            clear_summary(&hints.top[top], middle, &hints.middle[middle])
            continue
        group = middle * 64 + lowest_bit(word)
        word = load(&t.groups[group])
        if word:
            return group * 64 + lowest_bit(word)
        clear_summary(&hints.middle[middle], group, &t.groups[group])
    return -1


# Clear the hint before reading the word that decides, so that a drop in between sets it again.
# Write the record, then go from (g, free) to (g + 1, count 1). Returns the block, or -1 if none is free.
cdef inline int64_t allocate(Tables* t, uint32_t key, uint32_t record, uint64_t* generation) noexcept nogil:
    cdef int64_t index
    cdef Block* block
    cdef uint64_t word
    while True:
        index = find_hint(t, key)
        if index < 0:
            return -1
        block = &t.blocks[index]
        if count_of(load(&block.word)) == 0 and load32(&block.key) != key:
            if load32(&block.key) & 0xFFFF == key & 0xFFFF:
                return -1  # our pool is gone, and another has its slot
            fetch_and(&t.hints[key & 0xFFFF].middle[index >> 12], ~bit(index >> 6))
            continue  # the group serves another size now
        fetch_and(&t.groups[index >> 6], ~bit(index))
        word = load(&block.word)
        if not can_be_allocated(word):
            continue
        if load32(&block.key) != key:
            set_hint(t, index, load32(&block.key))
            continue
        write_record(t, record, HELD, index)
        generation[0] = generation_of(word) + 1
        if cas(&block.word, word, generation[0] << GENERATION_SHIFT | 1):
            return index
        erase_record(t, record)

# Allocate, then write the loan. Until then the whole block counts as the buffer's, which is safe.
cdef inline int64_t borrow(Tables* t, uint32_t key, uint32_t record, uint64_t* generation) noexcept nogil:
    cdef uint32_t lender, reach = min(load32(&t.reach[key & 0xFFFF]), LARGEST_CLASS - (key & 0xFF))
    cdef uint64_t loose
    cdef int64_t index
    for lender in range(1, reach + 1):
        index = allocate(t, key + lender, record, generation)
        if index >= 0:
            loose = (loose_loans(load(&t.loans[index])) + is_loose(key + lender, key)) & LOOSE_MASK
            store(&t.loans[index], generation[0] << GENERATION_SHIFT | loose << LOOSE_SHIFT | key & 0xFF)
            return index
    return -1

# Every change of a count checks the generation and clears the sweep's mark.
cdef inline bint add_one(Tables* t, uint32_t block, uint64_t generation) noexcept nogil:
    cdef uint64_t word
    while True:
        word = load(&t.blocks[block].word)
        if generation_of(word) != generation or not 0 < count_of(word) < ABSENT - 1:
            return False
        if cas(&t.blocks[block].word, word, (word & ~(<uint64_t>MARK)) + 1):
            return True

# The hint, then the wake, so that whoever wakes finds the block.
cdef inline void announce_free(Tables* t, uint32_t block, uint32_t key) noexcept nogil:
    set_hint(t, block, key)
    wake(&t.room[(key >> 8) & 0xFF])

# After the header is in place, since the sweep reads that of any block with a tag.
cdef inline void set_tag(Tables* t, uint32_t block, uint64_t generation, uint64_t kind) noexcept nogil:
    publish(&t.blocks[block].tag, generation << 2 | kind)

cdef inline bint has_tag(Tables* t, uint32_t block, uint64_t generation, uint64_t kind) noexcept nogil:
    return load(&t.blocks[block].tag) == generation << 2 | kind

cdef inline bint names_others(Tables* t, uint32_t block, uint64_t generation) noexcept nogil:
    cdef uint64_t tag = load(&t.blocks[block].tag)
    return tag == generation << 2 | MESSAGE or tag == generation << 2 | QUEUE

# Read the key first: once the count is 0 the daemon may carve the block anew. Returns whether it is 0.
# Whoever frees a message or a queue must release what it names, and says so with `releases_contents`. Anyone else
# leaves the last count standing, and the sweep, which can read every message and queue, does both.
cdef inline bint subtract_one(
    Tables* t, uint32_t block, uint64_t generation, bint releases_contents=False
) noexcept nogil:
    cdef uint64_t word
    cdef uint32_t key = load32(&t.blocks[block].key)
    while True:
        word = load(&t.blocks[block].word)
        if generation_of(word) != generation or not is_live(word) or (  # then the sweep was quicker
            count_of(word) == 1 and not releases_contents and names_others(t, block, generation)
        ):
            fetch_add(&t.unsubtracted, 1)
            return False
        if cas(&t.blocks[block].word, word, (word & ~(<uint64_t>MARK)) - 1):
            break
    if count_of(word) == 1:
        announce_free(t, block, key)
    return count_of(word) == 1

# Only if nobody else has a reference, in one step, so that nobody can take one in between.
cdef inline bint free_if_last(Tables* t, uint32_t block, uint64_t generation) noexcept nogil:
    cdef uint32_t key = load32(&t.blocks[block].key)
    cdef uint64_t word = load(&t.blocks[block].word)
    if generation_of(word) != generation or count_of(word) != 1:
        return False
    if not cas(&t.blocks[block].word, word, (word & ~(<uint64_t>MARK)) - 1):
        return False
    announce_free(t, block, key)
    return True

# While a record still names it. Its holders may go on, but nobody can allocate it again.
cdef inline void condemn_block(Tables* t, uint32_t block) noexcept nogil:
    fetch_or(&t.blocks[block].word, CUT)

# 0, LENT or LENT_TO_WRITE.
cdef inline uint64_t lending_of(Tables* t, uint32_t block, uint64_t generation) noexcept nogil:
    cdef uint64_t tag = load(&t.blocks[block].tag)
    return tag >> LENDING_SHIFT if tag % bit(LENDING_SHIFT) == generation << 2 else 0

# Before the reader does anything that lets a later one come, which must then leave the bytes as they are.
cdef inline void note_lent(Tables* t, uint32_t block, uint64_t generation, uint64_t lending) noexcept nogil:
    cdef uint64_t tag
    while True:
        tag = load(&t.blocks[block].tag)
        if lending_of(t, block, generation) >= lending:
            return
        cas(&t.blocks[block].tag, tag, lending << LENDING_SHIFT | generation << 2)

# The record, then the count. Returns the record's word, or 0 if the block has moved on.
cdef inline uint64_t acquire(
    Tables* t, uint32_t record, uint32_t kind, uint32_t block, uint64_t generation
) noexcept nogil:
    cdef uint64_t word = write_record(t, record, kind, block)
    if add_one(t, block, generation):
        return word
    erase_record(t, record)
    return 0

# The stamp, then the record, so that the daemon never judges a ticket by an earlier one's stamp. A transient ticket
# dies with its sender. Returns as `acquire` does.
cdef inline uint64_t issue_ticket(
    Tables* t, uint32_t record, uint32_t block, uint64_t generation, bint transient
) noexcept nogil:
    publish(&t.stamps[record], coarse_milliseconds() << 1 | transient)
    return acquire(t, record, TICKET, block, generation)

# The count, then the record.
cdef inline void drop(Tables* t, uint32_t record, uint32_t block, uint64_t generation) noexcept nogil:
    subtract_one(t, block, generation)
    erase_record(t, record)

# Several may race to void one ticket, so here the record goes first and only the winner subtracts.
cdef inline bint void_ticket(Tables* t, uint32_t record, uint64_t word, uint64_t generation) noexcept nogil:
    if kind_of(word) != TICKET or not cas(&t.records[record], word, erased(word)):
        return False
    subtract_one(t, word & BLOCK_MASK, generation)
    return True


cdef enum Outcome:
    PENDING
    PASSED
    FAILED

cdef inline uint64_t value_of(uint64_t fence) noexcept nogil:
    return fence & (bit(COUNTER_SHIFT) - 1)

# Before the GPU can write the value, or a fence with it leaves the process, so that the daemon knows to fail it.
cdef inline void promise_value(Counter* counter, uint64_t value) noexcept nogil:
    store(&counter.promised, value)

# In the GPU's place, and only once the work before the value has been seen to finish.
cdef inline void reach_value(Counter* counter, uint64_t value) noexcept nogil:
    store(&counter.reached, value)

# Only once the work that could still write the counter has stopped.
cdef inline void fail_counter(Counter* counter) noexcept nogil:
    store(&counter.failed, 1)

# Read `failed` first: after it is set `reached` cannot move, so the two are never seen out of step.
cdef inline Outcome outcome_of(Tables* t, uint64_t fence) noexcept nogil:
    cdef Counter* counter = &t.counters[fence >> COUNTER_SHIFT]
    cdef bint failed = load(&counter.failed) != 0
    if load(&counter.reached) >= value_of(fence):
        return PASSED
    return FAILED if failed else PENDING
