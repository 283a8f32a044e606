# An item between being taken and being settled.

@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Delivery:
    """An item that this process has taken. If it is dropped before it is settled, the item goes back."""

    cdef Reader reader  # None once settled
    cdef uint64_t index, cell, owner
    cdef readonly Reference message
    cdef readonly Contents contents
    cdef bint claimed  # it may be delivered again, up to the queue's `max_deliveries`
    cdef bint has_failed  # before
    cdef readonly Access access
    cdef tuple fences

    def __dealloc__(self):
        self.give_back()

    # A forked child inherits the object, but not the claim.
    cdef Reader settle(self):
        cdef Reader reader = self.reader
        self.reader = None
        return reader if self.owner == incarnation else None

    cpdef give_back(self):
        cdef Reader reader = self.settle()
        if reader is not None and not give_back(reader.session.t, reader.queue, self.index, self.cell, self.has_failed):
            count_discarded(reader.queue, not self.claimed)  # a deletion has counted the claims itself

    @property
    def attempt(self):
        return failures_in(load(&cells_of(self.reader.queue)[self.reader.size + self.index]), self.cell) + 1

    cdef void leave_batch(self) noexcept:
        if self.reader is not None and self.owner == incarnation:
            self.cell = leave_batch(self.reader.queue, self.index, self.cell)

    cdef bint remove(self) except -1:
        cdef Reader reader = self.settle()
        cdef bint removed = reader is not None and acknowledge(reader.session.t, reader.queue, self.index, self.cell)
        self.message = self.contents = None
        return removed

    cpdef acknowledge(self):
        cdef Reader reader = self.reader
        if self.remove():
            fetch_add(&reader.queue.gets, 1)

    cdef bint discard(self) except -1:
        if self.message.is_mapped(False):
            self.message.message = <Message*>bytes_of(self.message)
        return self.remove()

    cpdef fail(self):
        cdef Reader reader = self.settle()
        self.message = self.contents = None
        if reader is not None and (
            fail_delivery(reader.session.t, reader.queue, reader.size, self.index, self.cell) if self.claimed
            else drop_item(reader.session.t, reader.queue, self.index, self.cell)
        ):
            reader._note_drop()

    # The one rule for an error between taking an item and handing it over, on every path. The receiver's own trouble
    # says nothing against the item, so it stays in its place. Any other error is a failed delivery, or the item would
    # stop every reader in turn. A `get` allows only one, unless it is unclear whose fault that was.
    cdef abandon(self, error, raised_before):
        cdef Blame blame = RECEIVER
        try:
            if self.reader is not None:
                blame = blame_for(error, self.contents, raised_before)
        finally:
            self.claimed |= blame == UNCLEAR
            if blame == RECEIVER:
                self.give_back()
            else:
                self.leave_batch()
                self.fail()

    cpdef Contents open(self):
        """Takes a reference to each of the item's blocks."""
        raised_before = being_handled()
        try:
            if self.contents is None:
                self.contents = read_message(self.message)
            return self.contents
        except BaseException as error:
            self.abandon(error, raised_before)
            raise

    cpdef load(self):
        if self.reader is None:  # a cancelled `aget` has given it back, and its thread came late
            return None
        cdef Contents contents = self.open()
        raised_before = being_handled()
        try:
            obj = contents.load(self.access)
            PyErr_CheckSignals()  # or a signal that came meanwhile would raise with the item already gone
            return obj
        except BaseException as error:
            self.abandon(error, raised_before)
            raise

    cpdef consume(self):
        obj = self.load()
        self.acknowledge()
        return obj


cpdef prepare_batch(list batch, bint claimed, writable):
    """Once it has stopped growing. `writable` is a claim's."""
    cdef Delivery delivery
    cdef QueueHeader* queue
    for delivery in batch if claimed else ():
        delivery.claimed = True
        queue = delivery.reader.queue
        note_claim(queue, delivery.reader.size, delivery.index)
        count_discarded(queue, load(&cells_of(queue)[delivery.index]) != delivery.cell)  # a deletion came too early
        if writable is None and delivery.access != READ:
            delivery.access = OWN if delivery.access == LAST else APART
        elif delivery.access != READ:
            delivery.access = COMMON if writable else READ
    if len(batch) == 1:
        (<Delivery>batch[0]).leave_batch()


cpdef list load_batch(list batch, bint claimed, writable):
    cdef Delivery delivery
    prepare_batch(batch, claimed, writable)
    return [delivery.load() for delivery in batch]


cpdef give_all_back(list batch):
    """Those that are not settled. The oldest goes first, so that another reader gets them in order."""
    cdef Delivery delivery
    for delivery in batch:
        delivery.give_back()


cpdef acknowledge_all(list batch):
    cdef Delivery delivery
    for delivery in batch:
        delivery.acknowledge()


def acknowledge_after(list batch, tuple fences):
    """Acknowledges once those fences of this process have passed. If one fails, so do the deliveries."""
    cdef Delivery delivery
    if not fences:
        return acknowledge_all(batch)
    for delivery in batch:
        if delivery.reader is not None:
            delivery.contents, delivery.fences = None, fences
            delivery.reader.session.claims.append(delivery)
            delivery.reader.session.draining += 1


cdef collect_claims(Session session):
    cdef Delivery delivery
    cdef uint64_t fence
    cdef list claims = session.claims
    session.claims = []
    for delivery in claims:
        outcomes = [outcome_of(session.t, fence) for fence in delivery.fences]
        if PENDING in outcomes:
            session.claims.append(delivery)
            continue
        session.draining -= 1
        if FAILED in outcomes:
            delivery.fail()
        else:
            delivery.acknowledge()
