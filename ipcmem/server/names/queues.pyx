"""What the server does to queues, topics and services, and what it can tell of them."""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from ipcmem.ledger.call_steps cimport Envelope, drop_request, envelope_of, is_awaited
from ipcmem.ledger.layout cimport ARRIVING, BLOCKS, BLOCK_MASK, CLAIMED_SHIFT, CLIENT_WORDS, DELETED, DOOMED, EMPTY
from ipcmem.ledger.layout cimport ERASED, FILLED, KIND_SHIFT, MESSAGE, OPEN, PAGE_RECORDS, QUEUE, SEALED, TAKER_MASK
from ipcmem.ledger.layout cimport TOPIC, End, Message, QueueHeader, Tables, bit, cells_of, checked_list, checked_size
from ipcmem.ledger.layout cimport coarse_milliseconds, entries_of, is_waiting, keeps_failures, kind_of, limit_of, load
from ipcmem.ledger.layout cimport MAILBOX, SERVICE, lowest_bit, message_of, name_of, size_of, with_sequence
from ipcmem.ledger.queue_steps cimport acknowledge, age_of, cancel_reservation, delete_queue, fail_delivery, fill_cell
from ipcmem.ledger.queue_steps cimport find_empty, give_back
from ipcmem.ledger.server_steps cimport set_parked, unseal
from ipcmem.ledger.steps cimport add_one, leave_waiters, subtract_one
from ipcmem.server.ledger cimport Ledger


