cimport cython
from libc.stdint cimport int64_t, uintptr_t
from ipcmem.client.references.mapping cimport Mapping
from ipcmem.client.references.reference cimport Reference
from ipcmem.interop.capsule cimport Exchange

# DLPack's C exchange table, where torch has one, makes a tensor without calling Python.
cdef object torch, tensor_type
cdef Exchange* torch_exchange
cdef tuple look_up_dtype(spec)

@cython.no_gc
cdef class BaseBuffer:
    cdef Reference reference
    cdef readonly tuple shape
    cdef readonly object dtype
    cdef readonly int64_t nbytes, itemsize
    cdef readonly bint readonly
    cdef int64_t offset
    cdef tuple explicit_strides  # None for C order
    cdef object wire_dtype
    cdef object __weakref__

    cdef BaseBuffer viewed(self)
    cdef as_numpy(self)
    cdef array_at(self, uintptr_t address)
    cdef BaseBuffer alias(self, layout)
    cdef tuple describe(self)

    cdef inline uintptr_t address(self, Mapping mapping) noexcept:
        return mapping.address + self.reference.block().offset + self.offset

cdef BaseBuffer new_buffer(shape, dtype)
cpdef BaseBuffer make_buffer(Reference reference, shape, dtype, int64_t offset=*, tuple strides=*, bint readonly=*)
cdef copy_as_array(const char* data, size_t size, tuple shape, wire_dtype, offset, strides, bint readonly)
cdef int load_torch() except -1
cdef unfinished_tensor(BaseBuffer buffer)
