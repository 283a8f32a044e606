# Every step that changes a topic. Its cells name its subscribers' queues without keeping them alive.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from ipcmem.ledger.atomics cimport cas
from ipcmem.ledger.layout cimport EMPTY, OPEN, QueueHeader, Tables, cells_of, load, name_of
from ipcmem.ledger.queue_steps cimport cancel_reservation, fill_cell, reserve
from ipcmem.ledger.steps cimport wake

cdef enum:
    DELIVERED = -1
    TOPIC_CLOSED = -2

cdef struct Subscriber:
    QueueHeader* queue
    uint64_t size
    int64_t reserved  # the cell, or -1


# Raise the mark that bounds the publishers' scan before filling a cell beyond it. Returns False if all are taken.
cdef inline bint enlist(QueueHeader* topic, uint64_t size, uint32_t block, uint64_t generation) noexcept nogil:
    cdef uint64_t i, used
    for i in range(size):
        while (used := load(&topic.sequence)) <= i:
            cas(&topic.sequence, used, i + 1)
        if cas(&cells_of(topic)[i], EMPTY, name_of(block, generation)):
            wake(&topic.items.signal)
            return True
    return False

# Only after that queue was seen to have ended. The CAS fails if another subscriber has the cell by now.
cdef inline void unlist(QueueHeader* topic, uint64_t index, uint64_t cell) noexcept nogil:
    cas(&cells_of(topic)[index], cell, EMPTY)

# Reserve a cell in every queue that blocks, and only then fill them, so that all get the message or none does.
# Returns DELIVERED, TOPIC_CLOSED, or the index of a subscriber that is full. Those that drop their oldest come after.
cdef inline int64_t deliver(
    Tables* t, QueueHeader* topic, Subscriber* subscribers, size_t count, uint64_t taker, uint32_t block,
    uint64_t generation,
) noexcept nogil:
    cdef Subscriber* each
    cdef int64_t outcome = DELIVERED
    for each in subscribers[:count]:
        each.reserved = -1
        if outcome == DELIVERED and not each.queue.drop_oldest and load(&each.queue.state) == OPEN:
            each.reserved = reserve(each.queue, each.size, taker)
            outcome = each - subscribers if each.reserved < 0 else DELIVERED
    if load(&topic.state) != OPEN:
        outcome = TOPIC_CLOSED
    for each in subscribers[:count]:
        if each.reserved >= 0 and (
            outcome != DELIVERED or not fill_cell(t, each.queue, each.size, each.reserved, taker, block, generation)
        ):
            cancel_reservation(t, each.queue, each.reserved, taker)
    return outcome
