"""A queue of any length, as a chain of bounded ones. An item that a reader is loading is in nobody's way.

The chain is a queue whose cells hold the links, which are looked at and never taken. A writer that finds the newest
full appends another, and shuts it down. Readers take from the oldest that has an item, and unlink those that are
drained. Whoever looks at the chain first finishes what a dead process may have left half done, so nobody waits.
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc
from ipcmem.client.channels.channel cimport MAX_SIZE, Channel, bare_queue, new_channel, note_sent, stamp
from ipcmem.client.channels.inbox cimport Delivery, Inbox
from ipcmem.client.channels.waiting cimport FEWER, ITEM, NEXT, Want, Wish, await_wishes
from ipcmem.client.references.base_session cimport BaseSession
from ipcmem.client.references.reference cimport Reference, reference_to
from ipcmem.ledger.layout cimport EMPTY, OPEN, Tables, cells_of, generation_of, is_waiting, load, message_of
from ipcmem.ledger.queue_steps cimport ALONE, Found, acknowledge, age_of, cancel_reservation, count_unread, fill_cell
from ipcmem.ledger.queue_steps cimport find_oldest, has_taker, has_waiting, put, reserve, seal, take_found

from ipcmem.errors import PoolExhausted

cdef enum:
    LINKS = 1024  # enough for about as many items as the ledger has blocks
    FIRST_SIZE = 64


def new_chain(BaseSession session, uint64_t maxsize=0):
    return Chain(new_channel(session, LINKS, 0), maxsize)


@cython.no_gc_clear
cdef class Chain(Channel):
    cdef list front  # the links that readers have begun, and the next; or all
    cdef Inbox newest
    cdef uint64_t between  # the items in the other links, which stay as they are while the last of the front does
    cdef uint64_t untouched  # the items that it had, unless it is the newest
    cdef public uint64_t maxsize  # or 0

    def __init__(self, Reference reference, uint64_t maxsize=0):
        Channel.__init__(self, reference)
        self.maxsize = maxsize
        self.look()

    def __reduce__(self):
        return Chain, (self.reference, self.maxsize)

    # Only the last link is left open, so no item can get in ahead of one that was put earlier.
    cdef look(self):
        cdef Inbox link
        while True:
            links, kept = self.links(), []
            for link, _, _ in links[:-1]:
                link.shut_down()
            for link, index, cell in links:
                if load(&link.queue.state) == OPEN or not seal(link.queue, link.size):
                    kept.append(link)
                else:
                    acknowledge(self.session.t, self.queue, index, cell)
            if kept and load(&(<Inbox>kept[-1]).queue.state) == OPEN:
                return self.see(kept)
            self.append(FIRST_SIZE)

    cdef append(self, uint64_t size):
        cdef Reference link = new_channel(self.session, size)
        if not put(self.session.t, self.queue, self.size, link.ref.block, link.ref.generation):
            raise PoolExhausted(f"this queue has reached its limit of about {LINKS * MAX_SIZE:,} items")

    # The queues, oldest first, each with its cell. Two scans must agree, or one could miss an older queue.
    cdef list links(self):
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
                return [(Inbox(reference), i, cell) for _, i, cell, reference in sorted(links)]
            before, links, sequence = cells, [], load(&self.queue.sequence)
            for i, cell in cells:  # if a cell is the same afterwards, it held that generation throughout
                generation = generation_of(load(&self.session.t.blocks[message_of(cell)].word))
                reference = reference_to(self.session, message_of(cell), generation)
                links.append((-age_of(cell, sequence), i, cell, reference))

    # All but the last are shut down, and have no empty cell.
    cdef see(self, list links):
        cdef Inbox link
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
        cdef Inbox link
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
            self.look()

    cpdef bint full(self) except -1:
        return self.maxsize and self.qsize() >= self.maxsize

    def empty(self):
        cdef Inbox link
        cdef bint is_open
        self.check()
        while True:
            is_open = load(&(<Inbox>self.front[-1]).queue.state) == OPEN
            for link in self.front:
                if has_waiting(link.queue, link.size):
                    return False
            if is_open:
                return True
            self.look()

    cpdef void herald(self) noexcept:
        self.newest.herald()

    cpdef bint send(self, Reference message, double until) except -1:
        return self.place(message, until) is not None

    # Reserve, and then count: of writers who do so at once, the last sees all the others.
    cpdef tuple place(self, Reference message, double until):
        """Sends it, and returns where it is. Returns None if there is no room in time."""
        cdef Inbox link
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
                if load(&link.queue.state) == OPEN:  # and stays so until there is a next: no reader must need memory
                    self.append(min(max(2 * self.qsize(), <uint64_t>FIRST_SIZE), <uint64_t>MAX_SIZE))
                self.look()
                continue
            try:
                stamp(message)
                if (not self.maxsize or self.qsize() <= self.maxsize) and fill_cell(
                    t, link.queue, link.size, index, taker, message.ref.block, message.ref.generation
                ):
                    note_sent(message)
                    place, index = (link.reference.name, index, message.name), -1
                    return place
            finally:
                if index >= 0:
                    cancel_reservation(t, link.queue, index, taker)

    def still_waits(self, tuple place):
        """Whether no reader has taken the item that `place` put there. Its message may live on for other reasons."""
        cdef uint64_t cell, index = place[1]
        cdef Reference reference = reference_to(self.session, place[0][0], place[0][1])
        if reference is None:
            return False
        cell = load(&cells_of(bare_queue(reference).queue)[index])
        return is_waiting(cell) and message_of(cell) == place[2][0] and self.session.is_live(place[2][0], place[2][1])

    # Find, look at the older links again, and only then take: a writer may have filled one late, and then this one.
    def take(self, double until):
        cdef Delivery delivery = Delivery.__new__(Delivery)
        cdef Inbox link
        cdef Found found
        cdef list front
        cdef bint is_open
        cdef Py_ssize_t i
        while True:
            self.check()
            front = self.front
            is_open = load(&(<Inbox>front[-1]).queue.state) == OPEN
            for i, link in enumerate(front):
                if find_oldest(link.queue, link.size, &found) or found.index >= 0:
                    if found.index >= 0 and not any_has_waiting(front, i):
                        if take_found(link.queue, link.size, self.session.taker, ALONE, &found):
                            if link.hold_taken(delivery, ALONE, &found) is not None:
                                return delivery
                    break
                if link.is_drained():
                    self.look()
                    break
            else:
                if not is_open:
                    self.look()
                elif not self.await_links(NEXT, until):
                    return None

    def await_item(self, double until):
        """Waits for a nap at most."""
        cdef Inbox link
        self.check()
        if any([link.is_drained() for link in self.front]):
            self.look()
        if self.empty():
            self.await_links(NEXT, until)

    # An item can come back to any link that still has a taker. Returns False if the time is up.
    cdef bint await_links(self, Want want, double until) except -1:
        cdef Inbox link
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
            return await_wishes(self.session, wishes, count, &self.patience[want == FEWER], until)
        finally:
            free(wishes)


cdef inline bint any_has_waiting(list links, Py_ssize_t count) noexcept:
    for i in range(count):
        if has_waiting((<Inbox>links[i]).queue, (<Inbox>links[i]).size):
            return True
    return False
