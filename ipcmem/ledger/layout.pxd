# The format of the ledger: one sparse memfd, of which only the pages in use take memory.
# Any change here needs a new `protocol.FORMAT`, unless it only gives a meaning to words that were always zero.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

cdef extern from "atomics.h" nogil:  # what writes is in atomics.pxd
    uint64_t load "load_word"(uint64_t*)
    uint32_t load32 "load_word"(uint32_t*)
    uint64_t load_after_reads(uint64_t*)
    void futex_wait(uint32_t*, uint32_t, double)
    uint64_t coarse_milliseconds()
    int lowest_bit "__builtin_ctzll"(uint64_t)
    int leading_zeros "__builtin_clzll"(uint64_t)

cdef enum:
    ALIGNMENT = 512
    POOL_SLOTS = 256
    CLASSES = 256
    LARGEST_CLASS = 247  # 4 TiB
    GROUPS = 65536  # a group is 64 consecutive blocks of one pool and size class: one word of hints
    BLOCKS = 4194304
    PAGE_RECORDS = 512
    PAGES = 32768
    RECORDS = 16777216
    COUNTERS = 262144
    CLIENTS = 4096
    CLIENT_WORDS = 64
    NAME_ENDS = 16  # for each pool slot

    # A block's word is {generation: 38, cut: 1, mark: 1, count: 24}. Count 0 is free.
    COUNT_MASK = 0xFFFFFF
    ABSENT = 0xFFFFFF  # the count of a block that the daemon has taken back
    MARK = 0x1000000
    CUT = 0x2000000  # it cannot be allocated again, as when the daemon has taken the tail that its loan left over
    GENERATION_SHIFT = 26

    # A loan is a block that serves a smaller size class. Its word is {generation: 38, loose: 18, size class: 8}, and
    # is void when that generation ends. `loose` counts the block's loans that filled at most half of it.
    LOOSE_SHIFT = 8
    LOOSE_MASK = 0x3FFFF
    CLASSES_PER_DOUBLING = 8

    # A record's word is {serial: 40, kind: 2, block: 22}.
    BLOCK_MASK = 0x3FFFFF
    KIND_SHIFT = 22
    SERIAL_SHIFT = 24
    ERASED = 0
    HELD = 1
    TICKET = 2
    DRAINING = 3  # dropped, but its holder's GPU work may still touch it

    # A fence is {counter: 18, value: 46}.
    COUNTER_SHIFT = 46

cdef struct Block:
    uint64_t word
    # The daemon writes the rest while the block is ABSENT, so it is fixed for as long as a generation lasts.
    uint64_t offset
    uint32_t segment
    uint32_t key  # {pool id: 24, size class: 8}; a pool's slot is the low byte of its id
    uint64_t tag

cdef struct Counter:
    uint64_t reached  # written by the GPU
    uint64_t promised  # the highest value that any fence names
    uint64_t failed  # once set, `reached` is final
    uint32_t nudges  # written by the GPU, and read only by the counter's own process
    uint32_t padding[9]

cdef struct Signal:
    uint32_t word  # a futex; bit 0 says that someone may be asleep on it
    uint32_t padding[15]

# One end of a queue, or some names. A client that waits for one thing sleeps on its signal. One that waits for several
# sleeps on its own bell, which whoever wakes the signal rings too.
cdef struct End:
    Signal signal
    uint64_t used  # how many words of `waiters` have ever had a bit
    uint64_t waiters[CLIENT_WORDS]  # a bit for each client that waits, which only it, or its burial, changes
    uint64_t padding[7]

# Which groups of one size class may have a free block: a bit per group, and a bit per word of those.
cdef struct Hints:
    uint64_t top[16]
    uint64_t middle[1024]

cdef struct Tables:
    Counter counters[COUNTERS]  # first, so that a counter's offset in the file is easy to tell
    Signal room[POOL_SLOTS]
    Signal bells[CLIENTS]
    End unused
    uint64_t unsubtracted  # references that ended and left their count to the sweep; see `Keeper.audit`
    uint64_t groups_used  # how far a new server must look for blocks
    uint64_t padding[6]
    uint64_t groups[GROUPS]
    Block blocks[BLOCKS]
    uint64_t loans[BLOCKS]
    uint32_t reach[POOL_SLOTS * CLASSES]  # from how many larger size classes each may borrow; the daemon's choice
    uint64_t records[RECORDS]
    uint64_t stamps[RECORDS]  # per ticket: {milliseconds when it was written, whether it dies with its sender}
    Hints hints[POOL_SLOTS * CLASSES]
    uint64_t restarts  # of the server; last, so that its offset in the file is easy to tell


