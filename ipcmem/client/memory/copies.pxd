cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from ipcmem.client.references.reference cimport Reference

@cython.no_gc
cdef class Copy:
    cdef readonly object owner  # keeps the source alive
    cdef readonly uintptr_t source
    cdef readonly int64_t nbytes, itemsize
    cdef readonly int device  # of the source, or -1 for the host
    cdef readonly tuple shape, strides  # outermost first
    cdef public Reference reference
    cdef public int64_t start  # in the block
    cdef readonly uintptr_t target
    cdef readonly int target_device

cdef void copy_bytes(void* target, const void* source, size_t size) noexcept
cdef int copy_on_host(list copies) except -1

cdef struct Launch:
    uint64_t table[512]
    void* kernel
    void* stream
    uint32_t jobs, back
    uint64_t blocks
    int error

cdef void begin_launch(Launch* launch, uintptr_t kernel, uintptr_t stream) noexcept
cdef int send_launch(Launch* launch) noexcept
cdef void add_range(Launch* launch, uintptr_t source, uintptr_t target, int64_t size) noexcept
cdef int add_array(
    Launch* launch, uintptr_t source, uintptr_t target, tuple shape, tuple strides, int64_t itemsize
) except -1
cdef int check_copy(int error) except -1
