# A parcel in a block of the message pool, where it keeps the blocks that it lists alive.

cdef enum:
    MESSAGE_LIMIT = 64 << 20


cdef inline char* bytes_of(Reference reference) except NULL:
    return <char*>reference.expose(False, False).address + reference.block().offset


cdef inline void set_tag(Reference reference, uint64_t kind) noexcept:
    publish(&reference.block().tag, reference.ref.generation << 2 | kind)


cdef inline int check_tag(Reference reference, uint64_t kind) except -1:
    if load(&reference.block().tag) != reference.ref.generation << 2 | kind:
        raise StaleBuffer("this block is not what its name says: the ledger has been overwritten")
    return 0


# Each fence with the place of its reference; None if there is no fence.
cdef list fences_of(list references):
    cdef Reference reference
    cdef list entries = None
    cdef dict issued = None
    cdef Py_ssize_t place
    for place, reference in enumerate(references):
        if reference.fences is not None or reference.fencer() is not None:
            if entries is None:
                entries, issued = [], {}
            for fence in reference.fences_to_send(issued):
                entries.append((place, fence))
    return entries


cpdef Reference write_message(Pool pool, Parcel parcel, timeout, bint ask=True):
    """Without `ask`, returns None where it would have to wait or to call the daemon."""
    pool._session.check_alive()
    cdef bytes table = parcel.table()
    cdef list fences = fences_of(parcel.references)
    cdef size_t i, listed = len(parcel.references), fence_count = 0 if fences is None else len(fences)
    cdef size_t size = sizeof(Message) + (listed + fence_count) * sizeof(Entry) + len(table) + len(parcel.body)
    if size > MESSAGE_LIMIT:
        raise ValueError(
            f"this object pickles to {size:,} bytes apart from its arrays, and the limit is {MESSAGE_LIMIT:,}: "
            "put large data into numpy arrays or buffers"
        )
    cdef Reference listed_reference, reference = pool.allocate(size, timeout) if ask else pool.take(size)
    if not ask and (reference is None or not reference.is_mapped(False)):
        return None
    cdef Message* message = <Message*>bytes_of(reference)
    message[0] = Message(0, fence_count, len(table), len(parcel.body), 0)
    cdef Entry* entries = entries_of(message) + listed
    for i in range(fence_count):
        entries[i] = Entry(fences[i][0], fences[i][1])
    memcpy(entries + fence_count, <char*>table, len(table))
    memcpy(<char*>(entries + fence_count) + len(table), <char*>parcel.body, len(parcel.body))
    set_tag(reference, MESSAGE)
    reference.message = message
    for listed_reference in parcel.references:
        if not list_block(reference.session.t, message, listed_reference.ref.block, listed_reference.ref.generation):
            raise OverflowError(f"a buffer cannot have more than {ABSENT - 1} references")
    return reference


@cython.final
cdef class Contents:
    """What a message holds, with a reference of our own to each block that it lists."""

    cdef readonly list references
    cdef list parts
    cdef bytes body

    def __cinit__(self, Reference reference):
        cdef Message* message = <Message*>bytes_of(reference)
        cdef Message header = message[0]
        cdef Entry* entries = entries_of(message)
        cdef uint64_t i, count = <uint64_t><uint32_t>header.listed + header.fence_count
        check_tag(reference, MESSAGE)
        if (header.listed | header.body_size) > MESSAGE_LIMIT or (
            sizeof(Message) + count * sizeof(Entry) + header.table_size + header.body_size > size_of(reference.block().key)
        ):
            raise StaleBuffer("this message has been overwritten")
        reference.message = message
        self.references = []
        for i in range(header.listed):
            listed = reference.session.acquire(entries[i].index, entries[i].value)
            self.references.append(broken_reference(StaleBuffer("this buffer is gone")) if listed is None else listed)
        for i in range(header.listed, count):
            (<Reference>self.references[entries[i].index]).add_fences((entries[i].value,))
        cdef char* data = <char*>(entries + count)
        self.parts = parts_at(data, header.table_size)
        self.body = data[header.table_size:header.table_size + header.body_size]

    cpdef load(self, bint readonly):
        return unpack(self.parts, self.body, self.references, readonly)

    def is_quick(self, bint readonly):
        """Whether `load` needs no mapping, no import and little time, once the fences have passed."""
        for part in self.parts:
            if part[0] == TORCH and "torch" not in modules or part[0] == CUPY and "cupy" not in modules:
                return False
            if part[0] not in (BUFFER, REFERENCE) and type(part[1]) is int:
                if not (<Reference>self.references[part[1]]).is_mapped(readonly or part[6]):
                    return False
        return len(self.body) < 1 << 16 and len(self.parts) < 256
