"""One reference to one block, and the way back to it from an address."""

cimport cython
from cpython.object cimport PyObject
from libc.math cimport INFINITY
from ipcmem.client.gpu.contexts cimport find_contexts
from ipcmem.client.references.addresses cimport compare_address, compare_spans, match_higher_use, match_lower_use
from ipcmem.client.references.addresses cimport tdelete, tfind, tsearch
from ipcmem.ledger.layout cimport BLOCK_MASK, HELD, Tables, bit, checked_list, checked_size, load, load32
from ipcmem.ledger.queue_steps cimport subtract_message, subtract_queue
from ipcmem.ledger.steps cimport FAILED, PASSED, PENDING, acquire, allocate, borrow, drop, erase_record, free_if_last
from ipcmem.ledger.steps cimport has_tag, lending_of, note_lent, outcome_of, subtract_one
from ipcmem.system.forking cimport incarnation

import copy
from ipcmem.errors import StaleBuffer

cdef extern from *:
    """
    #if PY_VERSION_HEX < 0x030D0000
    #define Py_IsFinalizing _Py_IsFinalizing
    #endif
    """
    bint Py_IsFinalizing()

cdef void* spans = NULL  # the root of the tree in addresses.pxd
cdef object reducer = None


cdef set_reducer(function):
    """How any pickler makes a ticket of a reference."""
    global reducer
    reducer = function


@cython.final
@cython.no_gc
cdef class Siblings:
    """The many references of one item. They are mostly dropped together, so only the last one issues a fence."""


@cython.final
@cython.no_gc
cdef class Sending:
    """References that are sent together, so that the same new fences serve them all."""

    def __cinit__(self, list references, bint is_wide):
        self.references, self.is_wide, self.issued = references, is_wide, {}


