# The steps of a call. As in `steps.pxd`, a process may die between any two writes.
#
# A caller reserves a cell of its mailbox, and then puts a request that names that reservation. Whichever swap ends the
# reservation decides the call's one outcome: a server's reply, or the caller's giving up.

from libc.stdint cimport uint32_t, uint64_t
from ipcmem.ledger.atomics cimport cas, store32
from ipcmem.ledger.layout cimport BLOCK_MASK, EMPTY, FLAG_SHIFT, MESSAGE_SHIFT, SEQUENCE_SHIFT, Message, QueueHeader
from ipcmem.ledger.layout cimport Signal, Tables, bit, cells_of, is_waiting, load, load32
from ipcmem.ledger.queue_steps cimport acknowledge, count_dropped, fill_quietly
from ipcmem.ledger.steps cimport wake

# The last bytes of a request's message.
cdef struct Envelope:
    uint64_t mailbox  # {generation, block}
    uint64_t index  # of the cell
    uint64_t reservation

# The third word of a mailbox's cell.
cdef struct Attendant:
    uint32_t signal  # as a `Signal`'s word
    uint32_t is_present  # a thread waits for this reply alone, so the mailbox's own signal stays quiet


cdef inline Envelope* envelope_of(Message* message, uint64_t extent) noexcept nogil:
    return <Envelope*>(<char*>message + extent) - 1

cdef inline Attendant* attendant_of(QueueHeader* mailbox, uint64_t size, uint64_t index) noexcept nogil:
    return <Attendant*>&cells_of(mailbox)[2 * size + index]

# The serial takes the bits of the sequence and of the message, so it does not come round again under a slow server.
# The flag says that the call has begun. In a reply, it says that this is an error.
cdef inline uint64_t reservation_for(uint64_t serial, uint64_t taker) noexcept nogil:
    return serial << SEQUENCE_SHIFT | (serial >> (64 - SEQUENCE_SHIFT) & BLOCK_MASK) << MESSAGE_SHIFT | taker

cdef inline uint64_t as_begun(uint64_t reservation) noexcept nogil:
    return reservation | bit(FLAG_SHIFT)

cdef inline bint is_awaited(QueueHeader* mailbox, uint64_t size, Envelope* envelope) noexcept nogil:
    if envelope.index >= size:
        return False
    return as_begun(load(&cells_of(mailbox)[envelope.index])) == as_begun(envelope.reservation)

# Before the message goes into a cell.
cdef inline void address_request(Message* message, uint64_t extent, Envelope envelope) noexcept nogil:
    envelope_of(message, extent)[0] = envelope

# Look at the cell afterwards: a reply that came just before has woken the other signal.
cdef inline void attend(QueueHeader* mailbox, uint64_t size, uint64_t index, uint32_t is_present) noexcept nogil:
    if load32(&attendant_of(mailbox, size, index).is_present) != is_present:
        store32(&attendant_of(mailbox, size, index).is_present, is_present)

# Before any of the request's code runs. Returns False if its caller has given up or died, or has had a reply.
cdef inline bint begin_call(QueueHeader* mailbox, uint64_t size, Envelope* envelope) noexcept nogil:
    if envelope.index < size:
        cas(&cells_of(mailbox)[envelope.index], envelope.reservation, as_begun(envelope.reservation))
    return is_awaited(mailbox, size, envelope)

# The reply, then the wake, and only then may the request be acknowledged. So a request that has left the service while
# its reservation stands will get no reply. The call must have begun.
cdef inline bint send_reply(
    Tables* t, QueueHeader* mailbox, uint64_t size, Envelope* envelope, uint32_t block, uint64_t generation,
    bint is_error,
) noexcept nogil:
    cdef Attendant* attendant = attendant_of(mailbox, size, envelope.index)
    cdef uint64_t flag = bit(FLAG_SHIFT) * is_error
    if not fill_quietly(t, mailbox, size, envelope.index, as_begun(envelope.reservation), block, generation, flag):
        return False
    wake(<Signal*>&attendant.signal if load32(&attendant.is_present) else &mailbox.items.signal)
    return True

# It fails if the reply is there. A call only moves forward, so the swaps come in that order.
cdef inline bint end_reservation(
    QueueHeader* mailbox, uint64_t index, uint64_t reservation, bint even_if_begun
) noexcept nogil:
    cdef uint64_t* cell = &cells_of(mailbox)[index]
    if is_waiting(load(cell)):
        return False
    return cas(cell, reservation, EMPTY) or (even_if_begun and cas(cell, as_begun(reservation), EMPTY))

# After its reservation has ended, so a death in between leaves a request that no server will run.
cdef inline void drop_request(Tables* t, QueueHeader* service, uint64_t index, uint64_t cell) noexcept nogil:
    if acknowledge(t, service, index, cell):
        count_dropped(service)
