# What one process keeps for one daemon: its records, its references and its mappings.

# Changes inside fork() itself. A child runs destructors before any Python hook, and until `Heir.inherit` the
# records that they know of are still the parent's.
cdef uint64_t incarnation = 0


def current_incarnation():
    return incarnation


cdef double COLLECT_PAUSE = 100e-6  # asking the driver at every new reference would slow a stream of items by a tenth


cdef struct Ref:
    Ref* before
    Ref* after
    PyObject* reference
    uint64_t generation
    uint32_t block
    uint32_t record
    uint32_t heir_record
    bint held  # `record` is ours and the count includes us
    uint64_t owner  # the incarnation that `record` belongs to
    uint64_t heir  # and `heir_record`
    bint needs_cuda  # its bytes are mapped through CUDA, so they would be of no use to such a child


cdef class Session:
    """A client of one daemon. The subclass does the talking: `_more_pages`, `_map`, `_file_of`, `_pin`, `_land`."""

    cdef Tables* t
    cdef readonly bytes identity
    cdef bytes path
    cdef readonly dict mappings  # by 2 * segment + readonly
    cdef readonly list fencers
    # These two are present before any mapping has a device address.
    cdef public Fencer fencer  # the wide one, for sends; it watches until it has a stream
    cdef public Fencer watcher  # for releases
    cdef dict beyond_torch  # by block: the generation whose address others than torch have had
    cdef public bint dead
    cdef public bint orphaned  # its daemon is known to have ended
    cdef public str failure  # why it is dead, if not because the daemon has stopped
    cdef public int doorbell  # an eventfd that wakes the background thread
    cdef readonly list parents  # in a forked child: the links and doorbells that are still to be closed
    cdef public bint dozing  # that thread waits with no timeout
    cdef readonly size_t draining  # releases and claims that wait for a fence
    cdef double collected_at
    cdef public object fences
    cdef list claims
    cdef dict waits  # by the address of an End: how many of our threads and tasks wait there
    cdef dict copiers  # by GPU
    cdef readonly dict built_in_pools  # for copies: by GPU, and -1 for the host
    cdef public uint64_t taker  # this client's number plus one
    cdef uint64_t owner  # the incarnation that the records belong to
    cdef Ref refs  # the head of a ring
    cdef readonly size_t ref_count
    cdef uint32_t* spare  # erased records
    cdef uint32_t* tickets  # records that held a ticket when we last looked
    cdef size_t spare_count, ticket_count
    cdef readonly size_t record_count

    def __cinit__(self):
        self.refs.before = self.refs.after = &self.refs
        self.owner = incarnation
        self.mappings, self.fencers, self.claims, self.doorbell = {}, [], [], -1
        self.copiers, self.built_in_pools, self.waits, self.beyond_torch, self.parents = {}, {}, {}, {}, []

    def __init__(self, int ledger_fd, bytes identity, bytes path):
        if len(identity) != 16 or self.t:
            raise ValueError("a session is set up once, with an identity of 16 bytes")
        self.t = <Tables*>map_sparse(ledger_fd, sizeof(Tables))
        self.identity, self.path = identity, path

    def __dealloc__(self):
        free(self.spare)
        free(self.tickets)
        if self.t:
            munmap(self.t, sizeof(Tables))

    cpdef int check_alive(self) except -1:
        if self.dead:
            stopped = f"the daemon at ipc://{self.path.decode(errors='replace')} has stopped"
            raise DaemonUnavailable(self.failure or stopped)
        return self.check_owner()

    cdef inline int check_owner(self) except -1:
        if self.owner != incarnation:
            raise DaemonUnavailable("this process was forked, and has not become a client of its own")
        return 0

    cdef inline Signal* bell(self) noexcept:
        return &self.t.bells[(self.taker - 1) % CLIENTS]

    # Records

    def add_pages(self, pages):
        cdef uint32_t page
        for page in pages:
            self.add_records(page % PAGES * PAGE_RECORDS, PAGE_RECORDS)

    cdef int grow_lists(self, size_t count) except -1:
        cdef uint32_t* grown
        grown = <uint32_t*>realloc(self.spare, (self.record_count + count) * sizeof(uint32_t))
        if grown:
            self.spare = grown
            grown = <uint32_t*>realloc(self.tickets, (self.record_count + count) * sizeof(uint32_t))
        if not grown:
            raise MemoryError
        self.tickets = grown
        self.record_count += count
        return 0

    cdef int add_records(self, uint32_t first, uint32_t count) except -1:
        cdef uint32_t record
        self.grow_lists(count)
        for record in reversed(range(first, first + count)):
            if kind_of(load(&self.t.records[record])) == ERASED:
                self.return_record(record)
        return 0

    # After this, `take_record` is good for one record, until Python code runs again.
    cdef inline int reserve_record(self) except -1:
        while not self.spare_count:
            self.recover_tickets()
            # Growing while most tickets are still out keeps the cost of that scan constant per ticket.
            if self.spare_count <= self.ticket_count // 4 and not (self.dead and self.spare_count):
                self._more_pages()
        return 0

    cdef inline uint32_t take_record(self) noexcept:
        self.spare_count -= 1
        return self.spare[self.spare_count]

    cdef inline void return_record(self, uint32_t record) noexcept:
        self.spare[self.spare_count] = record
        self.spare_count += 1

    cdef void recover_tickets(self) noexcept:
        cdef size_t i, kept = 0
        for i in range(self.ticket_count):
            if kind_of(load(&self.t.records[self.tickets[i]])) == ERASED:
                self.return_record(self.tickets[i])
            else:
                self.tickets[kept] = self.tickets[i]
                kept += 1
        self.ticket_count = kept

    # References

    cdef inline void link(self, Ref* ref) noexcept:
        ref.before, ref.after, ref.held, ref.owner = &self.refs, self.refs.after, True, incarnation
        ref.after.before = self.refs.after = ref
        self.ref_count += 1

    cdef inline void unlink(self, Ref* ref) noexcept:
        ref.before.after = ref.after
        ref.after.before = ref.before
        ref.held = False
        self.ref_count -= 1

    cdef Reference new_reference(self):
        self.check_owner()
        if self.draining and monotonic() > self.collected_at + COLLECT_PAUSE:
            self.collect()
        cdef Reference reference = Reference.__new__(Reference)
        reference.session = self
        reference.ref.reference = <PyObject*>reference
        self.reserve_record()
        return reference

    cdef Reference allocate(self, uint32_t key):
        cdef Reference reference = self.new_reference()
        cdef uint32_t record = self.take_record()
        cdef int64_t block = allocate(self.t, key, record, &reference.ref.generation)
        if block < 0:
            block = borrow(self.t, key, record, &reference.ref.generation)
        if block < 0:
            self.return_record(record)
            return None
        reference.ref.block, reference.ref.record = block, record
        self.link(&reference.ref)
        return reference

    cpdef Reference acquire(self, uint32_t block, uint64_t generation):
        """A new reference to that generation of the block, or None if it is over."""
        cdef Reference reference = self.new_reference()
        cdef uint32_t record = self.take_record()
        block &= BLOCK_MASK
        if not acquire(self.t, record, HELD, block, generation):
            self.return_record(record)
            return None
        reference.ref.block, reference.ref.generation, reference.ref.record = block, generation, record
        self.link(&reference.ref)
        return reference

    def is_live(self, uint32_t block, uint64_t generation):
        cdef uint64_t word = load(&self.t.blocks[block & BLOCK_MASK].word)
        return is_live(word) and generation_of(word) == generation

    # Fences

    cpdef collect(self):
        """Drops the references, and acknowledges the claims, whose fence has passed."""
        self.check_owner()
        self.collected_at = monotonic()
        for fencer in self.fencers:
            (<Fencer>fencer).collect()
        if self.claims:
            collect_claims(self)

    cdef void rouse(self) noexcept:
        cdef uint64_t one = 1
        if self.dozing:
            self.dozing = write(self.doorbell, &one, sizeof(one)) < 0

    cpdef bint wait_for_fence(self, uint64_t fence, double until) except -1:
        cdef Outcome outcome = outcome_of(self.t, fence)
        cdef double started = monotonic()
        cdef Fencer own
        while outcome == PENDING:
            own = self.keep_own_promise(fence, until)
            if own is not None and own.watches:
                own.poll()
                if (outcome := outcome_of(self.t, fence)) == PENDING:
                    with nogil:
                        pause_after(monotonic() - started)
            else:
                with nogil:
                    outcome = watch_fence(self.t, fence, started, min(until, monotonic() + 0.02))
            if outcome == PENDING:
                self.check_alive()
                PyErr_CheckSignals()
                if monotonic() >= until:
                    return False
        if outcome == FAILED:
            raise IncompleteBuffer(
                "the GPU work that was writing this buffer never finished: its sender died or its kernel faulted"
            )
        return True

    # Returns the fence's fencer, if that is ours.
    cdef Fencer keep_own_promise(self, uint64_t fence, double until):
        cdef Fencer fencer
        for fencer in self.fencers:
            if fencer.index == fence >> COUNTER_SHIFT:
                if value_of(fence) > fencer.issued:
                    fencer.flush()
                if value_of(fence) > fencer.issued and until > monotonic() and thread_captures():
                    raise RuntimeError("cannot wait for this process's own GPU work during a graph capture")
                return fencer
        return None

    # What covers a send that names no stream. The references are those of its whole item.
    cdef tuple default_fences(self, list references, bint is_wide):
        if in_stream_callback():
            return ((self.watcher if self.fencer.watches else self.fencer).fence_to_send(),)
        if torch_streams.has_joined_nccl and not is_wide:
            order = self.fences.order_for(references)
            if not order.is_wide:
                return order.fences()
        if self.fencer.watches:
            self.fences.side_stream()
        return (self.fencer.fence_to_send(),)

    def write_counter(self, uint32_t index, uint64_t promised, uint64_t reached):
        """Plays the GPU's part, for tests of the fence logic. Returns the fence for `promised`."""
        store(&self.t.counters[index % COUNTERS].promised, promised)
        store(&self.t.counters[index % COUNTERS].reached, reached)
        return <uint64_t>index << COUNTER_SHIFT | promised

    # Mappings

    cdef Mapping mapping(self, uint32_t segment, bint readonly):
        mapping = self.mappings.get(2 * <uint64_t>segment + readonly)
        return <Mapping?>(self._map(segment, readonly) if mapping is None else mapping)

    def pop_unused_mappings(self):
        """Forgets and returns the mappings that no reference needs, in one step that no thread can split."""
        cdef set used = set()
        cdef list keys = list(self.mappings), unused = []
        cdef Ref* ref = self.refs.after
        if self.draining:
            return unused
        while ref != &self.refs:
            used.add(self.t.blocks[ref.block].segment)
            ref = ref.after
        for key in keys:
            if key >> 1 not in used and key in self.mappings:
                unused.append(self.mappings.pop(key))
        return unused
