cimport cython
from libc.stdint cimport int64_t, uintptr_t
from ipcmem.client.references.base_session cimport BaseSession
from ipcmem.client.references.reference cimport Reference

cdef int kind_of_type(type cls) except -1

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
    cdef bint on_streams  # it is private, and GPU work may be writing it
    # Where a receiver finds it: in a block, or if there is none among the bytes that ride in the message.
    cdef Reference reference
    cdef int64_t offset
    cdef tuple storage  # the offset and size of the bytes that ride, or of the storage that tensors have in common

    cdef elements(self)
    cdef bint is_like(self, Part other) except -1
    cdef int require_elements(self) except -1
    cdef Reference find_in_pool(self, BaseSession session)

cdef Part numpy_part(obj)
cdef Part bytes_part(memoryview raw)
cdef Part described_part(array, int kind)
cdef Part torch_part(tensor)
cdef tuple whole_layout(tensor)