@cython.final
@cython.no_gc
@cython.freelist(128)
cdef class Reference:
    """Keeps a block alive, be it a buffer's, a message's or a queue's. A buffer's aliases and views share one."""

    def __dealloc__(self):
        self.forget_addresses()
        if self.narrow is not None:
            self.narrow.users -= 1
        if self.siblings is not None:
            self.siblings.alive -= 1
        if not self.ref.held:
            return
        self.session.unlink_ref(&self.ref)
        if self.ref.owner == incarnation:
            self.release()
        elif self.ref.heir == incarnation:
            drop(self.session.t, self.ref.heir_record, self.ref.block, self.ref.generation)

    cdef void release(self) noexcept:
        cdef Fencer fencer = self.fencer(), watcher = self.session.watcher
        cdef bint many = self.siblings is not None and watcher is not None
        cdef bint is_filling = self.filler is not None and outcome_of(self.session.t, self.filled) != PASSED
        if fencer is None and not is_filling:  # no GPU work can touch it
            self.subtract()
            erase_record(self.session.t, self.ref.record)
            self.session.return_record(self.ref.record)
        elif Py_IsFinalizing():  # CUDA may be half shut down; the daemon reaps the record
            return
        elif fencer is None:  # only our copy into it can
            self.filler.drop_after(&self.ref, self.filled)
        elif fencer is self.narrow and not is_filling:  # only its one stream can
            fencer.drop_after(&self.ref, fencer.fence())
        else:
            watcher.drop_after(&self.ref, watcher.promise() if many else watcher.fence())
        if many and not self.siblings.alive and not Py_IsFinalizing():
            watcher.flush()

    cdef void subtract(self) noexcept:
        cdef Tables* t = self.session.t
        cdef uint32_t block = self.ref.block, key = load32(&t.blocks[block].key)
        if self.message:
            subtract_message(t, block, self.ref.generation, self.message, checked_list(self.message, key))
        elif self.queue:
            subtract_queue(t, block, self.ref.generation, self.queue, checked_size(self.queue, key))
        else:
            subtract_one(t, block, self.ref.generation)

    def __reduce__(self):
        return reducer(self)

    cdef void forget_addresses(self) noexcept:
        remove_span(&self.spans[0])
        remove_span(&self.spans[1])

    cdef uint64_t lending(self) noexcept:
        return lending_of(self.session.t, self.ref.block, self.ref.generation)

    cdef void lend(self, uint64_t lending) noexcept:
        note_lent(self.session.t, self.ref.block, self.ref.generation, lending)

    cdef int raise_error(self) except -1:
        raise copy.copy(self.error)  # a traceback on the original would keep its frames alive

    @property
    def place(self):
        """The block's pool id, segment and offset, and how much of it is the buffer's."""
        self.check()
        return self.block().key >> 8, self.block().segment, self.block().offset, self.extent()

    @property
    def name(self):
        """The block and its generation."""
        return self.ref.block, self.ref.generation

    @property
    def is_tagged(self):
        """Whether the block is a queue, a topic or a message, whose bytes mean nothing to another daemon."""
        self.check()
        return load(&self.block().tag) >> 2 == self.ref.generation

    # GPU work can touch the block only through an address that CUDA knows and that this process has had.
    cpdef Fencer fencer(self):
        if (
            (self.writable is not None and self.writable.device_address)
            or (self.protected is not None and self.protected.device_address)
            or self.mapped_by_user
        ):
            return self.session.fencer if self.narrow is None else self.narrow
        return None

    @property
    def is_beyond_torch(self):
        """Whether work that torch knows nothing of may touch the block, through any reference."""
        return self.session is not None and self.session.beyond_torch.get(self.ref.block) == self.ref.generation

    cpdef note_beyond_torch(self):
        self.session.beyond_torch[self.ref.block] = self.ref.generation

    cpdef Reference twin(self, tuple fences):
        """Another reference, for which this process has done no work but what those fences cover."""
        self.check()
        cdef Reference twin = reference_to(self.session, self.ref.block, self.ref.generation)
        twin.fences, twin.is_value = self.pending_fences() + fences or None, self.is_value
        return twin

    cdef Reference shared_twin(self):
        cdef Reference twin = self.twin(())
        twin.is_value = False
        twin.use_fencer(self.narrow)
        return twin

    def end_if_last(self):
        """Frees the block if no other reference or ticket names it, and returns whether it has."""
        self.check()
        self.session.check_owner()
        if not self.ref.held or not free_if_last(self.session.t, self.ref.block, self.ref.generation):
            return False
        self.session.unlink_ref(&self.ref)
        erase_record(self.session.t, self.ref.record)
        self.session.return_record(self.ref.record)
        return True

    cpdef use_fencer(self, Fencer fencer):
        """Narrows the fences to one stream. Work on an earlier such stream stays covered, by a twin."""
        cdef Reference twin
        self.check()
        if fencer is self.narrow:
            return
        if self.narrow is not None and self.fencer() is not None:
            twin = reference_to(self.session, self.ref.block, self.ref.generation)
            twin.narrow, twin.mapped_by_user = self.narrow, True
            twin.narrow.users += 1
            self.fences = self.pending_fences() + (self.narrow.fence_to_send(),)
        if self.narrow is not None:
            self.narrow.users -= 1
        self.narrow = fencer
        if fencer is not None:
            fencer.users += 1
        for i in range(2):
            if self.spans[i].reference:
                remove_span(&self.spans[i])
                add_span(&self.spans[i], self)

    cpdef add_fences(self, tuple fences):
        self.fences = fences if self.fences is None else self.fences + fences
        self.complete = False

    cdef tuple pending_fences(self):
        cdef uint64_t fence
        if self.fences is None:
            return ()
        return tuple([fence for fence in self.fences if outcome_of(self.session.t, fence) != PASSED])

    cdef tuple fences_to_send(self, Sending sending):
        cdef Fencer fencer = self.fencer()
        if fencer is None:
            return self.pending_fences()
        if sending is None:
            sending = Sending([self], False)
        fences = sending.issued.get(fencer)
        if fences is None and fencer is self.narrow:
            fences = sending.issued[fencer] = (fencer.fence_to_send(),)
        elif fences is None:
            fences = sending.issued[fencer] = self.session.default_fences(sending.references, sending.is_wide)
        return self.pending_fences() + <tuple>fences

    cpdef bint wait(self, double until) except -1:
        self.check()
        if self.fences is not None and not self.complete:
            for fence in self.fences:
                if not self.session.wait_for_fence(fence, until):
                    return False
            self.fences = None
        self.complete = True
        return True

    @property
    def ready(self):
        cdef uint64_t fence
        if self.error is not None or self.complete or self.fences is None or self.session.dead:
            return True
        outcomes = [outcome_of(self.session.t, fence) for fence in self.fences]
        return FAILED in outcomes or PENDING not in outcomes

    # The block's first byte on the host, for ipcmem's own use.
    cdef char* host_bytes(self) except NULL:
        return <char*>self.expose(False, False).address + self.block().offset

    cdef int check_tag(self, uint64_t kind) except -1:
        if not has_tag(self.session.t, self.ref.block, self.ref.generation, kind):
            raise StaleBuffer("this block is not what its name says: the ledger has been overwritten")
        return 0

    cpdef bint is_mapped(self, bint readonly):
        return self.error is not None or 2 * <uint64_t>self.block().segment + readonly in self.session.mappings

    # Every access to the bytes comes through here, and waits for the sender's fences.
    cpdef Mapping expose(self, bint readonly, bint indexed=True):
        cdef Mapping mapping = self.map(readonly, indexed)
        cdef bint waits
        if not self.complete:
            waits = mapping.device >= 0 and len(self.pending_fences()) > 0
            self.wait(INFINITY)
            if waits and self.session.fencer is not None:
                self.session.fencer.nudge(mapping.device)
        return mapping

    cdef Mapping map(self, bint readonly, bint indexed):
        self.check()
        cdef Mapping mapping = self.protected if readonly else self.writable
        if mapping is None:
            mapping = self.session.mapping(self.block().segment, readonly)
            self.remember(mapping, readonly, indexed)
        if mapping.pinnable and find_contexts():
            self.session.pin(mapping)
        return mapping

    cdef int remember(self, Mapping mapping, bint readonly, bint indexed) except -1:
        cdef Span* span = &self.spans[readonly]
        if indexed and not span.reference:
            span.start = mapping.address + self.block().offset
            span.end = span.start + min(self.extent(), mapping.size - self.block().offset)
            add_span(span, self)
        if readonly:
            self.protected = mapping
        else:
            self.writable = mapping
        self.ref.needs_cuda = mapping.needs_cuda
        return 0