cdef inline uint64_t bit(uint64_t index) noexcept nogil:
    return (<uint64_t>1) << (index & 63)

# Where clients wait for the stored names with that checksum: in hints that no size class has. A dead client's bit
# stays, and costs the next one with its number a needless wake.
cdef inline End* end_of_name(Tables* t, uint32_t checksum) noexcept nogil:
    return <End*>&t.hints[checksum % POOL_SLOTS * CLASSES + LARGEST_CLASS + 1] + checksum // POOL_SLOTS % NAME_ENDS

cdef inline uint32_t count_of(uint64_t word) noexcept nogil:
    return word & COUNT_MASK

cdef inline uint64_t generation_of(uint64_t word) noexcept nogil:
    return word >> GENERATION_SHIFT

cdef inline bint is_live(uint64_t word) noexcept nogil:
    return 0 < count_of(word) < ABSENT

cdef inline bint is_carved(uint64_t word) noexcept nogil:
    return generation_of(word) != 0 and count_of(word) != ABSENT

# A generation never wraps, or an old pickle could name new data. A block near the end is left unused.
cdef inline bint is_worn_out(uint64_t word) noexcept nogil:
    return generation_of(word) >= bit(64 - GENERATION_SHIFT) - 4

cdef inline bint can_be_allocated(uint64_t word) noexcept nogil:
    return not word & (CUT | COUNT_MASK) and not is_worn_out(word)

cdef inline uint32_t kind_of(uint64_t record) noexcept nogil:
    return (record >> KIND_SHIFT) & 3

# Eight classes up to 4 KiB, then eight for each doubling, so rounding up wastes less than 12.5%.
cdef inline uint32_t class_of(uint64_t size) noexcept nogil:
    if size <= 8 * ALIGNMENT:
        return (size - 1) // ALIGNMENT if size else 0
    cdef int shift = 60 - leading_zeros(size - 1)
    return (shift - 9) * 8 + ((size - 1) >> shift)

