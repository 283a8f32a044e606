# Every step that changes a message or a queue. As in `steps.pxd`, a process may die between any two writes.
#
# The cells are unordered, so that one CAS both claims a place and fills it, and nobody can be left waiting for
# a half-written slot. `size` comes from the caller, who has checked it against the block.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset
from ipcmem.ledger.atomics cimport cas, fetch_add, fetch_or, publish, store
from ipcmem.ledger.layout cimport BLOCK_MASK, CELL_BYTES, CLAIMED_SHIFT, CLOSED, COUNTED_SHIFT, DELETED, DOOMED, EMPTY
from ipcmem.ledger.layout cimport FILLED, FLAG_SHIFT, HELD, KIND_SHIFT, MESSAGE, MESSAGE_SHIFT, OPEN, SEALED
from ipcmem.ledger.layout cimport SEQUENCE_SHIFT, TAKER_MASK, Entry, Message, QueueHeader, Tables, bit, cells_of
from ipcmem.ledger.layout cimport coarse_milliseconds, count_of, entries_of, extent_of, generation_of, is_flagged
from ipcmem.ledger.layout cimport is_waiting, keeps_failures, limit_of, load, load32, message_of, name_of, with_sequence
from ipcmem.ledger.steps cimport acquire, add_one, rouse, set_tag, subtract_one


# The header, then the tag. The list starts empty, so a death leaves nothing to release.
cdef inline void begin_message(
    Tables* t, uint32_t block, uint64_t generation, Message* message, uint64_t fence_count
) noexcept nogil:
    message[0] = Message(0, fence_count, 0)
    set_tag(t, block, generation, MESSAGE)

# The writer holds the block itself throughout, so it is named before the list names it.
cdef inline bint list_block(Tables* t, Message* message, uint32_t block, uint64_t generation) noexcept nogil:
    entries_of(message)[message.listed] = Entry(block, generation)
    if not add_one(t, block, generation):
        return False
    publish(&message.listed, message.listed + 1)
    return True

# Before the message goes into a cell. Only statistics read it.
cdef inline void stamp_message(Message* message) noexcept nogil:
    message.put_at = coarse_milliseconds()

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
    cdef bint empty = count_of(load(&t.blocks[block].word)) == 1
    cdef uint64_t i, letters = load(&queue.dead_letter)
    for i in range(size if empty else 0):
        empty &= not load(&cells_of(queue)[i]) & FILLED
    if subtract_one(t, block, generation, empty) and letters:
        subtract_one(t, letters & BLOCK_MASK, letters >> KIND_SHIFT)

# The count, then the name. The caller holds both queues. One that has dead letters already keeps those.
cdef inline void adopt_letters(Tables* t, QueueHeader* queue, uint32_t block, uint64_t generation) noexcept nogil:
    if add_one(t, block, generation) and not cas(&queue.dead_letter, 0, name_of(block, generation)):
        subtract_one(t, block, generation)

# The header, then the tag. `kind` is QUEUE or TOPIC, and the block has room for the cells.
cdef inline void format_queue(
    Tables* t, uint32_t block, uint64_t generation, uint64_t kind, QueueHeader* queue, uint64_t size,
    uint64_t max_deliveries, uint64_t owner, uint64_t drop_oldest, uint64_t source, uint64_t role,
) noexcept nogil:
    memset(queue, 0, sizeof(QueueHeader) + CELL_BYTES * size)
    queue.size, queue.max_deliveries, queue.owner = size, max_deliveries, owner
    queue.drop_oldest, queue.source, queue.role = drop_oldest, source, role
    set_tag(t, block, generation, kind)


cdef inline int64_t find_empty(QueueHeader* queue, uint64_t size) noexcept nogil:
    cdef uint64_t i
    for i in range(size):
        if load(&cells_of(queue)[i]) == EMPTY:
            return i
    return -1

cdef inline bint has_waiting(QueueHeader* queue, uint64_t size) noexcept nogil:
    cdef uint64_t i
    for i in range(size):
        if is_waiting(load(&cells_of(queue)[i])):
            return True
    return False

