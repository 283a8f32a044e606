# The native half of queues: putting, taking and waiting.

from queue import Empty, Full

cdef extern from *:
    """
    #if defined(__x86_64__)
    #define relax() __builtin_ia32_pause()
    #elif defined(__aarch64__)
    #define relax() __asm__ volatile("yield")
    #else
    #define relax()
    #endif
    """
    void relax() nogil

cdef enum Want:
    ITEM
    ROOM

cdef double SPIN = 250e-6  # longer than a sleeping peer takes to wake and answer
cdef double SELFISH_SPIN = 6e-6  # after this, yield: the scheduler likes to wake the peer on our own core
cdef double NAP = 0.1  # a sleep is cut this short for signals, a dead daemon, and a waker that died half-way
cdef double SPIN_GAIN = 30e-6  # what a sleep and a wake would have cost
cdef double SPIN_DEBT = 8e-3

# Spin only while waits are short, and while it pays: spins in vain add to a debt, and too much of that buys a
# rest. Giving up at the first miss would be wrong. Two processes that sleep in turn get packed onto one core,
# by a hypervisor too, and only some milliseconds of both being busy part them again.
cdef struct Patience:
    double debt
    uint32_t rest  # waits that go straight to sleep
    bint slow  # the last wait was long


cdef bint is_ready(Queue* queue, uint64_t size, Want want) noexcept nogil:
    cdef uint64_t i, cell, sealed = 0
    cdef bint closed = load(&queue.state) != OPEN
    if want == ROOM:
        return closed or find_empty(queue, size) >= 0
    for i in range(size):
        cell = load(&cells_of(queue)[i])
        if is_waiting(cell) or (closed and cell == EMPTY):
            return True
        sealed += cell == SEALED
    return sealed == size


cdef bint spin(Queue* queue, uint64_t size, Want want, Patience* patience, double seconds) noexcept nogil:
    cdef double started = monotonic(), spun = 0
    while spun < min(SPIN, seconds):
        if is_ready(queue, size, want):
            patience.debt = max(patience.debt - SPIN_GAIN, 0)
            return True
        if spun < SELFISH_SPIN:
            relax()
        else:
            sched_yield()
        spun = monotonic() - started
    patience.debt += spun
    if patience.debt > SPIN_DEBT:
        patience.debt, patience.rest = 0, 512
    return False


cdef void await_ready(Queue* queue, uint64_t size, Want want, Patience* patience, double seconds) noexcept nogil:
    cdef Signal* signal = &queue.items if want == ITEM else &queue.room
    if patience and patience.rest:
        patience.rest -= 1
    elif patience and not patience.slow and spin(queue, size, want, patience, seconds):
        return
    cdef double started = monotonic()
    cdef uint32_t token = arm(signal)
    if not is_ready(queue, size, want):
        futex_wait(&signal.word, token, seconds)
    if patience:
        patience.slow = monotonic() - started > SPIN


cdef inline double deadline_of(bint block, timeout) except? -1:
    return deadline_after(timeout) if block else 0


cdef time_left(double until):
    return None if until >= 1e300 else max(until - monotonic(), 0)


def format_channel(Allocator pool, uint64_t size, uint64_t max_deliveries, bint topic, overflow=None):
    """A new queue or topic. With `overflow`, it is a subscriber's queue, which its process's death deletes."""
    cdef uint64_t drop_oldest = size if overflow == "drop_oldest" else 0
    if drop_oldest:
        size += 16  # items that are being read keep their cells, and must not cost the newest its place
    cdef Hold hold = pool.allocate(sizeof(Queue) + 16 * size, 0)
    cdef Queue* queue = <Queue*>bytes_of(hold)
    memset(queue, 0, sizeof(Queue) + 16 * size)
    queue.size, queue.max_deliveries = size, max_deliveries
    queue.subscriber, queue.drop_oldest = 0 if overflow is None else hold.holder.taker, drop_oldest
    set_tag(hold, TOPIC if topic else QUEUE)
    return hold


