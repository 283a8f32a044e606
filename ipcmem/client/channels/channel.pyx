"""A queue or a topic in shared memory, as this process sends to it. `Queue` and `Topic` each wrap one."""

cimport cython
from libc.stdint cimport uint32_t
from ipcmem.client.channels.waiting cimport ROOM, await_wishes, join_end, leave_end, nap_on
from ipcmem.client.memory.tickets cimport Tickets
from ipcmem.client.objects.parcel cimport write_message
from ipcmem.client.references.mapping cimport Mapping
from ipcmem.client.references.records cimport Ref
from ipcmem.client.references.reference cimport reference_to
from ipcmem.client.transport.limits cimport GRACE, Bounds, Limit, begin_limit, deadline, end_limit, time_left
from ipcmem.ledger.layout cimport BLOCK_MASK, CELL_BYTES, DELETED, EMPTY, KIND_SHIFT, MESSAGE, OPEN, QUEUE, TOPIC, Block
from ipcmem.ledger.layout cimport Message, cells_of, checked_list, checked_size, keeps_failures, limit_of, load, name_of
from ipcmem.ledger.layout cimport size_of
from ipcmem.ledger.queue_steps cimport adopt_letters, format_queue, has_room, put, put_over_oldest, shut_down
from ipcmem.ledger.queue_steps cimport stamp_message, subtract_message
from ipcmem.ledger.steps cimport arm, erase_record, has_tag, subtract_one, wake
from ipcmem.ledger.topic_steps cimport DELIVERED, TOPIC_CLOSED, Subscriber, deliver, enlist, unlist

import logging
from contextlib import suppress
from queue import Full
from ipcmem import protocol
from ipcmem.client.memory.pool import message_pool, pool_by_id
from ipcmem.errors import DaemonUnavailable, Overdue, ShutDown, StaleBuffer

log = logging.getLogger("ipcmem")

cpdef enum:
    MAX_SUBSCRIBERS = 1024


cpdef Reference new_channel(
    BaseSession session, uint64_t size, uint64_t max_deliveries=DEFAULT_DELIVERIES, bint is_topic=False,
    bint drop_oldest=False, bint owned=False, Reference source=None, uint64_t role=0,
):
    """This process's death deletes one that is `owned`. With a `source`, it is for that queue's own dead letters."""
    # Items that are being read keep their cells, a whole batch too, and must not cost the newest its place.
    cdef uint64_t cells = 2 * size + SPARE_CELLS if drop_oldest else size
    cdef Reference reference = (<BasePool?>message_pool(session)).allocate(sizeof(QueueHeader) + CELL_BYTES * cells, 0)
    format_queue(
        session.t, reference.ref.block, reference.ref.generation, TOPIC if is_topic else QUEUE,
        <QueueHeader*>reference.host_bytes(), cells, max_deliveries, session.taker * owned, size * drop_oldest,
        0 if source is None else name_of(source.ref.block, source.ref.generation), role,
    )
    return reference


# Without the names and the pools that sending needs.
cdef Channel bare_queue(Reference reference):
    cdef Channel channel = Channel.__new__(Channel)
    channel.attach(reference)
    return channel


