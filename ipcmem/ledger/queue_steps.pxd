# Every step that changes a message or a queue. As in `steps.pxd`, a process may die between any two writes.
#
# The cells are unordered, so that one CAS both claims a place and fills it, and nobody can be left waiting for
# a half-written slot. `size` comes from the caller, who has checked it against the block.

from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ipcmem.ledger.layout cimport *
from ipcmem.ledger.steps cimport *


# The writer holds the block itself throughout, so it is named before the list names it.
cdef inline bint list_block(Tables* t, Message* message, uint32_t block, uint64_t generation) noexcept nogil:
    entries_of(message)[message.listed] = Entry(block, generation)
    if not add_one(t, block, generation):
        return False
    publish(&message.listed, message.listed + 1)
    return True

# Returns the bytes that this freed.
cdef inline uint64_t subtract_listed(Tables* t, Entry* entries, uint64_t listed) noexcept nogil:
    cdef uint64_t i, size, freed = 0
    cdef uint32_t block
    for i in range(listed):
        block = entries[i].index & BLOCK_MASK
        size = extent_of(t, block, entries[i].value, load32(&t.blocks[block].key))
        if subtract_one(t, block, entries[i].value):
            freed += size
    return freed

# Whoever frees a message subtracts 1 from each block that it listed. The list is copied first, since a free
# message can be written anew at once. `listed` comes from `checked_list`.
cdef inline void subtract_message(
    Tables* t, uint32_t block, uint64_t generation, Message* message, uint64_t listed
) noexcept nogil:
    cdef Entry few[8]
    cdef Entry* entries = &few[0] if listed <= 8 else <Entry*>malloc(listed * sizeof(Entry))
    if entries:
        memcpy(entries, entries_of(message), listed * sizeof(Entry))
    if subtract_one(t, block, generation, entries != NULL):
        subtract_listed(t, entries, listed)
    if entries != &few[0]:
        free(entries)

# The count before the cells: once ours is the only reference, nobody else can fill one.
cdef inline void subtract_queue(
    Tables* t, uint32_t block, uint64_t generation, QueueHeader* queue, uint64_t size
) noexcept nogil:
    cdef uint64_t i
    cdef bint empty = count_of(load(&t.blocks[block].word)) == 1 and not load(&queue.dead_letter)
    for i in range(size if empty else 0):
        empty &= not load(&cells_of(queue)[i]) & FILLED
    subtract_one(t, block, generation, empty)


cdef inline int64_t find_empty(QueueHeader* queue, uint64_t size) noexcept nogil:
    cdef uint64_t i
    for i in range(size):
        if load(&cells_of(queue)[i]) == EMPTY:
            return i
    return -1

# The count, then the sequence number, then the cell. `expected` is EMPTY, or the caller's reservation.
cdef inline bint fill_cell(
    Tables* t, QueueHeader* queue, uint64_t index, uint64_t expected, uint32_t block, uint64_t generation,
    uint64_t taker=0,
) noexcept nogil:
    if not add_one(t, block, generation):
        return False
    cdef uint64_t cell = fetch_add(&queue.sequence, 1) << SEQUENCE_SHIFT | <uint64_t>block << MESSAGE_SHIFT | FILLED
    if not cas(&cells_of(queue)[index], expected, cell | taker):
        subtract_one(t, block, generation)
        return False
    rouse(t, &queue.items)
    fetch_add(&queue.puts, 1)
    return True

cdef inline bint put(Tables* t, QueueHeader* queue, uint64_t size, uint32_t block, uint64_t generation) noexcept nogil:
    cdef int64_t index
    while load(&queue.state) == OPEN:
        index = find_empty(queue, size)
        if index < 0:
            break
        if fill_cell(t, queue, index, EMPTY, block, generation):
            return True
    return False

cdef inline int64_t reserve(QueueHeader* queue, uint64_t size, uint64_t taker) noexcept nogil:
    cdef int64_t index = find_empty(queue, size)
    while index >= 0 and not cas(&cells_of(queue)[index], EMPTY, taker):
        index = find_empty(queue, size)
    return index


# How many puts ago a cell was filled. The subtraction wraps with the 28 bits that the cell has.
cdef inline int64_t age_of(uint64_t cell, uint64_t sequence) noexcept nogil:
    return <int64_t>((sequence << SEQUENCE_SHIFT) - (cell >> SEQUENCE_SHIFT << SEQUENCE_SHIFT)) >> SEQUENCE_SHIFT

cdef enum Company:
    ALONE
    FIRST  # of a batch, unless it has failed before
    FURTHER

cdef enum:
    NOTHING = -1
    COMES_ALONE = -2

# Read the limit before the cells, and take nothing put since. Otherwise the scan could pass a cell just before
# a producer fills it, and then meet that producer's next item. Returns the index, and gives the cell as it was.
cdef inline int64_t take(
    QueueHeader* queue, uint64_t size, uint64_t taker, Company company, uint64_t* was
) noexcept nogil:
    cdef uint64_t i, cell, limit, oldest = 0
    cdef int64_t age, best_age, best
    cdef bint newer
    while True:
        limit, best, best_age, newer = load(&queue.sequence), -1, 0, False
        for i in range(size):
            cell = load(&cells_of(queue)[i])
            if not is_waiting(cell):
                continue
            age = age_of(cell, limit)
            if age <= 0 and age_of(cell, load(&queue.sequence)) <= 0:
                age = bit(28)  # not from the future, but claimed for so long that its number has wrapped
            newer |= age <= 0
            if age > best_age:
                best, best_age, oldest = i, age, cell
        if best >= 0 and company == FURTHER and is_flagged(oldest):
            return COMES_ALONE
        if best >= 0 and cas(&cells_of(queue)[best], oldest, as_taken(oldest, taker, company)):
            publish(&cells_of(queue)[2 * size + best], with_sequence(oldest, coarse_milliseconds()))
            was[0] = oldest
            return best
        if best < 0 and not newer:
            return NOTHING

