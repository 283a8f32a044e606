"""Orders streams against each other, and asks whether they have work. The cdef functions return a CUresult."""

from libc.stdint cimport uint64_t, uintptr_t
from posix.time cimport nanosleep, timespec
from ipcmem.client.gpu.contexts cimport EVENT_DISABLE_TIMING, MAX_DEVICES, NOT_READY, RELAXED_CAPTURE, capture_seen
from ipcmem.client.gpu.contexts cimport contexts, cu, device_count, find_contexts, in_stream_callback, is_capturing
from ipcmem.system.clib cimport monotonic

from ipcmem.errors import CudaUnavailable

cdef void* scratch_events[MAX_DEVICES]  # each is done with before the GIL is released
cdef double SETTLE_SECONDS = 200e-6  # for an idle GPU to pass an event
cdef timespec QUIET = timespec(0, 1_000_000)  # for a launch that another thread has begun to reach the driver

cdef enum:
    STREAM_NON_BLOCKING = 1


cdef int check_order(int error) except -1:
    if error:
        raise CudaUnavailable(f"cannot order this process's streams: CUDA error {error}")
    return 0


cdef int make_event(int device, void** event) noexcept:
    cdef void* popped
    cdef int error = 0
    if not event[0] and not (error := cu.push(contexts[device])):
        error = cu.event_create(event, EVENT_DISABLE_TIMING)
        cu.pop(&popped)
    return error


# The event then stands for all the work queued so far on one GPU. No stream waits for anything.
cdef int record_context(int device, void** event) noexcept:
    return make_event(device, event) or cu.record_context(contexts[device], event[0])


cdef int query_event(void* event) noexcept:
    cdef int result, mode = RELAXED_CAPTURE
    cu.exchange_capture_mode(&mode)
    result = cu.query_event(event)
    cu.exchange_capture_mode(&mode)
    return result


# Makes `stream` wait for all the work queued so far, on every stream of every GPU.
cdef int follow_contexts(void* stream) noexcept:
    cdef int device, error = 0
    find_contexts()
    for device in range(device_count):
        if contexts[device] and not error:
            error = record_context(device, &scratch_events[device]) or cu.wait_event(stream, scratch_events[device], 0)
    return error


# The reverse: makes all later work, on every stream of every GPU, wait for what `stream` has queued.
cdef int lead_contexts(int own, void* stream) noexcept:
    cdef int device, error = make_event(own, &scratch_events[own]) or cu.record_event(scratch_events[own], stream)
    for device in range(device_count):
        if contexts[device] and not error:
            error = cu.context_wait(contexts[device], scratch_events[own])
    return error


cdef int enter_context(int device) except -1:
    if not find_contexts() or not 0 <= device < device_count or not contexts[device]:
        raise CudaUnavailable(f"this process has no context on cuda:{device}")
    return check_order(cu.push(contexts[device]))


cdef void leave_context() noexcept:
    cdef void* popped
    cu.pop(&popped)


def follow_all(int device, uintptr_t stream):
    enter_context(device)
    cdef int error = follow_contexts(<void*>stream)
    leave_context()
    check_order(error)


cpdef uintptr_t record_event(int device, uintptr_t stream, uintptr_t event) except 0:
    """Returns the event, which for 0 is a new one."""
    cdef void* made = <void*>event
    enter_context(device)
    cdef int error = make_event(device, &made) or cu.record_event(made, <void*>stream)
    leave_context()
    check_order(error)
    return <uintptr_t>made


cpdef await_event(int device, uintptr_t stream, uintptr_t event):
    enter_context(device)
    cdef int error = cu.wait_event(<void*>stream, <void*>event, 0)
    leave_context()
    check_order(error)


def follow_stream(int device, uintptr_t stream, int leader_device, uintptr_t leader):
    scratch_events[leader_device] = <void*>record_event(leader_device, leader, <uintptr_t>scratch_events[leader_device])
    await_event(device, stream, <uintptr_t>scratch_events[leader_device])


def is_pending(uintptr_t event):
    return query_event(<void*>event) != 0


def query_stream(int device, uintptr_t stream):
    """0 if it is idle, and otherwise a CUresult. It must not be capturing."""
    cdef int result, mode = RELAXED_CAPTURE
    enter_context(device)
    cu.exchange_capture_mode(&mode)
    result = cu.query_stream(<void*>stream)
    cu.exchange_capture_mode(&mode)
    leave_context()
    return result


cpdef uint64_t stream_id(int device, uintptr_t stream) except? 0:
    """Unlike a handle, it is never used again. 0 while the stream captures, which the question would ruin."""
    cdef uint64_t found = 0
    if in_stream_callback():
        return 0
    enter_context(device)
    if not is_capturing(device, stream):
        cu.stream_id(<void*>stream, &found)
    leave_context()
    return found


# Driver calls that wait for the kernels that are running, and meanwhile hold up every launch. Beside a kernel that
# waits for later work, that is a deadlock. So each is made only if the process has no GPU work, and under the GIL.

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