@cython.no_gc_clear
cdef class Channel(Destination):
    def __init__(
        self, Reference reference, str label="a nameless queue", pool_id=None, bint is_named=False,
        Channel upstream=None,
    ):
        reference.wait(0)
        self.label, self.pool_id, self.is_named, self.upstream = label, pool_id, is_named, upstream
        self.messages = message_pool(reference.session)
        self.attach(reference)
        self.dead_letters()

    cdef int attach(self, Reference reference) except -1:
        cdef QueueHeader* queue = <QueueHeader*>reference.host_bytes()
        reference.check_tag(TOPIC if self.is_topic else QUEUE)
        if size_of(reference.block().key) < sizeof(QueueHeader):
            raise StaleBuffer("this queue has been overwritten")
        self.reference, self.session, self.queue = reference, reference.session, queue
        self.size = checked_size(queue, reference.block().key)
        reference.queue = NULL if self.is_topic else queue
        return 0

    cpdef Reference dead_letters(self):
        """That of its dead-letter queue, or None."""
        cdef uint64_t name = load(&self.queue.dead_letter)
        if name and self.reference.letters is None:
            letters = reference_to(self.session, name & BLOCK_MASK, name >> KIND_SHIFT)
            if letters is None:
                raise StaleBuffer("this queue has been overwritten")
            self.reference.letters = bare_queue(letters).reference
        return self.reference.letters

    def adopt_dead_letters(self, Reference letters):
        adopt_letters(self.session.t, self.queue, letters.ref.block, letters.ref.generation)
        self.dead_letters()

    cpdef fetch_parked(self):
        """Has the daemon move dead letters now, which it would do a moment later by itself."""
        self.session.link.call(protocol.MoveDeadLetters(self.reference.name))

    cdef note_drop(self):
        if not keeps_failures(self.queue):
            return log.warning("%s dropped an item that had failed", self.label)
        log.warning("%s keeps an item that has failed among its dead letters", self.label)
        with suppress(DaemonUnavailable, OSError), Limit(0, TimeoutError):
            self.fetch_parked()

    cdef int check_open(self) except -1:
        self.check()
        if load(&self.queue.state) != OPEN:
            raise self.shut_down_error()
        return 0

    cdef shut_down_error(self):
        if load(&self.queue.state) == DELETED:
            is_owned = load(&self.queue.owner) and self.upstream is None
            loss = f", and {self.discarded} item(s) were discarded" if self.discarded else ""
            return ShutDown(f"{self.label} was deleted{', or its owner has ended' if is_owned else ''}{loss}")
        return ShutDown(f"{self.label} is shut down{': delete() it to use its name again' if self.is_named else ''}")

    cdef Wish wish(self, Want want) noexcept:
        cdef Wish wish = Wish(self.queue, NULL, self.size, 0, want, 0, 0)
        if self.upstream is not None:
            wish.upstream, wish.upstream_size = self.upstream.queue, 0 if self.upstream.is_topic else self.upstream.size
        return wish

    cdef int show_waiting(self, bint is_waiting) except -1:
        return (join_end if is_waiting else leave_end)(self.session, &self.queue.room)

    # Sending

    # Raises queue.Full if there is no room in time.
    cdef put(self, obj, bint block, timeout, stream):
        cdef double until = deadline(timeout) if block else 0
        self.check_open()
        if not block and not self.queue.drop_oldest and self.full():
            raise Full  # before copying anything
        if not self.is_topic:
            self.herald()
        cdef Bounds outer = begin_limit(until, GRACE, self)
        try:
            if self.send(self.write(Parcel.__new__(Parcel, self.session, obj, stream), until), until):
                return
        except Overdue as error:
            raise Full(str(error)) from None
        finally:
            end_limit(outer)
        raise Full

    # Waking a reader takes about as long as sending a GPU array, so the two overlap. The reader spins for the rest.
    cpdef void herald(self) noexcept:
        if self.session.fencer is not None:
            wake(&self.queue.items.signal)

    cpdef bint plan(self, Parcel parcel) except -1:
        """Returns whether `write` has something to copy."""
        if not parcel.has_copies():
            return False
        if self.chosen is None and self.pool_id is not None:
            self.chosen = pool_by_id(self.session, self.pool_id)
        return parcel.plan(self.chosen)

    cpdef Reference write(self, Parcel parcel, double until):
        """Copies the parcel's values, and returns its message."""
        if self.plan(parcel):
            parcel.place(until)
        return write_message(self.messages, parcel, time_left(until))

    cpdef bint send(self, Reference message, double until) except -1:
        """Returns False if there is no room in time."""
        cdef Channel full
        cdef Wish wish
        while (full := self.offer(message)) is not None:
            wish = full.wish(ROOM)
            if not await_wishes(self.session, &wish, 1, &self.patience[<int>ROOM], until):
                return False
        return True

    cpdef Channel offer(self, Reference message):
        """Returns None once it is sent, and otherwise the queue that is full."""
        cdef bint is_sent
        stamp(message)
        if self.queue.drop_oldest:
            self.check_open()
            self.session.reserve_record()
            is_sent = self.push(message)
        else:
            is_sent = put(self.session.t, self.queue, self.size, message.ref.block, message.ref.generation)
        if not is_sent:
            self.check_open()
            return self
        note_sent(message)

    # Into a queue that drops its oldest. Returns False if that is closed.
    # It needs one spare record, and runs no Python code, so it cannot fail between two subscribers.
    cdef bint push(self, Reference message) noexcept:
        cdef BaseSession session = self.session
        cdef uint32_t record = session.spare[session.spare_count - 1]
        cdef uint64_t held
        while not put_over_oldest(
            session.t, self.queue, self.size, session.taker, record, message.ref.block, message.ref.generation, &held
        ):
            if not held:
                return False
            drop_message(session, record, held & BLOCK_MASK, held >> KIND_SHIFT)
        return True

    # Its state

    cdef uint64_t count(self, bint* is_full) except? 0:
        cdef uint64_t waiting
        self.check()
        self.session.collect()  # which settles this process's claims whose GPU work has finished
        is_full[0] = not has_room(self.queue, self.size, &waiting)
        return waiting

    cpdef uint64_t qsize(self) except? 0:
        cdef bint is_full
        return self.count(&is_full)

    cpdef bint full(self) except -1:
        cdef bint is_full
        self.count(&is_full)
        return is_full

    cpdef shut_down(self):
        self.check()
        shut_down(self.session.t, self.queue)

    @property
    def is_ours(self):
        return load(&self.queue.owner) == self.session.taker

    @property
    def keeps_failures(self):
        return keeps_failures(self.queue)

    @property
    def drops_oldest(self):
        return load(&self.queue.drop_oldest) != 0

    @property
    def parked(self):
        return load(&self.queue.parked)

    @property
    def discarded(self):
        return load(&self.queue.discarded)

    @property
    def dropped(self):
        return load(&self.queue.dropped)

    @property
    def limits(self):
        """Its `maxsize` and `max_deliveries`."""
        return limit_of(self.queue, self.size), load(&self.queue.max_deliveries)


