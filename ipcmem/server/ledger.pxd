# What the server's other native modules may use. Clients can write anything into the ledger, so every index that is
# read from it is masked or checked before use.

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t

from ipcmem.ledger.layout cimport ALIGNMENT, BLOCKS, BLOCK_MASK, GROUPS, MESSAGE, QUEUE, Block, QueueHeader, Tables, bit
from ipcmem.ledger.layout cimport extent_of, generation_of, is_live, load, load32, size_of

cdef enum:  # why the server itself holds a block
    NAMED
    DEAD_LETTER

# The server's private notes on the ledger, as sparse as that is. A group is 64 consecutive blocks, with a bit for each.
cdef struct Notes:
    uint32_t keys[GROUPS]
    uint64_t carved[GROUPS]  # the blocks that exist
    uint64_t met[GROUPS]  # those that the sweep's present look has met
    uint32_t unread[BLOCKS]  # the messages and queues that the look for circles has met and not yet read
    uint64_t held[2][GROUPS]  # those that the server holds, for each reason
    uint32_t holds[2][BLOCKS]  # how often
    uint32_t visits[BLOCKS]  # the last count of bytes that met it
    uint64_t sightings[BLOCKS]  # see `BlockGroup.observe`


@cython.final
cdef class Ledger:
    cdef Tables* t
    cdef Notes* notes
    cdef uint32_t groups_used, visit, sparse_pool
    cdef readonly uint32_t message_pool
    cdef readonly uint64_t swept_bytes  # freed by all sweeps so far
    cdef int64_t surplus  # counts that sweeps have wiped out, less the tickets that the daemon voided
    cdef uint64_t reaped  # records of dead clients
    cdef dict segments  # of the message pool: address and size, by id
    # The one that was looked up last, since a scan meets each many times in a row.
    cdef uint32_t segment
    cdef uintptr_t address
    cdef uint64_t size

    cdef int look_up(self, uint32_t segment) except -1
    cdef bytes contents_of(self, uint32_t index)

    cdef inline bint exists(self, uint32_t block) noexcept:
        return self.notes.carved[block >> 6] & bit(block) != 0

    cdef inline uint32_t key_at(self, uint32_t block) noexcept:
        return self.notes.keys[block >> 6]

    cdef inline uint64_t generation_at(self, uint32_t block) noexcept:
        return generation_of(load(&self.t.blocks[block & BLOCK_MASK].word))

    cdef inline uint64_t extent_at(self, uint32_t block) noexcept:
        if self.key_at(block) >> 8 == self.sparse_pool:
            return 0
        return extent_of(self.t, block, self.generation_at(block), self.key_at(block))

    cdef inline bint has_containers(self, uint32_t group) noexcept:
        return self.notes.carved[group] != 0 and self.notes.keys[group] >> 8 == self.message_pool

    cdef inline bint is_queue(self, uint32_t block) noexcept:
        return self.exists(block) and load(&self.t.blocks[block].tag) == self.generation_at(block) << 2 | QUEUE

    # Whether the block exists, and is met for the first time since `visit` was raised.
    cdef inline bint is_new(self, uint32_t block) noexcept:
        if not self.exists(block) or self.notes.visits[block] == self.visit:
            return False
        self.notes.visits[block] = self.visit
        return True

    # The bytes of a live message, queue or topic, or NULL if the block is none of that kind.
    cdef inline char* container(self, uint32_t index, uint64_t kind) except? NULL:
        cdef Block* block = &self.t.blocks[index]
        cdef uint64_t word = load(&block.word), offset = load(&block.offset)
        if not is_live(word) or load(&block.tag) != generation_of(word) << 2 | kind:
            return NULL
        if load32(&block.segment) != self.segment:
            self.look_up(load32(&block.segment))
        cdef uint64_t size = size_of(self.key_at(index))
        if (kind != MESSAGE and size < sizeof(QueueHeader)) or offset % ALIGNMENT:
            return NULL
        return <char*>self.address + offset if size <= self.size and offset <= self.size - size else NULL