cdef inline uint64_t as_taken(uint64_t cell, uint64_t taker, Company company) noexcept nogil:
    return (cell & ~bit(FLAG_SHIFT) if company == ALONE else cell ^ bit(FLAG_SHIFT)) | taker

# From now on a failure counts against the item. Returns the cell.
cdef inline uint64_t leave_batch(QueueHeader* queue, uint64_t index, uint64_t cell) noexcept nogil:
    if is_flagged(cell):
        cas(&cells_of(queue)[index], cell, cell & ~bit(FLAG_SHIFT))
    return cell & ~bit(FLAG_SHIFT)

cdef inline void announce_empty(Tables* t, QueueHeader* queue) noexcept nogil:
    rouse(t, &queue.room)
    if load(&queue.state) != OPEN:
        rouse(t, &queue.items)  # consumers wait for the last claim to end

# The cell, then the count. The CAS fails if the queue was deleted meanwhile, which has subtracted already.
cdef inline bint acknowledge(Tables* t, QueueHeader* queue, uint64_t index, uint64_t cell) noexcept nogil:
    cdef uint64_t generation = generation_of(load(&t.blocks[message_of(cell)].word))
    if not cas(&cells_of(queue)[index], cell, EMPTY):
        return False
    subtract_one(t, message_of(cell), generation)
    announce_empty(t, queue)
    return True

cdef inline bint give_back(Tables* t, QueueHeader* queue, uint64_t index, uint64_t cell, bint alone) noexcept nogil:
    if not cas(&cells_of(queue)[index], cell, cell & ~(bit(FLAG_SHIFT) | TAKER_MASK) | bit(FLAG_SHIFT) * alone):
        return False
    rouse(t, &queue.items)
    return True

# A doomed item never leaves its cell except through the daemon's hands, so no death can lose it.
cdef inline bint drop_item(Tables* t, QueueHeader* queue, uint64_t index, uint64_t cell) noexcept nogil:
    if load(&queue.dead_letter):
        if not cas(&cells_of(queue)[index], cell, cell & ~(<uint64_t>TAKER_MASK) | DOOMED):
            return False
        store(&t.has_doomed, 1)
    elif not acknowledge(t, queue, index, cell):
        return False
    fetch_add(&queue.dropped, 1)
    return True

cdef inline uint64_t failures_in(uint64_t word, uint64_t cell) noexcept nogil:
    return word & (bit(COUNTED_SHIFT) - 1) if word >> SEQUENCE_SHIFT == cell >> SEQUENCE_SHIFT else 0

# A delivery has failed, which counts unless it was in a batch. Only the taker, or the daemon once that is dead, writes
# the cell's count. The daemon flags its write until the item is back, so that a server which takes over does not count
# it again. Returns whether that was the last chance, and the item is dropped.
cdef inline bint fail_delivery(
    Tables* t, QueueHeader* queue, uint64_t size, uint64_t index, uint64_t cell, bint by_daemon=False
) noexcept nogil:
    cdef uint64_t* failures = &cells_of(queue)[size + index]
    cdef uint64_t word = load(failures), count = failures_in(word, cell), counted = bit(COUNTED_SHIFT) * by_daemon
    cdef bint dropped
    if not is_flagged(cell):
        count += not (count and word & counted)
        if count >= load(&queue.max_deliveries):
            dropped = drop_item(t, queue, index, cell)
            cas(failures, word, 0)
            return dropped
        store(failures, with_sequence(cell, counted | count))
    if give_back(t, queue, index, cell, True):
        fetch_add(&queue.redeliveries, 1)
    if counted:
        cas(failures, with_sequence(cell, counted | count), with_sequence(cell, count))
    return False


cdef inline void shut_down(Tables* t, QueueHeader* queue) noexcept nogil:
    cas(&queue.state, OPEN, CLOSED)
    rouse(t, &queue.items)
    rouse(t, &queue.room)

cdef inline bint can_be_sealed(QueueHeader* queue) noexcept nogil:
    return load(&queue.state) == DELETED or (load(&queue.state) == CLOSED and not load(&queue.parked))

# A put that saw the queue open may still land, so it is drained only once no cell can be filled any more.
cdef inline bint seal(QueueHeader* queue, uint64_t size) noexcept nogil:
    cdef uint64_t i
    cdef bint drained = True
    for i in range(size):
        if load(&cells_of(queue)[i]) != SEALED and not cas(&cells_of(queue)[i], EMPTY, SEALED):
            drained = False
    return drained

cdef inline void delete_queue(Tables* t, QueueHeader* queue, uint64_t size) noexcept nogil:
    cdef uint64_t i, cell, generation
    store(&queue.state, DELETED)
    for i in range(size):
        while True:
            cell = load(&cells_of(queue)[i])
            generation = generation_of(load(&t.blocks[message_of(cell)].word))
            if cas(&cells_of(queue)[i], cell, SEALED):
                break
        if cell & FILLED:
            subtract_one(t, message_of(cell), generation)
    rouse(t, &queue.items)
    rouse(t, &queue.room)