@cython.final
@cython.no_gc
cdef class Queues:
    cdef Ledger ledger
    cdef Tables* t

    def __init__(self, Ledger ledger):
        self.ledger, self.t = ledger, ledger.t

    cdef QueueHeader* find(self, uint32_t index, uint64_t kind) except? NULL:
        if index >= BLOCKS or not self.ledger.exists(index):
            return NULL
        return <QueueHeader*>self.ledger.container(index, kind)

    cdef inline uint64_t size(self, uint32_t index, QueueHeader* queue) noexcept:
        return checked_size(queue, self.ledger.key_at(index))

    # Before writing to a queue, count ourselves in, so that its block cannot become something else.
    cdef QueueHeader* enter(self, uint32_t index, uint64_t generation, uint64_t kind=QUEUE) except? NULL:
        if index >= BLOCKS or not self.ledger.exists(index) or not add_one(self.t, index, generation):
            return NULL
        cdef QueueHeader* queue = self.find(index, kind)
        if not queue:
            subtract_one(self.t, index, generation)
        return queue

    def all(self):
        """Yields the block and the generation of each queue."""
        cdef Ledger ledger = self.ledger
        cdef uint32_t group, index
        for group in range(ledger.groups_used):
            if ledger.has_containers(group) and size_of(ledger.notes.keys[group]) >= sizeof(QueueHeader):
                for index in range(group * 64, group * 64 + 64):
                    if self.find(index, QUEUE):
                        yield index, ledger.generation_at(index)

    def held_in(self, list pages):
        """The queues that those records name."""
        cdef uint32_t page, record
        cdef uint64_t word
        cdef dict found = {}
        for page in pages:
            for record in range(page * PAGE_RECORDS, (page + 1) * PAGE_RECORDS):
                word = load(&self.t.records[record])
                if kind_of(word) != ERASED and self.ledger.is_queue(word & BLOCK_MASK):
                    found[word & BLOCK_MASK] = self.ledger.generation_at(word & BLOCK_MASK)
        return found.items()

    def reap_taker(self, uint32_t index, uint64_t generation, uint32_t number):
        """Undoes a dead client's part in a queue, and finishes a deletion that it may have begun.

        Returns how many items that dropped, whether to dead letters, and whether any was on its way there before.
        """
        cdef QueueHeader* queue = self.enter(index, generation)
        if not queue:
            return 0, False, False
        cdef uint64_t i, cell, dropped = 0, size = self.size(index, queue), sequence = load(&queue.sequence)
        cdef bint has_doomed = False  # the client may have died without saying so
        cdef list claims = []
        leave_waiters(&queue.items, number)
        leave_waiters(&queue.room, number)
        for i in range(size):
            cell = load(&cells_of(queue)[i])
            has_doomed |= cell & TAKER_MASK == DOOMED
            if cell & TAKER_MASK != number + 1:
                continue
            if cell & FILLED:
                claims.append((-age_of(cell, sequence), i, cell))
            else:
                cancel_reservation(self.t, queue, i, cell)
        for _, i, cell in sorted(claims):  # oldest first, since a reader may take each at once
            dropped += fail_delivery(self.t, queue, size, i, cell, True)
        if load(&queue.role) == SERVICE:
            self.drop_unwanted(queue, size, number)
        cdef bint has_dead_letters = keeps_failures(queue)
        if load(&queue.state) == DELETED:
            self.delete(index, generation, False)
        subtract_one(self.t, index, generation)
        return dropped, has_dead_letters, has_doomed

    # The requests of that dead client, and of any before it. A server would drop them too, but there may be none.
    # A message stays as it is while its cell does, and the drop fails if that has changed.
    cdef drop_unwanted(self, QueueHeader* service, uint64_t size, uint32_t number):
        cdef uint64_t i, cell
        cdef Message* message
        for i in range(size):
            cell = load(&cells_of(service)[i])
            message = <Message*>self.find(message_of(cell), MESSAGE) if is_waiting(cell) else NULL
            if message and not self.is_wanted(envelope_of(message, self.ledger.extent_at(message_of(cell)))[0], number):
                drop_request(self.t, service, i, cell)

    cdef bint is_wanted(self, Envelope envelope, uint32_t dead) except -1:
        cdef uint32_t index = envelope.mailbox & BLOCK_MASK
        cdef QueueHeader* mailbox = self.find(index, QUEUE)
        if not mailbox or self.ledger.generation_at(index) != envelope.mailbox >> KIND_SHIFT:
            return False
        return load(&mailbox.owner) != dead + 1 and is_awaited(mailbox, self.size(index, mailbox), &envelope)

    def owner(self, uint32_t index):
        """That client's number, or None."""
        cdef QueueHeader* queue = self.find(index, QUEUE)
        return load(&queue.owner) - 1 if queue and load(&queue.owner) else None

    def delete(self, uint32_t index, uint64_t generation, bint topic):
        """A queue's own dead letters go with it."""
        self.delete_one(index, generation, topic)
        if letters := self.own_letters(index, generation):
            self.delete_one(letters[0], letters[1], False)

    cdef delete_one(self, uint32_t index, uint64_t generation, bint topic):
        cdef QueueHeader* queue = self.enter(index, generation, TOPIC if topic else QUEUE)
        if queue:
            delete_queue(self.t, queue, 0 if topic else self.size(index, queue))
            subtract_one(self.t, index, generation)

    cpdef tuple own_letters(self, uint32_t index, uint64_t generation):
        """The block and the generation of that queue's own dead letters, or None."""
        cdef QueueHeader* queue = self.find(index, QUEUE)
        cdef uint64_t name = load(&queue.dead_letter) if queue else 0
        cdef QueueHeader* letters = self.find(name & BLOCK_MASK, QUEUE) if name else NULL
        if letters and load(&letters.source) == name_of(index, generation):
            return name & BLOCK_MASK, name >> KIND_SHIFT
        return None

    def kind_of(self, uint32_t index):
        cdef QueueHeader* queue = self.find(index, QUEUE)
        if queue and load(&queue.source):
            return "own letters"
        return {SERVICE: "service", MAILBOX: "mailbox"}.get(load(&queue.role) if queue else 0, "queue")

    def is_deleted(self, uint32_t index, bint topic):
        cdef QueueHeader* queue = self.find(index, TOPIC if topic else QUEUE)
        return queue != NULL and load(&queue.state) == DELETED

    def subscribers(self, uint32_t index):
        """The blocks of a topic's subscribers' queues."""
        cdef QueueHeader* topic = self.find(index, TOPIC)
        cdef uint64_t i, cell
        found = []
        for i in range(self.size(index, topic) if topic else 0):
            cell = load(&cells_of(topic)[i])
            if cell and self.ledger.generation_at(cell & BLOCK_MASK) == cell >> KIND_SHIFT:
                found.append(cell & BLOCK_MASK)
        return found

    def census(self, uint32_t index, list parked):
        """A queue's figures by name, or None if it is gone. Clients are given by their numbers."""
        cdef QueueHeader* queue = self.find(index, QUEUE)
        if not queue:
            return None
        cdef uint64_t i, cell, taken, size = self.size(index, queue), now = coarse_milliseconds()
        cdef uint64_t target = load(&queue.dead_letter)
        messages, claims = list(parked), []
        for i in range(size):
            cell, taken = load(&cells_of(queue)[i]), load(&cells_of(queue)[2 * size + i])
            if is_waiting(cell):
                messages.append(message_of(cell))
            elif cell & FILLED and cell & TAKER_MASK < ARRIVING:
                taken = (coarse_milliseconds() - taken) % bit(CLAIMED_SHIFT) * (with_sequence(cell, taken) == taken)
                claims.append(((cell & TAKER_MASK) - 1, taken / 1000.0))
        nbytes, first_put = self.weigh(messages, now)
        return dict(
            maxsize=limit_of(queue, size),
            shut_down=load(&queue.state) != OPEN,
            waiting=len(messages),
            nbytes=nbytes,
            oldest_age=(now - <uint64_t>first_put) / 1000.0,
            puts=load(&queue.puts),
            gets=load(&queue.gets),
            redeliveries=load(&queue.redeliveries),
            dropped=load(&queue.dropped),
            owner=self.owner(index),
            dead_letter=f"{target & BLOCK_MASK}.{target >> KIND_SHIFT}" if target else None,
            claims=claims,
            waiting_to_get=waiters_of(&queue.items),
            waiting_to_put=waiters_of(&queue.room),
        )

    # The bytes of those messages and of what they list, each block once, and the earliest time of a put.
    # With a `pool`, only its bytes count.
    cpdef tuple weigh(self, list messages, uint64_t first_put=0, uint32_t pool=0):
        cdef Ledger ledger = self.ledger
        cdef uint32_t index, block
        cdef uint64_t i, nbytes = 0
        cdef Message* message
        ledger.visit += 1
        for index in messages:
            if message := <Message*>self.find(index, MESSAGE):
                nbytes += ledger.extent_at(index) * (pool in (0, ledger.message_pool))
                first_put = min(first_put, load(&message.put_at) or first_put)
                for i in range(checked_list(message, ledger.key_at(index))):
                    block = load(&entries_of(message)[i].index) & BLOCK_MASK
                    if ledger.is_new(block):
                        nbytes += ledger.extent_at(block) * (pool in (0, ledger.key_at(block) >> 8))
        return nbytes, first_put

    # The steps by which `DeadLetters` moves an item. Each can be repeated after a crash.

    def doomed(self, uint32_t index, uint64_t own_generation):
        """Oldest first, each such item's place, cell, message and dead-letter queue; the last two with generations."""
        cdef bint is_same = self.ledger.generation_at(index) == own_generation
        cdef QueueHeader* queue = self.find(index, QUEUE) if is_same else NULL
        cdef uint64_t i, cell, generation, target = load(&queue.dead_letter) if queue else 0
        if queue and load(&queue.source):
            target = name_of(index, own_generation)
        found = []
        for i in range(self.size(index, queue) if target else 0):
            cell = load(&cells_of(queue)[i])
            if cell & (FILLED | TAKER_MASK) != FILLED | DOOMED:
                continue
            generation = self.ledger.generation_at(message_of(cell))
            if load(&cells_of(queue)[i]) == cell:
                letter = i, cell, (message_of(cell), generation), (target & BLOCK_MASK, target >> KIND_SHIFT)
                found.append((-age_of(cell, load(&queue.sequence)), letter))
        return [letter for _, letter in sorted(found)]

    def vacate(self, uint32_t index, uint64_t generation, uint64_t place, uint64_t cell):
        cdef QueueHeader* queue = self.enter(index, generation)
        if queue:
            if place < self.size(index, queue):
                acknowledge(self.t, queue, place, cell)
            subtract_one(self.t, index, generation)

    def place(self, uint32_t index, uint64_t generation, uint32_t message, uint64_t message_generation):
        """Puts it where no reader can take it yet. Returns whether it is there, or None if it never can be."""
        cdef QueueHeader* queue = self.enter(index, generation)
        if not queue:
            return None
        cdef uint64_t i, cell, size = self.size(index, queue), sealed = 0
        cdef int64_t empty
        cdef bint is_there = False
        for i in range(size):
            cell = load(&cells_of(queue)[i])
            is_there |= cell & TAKER_MASK == ARRIVING and message_of(cell) == message
            if cell == SEALED and load(&queue.source) and load(&queue.state) != DELETED:
                unseal(queue, i)
            else:
                sealed += cell == SEALED
        if not is_there and (empty := find_empty(queue, size)) >= 0:
            is_there = fill_cell(self.t, queue, size, empty, EMPTY, message, message_generation, ARRIVING)
        subtract_one(self.t, index, generation)
        return None if sealed == size else is_there

    def announce(self, uint32_t index, uint64_t generation, uint64_t parked, bint release):
        """Says how many are still to come. First, with `release`, it lets readers take those that are there."""
        cdef QueueHeader* queue = self.enter(index, generation)
        cdef uint64_t i, cell
        if not queue:
            return
        for i in range(self.size(index, queue) * release):
            cell = load(&cells_of(queue)[i])
            if cell & TAKER_MASK == ARRIVING:
                give_back(self.t, queue, i, cell, False)
        set_parked(self.t, queue, parked)
        subtract_one(self.t, index, generation)

    def discard_waiting(self, uint32_t index, uint64_t generation):
        """Returns how many."""
        cdef QueueHeader* queue = self.enter(index, generation)
        cdef uint64_t i, cell, count = 0
        if queue:
            for i in range(self.size(index, queue)):
                cell = load(&cells_of(queue)[i])
                count += is_waiting(cell) and acknowledge(self.t, queue, i, cell)
            subtract_one(self.t, index, generation)
        return count

    def target(self, uint32_t index):
        """The block and the generation of a queue's dead-letter queue, or None."""
        cdef QueueHeader* queue = self.find(index, QUEUE)
        cdef uint64_t name = load(&queue.dead_letter) if queue else 0
        return (name & BLOCK_MASK, name >> KIND_SHIFT) if name else None

    def letters_in(self, uint32_t index, uint64_t generation):
        """The messages in the cells of a dead-letter queue, and whether somebody is reading it.

        One that a program has chosen is taken to have a reader if it ever had one.
        """
        cdef QueueHeader* queue = self.find(index, QUEUE)
        cdef uint64_t i, cell
        cdef list messages = []
        if not queue or self.ledger.generation_at(index) != generation:
            return messages, False
        cdef bint is_read = waiters_of(&queue.items) or (load(&queue.gets) and not load(&queue.source))
        for i in range(self.size(index, queue)):
            cell = load(&cells_of(queue)[i])
            if cell & FILLED:
                messages.append(message_of(cell))
                is_read |= not is_waiting(cell)
        return messages, is_read


cdef list waiters_of(End* end):
    cdef uint64_t i, waiters
    cdef list found = []
    for i in range(min(load(&end.used), <uint64_t>CLIENT_WORDS)):
        waiters = load(&end.waiters[i])
        while waiters:
            found.append(i * 64 + lowest_bit(waiters))
            waiters &= waiters - 1
    return found
