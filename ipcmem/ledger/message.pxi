# A parcel in a block of the message pool, where it keeps the blocks that it lists alive.

cdef enum:
    MESSAGE_LIMIT = 64 << 20


cdef inline char* bytes_of(Hold hold) except NULL:
    return <char*>hold.expose(False, False).address + hold.block().offset


cdef inline void set_tag(Hold hold, uint64_t kind) noexcept:
    publish(&hold.block().tag, hold.ref.generation << 2 | kind)


cdef inline int check_tag(Hold hold, uint64_t kind) except -1:
    if load(&hold.block().tag) != hold.ref.generation << 2 | kind:
        raise StaleBuffer("this block is not what its name says: the ledger has been overwritten")
    return 0


# One new fence per fencer serves all the message's blocks.
cdef list fences_of(list holds):
    cdef Hold hold
    cdef Fencer fencer
    cdef list entries = None
    cdef dict issued = None
    cdef Py_ssize_t place
    for place, hold in enumerate(holds):
        fencer = hold.fencer()
        if fencer is None and hold.fences is None:
            continue
        if entries is None:
            entries, issued = [], {}
        entries += [(place, fence) for fence in hold.pending_fences()]
        if fencer is not None:
            if fencer not in issued:
                issued[fencer] = fencer.fence_to_send()
            entries.append((place, issued[fencer]))
    return entries


cpdef Hold write_message(Allocator pool, Parcel parcel, timeout, bint ask=True):
    """Without `ask`, returns None where it would have to wait or to call the daemon."""
    pool._session.check_alive()
    cdef bytes table = parcel.table()
    cdef list fences = fences_of(parcel.holds)
    cdef size_t i, listed = len(parcel.holds), fence_count = 0 if fences is None else len(fences)
    cdef size_t size = sizeof(Message) + (listed + fence_count) * sizeof(Entry) + len(table) + len(parcel.body)
    if size > MESSAGE_LIMIT:
        raise ValueError(
            f"this object pickles to {size:,} bytes apart from its arrays, and the limit is {MESSAGE_LIMIT:,}: "
            "put large data into numpy arrays or buffers"
        )
    cdef Hold listed_hold, hold = pool.allocate(size, timeout) if ask else pool.take(size)
    if not ask and (hold is None or not hold.is_mapped(False)):
        return None
    cdef Message* message = <Message*>bytes_of(hold)
    message[0] = Message(0, fence_count, len(table), len(parcel.body), 0)
    cdef Entry* entries = entries_of(message) + listed
    for i in range(fence_count):
        entries[i] = Entry(fences[i][0], fences[i][1])
    memcpy(entries + fence_count, <char*>table, len(table))
    memcpy(<char*>(entries + fence_count) + len(table), <char*>parcel.body, len(parcel.body))
    set_tag(hold, MESSAGE)
    hold.message = message
    for listed_hold in parcel.holds:
        if not list_block(hold.holder.t, message, listed_hold.ref.block, listed_hold.ref.generation):
            raise OverflowError(f"a buffer cannot have more than {ABSENT - 1} references")
    return hold


@cython.final
cdef class Contents:
    """What a message holds, with a reference of our own to each block that it lists."""

    cdef readonly list holds
    cdef list parts
    cdef bytes body

    def __cinit__(self, Hold hold):
        cdef Message* message = <Message*>bytes_of(hold)
        cdef Message header = message[0]
        cdef Entry* entries = entries_of(message)
        cdef uint64_t i, count = <uint64_t><uint32_t>header.listed + header.fence_count
        check_tag(hold, MESSAGE)
        if (header.listed | header.body_size) > MESSAGE_LIMIT or (
            sizeof(Message) + count * sizeof(Entry) + header.table_size + header.body_size > size_of(hold.block().key)
        ):
            raise StaleBuffer("this message has been overwritten")
        hold.message = message
        self.holds = []
        for i in range(header.listed):
            listed = hold.holder.acquire(entries[i].index, entries[i].value)
            self.holds.append(broken_hold(StaleBuffer("this buffer is gone")) if listed is None else listed)
        for i in range(header.listed, count):
            (<Hold>self.holds[entries[i].index]).add_fences((entries[i].value,))
        cdef char* data = <char*>(entries + count)
        self.parts = parts_at(data, header.table_size)
        self.body = data[header.table_size:header.table_size + header.body_size]

    cpdef load(self, bint readonly):
        return unpack(self.parts, self.body, self.holds, readonly)

    def is_quick(self, bint readonly):
        """Whether `load` needs no mapping, no import and little time, once the fences have passed."""
        for part in self.parts:
            if part[0] == TORCH and "torch" not in modules or part[0] == CUPY and "cupy" not in modules:
                return False
            if part[0] != BUFFER and type(part[1]) is int:
                if not (<Hold>self.holds[part[1]]).is_mapped(part[0] != CHANNEL and (readonly or part[6])):
                    return False
        return len(self.body) < 1 << 16 and len(self.parts) < 256


def await_change(Holder holder, token, double until):
    """Sleeps until a stored name changes, and returns False if the time runs out first.

    With no token, returns the one to pass next. Take it before looking at the names.
    """
    cdef Signal* signal = &holder.t.names
    if token is None:
        return arm(signal)
    cdef uint32_t expected = token
    cdef double left
    while load32(&signal.word) == expected:
        holder.check_alive()
        left = until - monotonic()
        if left <= 0:
            return False
        with nogil:
            futex_wait(&signal.word, expected, min(left, NAP))
        PyErr_CheckSignals()
    return True
