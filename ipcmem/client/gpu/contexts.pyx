"""Which CUDA contexts this process has, and whether it is capturing a graph, which a fence over a context would ruin.

The driver's calls are found at run time in a libcuda that someone else has loaded: nothing here starts CUDA.
"""

from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym
from ipcmem.system.forking cimport cuda_lost

import sys

cdef extern from "<dlfcn.h>":
    enum: RTLD_NOLOAD

cdef extern from *:
    """
    #include <link.h>
    static int read_adds(struct dl_phdr_info *info, size_t size, void *out) {
        *(unsigned long long *)out = info->dlpi_adds;
        return 1;
    }
    static unsigned long long libraries_loaded(void) {
        unsigned long long adds = 0;
        dl_iterate_phdr(read_adds, &adds);
        return adds;
    }

    #include <unwind.h>
    static uintptr_t driver_start, driver_size;
    static int find_driver_code(struct dl_phdr_info *info, size_t size, void *function) {
        for (int i = 0; i < info->dlpi_phnum; i++) {
            uintptr_t start = info->dlpi_addr + info->dlpi_phdr[i].p_vaddr;
            if (info->dlpi_phdr[i].p_type == PT_LOAD && (uintptr_t)function - start < info->dlpi_phdr[i].p_memsz) {
                driver_start = start, driver_size = info->dlpi_phdr[i].p_memsz;
                return 1;
            }
        }
        return 0;
    }
    static _Unwind_Reason_Code note_driver_frame(struct _Unwind_Context *frame, void *found) {
        *(int *)found = _Unwind_GetIP(frame) - driver_start < driver_size;
        return *(int *)found ? _URC_END_OF_STACK : _URC_NO_REASON;
    }
    static int called_from(void *driver_function) {
        static _Thread_local int is_not_the_drivers_thread;
        int found = 0;
        if (is_not_the_drivers_thread) return 0;
        if (!driver_size) dl_iterate_phdr(find_driver_code, driver_function);
        _Unwind_Backtrace(note_driver_frame, &found);
        is_not_the_drivers_thread = !found;
        return found;
    }
    """
    unsigned long long libraries_loaded()
    bint called_from(void*)

cdef unsigned long long libraries_seen = 0

cdef enum:
    CAPTURE_IMPLICIT = 906

cdef void* last_capture = NULL  # lets other threads see a capture that one thread has met
cdef object last_capture_owner = None
cdef dict modules = sys.modules


# A failed dlopen searches the disk, so try again only after some library has been loaded.
cdef bint find_driver() noexcept:
    global libraries_seen
    if cu.device_count:
        return True
    cdef unsigned long long loaded = libraries_loaded()
    if loaded == libraries_seen:
        return False
    libraries_seen = loaded
    cdef void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)
    if not library:
        return False
    (<void**>&cu.primary_state)[0] = dlsym(library, "cuDevicePrimaryCtxGetState")
    (<void**>&cu.primary_retain)[0] = dlsym(library, "cuDevicePrimaryCtxRetain")
    (<void**>&cu.push)[0] = dlsym(library, "cuCtxPushCurrent_v2")
    (<void**>&cu.pop)[0] = dlsym(library, "cuCtxPopCurrent_v2")
    (<void**>&cu.event_create)[0] = dlsym(library, "cuEventCreate")
    (<void**>&cu.record_context)[0] = dlsym(library, "cuCtxRecordEvent")
    (<void**>&cu.wait_event)[0] = dlsym(library, "cuStreamWaitEvent")
    (<void**>&cu.write_value)[0] = dlsym(library, "cuStreamWriteValue64_v2")
    (<void**>&cu.set_words)[0] = dlsym(library, "cuMemsetD32Async")
    (<void**>&cu.record_event)[0] = dlsym(library, "cuEventRecord")
    (<void**>&cu.context_wait)[0] = dlsym(library, "cuCtxWaitEvent")
    (<void**>&cu.copy)[0] = dlsym(library, "cuMemcpyAsync")
    (<void**>&cu.launch)[0] = dlsym(library, "cuLaunchKernel")
    (<void**>&cu.copy_rows)[0] = dlsym(library, "cuMemcpy2DAsync_v2")
    (<void**>&cu.pointer_attributes)[0] = dlsym(library, "cuPointerGetAttributes")
    (<void**>&cu.is_capturing)[0] = dlsym(library, "cuStreamIsCapturing")
    (<void**>&cu.exchange_capture_mode)[0] = dlsym(library, "cuThreadExchangeStreamCaptureMode")
    (<void**>&cu.query_event)[0] = dlsym(library, "cuEventQuery")
    (<void**>&cu.query_stream)[0] = dlsym(library, "cuStreamQuery")
    (<void**>&cu.await_event)[0] = dlsym(library, "cuEventSynchronize")
    (<void**>&cu.await_stream)[0] = dlsym(library, "cuStreamSynchronize")
    (<void**>&cu.stream_id)[0] = dlsym(library, "cuStreamGetId")
    (<void**>&cu.stream_create)[0] = dlsym(library, "cuStreamCreate")
    (<void**>&cu.load_module)[0] = dlsym(library, "cuModuleLoadData")
    (<void**>&cu.unregister)[0] = dlsym(library, "cuMemHostUnregister")
    (<void**>&cu.device_count)[0] = dlsym(library, "cuDeviceGetCount")
    return cu.device_count != NULL


# A stream callback must not call the driver, and nothing but the stack says that we are in one.
cdef bint in_stream_callback() noexcept:
    return called_from(<void*>cu.push)


cdef int find_contexts() noexcept:
    global device_count
    cdef int device, active, found = 0
    cdef unsigned flags
    if cuda_lost or not find_driver():
        return 0
    if not device_count:
        if cu.device_count(&active):
            return 0
        device_count = min(active, <int>MAX_DEVICES)
    for device in range(device_count):
        if not contexts[device] and not cu.primary_state(device, &flags, &active) and active:
            cu.primary_retain(&contexts[device], device)
        found += contexts[device] != NULL
    return found


def active_devices():
    """The GPUs on which this process has a context."""
    return [device for device in range(device_count) if contexts[device]] if find_contexts() else []


# 0 for an address that CUDA does not know.
cdef uint64_t pointer_attribute(int attribute, uintptr_t address) noexcept:
    cdef uint64_t value = 0
    cdef void* into = &value
    cu.pointer_attributes(1, &attribute, &into, address)
    return value


cpdef bint is_page_locked(uintptr_t address) noexcept:
    """Only such host memory can have a download in flight. A stream callback could never see that end."""
    return find_contexts() > 0 and not in_stream_callback() and pointer_attribute(POINTER_MEMORY_TYPE, address) != 0


def allocation_at(uintptr_t address):
    """A number that no other allocation of this process has had."""
    return pointer_attribute(POINTER_BUFFER_ID, address) if find_contexts() else 0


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