@cython.no_gc_clear
cdef class Channel:
    """The subclass supplies `_label`, `_copy_private` and `_note_drop`."""

    cdef readonly Hold _hold
    cdef Holder holder
    cdef Queue* queue
    cdef uint64_t size
    cdef Allocator messages
    cdef Channel topic  # of a subscriber's queue
    cdef readonly bint _readonly
    cdef readonly bint _inlines  # small host arrays may ride in its messages
    cdef Patience patience[2]
    cdef object __weakref__

    def _open(self, Hold hold, Allocator messages, bint inline_arrays, Channel topic=None, bint readonly=False):
        self.attach(hold, TOPIC if isinstance(self, Publisher) else QUEUE)
        self.messages, self._inlines, self.topic, self._readonly = messages, inline_arrays, topic, readonly

    cdef int attach(self, Hold hold, uint64_t kind) except -1:
        cdef Queue* queue = <Queue*>bytes_of(hold)
        check_tag(hold, kind)
        self._hold, self.holder, self.queue = hold, hold.holder, queue
        self.size = checked_size(queue, hold.block().key)
        hold.queue = queue if kind == QUEUE else NULL
        return 0

    cdef inline int check(self) except -1:
        if not self.queue:
            raise TypeError("queues and topics come from a client: use client.queue() or client.topic()")
        self.holder.check_alive()
        return self._hold.check()

    cdef inline int check_open(self) except -1:
        self.check()
        if load(&self.queue.state) != OPEN:
            raise self.shut_down_error()
        return 0

    cdef shut_down_error(self):
        if load(&self.queue.state) == DELETED:
            return ShutDown(f"{self._label()} was deleted")
        advice = ": delete() it to use its name again" if getattr(self, "name", None) else ""
        return ShutDown(f"{self._label()} is shut down{advice}")

    # Returns False if the time is up.
    cdef bint wait(self, Want want, double until, bint eager=True) except -1:
        cdef double seconds = min(until - monotonic(), NAP)
        if seconds <= 0:
            return False
        if self.holder.draining:  # what we wait for may be our own acknowledgement
            self.holder.collect()
            seconds = min(seconds, 2e-4) if self.holder.claims else seconds
        with nogil:
            await_ready(self.queue, self.size, want, &self.patience[<int>want] if eager else NULL, seconds)
        PyErr_CheckSignals()
        return True

    def _await(self, bint room):
        """For asyncio's helper threads: sleeps until a put, or a get, may succeed, or for a short while."""
        self.wait(ROOM if room else ITEM, 1e300, False)

    cdef Hold wrap(self, obj, double until):
        cdef Parcel parcel = Parcel.__new__(Parcel, self.holder, obj)
        if parcel.private is not None and not (self._inlines and parcel.place_inline()):
            self._copy_private(parcel, time_left(until))
        return write_message(self.messages, parcel, time_left(until))

    def _shut_down(self):
        self.check()
        shut_down(self.queue)

    @property
    def _dropped(self):
        return load(&self.queue.dropped)


@cython.no_gc_clear
cdef class Consumer(Channel):
    def get(self, block=True, timeout=None):
        """Takes the oldest item. Raises queue.Empty if none comes in time, and ShutDown once it is drained."""
        cdef Delivery delivery = self.take(deadline_of(block, timeout))
        if delivery is None:
            raise Empty
        return delivery.consume()

    def _take(self, double until):
        return self.take(until)

    cdef Delivery take(self, double until):
        cdef Delivery delivery
        while True:
            self.check()
            delivery = self.try_take()
            if delivery is not None:
                return delivery
            if self.topic is not None and load(&self.topic.queue.state) != OPEN:
                shut_down(self.queue)  # whoever shut the topic down may have died before reaching us
            if load(&self.queue.state) != OPEN and seal(self.queue, self.size):
                raise self.shut_down_error()
            if not self.wait(ITEM, until):
                return None

    # Hold the message ourselves, then check that the cell is still ours: a deletion can free it under us.
    cdef Delivery try_take(self):
        cdef Delivery delivery = Delivery.__new__(Delivery)
        cdef int64_t index = take(self.queue, self.size, self.holder.taker, &delivery.cell)
        if index < 0:
            return None
        delivery.consumer, delivery.index, delivery.owner = self, index, incarnation
        cdef uint32_t block = message_of(delivery.cell)
        delivery.message = self.holder.acquire(block, generation_of(load(&self.holder.t.blocks[block].word)))
        if delivery.message is None or load(&cells_of(self.queue)[index]) != delivery.cell:
            delivery.acknowledge()
            return None
        return delivery

    def _count(self):
        """How many items wait, and whether there is room for another."""
        cdef uint64_t i, cell, waiting = 0, empty = 0
        self.check()
        self.holder.collect()
        for i in range(self.size):
            cell = load(&cells_of(self.queue)[i])
            waiting += is_waiting(cell)
            empty += cell == EMPTY or cell == SEALED
        return waiting, empty > 0 and waiting < limit_of(self.queue, self.size)

    def _delete(self):
        """Frees at once the items that this process can read. The sweep deals with the others."""
        cdef Delivery delivery
        shut_down(self.queue)
        while (delivery := self.try_take()) is not None:
            delivery.discard()
        delete_queue(self.holder.t, self.queue, self.size)


