from libc.stdint cimport uint64_t, uintptr_t

cdef enum:
    MAX_DEVICES = 64
    EVENT_DISABLE_TIMING = 2
    POINTER_MEMORY_TYPE = 2
    POINTER_BUFFER_ID = 7
    POINTER_IS_LEGACY_IPC_CAPABLE = 10
    LEGACY_STREAM = 1
    PER_THREAD_STREAM = 2
    NOT_READY = 600
    RELAXED_CAPTURE = 2  # the mode in which a thread's calls ruin no other thread's capture

ctypedef unsigned Dim

cdef struct Driver:
    int (*device_count)(int*) noexcept nogil
    int (*primary_state)(int, unsigned*, int*) noexcept nogil
    int (*primary_retain)(void**, int) noexcept nogil
    int (*push)(void*) noexcept nogil
    int (*pop)(void**) noexcept nogil
    int (*event_create)(void**, unsigned) noexcept nogil
    int (*record_context)(void*, void*) noexcept nogil
    int (*wait_event)(void*, void*, unsigned) noexcept nogil
    int (*write_value)(void*, uint64_t, uint64_t, unsigned) noexcept nogil
    int (*set_words)(uint64_t, unsigned, size_t, void*) noexcept nogil
    int (*record_event)(void*, void*) noexcept nogil
    int (*context_wait)(void*, void*) noexcept nogil
    int (*copy)(uint64_t, uint64_t, size_t, void*) noexcept nogil
    int (*launch)(void*, Dim, Dim, Dim, Dim, Dim, Dim, unsigned, void*, void**, void**) noexcept nogil
    int (*copy_rows)(void*, void*) noexcept nogil
    int (*pointer_attributes)(unsigned, int*, void**, uint64_t) noexcept nogil
    int (*is_capturing)(void*, int*) noexcept nogil
    int (*exchange_capture_mode)(int*) noexcept nogil
    int (*query_event)(void*) noexcept nogil
    int (*query_stream)(void*) noexcept nogil
    int (*await_event)(void*) noexcept nogil
    int (*await_stream)(void*) noexcept nogil
    int (*stream_id)(void*, uint64_t*) noexcept nogil
    int (*stream_create)(void**, unsigned) noexcept nogil
    int (*load_module)(void**, const void*) noexcept nogil
    int (*unregister)(void*) noexcept nogil

cdef Driver cu
cdef int device_count
cdef void* contexts[MAX_DEVICES]  # the primary contexts that are active, retained for good
cdef bint find_driver() noexcept
cdef bint in_stream_callback() noexcept
cdef int find_contexts() noexcept
cdef uint64_t pointer_attribute(int attribute, uintptr_t address) noexcept
cpdef bint is_page_locked(uintptr_t address) noexcept

cdef int declared_captures
cpdef void declare_capture(int change) noexcept
cpdef bint is_capturing(int device, uintptr_t stream) noexcept
cdef bint thread_captures() noexcept
cdef bint capture_seen() noexcept
cpdef bint capture_in_progress() noexcept