# Before each attempt to send it. Until `note_sent`, the tickets in its pickle end with it.
cdef void stamp(Reference message) noexcept:
    if message.message:
        stamp_message(message.message)
    if message.tickets is not None:
        (<Tickets>message.tickets).is_unsent = True


cdef void note_sent(Reference message) noexcept:
    if message.tickets is not None:
        (<Tickets>message.tickets).is_unsent = False


# One that this process has not mapped is left to the sweep.
cdef void drop_message(BaseSession session, uint32_t record, uint32_t index, uint64_t generation) noexcept:
    cdef Block* block = &session.t.blocks[index]
    cdef Mapping mapping = session.mappings.get(2 * <uint64_t>block.segment)
    cdef Message* message
    if mapping is None or not has_tag(session.t, index, generation, MESSAGE):
        subtract_one(session.t, index, generation)
    else:
        message = <Message*>(mapping.address + block.offset)
        subtract_message(session.t, index, generation, message, checked_list(message, block.key))
    erase_record(session.t, record)


@cython.no_gc_clear
cdef class Fanout(Channel):
    """A topic: one message goes into the queue of every subscriber."""

    def __cinit__(self):
        self.is_topic = True

    # No Python code runs, and nothing can fail, between the first subscriber and the last.
    cpdef Channel offer(self, Reference message):
        cdef Subscriber table[MAX_SUBSCRIBERS]
        cdef Channel subscriber
        cdef Py_ssize_t i
        stamp(message)
        self.check_open()
        cdef list subscribers = self.subscribers()
        self.session.reserve_record()
        for i, subscriber in enumerate(subscribers):
            table[i] = Subscriber(subscriber.queue, subscriber.size, -1)
        cdef Ref* ref = &message.ref
        i = deliver(self.session.t, self.queue, table, len(subscribers), self.session.taker, ref.block, ref.generation)
        if i == TOPIC_CLOSED:
            raise self.shut_down_error()
        if i != DELIVERED:
            return subscribers[i]
        for subscriber in subscribers:
            if subscriber.queue.drop_oldest:
                subscriber.push(message)
        note_sent(message)

    cpdef list subscribers(self):
        cdef uint64_t i, cell
        cdef Reference reference
        cdef Channel subscriber
        cdef list found = []
        for i in range(min(load(&self.queue.sequence), self.size, <uint64_t>MAX_SUBSCRIBERS)):
            if (cell := load(&cells_of(self.queue)[i])) == EMPTY:
                continue
            reference = reference_to(self.session, cell & BLOCK_MASK, cell >> KIND_SHIFT)
            subscriber = None if reference is None else bare_queue(reference)
            if subscriber is not None and load(&subscriber.queue.state) != DELETED:
                subscriber.upstream = self
                found.append(subscriber)
            else:
                unlist(self.queue, i, cell)
        return found

    def enlist(self, Reference queue):
        """Returns False if it has all the subscribers that it can."""
        self.subscribers()  # which frees the cells of those that have ended
        return enlist(self.queue, self.size, queue.ref.block, queue.ref.generation)

    def await_subscribers(self, Py_ssize_t count, double until):
        cdef uint32_t token
        while True:
            token = arm(&self.queue.items.signal)
            self.check_open()
            if len(self.subscribers()) >= count:
                return True
            if not nap_on(&self.queue.items.signal, token, until):
                return False


cdef class BaseTopic:
    cdef public Fanout _channel

    @cython.binding(True)
    def publish(self, obj, timeout=None, *, stream=None):
        """Gives every subscriber the object, in one copy. On queue.Full, none of them has got it."""
        (<Fanout?>self._channel).put(obj, True, timeout, stream)
