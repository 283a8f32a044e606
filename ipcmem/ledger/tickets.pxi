# A ticket is a reference in a pickle: this header, then the fences, then the daemon's socket path.

cdef struct Ticket:
    char identity[16]
    uint64_t generation
    uint64_t word  # of the record, which names the block
    uint32_t record
    uint32_t fence_count

cdef Holder last_holder = None  # spares the usual case a lookup


cdef write_ticket(Hold hold, bint transient):
    if hold.error is not None:
        return copy.copy(hold.error)  # it travels on, and is raised where the bytes are wanted
    cdef Holder holder = hold.holder
    holder.check_owner()
    cdef tuple fences = hold.fences_to_send()
    cdef size_t i, count = len(fences)
    cdef bytes data = PyBytes_FromStringAndSize(NULL, sizeof(Ticket) + 8 * count + len(holder.path))
    cdef Ticket* ticket = <Ticket*>PyBytes_AS_STRING(data)
    for i in range(count):
        (<uint64_t*>(ticket + 1))[i] = fences[i]
    memcpy(<char*>(ticket + 1) + 8 * count, <char*>holder.path, len(holder.path))
    memcpy(ticket.identity, <char*>holder.identity, 16)
    ticket.generation, ticket.fence_count = hold.ref.generation, count

    holder.reserve_record()
    ticket.record = holder.take_record()
    holder.tickets[holder.ticket_count] = ticket.record
    holder.ticket_count += 1
    publish(&holder.t.stamps[ticket.record], coarse_milliseconds() << 1 | transient)
    ticket.word = acquire(holder.t, ticket.record, TICKET, hold.ref.block, hold.ref.generation)
    if not ticket.word:
        raise OverflowError(f"a buffer cannot have more than {ABSENT - 1} references")
    return data


# Take our own reference first, then void the ticket's.
cdef Hold redeem(bytes data):
    global last_holder
    cdef Ticket* ticket = <Ticket*>PyBytes_AS_STRING(data)
    cdef size_t i, size = len(data)
    if size < sizeof(Ticket) or size < sizeof(Ticket) + 8 * <size_t>ticket.fence_count or ticket.record >= RECORDS:
        raise StaleBuffer("this pickle's ticket is damaged")
    cdef Holder holder = last_holder
    if holder is None or holder.dead or memcmp(ticket.identity, <char*>holder.identity, 16):
        holder = holders.get(data[:16])
        if holder is None:
            holder = find_daemon(data[:16], data[sizeof(Ticket) + 8 * ticket.fence_count:])
        last_holder = holder
    fences = tuple([(<uint64_t*>(ticket + 1))[i] for i in range(ticket.fence_count)])
    cdef Hold hold = holder.acquire(ticket.word & BLOCK_MASK, ticket.generation)
    if hold is None:
        raise StaleBuffer(
            "this pickle's buffer is gone: a pickle keeps it for one load, and only until it expires or is "
            "collected by `ipcmem gc`"
        )
    void_ticket(holder.t, ticket.record, ticket.word, ticket.generation)
    if fences:
        hold.fences = fences
    return hold


def load_ticket(ticket, shape, dtype, offset=0, strides=None, readonly=False):
    """Rebuilds a pickled buffer. An exception here would hang a multiprocessing.Pool, so it is kept for later."""
    try:
        if isinstance(ticket, BaseException):
            raise ticket
        return make_view(redeem(ticket), shape, dtype, offset, strides, readonly)
    except Exception as error:
        return make_view(broken_hold(copy.copy(error)), shape, dtype, offset, strides, readonly)
