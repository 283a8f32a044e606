"""Graph capture. A fence over a whole context ruins a capture on any of its streams."""

from ipcmem.client.gpu.contexts cimport LEGACY_STREAM, PER_THREAD_STREAM, contexts, cu, device_count, find_contexts

import sys

cdef enum:
    CAPTURE_IMPLICIT = 906

cdef void* last_capture = NULL  # lets other threads see a capture that one thread has met
cdef object last_capture_owner = None
cdef dict modules = sys.modules


cpdef void declare_capture(int change) noexcept:
    global declared_captures
    declared_captures += change


cdef bint stream_captures(void* stream) noexcept:
    cdef int status = 0
    return <uintptr_t>stream > PER_THREAD_STREAM and not cu.is_capturing(stream, &status) and status != 0


# For a default stream too. The legacy one stands for all that it would wait for, every thread's own among them.
cpdef bint is_capturing(int device, uintptr_t stream) noexcept:
    cdef int error, status = 0
    cdef void* popped
    if stream > PER_THREAD_STREAM:
        return stream_captures(<void*>stream)
    if cu.push(contexts[device]):
        return False
    error = cu.is_capturing(<void*>stream, &status)
    cu.pop(&popped)
    return error == CAPTURE_IMPLICIT or status != 0


cdef bint note_capture(uintptr_t stream, owner) noexcept:
    global last_capture, last_capture_owner
    if not stream_captures(<void*>stream):
        return False
    last_capture, last_capture_owner = <void*>stream, owner
    return True


# This runs in destructors, so it calls only native functions: Python code could swallow a Ctrl-C.
cdef bint library_captures() noexcept:
    cdef int device
    try:
        torch_cuda = modules.get("torch.cuda")
        if torch_cuda is not None and torch_cuda._initialized:
            native = modules["torch._C"]
            if native._cuda_isCurrentStreamCapturing():
                note_capture(native._cuda_getCurrentRawStream(native._cuda_getDevice()), None)
                return True
        cupy_streams = modules.get("cupy.cuda.stream")
        if cupy_streams is not None and find_contexts():
            for device in range(device_count):
                if contexts[device]:
                    stream = cupy_streams.get_current_stream(device)
                    if note_capture(stream.ptr, stream):
                        return True
    except Exception:
        pass  # half imported, or a context in error, which the fence itself reports
    return False


cdef bint thread_captures() noexcept:
    cdef int device
    for device in range(device_count):
        if contexts[device] and is_capturing(device, LEGACY_STREAM) and is_capturing(device, PER_THREAD_STREAM):
            return True
    return library_captures()


cdef bint capture_seen() noexcept:
    global last_capture, last_capture_owner
    cdef int device
    if declared_captures or stream_captures(last_capture):
        return True
    last_capture, last_capture_owner = NULL, None
    for device in range(device_count):
        if contexts[device] and is_capturing(device, LEGACY_STREAM):
            return True
    try:
        graphs = modules.get("torch.cuda.graphs")
        stream = None if graphs is None else graphs.graph.default_capture_stream
        if stream is not None and note_capture(stream.cuda_stream, stream):
            return True
    except Exception:
        pass  # half imported
    return library_captures()


def note_own_capture():
    """Lets other threads see the capture that this one has begun."""
    if find_contexts():
        library_captures()


cpdef bint capture_in_progress() noexcept:
    return declared_captures > 0 or (find_contexts() > 0 and capture_seen())
