# The native half of `Reader`: taking items.

@cython.no_gc_clear
cdef class Reader(Channel):
    def get(self, block=True, timeout=None):
        """Takes the oldest item. Raises queue.Empty if none comes in time, and ShutDown once it is drained."""
        cdef Delivery delivery
        cdef double until = deadline_of(block, timeout)
        cdef Bounds outer = begin_limit(until, GRACE, None)
        try:
            delivery = self.take(until, ALONE)
            if delivery is not None:
                return delivery.consume()
        except Overdue as error:
            raise Empty(str(error)) from None
        finally:
            end_limit(outer)
        raise Empty

    def _get_batch(self, Py_ssize_t most, double until, double linger):
        cdef list batch = []
        try:
            if not self._gather(batch, most, until, linger):
                raise Empty
            items = load_batch(batch, False, None)
            acknowledge_all(batch)
            return items
        finally:
            give_all_back(batch)

    def _take(self, double until):
        return self.take(until, ALONE)

    cpdef bint _gather(self, list batch, Py_ssize_t most, double until, double linger, bint may_ask=True) except -1:
        """Adds deliveries to an empty batch, and returns whether it has any. The caller settles them in any case."""
        cdef Delivery first = self.take(until, FIRST if most > 1 else ALONE, may_ask)
        if first is None:
            return False
        batch.append(first)
        until = monotonic() + linger
        while not self._extend(batch, most) and self.wait(ITEM, until):
            pass
        return True

    cpdef bint _extend(self, list batch, Py_ssize_t most) except -1:
        """Adds what there is, and returns whether the batch can grow no further."""
        cdef Delivery delivery
        cdef Found found = Found(0, NOTHING, 0)
        self.check()
        cdef bint has_ended = self.notice_end()
        most = min(most, <Py_ssize_t>limit_of(self.queue, self.size)) if is_flagged((<Delivery>batch[0]).cell) else 1
        if self.queue.drop_oldest:  # however many batches there are, the newest items must find cells
            most = min(most, len(batch) + self.count_untaken() - SPARE_CELLS)
        while len(batch) < most and (delivery := self.try_take(FURTHER, &found)) is not None:
            batch.append(delivery)
        return len(batch) >= most or found.index == COMES_ALONE or has_ended

    cdef Py_ssize_t count_untaken(self) noexcept:
        cdef uint64_t i
        cdef Py_ssize_t count = 0
        for i in range(self.size):
            count += not load(&cells_of(self.queue)[i]) & TAKER_MASK
        return count

    # The daemon puts a dead letter into a cell before it stops counting it as parked. So read that count first.
    cdef Delivery take(self, double until, Company company, bint may_ask=True):
        cdef Delivery delivery
        cdef bint has_parked
        while True:
            self.check()
            has_parked = load(&self.queue.parked) != 0
            delivery = self.try_take(company)
            if delivery is not None:
                return delivery
            if has_parked and may_ask:  # the daemon would bring them a moment later
                may_ask = False
                self._fetch_parked()
                continue
            if self.is_drained():
                raise self.shut_down_error()
            if not self.wait(ITEM, until):
                return None

    cdef inline bint notice_end(self) noexcept:
        cdef Channel upstream = self.upstream
        if upstream is not None and can_be_sealed(upstream.queue) and load(&self.queue.state) == OPEN:
            if seal(upstream.queue, upstream.cells_with_items()):
                shut_down(self.session.t, self.queue)
        return can_be_sealed(self.queue)

    cdef inline bint is_drained(self) noexcept:
        return self.notice_end() and seal(self.queue, self.size)

    # Whether a get would not have to wait.
    cdef bint has_news(self) noexcept:
        return has_waiting(self.queue, self.size) or self.is_drained()

    cdef Delivery try_take(self, Company company, Found* found=NULL):
        cdef Delivery delivery = Delivery.__new__(Delivery)
        cdef Found first = Found(0, NOTHING, 0)
        found = found if found else &first
        if not take(self.queue, self.size, self.session.taker, company, found):
            return None
        return self.hold_taken(delivery, company, found)

    # Hold the message ourselves, then check that the cell is still ours: a deletion can free it under us.
    cdef inline Delivery hold_taken(self, Delivery delivery, Company company, Found* found):
        delivery.cell, delivery.has_failed = as_taken(found.cell, self.session.taker, company), is_flagged(found.cell)
        delivery.reader, delivery.index, delivery.owner = self, found.index, incarnation
        delivery.access = self.access
        cdef uint32_t block = message_of(found.cell)
        delivery.message = self.session.acquire(block, generation_of(load(&self.session.t.blocks[block].word)))
        if delivery.message is None or load(&cells_of(self.queue)[found.index]) != delivery.cell:
            count_discarded(self.queue, not delivery.remove())
            return None
        return delivery

    def _count(self):
        """How many items wait, and whether there is room for another."""
        cdef uint64_t waiting
        self.check()
        self.session.collect()
        cdef bint has_room = self.has_room(&waiting)
        return waiting, has_room

    cdef bint has_room(self, uint64_t* count) noexcept:
        cdef uint64_t i, cell, waiting = 0, empty = 0
        for i in range(self.size):
            cell = load(&cells_of(self.queue)[i])
            waiting += is_waiting(cell)
            empty += cell == EMPTY or cell == SEALED
        count[0] = waiting
        return empty > 0 and waiting < limit_of(self.queue, self.size)

    def _end(self):
        """Deletes a queue that this process owns, which a forked child does not.

        It frees at once the items that this process can read. The sweep deals with the others.
        """
        cdef Delivery delivery
        if not self.queue or self.session.dead or self.session.owner != incarnation or not self._is_ours:
            return
        if self._reference.error is not None or load(&self.queue.state) == DELETED:
            return
        shut_down(self.session.t, self.queue)
        while (delivery := self.try_take(ALONE)) is not None:
            delivery.discard()
        delete_queue(self.session.t, self.queue, self.size)
