# The native half of topics. A topic's cells name its subscribers' queues without keeping them alive.

cdef enum:
    SUBSCRIBER_LIMIT = 1024

MAX_SUBSCRIBERS = SUBSCRIBER_LIMIT


@cython.no_gc_clear
cdef class Topic(Channel):
    def publish(self, obj, timeout=None, *, stream=None):
        """Gives every subscriber the object, in one copy. On queue.Full, none of them has got it."""
        cdef double until = deadline_after(timeout)
        self.check_open()
        if not self.post(obj, until, stream):
            raise Full

    cpdef Channel _offer(self, Reference message):
        stamp(message)
        self.check_open()
        cdef Channel full = self.deliver(message, self._subscribers())
        return note_sent(message) if full is None else full

    # Reserve a cell in every queue that blocks, then fill them all; or return one that is full.
    # No Python code runs, and nothing can fail, between the first reservation and the last fill.
    cdef Reader deliver(self, Reference message, list subscribers):
        cdef Reader subscriber, full = None
        cdef Tables* t = self.session.t
        cdef uint64_t taker = self.session.taker
        cdef int64_t reserved[SUBSCRIBER_LIMIT]
        cdef Py_ssize_t i, count = 0
        self.session.reserve_record()
        for subscriber in subscribers:
            reserved[count] = -1
            if not subscriber.queue.drop_oldest and load(&subscriber.queue.state) == OPEN:
                reserved[count] = reserve(subscriber.queue, subscriber.size, taker)
                if reserved[count] < 0:
                    full = subscriber
                    break
            count += 1
        cdef bint refused = full is not None or load(&self.queue.state) != OPEN
        for i in range(count):
            subscriber = subscribers[i]
            if reserved[i] < 0:
                continue
            if refused or not fill_cell(
                t, subscriber.queue, subscriber.size, reserved[i], taker, message.ref.block, message.ref.generation
            ):
                cancel_reservation(t, subscriber.queue, reserved[i], taker)
        if refused:
            self.check_open()
            return full
        for subscriber in subscribers:
            if subscriber.queue.drop_oldest:
                put_over_oldest(subscriber, message)
        return None

    cpdef list _subscribers(self):
        cdef uint64_t i, cell
        cdef Reference reference
        cdef Reader subscriber
        cdef list found = []
        for i in range(min(load(&self.queue.sequence), self.size, <uint64_t>SUBSCRIBER_LIMIT)):
            cell = load(&cells_of(self.queue)[i])
            if cell == EMPTY:
                continue
            reference = self.session.acquire(cell & BLOCK_MASK, cell >> KIND_SHIFT)
            if reference is not None:
                subscriber = Reader.__new__(Reader)
                subscriber.attach(reference, QUEUE)
                subscriber.upstream = self
                if load(&subscriber.queue.state) != DELETED:
                    found.append(subscriber)
                    continue
            cas(&cells_of(self.queue)[i], cell, EMPTY)
        return found

    # Raise the mark that bounds the publishers' scan before filling a cell beyond it.
    def _enlist(self, Reference reference):
        cdef uint64_t i, used
        self._subscribers()
        for i in range(self.size):
            while (used := load(&self.queue.sequence)) <= i:
                cas(&self.queue.sequence, used, i + 1)
            if cas(&cells_of(self.queue)[i], EMPTY, name_of(reference.ref.block, reference.ref.generation)):
                wake(&self.queue.items.signal)
                return True
        return False

    def _await_subscribers(self, Py_ssize_t count, double until):
        cdef uint32_t token
        cdef double left
        while True:
            token = arm(&self.queue.items.signal)
            self.check_open()
            if len(self._subscribers()) >= count:
                return True
            left = until - monotonic()
            if left <= 0:
                return False
            with nogil:
                futex_wait(&self.queue.items.signal.word, token, min(left, NAP))
            PyErr_CheckSignals()
