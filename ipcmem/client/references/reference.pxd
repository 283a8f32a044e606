cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from ipcmem.client.references.addresses cimport Span
from ipcmem.client.references.base_session cimport BaseSession
from ipcmem.client.references.fencer cimport Fencer
from ipcmem.client.references.mapping cimport Mapping
from ipcmem.client.references.records cimport Ref
from ipcmem.ledger.layout cimport Block, Message, QueueHeader, extent_of

@cython.final
@cython.no_gc
cdef class Siblings:
    cdef Py_ssize_t alive

@cython.final
@cython.no_gc
cdef class Sending:
    cdef list references
    cdef bint is_wide  # whatever the references are
    cdef dict issued  # by fencer

@cython.final
@cython.no_gc
cdef class Reference:
    cdef Ref ref
    cdef readonly BaseSession session  # may be None if there is an error
    cdef readonly object error  # why the bytes are out of reach, if they are
    cdef readonly tuple fences  # received, and not yet seen to pass
    cdef bint complete  # every fence that a reader must wait for has passed
    cdef Mapping writable, protected  # set once this process has had the address
    cdef Span spans[2]
    cdef readonly Fencer narrow
    cdef public bint mapped_by_user
    cdef public bint is_value  # the program did not ask to share its arrays, so a send copies them; set before any view
    cdef Mapping overlay  # a private mapping that still reads the block's pages
    cdef Fencer filler  # if this process's GPU has copied into the block
    cdef uint64_t filled  # the fence behind that copy
    cdef Siblings siblings
    cdef Message* message  # if the block is one, and this process has it mapped
    cdef QueueHeader* queue  # likewise
    cdef Reference letters  # a queue's dead letters, which end after it so that they too can be freed at once
    cdef object tickets  # those in a message's pickle

    cdef void release(self) noexcept
    cdef void subtract(self) noexcept
    cdef void forget_addresses(self) noexcept
    cdef uint64_t lending(self) noexcept
    cdef void lend(self, uint64_t lending) noexcept
    cdef int raise_error(self) except -1
    cpdef Fencer fencer(self)
    cpdef note_beyond_torch(self)
    cpdef Reference twin(self, tuple fences)
    cdef Reference shared_twin(self)
    cpdef use_fencer(self, Fencer fencer)
    cpdef add_fences(self, tuple fences)
    cdef tuple pending_fences(self)
    cdef tuple fences_to_send(self, Sending sending)
    cpdef bint wait(self, double until) except -1
    cdef char* host_bytes(self) except NULL
    cdef int check_tag(self, uint64_t kind) except -1
    cpdef bint is_mapped(self, bint readonly)
    cpdef Mapping expose(self, bint readonly, bint indexed=*)
    cdef Mapping map(self, bint readonly, bint indexed)
    cdef int remember(self, Mapping mapping, bint readonly, bint indexed) except -1

    cdef inline int check(self) except -1:
        return 0 if self.error is None else self.raise_error()

    cdef inline Block* block(self) noexcept:
        return &self.session.t.blocks[self.ref.block]

    cdef inline uint64_t extent(self) noexcept:
        return extent_of(self.session.t, self.ref.block, self.ref.generation, self.block().key)

    cdef inline bint covers(self, int64_t offset, int64_t size) noexcept:
        return offset >= 0 and <uint64_t>offset + <uint64_t>size <= self.extent()

cdef set_reducer(function)
cdef Reference broken_reference(error)
cdef Reference new_block(BaseSession session, uint32_t key)
cpdef Reference reference_to(BaseSession session, uint32_t block, uint64_t generation)
cdef Reference reference_at(uintptr_t address, int64_t* offset, bint* readonly)
