# One reference to one block, and the index that finds it again from an address.

cdef extern from "<search.h>" nogil:
    ctypedef int (*Compare)(const void*, const void*) noexcept nogil
    void* tsearch(const void*, void**, Compare)
    void* tfind(const void*, void**, Compare)
    void* tdelete(const void*, void**, Compare)

cdef extern from *:
    """
    #if PY_VERSION_HEX < 0x030D0000
    #define Py_IsFinalizing _Py_IsFinalizing
    #endif
    """
    bint Py_IsFinalizing()

# Spans of live blocks are equal or apart, so one order serves both comparisons below.
cdef struct Span:
    uintptr_t start
    uintptr_t end
    PyObject* hold

cdef void* spans = NULL


cdef int compare_spans(const void* left, const void* right) noexcept nogil:
    cdef uintptr_t a = (<Span*>left).start, b = (<Span*>right).start
    if a == b:
        a, b = <uintptr_t>left, <uintptr_t>right
    return (a > b) - (a < b)


cdef int compare_address(const void* address, const void* span) noexcept nogil:
    return (<uintptr_t>address >= (<Span*>span).end) - (<uintptr_t>address < (<Span*>span).start)


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Hold:
    """Keeps a block alive. A buffer, its aliases and all their views share one."""

    cdef Ref ref
    cdef readonly Holder holder  # may be None if there is an error
    cdef readonly object error  # why the bytes are out of reach, if they are
    cdef readonly tuple fences  # received, and not yet seen to pass
    cdef bint complete  # every fence that a reader must wait for has passed
    cdef Mapping writable, protected  # set once this process has had the address
    cdef Span spans[2]
    cdef readonly Fencer narrow
    cdef public bint mapped_by_user
    cdef Message* message  # if the block is one, and this process has it mapped
    cdef Queue* queue  # likewise

    def __dealloc__(self):
        self.forget_addresses()
        if self.narrow is not None:
            self.narrow.users -= 1
        if not self.ref.held:
            return
        self.holder.unlink(&self.ref)
        cdef Fencer fencer = self.fencer()
        if self.ref.owner != incarnation:
            if self.ref.heir == incarnation:
                drop(self.holder.t, self.ref.heir_record, self.ref.block, self.ref.generation)
        elif fencer is None:
            self.subtract()
            erase_record(self.holder.t, self.ref.record)
            self.holder.return_record(self.ref.record)
        elif not Py_IsFinalizing():  # CUDA may be half shut down; the daemon reaps the record
            fencer.drop_later(&self.ref)

    cdef inline void subtract(self) noexcept:
        cdef Tables* t = self.holder.t
        cdef uint32_t block = self.ref.block, key = load32(&t.blocks[block].key)
        if self.message:
            subtract_message(t, block, self.ref.generation, self.message, checked_list(self.message, key))
        elif self.queue:
            subtract_queue(t, block, self.ref.generation, self.queue, checked_size(self.queue, key))
        else:
            subtract_one(t, block, self.ref.generation)

    cdef void forget_addresses(self) noexcept:
        cdef int i
        for i in range(2):
            if self.spans[i].hold:
                tdelete(&self.spans[i], &spans, compare_spans)
                self.spans[i].hold = NULL

    cdef inline Block* block(self) noexcept:
        return &self.holder.t.blocks[self.ref.block]

    cdef inline int check(self) except -1:
        if self.error is not None:
            raise copy.copy(self.error)  # a traceback on the original would keep its frames alive
        return 0

    @property
    def place(self):
        """The block's pool id, segment, offset and size."""
        self.check()
        return self.block().key >> 8, self.block().segment, self.block().offset, size_of(self.block().key)

    @property
    def name(self):
        """The block and its generation."""
        return self.ref.block, self.ref.generation

    # GPU work can touch the block only through an address that CUDA knows and that this process has had.
    cpdef Fencer fencer(self):
        if (
            (self.writable is not None and self.writable.device_address)
            or (self.protected is not None and self.protected.device_address)
            or self.mapped_by_user
        ):
            return self.holder.fencer if self.narrow is None else self.narrow
        return None

    def use_fencer(self, Fencer fencer):
        """Narrows the fences to one stream. Work on an earlier such stream stays covered, by a twin."""
        cdef Hold twin
        self.check()
        if fencer is self.narrow:
            return
        if self.narrow is not None and self.fencer() is not None:
            twin = self.holder.acquire(self.ref.block, self.ref.generation)
            twin.narrow, twin.mapped_by_user = self.narrow, True
            twin.narrow.users += 1
            self.fences = self.pending_fences() + (self.narrow.fence_to_send(),)
        if self.narrow is not None:
            self.narrow.users -= 1
        self.narrow = fencer
        if fencer is not None:
            fencer.users += 1

    cpdef add_fences(self, tuple fences):
        self.fences = fences if self.fences is None else self.fences + fences
        self.complete = False

    cdef tuple pending_fences(self):
        cdef uint64_t fence
        if self.fences is None:
            return ()
        return tuple([fence for fence in self.fences if outcome_of(self.holder.t, fence) != PASSED])

    cdef tuple fences_to_send(self):
        cdef Fencer fencer = self.fencer()
        return self.pending_fences() if fencer is None else self.pending_fences() + (fencer.fence_to_send(),)

    cpdef bint wait(self, double until) except -1:
        self.check()
        if self.fences is not None and not self.complete:
            for fence in self.fences:
                if not self.holder.wait_for_fence(fence, until):
                    return False
            self.fences = None
        self.complete = True
        return True

    @property
    def ready(self):
        cdef uint64_t fence
        if self.error is not None or self.complete or self.fences is None or self.holder.dead:
            return True
        outcomes = [outcome_of(self.holder.t, fence) for fence in self.fences]
        return FAILED in outcomes or PENDING not in outcomes

    cpdef bint is_mapped(self, bint readonly):
        return self.error is not None or 2 * <uint64_t>self.block().segment + readonly in self.holder.mappings

    # Every access to the bytes comes through here.
    cpdef Mapping expose(self, bint readonly, bint indexed=True):
        cdef Mapping mapping = self.map(readonly, indexed)
        cdef bint waits
        if not self.complete:
            waits = mapping.device >= 0 and len(self.pending_fences()) > 0
            self.wait(1e300)
            if waits and self.holder.fencer is not None:
                self.holder.fencer.nudge(mapping.device)
        return mapping

    cdef inline Mapping map(self, bint readonly, bint indexed):
        self.check()
        cdef Mapping mapping = self.protected if readonly else self.writable
        if mapping is None:
            mapping = self.holder.mapping(self.block().segment, readonly)
            self.remember(mapping, readonly, indexed)
        if mapping.pinnable and find_contexts():
            self.holder._pin(mapping)
        return mapping

    cdef int remember(self, Mapping mapping, bint readonly, bint indexed) except -1:
        cdef Span* span = &self.spans[readonly]
        if indexed and not span.hold:
            span.start = mapping.address + self.block().offset
            span.end = span.start + min(size_of(self.block().key), mapping.size - self.block().offset)
            if not tsearch(span, &spans, compare_spans):
                raise MemoryError
            span.hold = <PyObject*>self
        if readonly:
            self.protected = mapping
        else:
            self.writable = mapping
        self.ref.needs_cuda = mapping.needs_cuda
        return 0


cdef Hold broken_hold(error):
    cdef Hold hold = Hold.__new__(Hold)
    hold.error = error
    return hold


cpdef tuple locate(uintptr_t address):
    """The hold on the block at an address, the offset in it and whether the mapping is read-only; or None."""
    cdef Span** node = <Span**>tfind(<void*>address, &spans, compare_address)
    if not node:
        return None
    cdef Span* span = node[0]
    cdef Hold hold = <Hold>span.hold
    cdef bint readonly = span == &hold.spans[1] and hold.protected.readonly
    cdef uintptr_t offset = address - span.start
    if hold.narrow is not None and has_rival(hold):
        hold = hold.holder.acquire(hold.ref.block, hold.ref.generation)
        hold.expose(readonly)
    return hold, offset, readonly


# An address does not tell which hold it came from. If they name different streams, only a wide fence is safe.
cdef bint has_rival(Hold hold) noexcept:
    cdef Ref* ref = hold.holder.refs.after
    while ref != &hold.holder.refs:
        if ref.block == hold.ref.block and (<Hold>ref.hold).narrow is not hold.narrow:
            return True
        ref = ref.after
    return False
