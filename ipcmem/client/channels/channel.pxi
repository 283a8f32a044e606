# What queues, topics and subscriptions have in common.

cdef enum:
    SPARE_CELLS = 16


def format_channel(
    Pool pool, uint64_t size, uint64_t max_deliveries, bint topic, bint drop_oldest=False, bint owned=False,
    Reference source=None,
):
    """A new queue or topic. This process's death deletes one that is `owned`.

    With a `source`, it is for that queue's own dead letters.
    """
    # Items that are being read keep their cells, a whole batch too, and must not cost the newest its place.
    cdef uint64_t cells = 2 * size + SPARE_CELLS if drop_oldest else size
    cdef Reference reference = pool.allocate(sizeof(QueueHeader) + CELL_BYTES * cells, 0)
    cdef QueueHeader* queue = <QueueHeader*>bytes_of(reference)
    memset(queue, 0, sizeof(QueueHeader) + CELL_BYTES * cells)
    queue.size, queue.max_deliveries = cells, max_deliveries
    queue.owner, queue.drop_oldest = reference.session.taker * owned, size * drop_oldest
    queue.source = 0 if source is None else name_of(source.ref.block, source.ref.generation)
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
    cdef Channel upstream  # a subscriber's topic, or dead letters' own queue; it shuts this down once it has run dry
    cdef Access access
    cdef Pool chosen  # for copies, once `_pool` has said which
    cdef bint knows_pool
    cdef Patience patience[2]
    cdef object __weakref__

    def _open(self, Reference reference, Pool messages, Channel upstream=None, Access access=LAST):
        self.attach(reference, TOPIC if isinstance(self, Topic) else QUEUE)
        self.messages, self.upstream, self.access = messages, upstream, access
        self._letters()

    cpdef Reference _letters(self):
        """That of its dead-letter queue, or None."""
        cdef uint64_t name = load(&self.queue.dead_letter)
        cdef Reference letters
        if name and self._reference.letters is None:
            letters = self.session.acquire(name & BLOCK_MASK, name >> KIND_SHIFT)
            if letters is None:
                raise StaleBuffer("this queue has been overwritten")
            (<Channel>Channel.__new__(Channel)).attach(letters, QUEUE)
            self._reference.letters = letters
        return self._reference.letters

    def _adopt_letters(self, Channel letters):
        adopt_letters(self.session.t, self.queue, letters._reference.ref.block, letters._reference.ref.generation)
        self._letters()

    cdef inline uint64_t cells_with_items(self) noexcept:
        return 0 if isinstance(self, Topic) else self.size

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
            loss = f", and {self._discarded} item(s) were discarded" if self._discarded else ""
            return ShutDown(f"{self._label()} was deleted{orphaned}{loss}")
        advice = ": delete() it to use its name again" if getattr(self, "name", None) else ""
        return ShutDown(f"{self._label()} is shut down{advice}")

    cdef inline Wish wish(self, Want want) noexcept:
        cdef Wish wish = Wish(self.queue, NULL, self.size, 0, want, 0)
        if self.upstream is not None:
            wish.upstream, wish.upstream_size = self.upstream.queue, self.upstream.cells_with_items()
        return wish

    # Returns False if the time is up.
    cdef bint wait(self, Want want, double until) except -1:
        cdef Wish wish = self.wish(want)
        return await_any(self.session, &wish, 1, &self.patience[<int>want], until)

    # Waking a reader takes about as long as sending a GPU array, so the two overlap. The reader spins for the rest.
    cdef inline void herald(self) noexcept:
        if self.session.fencer is not None:
            wake(&self.queue.items.signal)

    def _herald(self):
        self.herald()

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
        return keeps_failures(self.queue)

    @property
    def _discarded(self):
        return load(&self.queue.discarded)

    @property
    def _limits(self):
        """Its `maxsize` and `max_deliveries`."""
        return limit_of(self.queue, self.size), load(&self.queue.max_deliveries)

    @property
    def _dropped(self):
        return load(&self.queue.dropped)