# The items that wait, and the cells that are reserved for one.
cdef inline uint64_t count_unread(QueueHeader* queue, uint64_t size) noexcept nogil:
    cdef uint64_t i, cell, count = 0
    for i in range(size):
        cell = load(&cells_of(queue)[i])
        count += is_waiting(cell) | (EMPTY < cell < SEALED)
    return count

# Whether a put would neither wait nor push an item out. It also counts the items that wait.
cdef inline bint has_room(QueueHeader* queue, uint64_t size, uint64_t* waiting) noexcept nogil:
    cdef uint64_t i, cell, count = 0, empty = 0
    for i in range(size):
        cell = load(&cells_of(queue)[i])
        count += is_waiting(cell)
        empty += cell == EMPTY or cell == SEALED
    waiting[0] = count
    return empty > 0 and count < limit_of(queue, size)

cdef inline bint has_taker(QueueHeader* queue, uint64_t size) noexcept nogil:
    cdef uint64_t i, cell
    for i in range(size):
        cell = load(&cells_of(queue)[i])
        if cell != SEALED and not is_waiting(cell):
            return True
    return False

# The count, then the sequence number, then the cell. `expected` is EMPTY, or the caller's reservation.
# Sequence numbers come round again, so first the failures go that an earlier item with this one has left in the cell.
cdef inline bint fill_quietly(
    Tables* t, QueueHeader* queue, uint64_t size, uint64_t index, uint64_t expected, uint32_t block,
    uint64_t generation, uint64_t marks,
) noexcept nogil:
    if not add_one(t, block, generation):
        return False
    cdef uint64_t cell = fetch_add(&queue.sequence, 1) << SEQUENCE_SHIFT | <uint64_t>block << MESSAGE_SHIFT | FILLED
    cdef uint64_t failures = load(&cells_of(queue)[size + index])
    if failures_in(failures, cell):
        cas(&cells_of(queue)[size + index], failures, 0)
    if not cas(&cells_of(queue)[index], expected, cell | marks):
        subtract_one(t, block, generation)
        return False
    return True

# The cell, then the wake.
cdef inline bint fill_cell(
    Tables* t, QueueHeader* queue, uint64_t size, uint64_t index, uint64_t expected, uint32_t block,
    uint64_t generation, uint64_t taker=0,
) noexcept nogil:
    if not fill_quietly(t, queue, size, index, expected, block, generation, taker):
        return False
    rouse(t, &queue.items)
    fetch_add(&queue.puts, 1)
    return True

# Returns the cell's index, or -1.
cdef inline int64_t put_at(
    Tables* t, QueueHeader* queue, uint64_t size, uint32_t block, uint64_t generation
) noexcept nogil:
    cdef int64_t index
    while load(&queue.state) == OPEN:
        index = find_empty(queue, size)
        if index < 0:
            break
        if fill_cell(t, queue, size, index, EMPTY, block, generation):
            return index
    return -1

cdef inline bint put(Tables* t, QueueHeader* queue, uint64_t size, uint32_t block, uint64_t generation) noexcept nogil:
    return put_at(t, queue, size, block, generation) >= 0

# The cell names its taker, so that the daemon can empty it after a death. Returns its index, or -1.
cdef inline int64_t reserve(QueueHeader* queue, uint64_t size, uint64_t taker) noexcept nogil:
    cdef int64_t index = find_empty(queue, size)
    while index >= 0 and not cas(&cells_of(queue)[index], EMPTY, taker):
        index = find_empty(queue, size)
    return index

# It fails if the queue was deleted meanwhile.
cdef inline void cancel_reservation(Tables* t, QueueHeader* queue, uint64_t index, uint64_t taker) noexcept nogil:
    if cas(&cells_of(queue)[index], taker, EMPTY):
        announce_empty(t, queue)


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

# What a `take` has found: the cell as it was, its index or why there is none, and the limit that it had read.
cdef struct Found:
    uint64_t cell
    int64_t index
    uint64_t limit

