cimport cython
from libc.stdint cimport int64_t, uintptr_t
from ipcmem.client.memory.base_pool cimport BasePool
from ipcmem.client.memory.copies cimport Copy
from ipcmem.client.references.base_session cimport BaseSession
from ipcmem.client.references.reference cimport Reference

cdef int kind_of_type(type cls) except -1
cdef bint is_special(obj, int kind) except -1

@cython.final
@cython.no_gc
cdef class Part:
    cdef int kind, flags
    cdef object owner
    cdef uintptr_t address
    cdef uintptr_t low, high  # its first byte, and the one after its last
    cdef uintptr_t base  # where a tensor's storage begins, or 0
    cdef int device
    cdef int64_t nbytes, itemsize
    cdef tuple shape
    cdef tuple strides  # None for C order
    cdef object wire_dtype
    cdef bint readonly
    cdef bint is_value  # the receiver gets one of its own
    cdef bint is_apart  # its copy shares no byte with another's, and is in C or Fortran order
    cdef bint on_streams  # it is private, and GPU work may be writing it
    # Where a receiver finds it: in a block, or if there is none among the bytes that ride in the message.
    cdef Reference reference
    cdef int64_t offset
    cdef tuple storage  # the offset and size of the bytes that ride, or of the storage that tensors have in common

    cdef elements(self)
    cdef bint is_like(self, Part other) except -1
    cdef bint is_irregular(self) noexcept
    cdef int require_elements(self) except -1
    cdef Reference find_in_pool(self, BaseSession session)

cdef Part numpy_part(obj)
cdef Part bytes_part(memoryview raw)
cdef Part described_part(array, int kind)
cdef Part torch_part(tensor)
cdef tuple whole_layout(tensor)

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
cpdef list common_blocks(list pieces)
cdef bint take_common_blocks(list pieces) except -1