cdef Reference broken_reference(error):
    cdef Reference reference = Reference.__new__(Reference)
    reference.error = error
    return reference


cdef inline Reference new_reference(BaseSession session):
    session.check_owner()
    if session.draining:
        session.collect_if_due()
    cdef Reference reference = Reference.__new__(Reference)
    reference.session, reference.ref.reference = session, <PyObject*>reference
    session.reserve_record()
    reference.ref.record = session.take_record()
    return reference


cdef inline Reference linked(Reference reference, int64_t block):
    if block < 0:
        reference.session.return_record(reference.ref.record)
        return None
    reference.ref.block = block
    reference.session.link_ref(&reference.ref)
    return reference


# To a block that was free, or None if none is. `key` has the pool and the size class.
cdef Reference new_block(BaseSession session, uint32_t key):
    cdef Reference reference = new_reference(session)
    cdef Ref* ref = &reference.ref
    cdef int64_t block = allocate(session.t, key, ref.record, &ref.generation)
    return linked(reference, block if block >= 0 else borrow(session.t, key, ref.record, &ref.generation))


cpdef Reference reference_to(BaseSession session, uint32_t block, uint64_t generation):
    """A new reference to that generation of the block, or None if it is over."""
    cdef Reference reference = new_reference(session)
    cdef int64_t index = block & BLOCK_MASK
    reference.ref.generation = generation
    return linked(reference, index if acquire(session.t, reference.ref.record, HELD, index, generation) else -1)


cdef int add_span(Span* span, Reference reference) except -1:
    span.use = bit(63) * reference.is_value | (0 if reference.narrow is None else <uintptr_t><void*>reference.narrow)
    if not tsearch(span, &spans, compare_spans):
        raise MemoryError
    span.reference = <PyObject*>reference
    return 0


cdef void remove_span(Span* span) noexcept:
    if span.reference:
        tdelete(span, &spans, compare_spans)
        span.reference = NULL


# The reference to the block at an address, or None. It also gives the offset, and whether that mapping is read-only.
#
# An address does not tell which reference it came from. So it is a value's only if they all are, and if they name
# different streams, only a wide fence is safe.
cdef Reference reference_at(uintptr_t address, int64_t* offset, bint* readonly):
    cdef Span** node = <Span**>tfind(<void*>address, &spans, compare_address)
    if not node:
        return None
    cdef Span* span = node[0]
    cdef Span first_value = Span(span.start, 0, bit(63), NULL)
    if span.use >= bit(63) and (node := <Span**>tfind(&first_value, &spans, match_lower_use)):
        span = node[0]
    cdef Reference reference = <Reference>span.reference
    offset[0], readonly[0] = address - span.start, span == &reference.spans[1] and reference.protected.readonly
    if reference.narrow is not None and (tfind(span, &spans, match_lower_use) or tfind(span, &spans, match_higher_use)):
        reference = reference.twin(())
        reference.expose(readonly[0])
    return reference


def locate(uintptr_t address):
    """The reference to the block at an address, the offset in it and whether the mapping is read-only; or None."""
    cdef int64_t offset = 0
    cdef bint readonly = False
    cdef Reference reference = reference_at(address, &offset, &readonly)
    return None if reference is None else (reference, offset, readonly)


def share_at(uintptr_t address):
    """Makes the bytes at an address shared for as long as the result lives. None if they are in no pool."""
    cdef int64_t offset = 0
    cdef bint readonly = False
    cdef Reference reference = reference_at(address, &offset, &readonly)
    if reference is not None and reference.is_value:
        reference = reference.shared_twin()
        reference.map(readonly, True)
    return reference