# Read the limit before the cells, and take nothing put since. Otherwise the scan could pass a cell just before
# a producer fills it, and then meet that producer's next item. Returns whether it has passed such an item.
cdef inline bint find_oldest(QueueHeader* queue, uint64_t size, Found* found) noexcept nogil:
    cdef uint64_t i, cell, limit = load(&queue.sequence)
    cdef int64_t age, best_age = 0
    cdef bint newer = False
    found.index, found.limit = NOTHING, limit
    for i in range(size):
        cell = load(&cells_of(queue)[i])
        if not is_waiting(cell):
            continue
        age = age_of(cell, limit)
        if age <= 0 and age_of(cell, load(&queue.sequence)) <= 0:
            age = bit(28)  # not from the future, but claimed for so long that its number has wrapped
        newer |= age <= 0
        if age > best_age:
            found.index, found.cell, best_age = i, cell, age
    return newer

# Spares a batch the scans: the next item mostly lies in the next cell. The same limit holds.
cdef inline bint find_next(QueueHeader* queue, uint64_t size, Found* found) noexcept nogil:
    if not 0 <= found.index < <int64_t>size - 1:
        return False
    cdef uint64_t cell = load(&cells_of(queue)[found.index + 1])
    if not is_waiting(cell) or not 0 < age_of(cell, found.limit) == age_of(found.cell, found.limit) - 1:
        return False
    found.index, found.cell = found.index + 1, cell
    return True

# `found` is that of the last call, or has no index.
cdef inline bint take(QueueHeader* queue, uint64_t size, uint64_t taker, Company company, Found* found) noexcept nogil:
    cdef bint newer
    while True:
        newer = not find_next(queue, size, found) and find_oldest(queue, size, found)
        if found.index < 0:
            if not newer:
                return False
        elif company == FURTHER and is_flagged(found.cell):
            found.index = COMES_ALONE
            return False
        elif take_found(queue, size, taker, company, found):
            return True

# It fails if another has come first.
cdef inline bint take_found(
    QueueHeader* queue, uint64_t size, uint64_t taker, Company company, Found* found
) noexcept nogil:
    if not cas(&cells_of(queue)[found.index], found.cell, as_taken(found.cell, taker, company)):
        return False
    cdef uint64_t taken_at = coarse_milliseconds() % bit(CLAIMED_SHIFT)
    publish(&cells_of(queue)[2 * size + found.index], with_sequence(found.cell, taken_at))
    return True

cdef inline uint64_t as_taken(uint64_t cell, uint64_t taker, Company company) noexcept nogil:
    return (cell & ~bit(FLAG_SHIFT) if company == ALONE else cell ^ bit(FLAG_SHIFT)) | taker

# An item that a `get` is loading arrives although the queue is deleted. A claimed one may not, so that counts.
cdef inline void note_claim(QueueHeader* queue, uint64_t size, uint64_t index) noexcept nogil:
    fetch_or(&cells_of(queue)[2 * size + index], bit(CLAIMED_SHIFT))

cdef inline bint is_claimed(QueueHeader* queue, uint64_t size, uint64_t index, uint64_t cell) noexcept nogil:
    cdef uint64_t taken = load(&cells_of(queue)[2 * size + index])
    return taken & bit(CLAIMED_SHIFT) != 0 and with_sequence(cell, taken) == taken

# After the cell is emptied, so a death leaves the total one short.
cdef inline void count_get(QueueHeader* queue) noexcept nogil:
    fetch_add(&queue.gets, 1)

# Likewise.
cdef inline void count_dropped(QueueHeader* queue) noexcept nogil:
    fetch_add(&queue.dropped, 1)

# Before a reader could find the queue drained.
cdef inline void count_discarded(QueueHeader* queue, int64_t items) noexcept nogil:
    if items:
        fetch_add(&queue.discarded, items)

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

# The cell, then the wake. The item keeps its sequence number, and so its place.
cdef inline bint give_back(Tables* t, QueueHeader* queue, uint64_t index, uint64_t cell, bint alone) noexcept nogil:
    if not cas(&cells_of(queue)[index], cell, cell & ~(bit(FLAG_SHIFT) | TAKER_MASK) | bit(FLAG_SHIFT) * alone):
        return False
    rouse(t, &queue.items)
    return True

