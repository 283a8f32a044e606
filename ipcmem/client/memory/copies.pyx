"""A copy, and how the host makes it. One core moves only a part of what memory can, so large ones take several."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.string cimport memcpy
from ipcmem.system.clib cimport pthread_join, pthread_t, start_thread

import os

cdef enum:
    COPY_WITHOUT_GIL = 65536
    BYTES_PER_THREAD = 8 << 20  # at least
    MOST_THREADS = 4

cdef struct HostCopy:
    char* target
    const char* source
    size_t size

# One thread's part of the copies, as if they lay end to end.
cdef struct Portion:
    const HostCopy* copies
    size_t skip, size
    pthread_t thread
    bint has_thread


@cython.no_gc
cdef class Copy:
    """One range of bytes, or with `shape` the elements of a strided array, to be packed into a block."""

    def __init__(self, owner, uintptr_t source, int64_t nbytes, int device, Reference reference):
        self.owner, self.source, self.nbytes, self.device, self.reference = owner, source, nbytes, device, reference


cdef void copy_bytes(void* target, const void* source, size_t size) noexcept:
    if size < COPY_WITHOUT_GIL:
        memcpy(target, source, size)
    else:
        with nogil:
            memcpy(target, source, size)


cdef void* copy_portion(void* argument) noexcept nogil:
    cdef Portion* portion = <Portion*>argument
    cdef const HostCopy* copy = portion.copies
    cdef size_t size, skip = portion.skip, left = portion.size
    while left:
        if skip < copy.size:
            size = min(copy.size - skip, left)
            memcpy(copy.target + skip, copy.source + skip, size)
            left -= size
        skip -= min(skip, copy.size)
        copy += 1
    return NULL


# The threads end before it returns, so neither Ctrl-C nor a fork can meet one. It does without any that do not start.
cdef void copy_in_threads(const HostCopy* copies, size_t total, size_t count) noexcept nogil:
    cdef Portion portions[MOST_THREADS]
    cdef size_t i, each = total // count
    for i in range(count):
        portions[i] = Portion(copies, i * each, total - i * each if i == count - 1 else each, 0, False)
        portions[i].has_thread = i and not start_thread(&portions[i].thread, copy_portion, &portions[i])
    for i in range(count):
        if portions[i].has_thread:
            pthread_join(portions[i].thread, NULL)
        else:
            copy_portion(&portions[i])


cdef int copy_on_host(list copies) except -1:
    cdef Copy copy
    cdef size_t i, count, total = 0
    for copy in copies:
        total += copy.nbytes
    if total < 2 * BYTES_PER_THREAD:
        for copy in copies:
            copy_bytes(<void*>copy.target, <void*>copy.source, copy.nbytes)
        return 0
    count = min(total // BYTES_PER_THREAD, <size_t>MOST_THREADS, <size_t>len(os.sched_getaffinity(0)))
    cdef bytes room = PyBytes_FromStringAndSize(NULL, len(copies) * sizeof(HostCopy))
    cdef HostCopy* table = <HostCopy*>PyBytes_AS_STRING(room)
    for i, copy in enumerate(copies):
        table[i] = HostCopy(<char*>copy.target, <char*>copy.source, copy.nbytes)
    with nogil:
        copy_in_threads(table, total, count)
    return 0
