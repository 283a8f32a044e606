"""The calling side: sending a request when there is room, waiting for its reply, and giving up."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport int64_t, uint32_t, uint64_t
from ipcmem.client.channels.channel cimport Channel, bare_queue, new_channel, note_sent, stamp
from ipcmem.client.channels.waiting cimport REPLY, ROOM, Patience, Wish, await_wishes, nap_on
from ipcmem.client.objects.contents cimport LAST_COPIED, Access, Contents, read_message
from ipcmem.client.objects.parcel cimport Parcel, write_message
from ipcmem.client.references.base_session cimport BaseSession
from ipcmem.client.references.reference cimport Reference, reference_to
from ipcmem.client.transport.limits cimport GRACE, Bounds, begin_limit, deadline, end_limit, time_left
from ipcmem.ledger.call_steps cimport Envelope, address_request, attend, attendant_of, drop_request, end_reservation
from ipcmem.ledger.call_steps cimport reservation_for
from ipcmem.ledger.layout cimport DELETED, FILLED, MAILBOX, SERVICE, Message, Signal, cells_of, generation_of
from ipcmem.ledger.layout cimport is_flagged, is_waiting, load, message_of, name_of
from ipcmem.ledger.queue_steps cimport acknowledge, age_of, find_empty, has_run_dry, put_at, reserve, shut_down
from ipcmem.ledger.steps cimport arm, wake
from ipcmem.system.forking cimport incarnation

from ipcmem.client.calls import failures, room
from ipcmem.client.channels.blame import is_interruption
from ipcmem.errors import NeverFits, Overdue, PoolExhausted

cdef enum Stage:
    OVER
    UNSENT
    SENT


def new_service(BaseSession session, uint64_t size, uint64_t max_deliveries, bint owned=False):
    return new_channel(session, size, max_deliveries, False, False, owned, None, SERVICE)


@cython.no_gc_clear
cdef class Caller:
    """One process's calls to one service. At most `size` are in flight, so a reply always finds its cell.

    Beyond the `least` that it may always have in flight, they take at most `most_bytes`, and a share of their pools.
    `death` makes the error for a request that has used up its deliveries.
    """

    cdef readonly Channel service
    cdef readonly BaseSession session
    cdef readonly Py_ssize_t outstanding, unsent
    cdef readonly uint64_t ended  # calls so far
    cdef readonly object refusal  # once it is closed, this makes the error for a new call
    cdef readonly bint found_full  # the service, at the last try
    cdef public unsigned long receiver  # the thread that settles futures, and so must not wait for their room
    cdef Channel mailbox
    cdef list calls  # by cell
    cdef Py_ssize_t size, least, in_flight, cells_used
    cdef double weight, most_bytes, message_room
    cdef uint64_t serial, owner
    cdef Access access
    cdef object death
    cdef bint is_poked, is_settling
    cdef Patience for_reply, for_room

    def __init__(self, Channel service, Py_ssize_t size, Py_ssize_t least, most_bytes, Access access, death):
        self.service, self.session, self.owner, self.calls = service, service.session, incarnation, [None] * (size + 1)
        self.size, self.least, self.most_bytes, self.access, self.death = size, least, most_bytes, access, death
        self.message_room = room.allowance(service.messages, most_bytes)
        self.mailbox = bare_queue(new_channel(self.session, size + 1, 1, False, False, True, None, MAILBOX))

    @property
    def is_ours(self):
        """False in a forked child."""
        return self.owner == incarnation

    cpdef int check_open(self) except -1:
        if self.refusal is not None:
            raise self.refusal()
        if self.owner != incarnation:
            raise RuntimeError(f"{self.service.label} belongs to the process that this one was forked from")
        return self.session.check()

    cpdef Call new_call(self, request, dialect=None):
        cdef Call call = Call.__new__(Call)
        self.check_open()
        call.caller, call.request, call.dialect, call.stage = self, request, dialect, UNSENT
        self.outstanding += 1
        self.unsent += 1
        return call

    def call(self, request, timeout):
        cdef double until = deadline(timeout)
        cdef Call call = self.new_call(request)
        cdef Bounds outer = begin_limit(until, GRACE, None)
        cdef tuple outcome = None
        call.is_attended, call.is_pressing = True, <unsigned long>PyThread_get_thread_ident() == self.receiver
        try:
            if call.send(until) and call.await_outcome(until):
                outcome = call.outcome()
        except Overdue as error:
            raise TimeoutError(str(error)) from None
        finally:
            end_limit(outer)
            call.end()
        if outcome is None:
            raise failures.too_late(self.service.label, timeout)
        if outcome[1] is None:
            return outcome[0]
        raise outcome[1]

    cdef bint has_room(self, Call call) noexcept:
        self.found_full = find_empty(self.service.queue, self.service.size) < 0
        if call.is_pressing or self.found_full:
            return not self.found_full
        return self.in_flight < self.least or (self.in_flight < self.size and self.weight < 1)

    # For a nap at most, after a try that began when so many calls had `ended`. Returns False if the time is up.
    cdef bint await_room(self, uint64_t ended, double until) except -1:
        cdef Wish wish = self.service.wish(ROOM)
        if self.found_full:
            return await_wishes(self.session, &wish, 1, &self.for_room, until)
        cdef uint32_t token = arm(&self.mailbox.queue.room.signal)
        return self.ended != ended or nap_on(&self.mailbox.queue.room.signal, token, until)

    def close(self, refusal):
        """It takes no more calls, and shuts the service down once it has sent those that it has."""
        if self.owner == incarnation:
            self.refusal = refusal
            self.note_progress()
            self.poke()

    cdef void note_progress(self) noexcept:
        if self.refusal is not None and not self.unsent:
            shut_down(self.session.t, self.service.queue)

    @property
    def has_run_dry(self):
        """Whether no server will find another request."""
        return has_run_dry(self.service.queue, self.service.size)

    # For the receiver

    def calls_in_flight(self):
        return [call for call in self.calls[:self.cells_used] if call is not None]

    def answered(self, bint or_lost):
        """The calls that have an outcome, and no thread that waits for it, in the order of their replies."""
        cdef Call call
        cdef uint64_t cell, limit = load(&self.mailbox.queue.sequence)  # as in `find_oldest`
        cdef list found = []
        cdef Py_ssize_t i
        for i in range(self.cells_used):
            call, cell = self.calls[i], load(&cells_of(self.mailbox.queue)[i])
            if call is None or call.is_attended:
                continue
            if age_of(cell, limit) > 0 if is_waiting(cell) else or_lost and not call.request_cell():
                found.append((-age_of(cell, limit) if is_waiting(cell) else 0, i, call))
        self.is_settling = len(found) > 0
        return [entry[2] for entry in sorted(found)]

    def await_news(self, double until):
        """Sleeps for a nap at most, until `answered` has something or there is a `poke`."""
        cdef uint32_t token
        self.is_settling = False
        if not self.has_news():
            token = arm(&self.mailbox.queue.items.signal)
            if not self.has_news():
                nap_on(&self.mailbox.queue.items.signal, token, until)
        self.is_poked = False

    cdef bint has_news(self) except -1:
        cdef Py_ssize_t i
        for i in range(self.cells_used):
            if is_waiting(load(&cells_of(self.mailbox.queue)[i])):
                if self.calls[i] is not None and not (<Call>self.calls[i]).is_attended:
                    return True
        return self.is_poked

    cpdef void poke(self) noexcept:
        self.is_poked = True
        wake(&self.mailbox.queue.items.signal)


@cython.final
@cython.no_gc_clear
cdef class Call:
    """Other threads may end it whenever Python code runs, so each method looks at its stage again after that."""

    cdef Caller caller
    cdef Stage stage
    cdef object request, dialect
    cdef Parcel parcel
    cdef Reference message  # the request's until it is sent, and then the reply's
    cdef public object future
    cdef readonly bint is_cancelled
    cdef bint is_attended, is_pressing
    cdef uint64_t index, reservation  # in the mailbox
    cdef uint64_t place, block, generation  # of the request, in the service
    cdef double weight

    def __dealloc__(self):
        self.end()

    # Sending

    cpdef Parcel prepare(self):
        """Pickles the request, unless that is done."""
        cdef Caller caller = self.caller
        cdef Parcel parcel = self.parcel
        if parcel is None and self.stage == UNSENT:
            parcel = Parcel.__new__(Parcel, caller.session, self.request, None, False, None, None, (), self.dialect)
            if caller.service.plan(parcel):
                self.weight = room.weight_of(parcel.pieces, caller.most_bytes)
            self.parcel, self.request = parcel if self.stage == UNSENT else None, None
        return self.parcel

    # Returns False if it should wait for the memory of the caller's other calls, or if it would have to `ask`.
    cdef bint write(self, double until, bint ask) except -1:
        cdef Caller caller = self.caller
        cdef Parcel parcel = self.prepare()
        cdef Reference message
        if parcel is None:
            return True
        try:
            if caller.service.plan(parcel):
                if not ask or not room.place(parcel, until, self.is_pressing or caller.in_flight < caller.least):
                    return False
            message = write_message(caller.service.messages, parcel, time_left(until), ask, sizeof(Envelope))
        except PoolExhausted as error:
            if isinstance(error, NeverFits) or self.is_pressing or not caller.in_flight:
                raise
            return False
        if message is not None and self.stage == UNSENT:
            self.message, self.weight = message, self.weight + message.extent() / caller.message_room
            self.parcel = None
        return message is not None

    def write_now(self):
        """Copies the request, however much the caller has in flight."""
        self.is_pressing = True
        try:
            self.write(deadline(None), True)
        finally:
            self.is_pressing = False

    cpdef bint try_send(self, double until=0, bint ask=True) except -1:
        """Returns False if there is no room for it yet. It waits only for memory that others hold."""
        cdef Caller caller = self.caller
        if self.stage != UNSENT:
            return True
        caller.service.check_open()
        if not caller.has_room(self):
            return False
        caller.service.herald()
        if self.message is None and not self.write(until, ask):
            return False
        return self.stage != UNSENT or (caller.has_room(self) and self.offer())

    cdef bint offer(self) noexcept:
        cdef Caller caller = self.caller
        cdef Channel mailbox = caller.mailbox, service = caller.service
        cdef Reference message = self.message
        caller.serial += 1
        self.reservation = reservation_for(caller.serial, caller.session.taker)
        cdef int64_t place, index = reserve(mailbox.queue, mailbox.size, self.reservation)
        if index < 0:
            return False
        cdef uint64_t name = name_of(mailbox.reference.ref.block, mailbox.reference.ref.generation)
        attend(mailbox.queue, mailbox.size, index, self.is_attended)
        address_request(message.message, message.extent(), Envelope(name, index, self.reservation))
        stamp(message)
        self.block, self.generation = message.ref.block, message.ref.generation
        place = put_at(caller.session.t, service.queue, service.size, self.block, self.generation)
        if place < 0:
            end_reservation(mailbox.queue, index, self.reservation, True)
            caller.found_full = True
            return False
        note_sent(message)
        self.stage, self.index, self.place, self.message, caller.calls[index] = SENT, index, place, None, self
        caller.cells_used, caller.weight = max(caller.cells_used, index + 1), caller.weight + self.weight
        caller.in_flight += 1
        caller.unsent -= 1
        caller.note_progress()
        return True

    cpdef bint send(self, double until) except -1:
        """Returns False if there is no room in time."""
        cdef Caller caller = self.caller
        cdef uint64_t ended
        while self.stage == UNSENT:
            ended = caller.ended
            try:
                if self.try_send(until):
                    break
            except PoolExhausted as error:
                if isinstance(error, NeverFits) or time_left(until) != 0:
                    raise
                return False
            if not caller.await_room(ended, until):
                return False
        return True

    # Its outcome

    cdef inline uint64_t reply_cell(self) noexcept:
        return load(&cells_of(self.caller.mailbox.queue)[self.index])

    # Or 0 once the request has left the service. The cell is read first, so a generation that still lives was its.
    cdef uint64_t request_cell(self) noexcept:
        cdef uint64_t cell = load(&cells_of(self.caller.service.queue)[self.place])
        cdef bint has_block = cell & FILLED and message_of(cell) == self.block
        return cell if has_block and self.caller.session.is_live(self.block, self.generation) else 0

    @property
    def has_begun(self):
        return self.reply_cell() != self.reservation if self.stage == SENT else self.stage == OVER

    # Returns False if the time is up, or if the call is over.
    cdef bint await_outcome(self, double until) except -1:
        cdef Caller caller = self.caller
        cdef Wish wish = Wish(caller.mailbox.queue, NULL, caller.mailbox.size, 0, REPLY, 0, self.index)
        cdef bint has_time = True, has_waited = False
        while self.stage == SENT:
            if is_waiting(self.reply_cell()) or (has_waited and not self.request_cell()):
                return True
            if not has_time:
                break
            caller.session.check()
            has_time, has_waited = await_wishes(caller.session, &wish, 1, &caller.for_reply, until), True
        return False

    cpdef tuple outcome(self):
        """The result and the error, once it has been answered or lost. It raises only what interrupts this thread."""
        cdef Caller caller = self.caller
        cdef Contents contents
        if self.stage != SENT:
            return None, None
        cdef uint64_t cell = self.reply_cell()
        if not is_waiting(cell):
            is_deleted = load(&caller.service.queue.state) == DELETED
            return None, caller.service.shut_down_error() if is_deleted else caller.death()
        try:
            message = reply_in(caller.session, cell)
            if self.stage != SENT:
                return None, None
            self.message, contents = message, read_message(message)
            may_keep = not (values := contents.values()) or room.may_keep(caller.session, values)
            reply = contents.load(caller.access if may_keep else LAST_COPIED)
            return (None, failures.unpack(*reply)) if is_flagged(cell) else (reply, None)
        except BaseException as error:
            if self.is_attended and (is_interruption(error) or isinstance(error, Overdue)):
                raise
            return None, failures.unloadable(error, "result")

    @property
    def is_alone(self):
        """Whether it is in flight, and there is no other whose future should be settled first."""
        return self.stage == SENT and self.caller.outstanding == 1 and not self.caller.is_settling

    def attend(self, double until):
        """Settles its future on this thread, which spares the receiver's wake and our own."""
        cdef Caller caller = self.caller
        if not self.is_alone or self.is_attended or caller.owner != incarnation:
            return
        cdef Bounds outer = begin_limit(until, GRACE, None)
        self.is_attended = True
        attend(caller.mailbox.queue, caller.mailbox.size, self.index, True)
        try:
            if self.await_outcome(until):
                outcome = self.outcome()
                if self.stage == SENT:
                    self.future.settle(*outcome)  # first, so that after Ctrl-C the receiver does it
                    self.end()
        finally:
            end_limit(outer)
            self.is_attended = False
            if self.stage == SENT:
                attend(caller.mailbox.queue, caller.mailbox.size, self.index, False)
                caller.poke()

    # Its end

    def cancel(self):
        """Ends it unless it has begun, and returns whether it has done that."""
        if self.stage == OVER or self.caller.owner != incarnation:
            return False
        if self.stage == SENT and not end_reservation(self.caller.mailbox.queue, self.index, self.reservation, False):
            return False
        self.is_cancelled = True
        self.end()
        return True

    cpdef end(self):
        """Frees what is left of it, and keeps it from beginning. Returns its future, unless it was over already."""
        cdef Caller caller = self.caller
        cdef Stage stage = self.stage
        cdef tuple last = (self.future, self.request, self.dialect, self.parcel, self.message)  # their ends run code
        if stage == OVER or caller.owner != incarnation:
            return None
        self.stage, self.future, self.request, self.dialect, self.parcel = OVER, None, None, None, None
        try:
            if stage == SENT:
                self.leave_cells()
        finally:
            self.caller = self.message = None
            caller.in_flight -= stage == SENT
            caller.unsent -= stage == UNSENT
            caller.outstanding -= 1
            caller.ended += 1
            caller.weight = caller.weight - self.weight * (stage == SENT) if caller.in_flight else 0
            caller.note_progress()
            wake(&caller.mailbox.queue.room.signal)
            if caller.unsent or caller.refusal is not None:
                caller.poke()
        return last[0]

    cdef leave_cells(self):
        cdef Caller caller = self.caller
        cdef Channel mailbox = caller.mailbox
        cdef uint64_t cell
        caller.calls[self.index] = None
        if self.is_attended:
            wake(<Signal*>&attendant_of(mailbox.queue, mailbox.size, self.index).signal)
        end_reservation(mailbox.queue, self.index, self.reservation, True)
        if is_waiting(cell := self.reply_cell()):
            try:
                self.message = reply_in(caller.session, cell) if self.message is None else self.message
            finally:
                acknowledge(caller.session.t, mailbox.queue, self.index, cell)
        elif is_waiting(cell := self.request_cell()):
            self.message = hold_message(caller.session, self.block, self.generation)
            drop_request(caller.session.t, caller.service.queue, self.place, cell)


# Holding it lets this process free what it lists. One that is not mapped here is left to the sweep.
cdef Reference hold_message(BaseSession session, uint32_t block, uint64_t generation):
    cdef Reference message = reference_to(session, block, generation)
    if message is not None and message.is_mapped(False):
        message.message = <Message*>message.host_bytes()
    return message


cdef inline Reference reply_in(BaseSession session, uint64_t cell):
    return hold_message(session, message_of(cell), generation_of(load(&session.t.blocks[message_of(cell)].word)))
