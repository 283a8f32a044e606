# Driver calls that wait for the kernels that are running, and meanwhile hold up every launch. Beside a kernel that
# waits for later work, that is a deadlock. So each is made only if the process has no GPU work, and under the GIL.

cdef enum:
    STREAM_NON_BLOCKING = 1

cdef double SETTLE_SECONDS = 200e-6  # for an idle GPU to pass an event
cdef timespec QUIET = timespec(0, 1_000_000)  # for a launch that another thread has begun to reach the driver


# A context whose work has failed has none left.
cdef bint settles_within(double seconds) noexcept:
    cdef int device
    cdef double until = monotonic() + seconds
    for device in range(device_count):
        if contexts[device] and not record_context(device, &scratch_events[device]):
            while query_event(scratch_events[device]) == NOT_READY:
                if monotonic() >= until:
                    return False
    return True


cpdef bint is_idle() noexcept:
    """Whether the process has no GPU work at this moment."""
    return not find_contexts() or (not capture_seen() and settles_within(SETTLE_SECONDS))


cdef bint stays_idle() noexcept:
    if not find_contexts():
        return True
    if capture_seen() or not settles_within(SETTLE_SECONDS):
        return False
    nanosleep(&QUIET, NULL)
    return not capture_seen() and settles_within(0)


def streams_if_idle(int device, int count):
    """New ones that do not wait for the default stream, or none."""
    cdef void* stream
    cdef list made = []
    enter_context(device)
    try:
        for _ in range(count * stays_idle()):
            check_order(cu.stream_create(&stream, STREAM_NON_BLOCKING))
            made.append(<uintptr_t>stream)
    finally:
        leave_context()
    return made


def load_if_idle(int device, bytes image):
    """The module, or 0."""
    cdef void* module = NULL
    enter_context(device)
    if stays_idle() and cu.load_module(&module, <char*>image):
        module = NULL
    leave_context()
    return <uintptr_t>module


def unregister_if_idle(int device, uintptr_t address):
    """A CUresult, which is NOT_READY if it was not tried."""
    enter_context(device)
    cdef int result = cu.unregister(<void*>address) if stays_idle() else NOT_READY
    leave_context()
    return result