cdef inline uint64_t size_of(uint32_t key) noexcept nogil:
    cdef uint64_t size_class = key & 0xFF
    if size_class < 8:
        return (size_class + 1) * ALIGNMENT
    return (9 + size_class % 8) << (8 + size_class // 8)

cdef inline uint32_t loose_loans(uint64_t loan) noexcept nogil:
    return (loan >> LOOSE_SHIFT) & LOOSE_MASK

cdef inline bint is_loose(uint32_t key, uint32_t size_class) noexcept nogil:
    return (size_class & 0xFF) + CLASSES_PER_DOUBLING <= key & 0xFF

# How much of a block belongs to that generation's buffer. The rest may become other blocks at any time.
cdef inline uint64_t extent_of(Tables* t, uint32_t block, uint64_t generation, uint32_t key) noexcept nogil:
    cdef uint64_t loan = load(&t.loans[block])
    return size_of(min(<uint8_t>loan, <uint8_t>key) if generation_of(loan) == generation else key)


# Messages, queues and topics are blocks of the daemon's own host pool. A block's tag says which it is:
# {generation, type: 2}, written once its header is in place and void when the generation ends. That of a block with a
# value has no type, and its top two bits say whether a reader has been lent the bytes.

cdef enum:
    MESSAGE = 1
    QUEUE = 2
    TOPIC = 3

    LENDING_SHIFT = 62
    LENT = 1
    LENT_TO_WRITE = 2

    OPEN = 0
    CLOSED = 1  # takes no more items
    DELETED = 2  # and has given up those that it had

    # A queue's role, if it has one. See `call_steps.pxd`.
    SERVICE = 1  # its items are requests
    MAILBOX = 2  # for one caller's replies

    # A queue's cell is {sequence: 28, flag: 1, message: 22, filled: 1, taker: 12}, where the taker is a client's number
    # plus one. With a taker and no message, it is reserved.
    EMPTY = 0
    SEALED = 0xFFF
    DOOMED = 0xFFE  # as a taker: the daemon will move the item to the dead-letter queue
    ARRIVING = 0xFFD  # and there, it has yet to let go of it
    TAKER_MASK = 0xFFF
    FILLED = 0x1000
    MESSAGE_SHIFT = 13
    FLAG_SHIFT = 35  # a waiting item has failed, and so comes alone; a taken one is in a batch
    SEQUENCE_SHIFT = 36
    COUNTED_SHIFT = 35
    CLAIMED_SHIFT = 35
    CELL_BYTES = 24

cdef struct Entry:
    uint64_t index  # a listed block, or the place in that list of the block that a fence belongs to
    uint64_t value  # its generation, or the fence

# Then the listed blocks, the fences, and a payload that only clients read.
cdef struct Message:
    uint64_t listed
    uint64_t fence_count
    uint64_t put_at  # in coarse milliseconds

# Then `size` cells, as many words {sequence: 28, counted: 1, failures: 35}, and as many
# {sequence: 28, claimed: 1, taken at: 35}.
# A topic is the same header, and its cells name its subscribers' queues: {generation, block}.
cdef struct QueueHeader:
    uint64_t size
    uint64_t state
    uint64_t max_deliveries
    uint64_t owner  # the taker whose death deletes this queue, or 0
    uint64_t drop_oldest  # how many items may wait before the oldest goes, or 0
    uint64_t dead_letter  # {generation, block} of a queue that this one keeps alive, or 0
    uint64_t parked  # dead letters that the daemon keeps until there is room here
    uint64_t source  # {generation, block} of the queue whose own dead letters these are, or 0
    uint64_t sequence  # of a topic: how many of its cells have ever been used
    uint64_t discarded  # items that its deletion has cost
    uint64_t role
    uint64_t padding[5]
    # Each side's totals have a cache line that the other side leaves alone. A death can leave them one short.
    End items
    uint64_t puts
    uint64_t dropped
    uint64_t writers_padding[6]
    End room
    uint64_t gets
    uint64_t redeliveries
    uint64_t readers_padding[6]


cdef inline Entry* entries_of(Message* message) noexcept nogil:
    return <Entry*>(message + 1)

cdef inline uint64_t* cells_of(QueueHeader* queue) noexcept nogil:
    return <uint64_t*>(queue + 1)

# Any client can overwrite a header, so its counts are cut to what the block has room for.
cdef inline uint64_t checked_size(QueueHeader* queue, uint32_t key) noexcept nogil:
    return min(load(&queue.size), (size_of(key) - sizeof(QueueHeader)) // CELL_BYTES)

cdef inline uint64_t checked_list(Message* message, uint32_t key) noexcept nogil:
    return min(load(&message.listed), (size_of(key) - sizeof(Message)) // sizeof(Entry))

cdef inline uint32_t message_of(uint64_t cell) noexcept nogil:
    return (cell >> MESSAGE_SHIFT) & BLOCK_MASK

cdef inline uint64_t with_sequence(uint64_t cell, uint64_t value) noexcept nogil:
    return cell >> SEQUENCE_SHIFT << SEQUENCE_SHIFT | value & (bit(SEQUENCE_SHIFT) - 1)

cdef inline bint is_flagged(uint64_t cell) noexcept nogil:
    return cell & bit(FLAG_SHIFT) != 0

cdef inline uint64_t limit_of(QueueHeader* queue, uint64_t size) noexcept nogil:
    return load(&queue.drop_oldest) or size

cdef inline uint64_t name_of(uint32_t block, uint64_t generation) noexcept nogil:
    return generation << KIND_SHIFT | block

# A queue's own dead letters have nowhere else to go, so one that fails goes to their end.
cdef inline bint keeps_failures(QueueHeader* queue) noexcept nogil:
    return load(&queue.dead_letter) != 0 or load(&queue.source) != 0

cdef inline bint is_waiting(uint64_t cell) noexcept nogil:
    return cell & (FILLED | TAKER_MASK) == FILLED
