# cython: binding=True
"""A ticket is a reference in a pickle: a `Ticket`, then the fences, then the daemon's socket path."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.object cimport PyObject
from libc.stdint cimport uint32_t
from libc.string cimport memcmp, memcpy
from ipcmem.client.memory.base_buffer cimport make_buffer
from ipcmem.client.references.base_session cimport BaseSession, sessions_by_identity
from ipcmem.client.references.reference cimport Reference, Sending, broken_reference, reference_to, set_reducer
from ipcmem.ledger.layout cimport ABSENT, BLOCK_MASK, RECORDS, load
from ipcmem.ledger.steps cimport issue_ticket, void_ticket
from ipcmem.system.forking cimport incarnation

import copy
from ipcmem.client.session.session import find
from ipcmem.errors import StaleBuffer

cdef struct Ticket:
    char identity[16]
    uint64_t generation
    uint64_t word  # of the record, which names the block
    uint32_t record
    uint32_t fence_count

cdef BaseSession last_session = None  # spares the usual case a lookup

cdef extern from *:
    """
    static _Thread_local PyObject *collecting;
    """
    PyObject* collecting  # the `Tickets` that this thread's new ones join, or NULL


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Tickets:
    """Those of one pickle or one pipe, to be given back if it is certain that nobody will load them."""

    def __dealloc__(self):
        if self.is_unsent:
            self.give_back()

    # Calls the function, and notes the tickets that it writes.
    cdef collect(self, function, target, obj):
        global collecting
        cdef PyObject* outer = collecting
        collecting = <PyObject*>self
        try:
            return function(target, obj)
        finally:
            collecting = outer

    # A forked child starts with none.
    cdef list own(self):
        if self.written is None or self.owner != incarnation:
            self.written, self.owner = [], incarnation
        return self.written

    cdef int add(self, list others) except -1:
        self.own().extend(others)
        if len(self.written) > self.most + 64:
            self.written = [(session, data) for session, data in self.written if is_out(session, data)]
            self.most = 2 * len(self.written)
        return 0

    cpdef give_back(self):
        cdef BaseSession session
        cdef bytes data
        cdef Ticket* ticket
        for session, data in self.written if self.written is not None and self.owner == incarnation else ():
            ticket = <Ticket*>PyBytes_AS_STRING(data)
            void_ticket(session.t, ticket.record, ticket.word, ticket.generation)
        self.written = None


cdef inline bint is_out(BaseSession session, bytes data) noexcept:
    cdef Ticket* ticket = <Ticket*>PyBytes_AS_STRING(data)
    return load(&session.t.records[ticket.record]) == ticket.word


# A transient ticket dies with this process.
cdef write_ticket(Reference reference, Sending sending, bint transient):
    if reference.error is not None:
        return copy.copy(reference.error)  # it travels on, and is raised where the bytes are wanted
    cdef BaseSession session = reference.session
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
    ticket.word = issue_ticket(session.t, ticket.record, reference.ref.block, reference.ref.generation, transient)
    if not ticket.word:
        raise OverflowError(f"a buffer cannot have more than {ABSENT - 1} references")
    if collecting:
        (<Tickets>collecting).own().append((session, data))
    return data


# Take our own reference first, then void the ticket's.
cdef Reference redeem(bytes data):
    global last_session
    cdef size_t i, size = len(data)  # first, since it refuses None
    cdef Ticket* ticket = <Ticket*>PyBytes_AS_STRING(data)
    if size < sizeof(Ticket) or size < sizeof(Ticket) + 8 * <size_t>ticket.fence_count or ticket.record >= RECORDS:
        raise StaleBuffer("this pickle's ticket is damaged")
    cdef BaseSession session = last_session
    if session is None or session.dead or memcmp(ticket.identity, <char*>session.identity, 16):
        session = sessions_by_identity.get(data[:16])
        if session is None:
            session = find(data[:16], data[sizeof(Ticket) + 8 * ticket.fence_count:])
        last_session = session
    fences = tuple([(<uint64_t*>(ticket + 1))[i] for i in range(ticket.fence_count)])
    cdef Reference reference = reference_to(session, ticket.word & BLOCK_MASK, ticket.generation)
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


def load_references(list tickets):
    """They are one daemon's. If that cannot be found, it is not waited for again."""
    cdef list references = []
    cdef Reference reference
    for ticket in tickets:
        references.append(reference := load_reference(ticket))
        if reference.error is not None and type(ticket) is bytes and ticket[:16] not in sessions_by_identity:
            return references + [reference] * (len(tickets) - len(references))
    return references


def load_ticket(ticket, shape, dtype, offset=0, strides=None, readonly=False):
    """Rebuilds a pickled buffer."""
    try:
        return make_buffer(load_reference(ticket), shape, dtype, offset, strides, readonly)
    except ValueError as error:
        return make_buffer(broken_reference(copy.copy(error)), shape, dtype, offset, strides, readonly)


def reduce_reference(Reference reference):
    return load_reference, (write_ticket(reference, None, False),)


cpdef reduce_buffer(BaseBuffer buffer):
    return load_ticket, (write_ticket(buffer.reference, None, False),) + buffer.describe()


def undoing_dump(dump):
    """A pickler's `dump` that leaves no ticket if it raises."""
    def undoing(pickler, obj):
        cdef Tickets tickets = Tickets.__new__(Tickets)
        tickets.is_unsent = True
        tickets.collect(dump, pickler, obj)
        tickets.is_unsent = False
        if collecting and tickets.written is not None:
            (<Tickets>collecting).add(tickets.written)
    return undoing


def undoing_send(send):
    """A connection's `send` that leaves no ticket if the pipe refuses it, and notes the others for `Pool`.

    After any other error, such as Ctrl-C, the whole pickle may be in the pipe.
    """
    def undoing(connection, obj):
        cdef Tickets tickets = Tickets.__new__(Tickets)
        try:
            tickets.collect(send, connection, obj)
        except ConnectionError:
            tickets.give_back()
            raise
        if tickets.written is not None:
            (<Tickets>vars(connection).setdefault("_ipcmem_tickets", Tickets.__new__(Tickets))).add(tickets.written)
    return undoing


set_reducer(reduce_reference)
