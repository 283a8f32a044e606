cdef int record_context(int device, void** event) noexcept
cdef int query_event(void* event) noexcept
cdef int follow_contexts(void* stream) noexcept
cdef int lead_contexts(int own, void* stream) noexcept
cdef int enter_context(int device) except -1
cdef void leave_context() noexcept
cpdef bint is_idle() noexcept
