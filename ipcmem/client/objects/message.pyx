"""A parcel in a block of the message pool, where it keeps the blocks that it lists alive."""

from libc.stdint cimport uint64_t
from ipcmem.client.memory.tickets cimport Tickets
from ipcmem.client.objects.contents cimport new_contents
from ipcmem.client.references.reference cimport Sending, broken_reference, reference_to
from ipcmem.ledger.layout cimport ABSENT, COUNTER_SHIFT, MESSAGE, Entry, Message, entries_of, size_of
from ipcmem.ledger.queue_steps cimport begin_message, list_block, stamp_message

from ipcmem.errors import StaleBuffer


# Each fence with the place of its reference; None if there is no fence.
cdef list fences_of(list references, bint is_wide):
    cdef Reference reference
    cdef list entries = None
    cdef Sending sending = None
    cdef Py_ssize_t place
    for place, reference in enumerate(references):
        if reference.fences is not None or reference.fencer() is not None:
            if entries is None:
                entries, sending = [], Sending(references, is_wide)
            for fence in reference.fences_to_send(sending):
                entries.append((place, fence))
    return entries


cpdef Reference write_message(BasePool pool, Parcel parcel, timeout, bint ask=True):
    """Without `ask`, returns None where it would have to wait or to call the daemon."""
    pool.session.check()
    cdef size_t payload_size = parcel.seal()
    cdef list fences = fences_of(parcel.references, parcel.is_wide)
    cdef size_t i, listed = len(parcel.references), fence_count = 0 if fences is None else len(fences)
    cdef size_t size = sizeof(Message) + (listed + fence_count) * sizeof(Entry) + payload_size
    cdef Reference part, reference = pool.allocate(size, timeout) if ask else pool.take(size)
    if not ask and (reference is None or not reference.is_mapped(False)):
        return None
    cdef Message* message = <Message*>reference.host_bytes()
    cdef Entry* entries = entries_of(message) + listed
    for i in range(fence_count):
        entries[i] = Entry(fences[i][0], fences[i][1])
    parcel.write_payload(<char*>(entries + fence_count))
    begin_message(reference.session.t, reference.ref.block, reference.ref.generation, message, fence_count)
    reference.message, reference.tickets = message, parcel.tickets
    for part in parcel.references:
        if not list_block(reference.session.t, message, part.ref.block, part.ref.generation):
            raise OverflowError(f"a buffer cannot have more than {ABSENT - 1} references")
    return reference


# Before each attempt to send it. Until `note_sent`, the tickets in its pickle end with it.
cdef void stamp(Reference message) noexcept:
    if message.message:
        stamp_message(message.message)
    if message.tickets is not None:
        (<Tickets>message.tickets).is_unsent = True


cdef void note_sent(Reference message) noexcept:
    if message.tickets is not None:
        (<Tickets>message.tickets).is_unsent = False


cpdef Contents read_message(Reference reference):
    """What a message holds, with a reference of our own to each block that it lists."""
    cdef Message* message = <Message*>reference.host_bytes()
    cdef Message header = message[0]
    cdef Entry* entries = entries_of(message)
    cdef uint64_t i, room = size_of(reference.block().key) - sizeof(Message)
    cdef uint64_t count = header.listed + header.fence_count
    cdef tuple fences = None
    reference.check_tag(MESSAGE)
    if max(header.listed, header.fence_count, count) > room // sizeof(Entry):
        raise StaleBuffer("this message has been overwritten")
    reference.message = message
    cdef list references = []
    for i in range(header.listed):
        listed = reference_to(reference.session, entries[i].index, entries[i].value)
        references.append(broken_reference(StaleBuffer("this buffer is gone")) if listed is None else listed)
    for i in range(header.listed, count):
        if fences is None or entries[i].value != entries[i - 1].value:
            fences = (entries[i].value,)
        (<Reference>references[entries[i].index]).add_fences(fences)
    return new_contents(reference, <char*>(entries + count), room - count * sizeof(Entry), references)


def fences_in(Reference reference):
    """Of a message that this process has written: the last fence of each counter."""
    cdef Entry* fences = entries_of(reference.message) + reference.message.listed
    ordered = sorted([fences[i].value for i in range(reference.message.fence_count)])
    return list({fence >> COUNTER_SHIFT: fence for fence in ordered}.values())
