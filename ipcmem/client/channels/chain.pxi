# The native half of `Chain`: a queue whose cells hold queues, which are looked at and never taken.

@cython.no_gc_clear
cdef class Chain(Channel):
    """The subclass supplies `_grow`, and `_look`, which calls `_see`."""

    cdef list front  # the links that readers have begun, and the next; or all
    cdef Reader newest
    cdef uint64_t between  # the items in the other links, which stay as they are while the last of the front does
    cdef uint64_t untouched  # the items that it had, unless it is the newest
    cdef public uint64_t _maxsize  # or 0

    def _links(self):
        """The queues, oldest first, each with its cell. Two scans must agree, or one could miss an older queue."""
        cdef uint64_t i, cell, sequence
        cdef list links, cells, before = None
        self.check()
        while True:
            cells = []
            for i in range(self.size):
                cell = load(&cells_of(self.queue)[i])
                if cell != EMPTY:
                    cells.append((i, cell))
            if cells == before:
                return [link[1:] for link in sorted(links, key=operator.itemgetter(0), reverse=True)]
            before, links, sequence = cells, [], load(&self.queue.sequence)
            for i, cell in cells:  # if a cell is the same afterwards, it held that generation throughout
                generation = generation_of(load(&self.session.t.blocks[message_of(cell)].word))
                reference = self.session.acquire(message_of(cell), generation)
                links.append((age_of(cell, sequence), reference, i, cell))

    def _append(self, Reference queue):
        return put(self.session.t, self.queue, self.size, queue.ref.block, queue.ref.generation)

    def _unlink_if_drained(self, Channel link, uint64_t index, uint64_t cell):
        if load(&link.queue.state) == OPEN or not seal(link.queue, link.size):
            return False
        acknowledge(self.session.t, self.queue, index, cell)
        return True

    def _see(self, list links):
        """All but the last are shut down, and have no empty cell."""
        cdef Reader link
        cdef Py_ssize_t i, begun = 0
        cdef list counts = []
        for i, link in enumerate(links[:-1]):
            counts.append(count_unread(link.queue, link.size))
            if has_taker(link.queue, link.size):
                begun = i + 1
        cdef list front = links[:begun + 2]  # the first without a taker may only be between two
        cdef uint64_t between = sum(counts[len(front):])
        cdef uint64_t untouched = max(counts[len(front) - 1], 1) if len(front) < len(links) else 0
        self.front, self.newest, self.between, self.untouched = front, links[-1], between, untouched

    cpdef uint64_t qsize(self) except? 0:
        """The items that wait, or are just being put. Those that readers are loading are left out."""
        cdef Reader link
        cdef uint64_t total, last = 0
        self.check()
        while True:
            total = self.between
            for link in self.front:
                last = count_unread(link.queue, link.size)
                total += last
            if link is not self.newest:
                total += count_unread(self.newest.queue, self.newest.size)
            if last >= self.untouched and load(&self.newest.queue.state) == OPEN:
                return total
            self._look()

    cpdef bint full(self) except -1:
        return self._maxsize and self.qsize() >= self._maxsize

    def empty(self):
        cdef Reader link
        cdef bint is_open
        self.check()
        while True:
            is_open = load(&(<Reader>self.front[-1]).queue.state) == OPEN
            for link in self.front:
                if has_waiting(link.queue, link.size):
                    return False
            if is_open:
                return True
            self._look()

    def _herald(self):
        self.newest.herald()

    cpdef bint _send(self, Reference message, double until) except -1:
        return self._place(message, until) is not None

    # Reserve, and then count: of writers who do so at once, the last sees all the others.
    cpdef tuple _place(self, Reference message, double until):
        """Sends it, and returns where it is. Returns None if there is no room in time."""
        cdef Reader link
        cdef Tables* t = self.session.t
        cdef uint64_t taker = self.session.taker
        cdef int64_t index
        while True:
            self.check()
            if self.full():
                if not self.await_links(FEWER, until):
                    return None
                continue
            link = self.newest
            index = reserve(link.queue, link.size, taker) if load(&link.queue.state) == OPEN else -1
            if index < 0:
                self._grow() if load(&link.queue.state) == OPEN else self._look()
                continue
            try:
                stamp(message)
                if (not self._maxsize or self.qsize() <= self._maxsize) and fill_cell(
                    t, link.queue, link.size, index, taker, message.ref.block, message.ref.generation
                ):
                    note_sent(message)
                    place, index = (link._reference.name, index, message.name), -1
                    return place
            finally:
                if index >= 0:
                    cancel_reservation(t, link.queue, index, taker)

    def _is_waiting(self, tuple place):
        """Whether no reader has taken the item that `_place` put there. Its message may live on for other reasons."""
        cdef Reader link = Reader.__new__(Reader)
        cdef uint64_t cell, index = place[1]
        cdef Reference reference = self.session.acquire(place[0][0], place[0][1])
        if reference is None:
            return False
        link.attach(reference, QUEUE)
        cell = load(&cells_of(link.queue)[index])
        return is_waiting(cell) and message_of(cell) == place[2][0] and self.session.is_live(*place[2])

    # Find, look at the older links again, and only then take: a writer may have filled one late, and then this one.
    def _take(self, double until):
        cdef Delivery delivery = Delivery.__new__(Delivery)
        cdef Reader link
        cdef Found found
        cdef list front
        cdef bint is_open
        cdef Py_ssize_t i
        while True:
            self.check()
            front = self.front
            is_open = load(&(<Reader>front[-1]).queue.state) == OPEN
            for i, link in enumerate(front):
                if find_oldest(link.queue, link.size, &found) or found.index >= 0:
                    if found.index >= 0 and not any_has_waiting(front, i):
                        if take_found(link.queue, link.size, self.session.taker, ALONE, &found):
                            if link.hold_taken(delivery, ALONE, &found) is not None:
                                return delivery
                    break
                if link.is_drained():
                    self._look()
                    break
            else:
                if not is_open:
                    self._look()
                elif not self.await_links(NEXT, until):
                    return None

    def _await_item(self):
        """Sleeps until a get may succeed, or for a short while."""
        cdef Reader link
        self.check()
        if any([link.is_drained() for link in self.front]):
            self._look()
        if self.empty():
            self.await_links(NEXT, monotonic() + NAP)

    # An item can come back to any link that still has a taker. Returns False if the time is up.
    cdef bint await_links(self, Want want, double until) except -1:
        cdef Reader link
        cdef list front = self.front
        cdef size_t i, count = len(front)
        cdef Wish* wishes = <Wish*>malloc(count * sizeof(Wish))
        if not wishes:
            raise MemoryError
        try:
            for i, link in enumerate(front):
                wishes[i] = link.wish(ITEM if want == NEXT and i < count - 1 else want)
                wishes[i].unread = count_unread(link.queue, link.size) if want == FEWER else 0
            if want == FEWER and not self.full():  # a reader came before that count
                return True
            return await_any(self.session, wishes, count, &self.patience[want == FEWER], until)
        finally:
            free(wishes)


cdef inline bint any_has_waiting(list links, Py_ssize_t count) noexcept:
    for i in range(count):
        if has_waiting((<Reader>links[i]).queue, (<Reader>links[i]).size):
            return True
    return False
