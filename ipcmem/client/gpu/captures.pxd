from libc.stdint cimport uintptr_t

cdef int declared_captures
cpdef void declare_capture(int change) noexcept
cpdef bint is_capturing(int device, uintptr_t stream) noexcept
cdef bint thread_captures() noexcept
cdef bint capture_seen() noexcept
cpdef bint capture_in_progress() noexcept
