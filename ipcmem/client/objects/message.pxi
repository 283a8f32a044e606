# A parcel in a block of the message pool, where it keeps the blocks that it lists alive.

cdef inline char* bytes_of(Reference reference) except NULL:
    return <char*>reference.expose(False, False).address + reference.block().offset


cdef inline void set_tag(Reference reference, uint64_t kind) noexcept:
    publish(&reference.block().tag, reference.ref.generation << 2 | kind)


cdef inline int check_tag(Reference reference, uint64_t kind) except -1:
    if load(&reference.block().tag) != reference.ref.generation << 2 | kind:
        raise StaleBuffer("this block is not what its name says: the ledger has been overwritten")
    return 0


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


cpdef Reference write_message(Pool pool, Parcel parcel, timeout, bint ask=True):
    """Without `ask`, returns None where it would have to wait or to call the daemon."""
    pool._session.check_alive()
    cdef size_t payload_size = parcel.seal()
    cdef list fences = fences_of(parcel.references, parcel.is_wide)
    cdef size_t i, listed = len(parcel.references), fence_count = 0 if fences is None else len(fences)
    cdef size_t size = sizeof(Message) + (listed + fence_count) * sizeof(Entry) + payload_size
    cdef Reference part, reference = pool.allocate(size, timeout) if ask else pool.take(size)
    if not ask and (reference is None or not reference.is_mapped(False)):
        return None
    cdef Message* message = <Message*>bytes_of(reference)
    message[0] = Message(0, fence_count, 0)
    cdef Entry* entries = entries_of(message) + listed
    for i in range(fence_count):
        entries[i] = Entry(fences[i][0], fences[i][1])
    parcel.write_payload(<char*>(entries + fence_count))
    set_tag(reference, MESSAGE)
    reference.message, reference.tickets = message, parcel.tickets
    for part in parcel.references:
        if not list_block(reference.session.t, message, part.ref.block, part.ref.generation):
            raise OverflowError(f"a buffer cannot have more than {ABSENT - 1} references")
    return reference


cpdef Contents read_message(Reference reference):
    """What a message holds, with a reference of our own to each block that it lists."""
    cdef Message* message = <Message*>bytes_of(reference)
    cdef Message header = message[0]
    cdef Entry* entries = entries_of(message)
    cdef uint64_t i, room = size_of(reference.block().key) - sizeof(Message)
    cdef uint64_t count = header.listed + header.fence_count
    cdef tuple fences = None
    check_tag(reference, MESSAGE)
    if max(header.listed, header.fence_count, count) > room // sizeof(Entry):
        raise StaleBuffer("this message has been overwritten")
    reference.message = message
    cdef list references = []
    for i in range(header.listed):
        listed = reference.session.acquire(entries[i].index, entries[i].value)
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
