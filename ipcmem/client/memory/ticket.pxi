# A ticket is a reference in a pickle: this header, then the fences, then the daemon's socket path.

cdef struct Ticket:
    char identity[16]
    uint64_t generation
    uint64_t word  # of the record, which names the block
    uint32_t record
    uint32_t fence_count

cdef Session last_session = None  # spares the usual case a lookup


# A transient ticket dies with this process.
cdef write_ticket(Reference reference, Sending sending, bint transient):
    if reference.error is not None:
        return copy.copy(reference.error)  # it travels on, and is raised where the bytes are wanted
    cdef Session session = reference.session
    session.check_owner()
    cdef tuple fences = reference.fences_to_send(sending)
    cdef size_t i, count = len(fences)
    cdef bytes data = PyBytes_FromStringAndSize(NULL, sizeof(Ticket) + 8 * count + len(session.path))
    cdef Ticket* ticket = <Ticket*>PyBytes_AS_STRING(data)
    for i in range(count):
        (<uint64_t*>(ticket + 1))[i] = fences[i]
    memcpy(<char*>(ticket + 1) + 8 * count, <char*>session.path, len(session.path))
    memcpy(ticket.identity, <char*>session.identity, 16)
    ticket.generation, ticket.fence_count = reference.ref.generation, count

    session.reserve_record()
    ticket.record = session.take_record()
    session.tickets[session.ticket_count] = ticket.record
    session.ticket_count += 1
    publish(&session.t.stamps[ticket.record], coarse_milliseconds() << 1 | transient)
    ticket.word = acquire(session.t, ticket.record, TICKET, reference.ref.block, reference.ref.generation)
    if not ticket.word:
        raise OverflowError(f"a buffer cannot have more than {ABSENT - 1} references")
    return data


# Take our own reference first, then void the ticket's.
cdef Reference redeem(bytes data):
    global last_session
    cdef size_t i, size = len(data)  # first, since it refuses None
    cdef Ticket* ticket = <Ticket*>PyBytes_AS_STRING(data)
    if size < sizeof(Ticket) or size < sizeof(Ticket) + 8 * <size_t>ticket.fence_count or ticket.record >= RECORDS:
        raise StaleBuffer("this pickle's ticket is damaged")
    cdef Session session = last_session
    if session is None or session.dead or memcmp(ticket.identity, <char*>session.identity, 16):
        session = sessions.get(data[:16])
        if session is None:
            session = find_session(data[:16], data[sizeof(Ticket) + 8 * ticket.fence_count:])
        last_session = session
    fences = tuple([(<uint64_t*>(ticket + 1))[i] for i in range(ticket.fence_count)])
    cdef Reference reference = session.acquire(ticket.word & BLOCK_MASK, ticket.generation)
    if reference is None:
        raise StaleBuffer(
            "this pickle's buffer is gone: a pickle keeps it for one load, and only until it expires or is "
            "collected by `ipcmem gc`. It has a ticket and not the bytes: to save those to a file, use copy_to_host()"
        )
    void_ticket(session.t, ticket.record, ticket.word, ticket.generation)
    if fences:
        reference.fences = fences
    return reference


def write_tickets(list references, bint transient):
    cdef Sending sending = Sending(references, False)
    return [write_ticket(reference, sending, transient) for reference in references]


cpdef Reference load_reference(ticket):
    """An exception here would hang a multiprocessing.Pool, so it is kept for the reference's first use."""
    try:
        if isinstance(ticket, BaseException):
            raise ticket
        return redeem(ticket)
    except Exception as error:
        return broken_reference(copy.copy(error))


def load_ticket(ticket, shape, dtype, offset=0, strides=None, readonly=False):
    """Rebuilds a pickled buffer."""
    try:
        return make_buffer(load_reference(ticket), shape, dtype, offset, strides, readonly)
    except ValueError as error:
        return make_buffer(broken_reference(copy.copy(error)), shape, dtype, offset, strides, readonly)
