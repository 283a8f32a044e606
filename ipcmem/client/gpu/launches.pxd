from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t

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