# The record, then the cell: the message must outlast its cell, so that whoever frees it can release what it lists. It
# is taken as if for a batch, so a death here does not count against it. Returns whether there was one. `held` is then
# the message that the caller must drop, or 0.
cdef inline bint push_out_oldest(
    Tables* t, QueueHeader* queue, uint64_t size, uint64_t taker, uint32_t record, uint64_t* held
) noexcept nogil:
    cdef Found found = Found(0, NOTHING, 0)
    if not take(queue, size, taker, FIRST, &found):
        return False
    cdef uint32_t block = message_of(found.cell)
    cdef uint64_t generation = generation_of(load(&t.blocks[block].word))
    held[0] = name_of(block, generation) if acquire(t, record, HELD, block, generation) else 0
    if acknowledge(t, queue, found.index, as_taken(found.cell, taker, FIRST)):
        fetch_add(&queue.dropped, 1)
    else:
        count_discarded(queue, 1)
    return True

# Make room first, so that a race with a reader costs an old item and never the newest. `record` is an erased one.
# Returns whether the item is in, or counted as dropped. If not, the queue is closed, or the caller must drop `held`, as
# after `push_out_oldest`, and call again.
cdef inline bint put_over_oldest(
    Tables* t, QueueHeader* queue, uint64_t size, uint64_t taker, uint32_t record, uint32_t block, uint64_t generation,
    uint64_t* held,
) noexcept nogil:
    cdef uint64_t waiting
    held[0] = 0
    while not held[0] and load(&queue.state) == OPEN:
        if has_room(queue, size, &waiting):
            if put(t, queue, size, block, generation):
                return True
        elif waiting:
            push_out_oldest(t, queue, size, taker, record, held)
        else:  # every cell is claimed
            fetch_add(&queue.puts, 1)
            fetch_add(&queue.dropped, 1)
            return True
    return False

# A doomed item never leaves its cell except through the daemon's hands, so no death can lose it.
cdef inline bint drop_item(Tables* t, QueueHeader* queue, uint64_t index, uint64_t cell) noexcept nogil:
    if keeps_failures(queue):
        if not cas(&cells_of(queue)[index], cell, cell & ~(<uint64_t>TAKER_MASK) | DOOMED):
            return False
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


# The state, then the wakes. A deleted queue stays so.
cdef inline void shut_down(Tables* t, QueueHeader* queue) noexcept nogil:
    cas(&queue.state, OPEN, CLOSED)
    rouse(t, &queue.items)
    rouse(t, &queue.room)

cdef inline bint can_be_sealed(QueueHeader* queue) noexcept nogil:
    return load(&queue.state) == DELETED or (load(&queue.state) == CLOSED and not load(&queue.parked))

# A put that saw the queue open may still land, so it is drained only once no cell can be filled any more.
cdef inline bint seal(QueueHeader* queue, uint64_t size) noexcept nogil:
    cdef uint64_t i, cell
    cdef bint drained = True
    for i in range(size):
        cell = load(&cells_of(queue)[i])
        if cell != SEALED and not (cell == EMPTY and cas(&cells_of(queue)[i], EMPTY, SEALED)):
            drained = False
    return drained

# Whether `seal` would succeed.
cdef inline bint has_run_dry(QueueHeader* queue, uint64_t size) noexcept nogil:
    cdef uint64_t i
    if not can_be_sealed(queue):
        return False
    for i in range(size):
        if load(&cells_of(queue)[i]) not in (EMPTY, SEALED):
            return False
    return True

# An item is counted before its cell is sealed, so that no reader finds the queue drained and nothing discarded.
# A doomed item belongs to the dead-letter queue already.
cdef inline void delete_queue(Tables* t, QueueHeader* queue, uint64_t size) noexcept nogil:
    cdef uint64_t i, cell, generation
    cdef bint is_lost
    if load(&queue.state) != DELETED:
        count_discarded(queue, load(&queue.parked))
    store(&queue.state, DELETED)
    for i in range(size):
        while (cell := load(&cells_of(queue)[i])) & TAKER_MASK != DOOMED:
            generation = generation_of(load(&t.blocks[message_of(cell)].word))
            is_lost = is_waiting(cell) or (cell & FILLED and is_claimed(queue, size, i, cell))
            count_discarded(queue, is_lost)
            if cas(&cells_of(queue)[i], cell, SEALED):
                if cell & FILLED:
                    subtract_one(t, message_of(cell), generation)
                break
            count_discarded(queue, -is_lost)
    rouse(t, &queue.items)
    rouse(t, &queue.room)
