# What queues, topics and subscriptions have in common.

cdef enum:
    SPARE_CELLS = 16


def format_channel(
    Pool pool, uint64_t size, uint64_t max_deliveries, bint topic, bint drop_oldest=False, bint owned=False,
    Reference dead_letter=None,
):
    """A new queue or topic. This process's death deletes one that is `owned`."""
    # Items that are being read keep their cells, a whole batch too, and must not cost the newest its place.
    cdef uint64_t cells = 2 * size + SPARE_CELLS if drop_oldest else size
    cdef Reference reference = pool.allocate(sizeof(QueueHeader) + CELL_BYTES * cells, 0)
    cdef QueueHeader* queue = <QueueHeader*>bytes_of(reference)
    memset(queue, 0, sizeof(QueueHeader) + CELL_BYTES * cells)
    queue.size, queue.max_deliveries = cells, max_deliveries
    queue.owner, queue.drop_oldest = reference.session.taker * owned, size * drop_oldest
    if dead_letter is not None:  # the count before the name, as for a message's list
        if not add_one(reference.session.t, dead_letter.ref.block, dead_letter.ref.generation):
            raise StaleBuffer("the dead-letter queue is gone")
        queue.dead_letter = dead_letter.ref.generation << KIND_SHIFT | dead_letter.ref.block
    set_tag(reference, TOPIC if topic else QUEUE)
    return reference


@cython.no_gc_clear
cdef class Channel:
    """The subclass supplies `_label`, `_pool`, `_note_drop` and `_fetch_parked`."""

    cdef readonly Reference _reference
    cdef Session session
    cdef QueueHeader* queue
    cdef uint64_t size
    cdef Pool messages
    cdef Channel topic  # of a subscriber's queue
    cdef readonly bint _readonly
    cdef Pool chosen  # for copies, once `_pool` has said which
    cdef bint knows_pool
    cdef Patience patience[2]
    cdef object __weakref__

    def _open(self, Reference reference, Pool messages, Channel topic=None, bint readonly=False):
        self.attach(reference, TOPIC if isinstance(self, Topic) else QUEUE)
        self.messages, self.topic, self._readonly = messages, topic, readonly

    cdef int attach(self, Reference reference, uint64_t kind) except -1:
        cdef QueueHeader* queue = <QueueHeader*>bytes_of(reference)
        check_tag(reference, kind)
        self._reference, self.session, self.queue = reference, reference.session, queue
        if size_of(reference.block().key) < sizeof(QueueHeader):
            raise StaleBuffer("this queue has been overwritten")
        self.size = checked_size(queue, reference.block().key)
        reference.queue = queue if kind == QUEUE else NULL
        return 0

    cdef inline int check(self) except -1:
        if not self.queue:
            raise TypeError("queues and topics come from a client: use client.queue() or client.topic()")
        self.session.check_alive()
        return self._reference.check()

    cdef inline int check_open(self) except -1:
        self.check()
        if load(&self.queue.state) != OPEN:
            raise self.shut_down_error()
        return 0

    cdef shut_down_error(self):
        if load(&self.queue.state) == DELETED:
            orphaned = ", or its owner has ended" if isinstance(self, Queue) and load(&self.queue.owner) else ""
            return ShutDown(f"{self._label()} was deleted{orphaned}")
        advice = ": delete() it to use its name again" if getattr(self, "name", None) else ""
        return ShutDown(f"{self._label()} is shut down{advice}")

    cdef inline Wish wish(self, Want want) noexcept:
        cdef Wish wish = Wish(self.queue, NULL, self.size, want)
        if self.topic is not None:
            wish.topic = self.topic.queue
        return wish

    # Returns False if the time is up.
    cdef bint wait(self, Want want, double until) except -1:
        cdef Wish wish = self.wish(want)
        return await_any(self.session, &wish, 1, &self.patience[<int>want], until)

    def _await_item(self):
        """Sleeps until a get may succeed, or for a short while."""
        cdef Wish wish = self.wish(ITEM)
        sleep_on(self.session, &wish, 1, NAP)
        PyErr_CheckSignals()

    # Waking a reader takes about as long as sending a GPU array, so the two overlap. The reader spins for the rest.
    cpdef void _herald(self) noexcept:
        if self.session.fencer is not None:
            wake(&self.queue.items.signal)

    # Returns False if there is no room in time.
    cdef bint post(self, obj, double until, stream) except -1:
        cdef Bounds outer = begin_limit(until, GRACE, self)
        try:
            return self._send(self._write(Parcel.__new__(Parcel, self.session, obj, stream), until), until)
        except Overdue as error:
            raise Full(str(error)) from None
        finally:
            end_limit(outer)

    # Returns None once it is sent, and otherwise the queue that is full.
    cpdef Channel _offer(self, Reference message):
        raise NotImplementedError

    cpdef bint _send(self, Reference message, double until) except -1:
        cdef Channel full
        cdef Wish wish
        while (full := self._offer(message)) is not None:
            wish = full.wish(ROOM)
            if not await_any(self.session, &wish, 1, &self.patience[<int>ROOM], until):
                return False
        return True

    cpdef bint _plan(self, Parcel parcel) except -1:
        if not parcel.has_private():
            return False
        if not self.knows_pool:
            self.chosen, self.knows_pool = self._pool(), True
        return parcel.plan(self.chosen)

    cpdef Reference _write(self, Parcel parcel, double until):
        if self._plan(parcel):
            parcel.place(until)
        return write_message(self.messages, parcel, time_left(until))

    def _shut_down(self):
        self.check()
        shut_down(self.session.t, self.queue)

    @property
    def _is_open(self):
        return load(&self.queue.state) == OPEN

    @property
    def _is_ours(self):
        return load(&self.queue.owner) == self.session.taker

    @property
    def _parked(self):
        return load(&self.queue.parked)

    @property
    def _has_dead_letter(self):
        return load(&self.queue.dead_letter) != 0

    @property
    def _dropped(self):
        return load(&self.queue.dropped)
