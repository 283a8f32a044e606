cimport cython
from libc.stdint cimport int64_t, uintptr_t
from ipcmem.client.memory.base_pool cimport BasePool
from ipcmem.client.memory.copies cimport Copy
from ipcmem.client.objects.parts cimport Part
from ipcmem.client.references.reference cimport Reference

@cython.final
@cython.no_gc
cdef class Piece(Copy):
    cdef list members
    cdef uintptr_t high, base
    cdef int64_t padding  # in front of the copy, so that each of its arrays stays as aligned as it was
    cdef public BasePool pool
    cdef readonly bint out_of_band

    cdef void join(self, Part part) noexcept
    cdef bint has(self, int kind) noexcept
    cdef bint is_sparse(self) noexcept
    cdef int settle(self) except -1
    cdef int locate_members(self, Reference reference, int64_t offset, bint in_place) except -1

cdef list overlapping(list parts, bint one_block, bint in_place)
cdef list pieces_to_copy(list parts, bint one_block)
cdef bint take_blocks(list pieces) except -1
cdef bint take_one_block(list pieces) except -1