@cython.no_gc_clear
cdef class Producer(Consumer):
    def put(self, obj, block=True, timeout=None):
        """Adds any picklable object. Raises queue.Full if there is no room in time, and ShutDown once closed."""
        cdef double until = deadline_of(block, timeout)
        self.check_open()
        if not block and not self._count()[1]:
            raise Full  # before copying anything
        if not self._send(self.wrap(obj, until), until):
            raise Full

    cpdef bint _send(self, Hold message, double until) except -1:
        while not put(self.holder.t, self.queue, self.size, message.ref.block, message.ref.generation):
            self.check_open()
            if not self.wait(ROOM, until):
                return False
        return True


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Delivery:
    """An item that this process has taken. If it is dropped before it is settled, the item goes back."""

    cdef Consumer consumer  # None once settled
    cdef uint64_t index, cell, owner
    cdef readonly Hold message
    cdef tuple fences

    def __dealloc__(self):
        self.give_back()

    # A forked child inherits the object, but not the claim.
    cdef Consumer settle(self):
        cdef Consumer consumer = self.consumer
        self.consumer = None
        return consumer if self.owner == incarnation else None

    cpdef give_back(self):
        cdef Consumer consumer = self.settle()
        if consumer is not None:
            give_back(consumer.queue, self.index, self.cell)

    cpdef acknowledge(self):
        cdef Consumer consumer = self.settle()
        if consumer is not None:
            acknowledge(consumer.holder.t, consumer.queue, self.index, self.cell)
        self.message = None

    cdef discard(self):
        if self.message.is_mapped(False):
            self.message.message = <Message*>bytes_of(self.message)
        self.acknowledge()

    cpdef fail(self):
        cdef Consumer consumer = self.settle()
        self.message = None
        if consumer is not None and fail_delivery(consumer.holder.t, consumer.queue, consumer.size, self.index, self.cell):
            consumer._note_drop()

    # An item that cannot be loaded is used up, or it would stop every consumer in turn. Ctrl-C is not its fault.
    cdef consume(self):
        cdef Contents contents
        try:
            contents = Contents.__new__(Contents, self.message)
        except StaleBuffer:
            self.acknowledge()
            raise
        except BaseException:
            self.give_back()
            raise
        try:
            obj = contents.load(self.consumer._readonly)
        except Exception:
            self.acknowledge()
            raise
        except BaseException:
            self.give_back()
            raise
        self.acknowledge()
        return obj

    def acknowledge_after(self, list fencers):
        """Acknowledges once this process's GPU work so far has finished. If that fails, so does the delivery."""
        if self.consumer is None or not fencers:
            return self.acknowledge()
        self.fences = tuple([(<Fencer?>fencer).fence_to_send() for fencer in fencers])
        self.consumer.holder.claims.append(self)
        self.consumer.holder.draining += 1


cdef collect_claims(Holder holder):
    cdef Delivery delivery
    cdef uint64_t fence
    cdef list claims = holder.claims
    holder.claims = []
    for delivery in claims:
        outcomes = [outcome_of(holder.t, fence) for fence in delivery.fences]
        if PENDING in outcomes:
            holder.claims.append(delivery)
            continue
        holder.draining -= 1
        if FAILED in outcomes:
            delivery.fail()
        else:
            delivery.acknowledge()
