"""A copy, and how it is made: on the host by several threads, and on a GPU in few launches of copy.ptx."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.string cimport memcpy
from ipcmem.client.gpu.contexts cimport cu, find_driver
from ipcmem.interop.shapes cimport MAX_DIMENSIONS, bytes_in
from ipcmem.system.clib cimport pthread_join, pthread_t, start_thread

import os
from ipcmem.errors import CudaUnavailable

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

cdef extern from *:
    int lowest_bit "__builtin_ctzll"(uint64_t)

cdef enum:
    TABLE_BYTES = 4096  # the most that every GPU takes as a kernel's parameters
    THREADS = 256
    UNITS_PER_BLOCK = 1024
    MOST_BLOCKS = 0x7FFFFFFF
    UNIFIED_MEMORY = 4
    LARGEST_PITCH = 0x7FFFFFFF

# These two are as copy.ptx reads them. The starts fill the table from the front, and the jobs from the back.
cdef struct Start:
    uint32_t first_block
    uint32_t job_offset

cdef struct Job:
    uint64_t source
    uint64_t target
    uint64_t units
    uint32_t unit_shift
    uint32_t inner_dimensions
    int64_t outer_stride

cdef struct Axis:
    int64_t extent
    int64_t stride

# These two are the driver's CUDA_MEMCPY2D.
cdef struct RowsEnd:
    size_t x, y
    int memory_type
    void* host
    uint64_t address
    void* array
    size_t pitch

cdef struct Rows:
    RowsEnd source, target
    size_t width, height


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


# One core moves only a part of what memory can.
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


cdef void begin_launch(Launch* launch, uintptr_t kernel, uintptr_t stream) noexcept:
    launch.kernel, launch.stream = <void*>kernel, <void*>stream
    launch.jobs, launch.back, launch.blocks, launch.error = 0, TABLE_BYTES, 0, 0


# A launch waits while the stream holds a thousand commands, so it is made without the GIL.
cdef int send_launch(Launch* launch) noexcept:
    cdef void* parameters = launch.table
    if launch.jobs and not launch.error:
        launch.table[0] = launch.jobs
        with nogil:
            launch.error = cu.launch(
                launch.kernel, launch.blocks, 1, 1, THREADS, 1, 1, 0, launch.stream, &parameters, NULL
            )
    launch.jobs, launch.back, launch.blocks = 0, TABLE_BYTES, 0
    return launch.error


# `axes[0]` is a run of bytes, and the others follow outwards. The unit is the widest that all are aligned to.
cdef void add_job(Launch* launch, uintptr_t source, uintptr_t target, Axis* axes, int count) noexcept:
    cdef uint64_t alignment = source | target | axes[0].extent | 16, units = 1
    cdef int i
    for i in range(1, count):
        alignment |= axes[i].stride
    cdef int shift = lowest_bit(alignment)
    axes[0] = Axis(axes[0].extent >> shift, 1 << shift)
    if count > 1 and axes[0].extent == 1:
        axes, count = axes + 1, count - 1
    for i in range(count):
        units *= axes[i].extent
    cdef uint64_t blocks = (units + UNITS_PER_BLOCK - 1) // UNITS_PER_BLOCK
    cdef size_t size = sizeof(Job) + (count - 1) * sizeof(Axis)
    if (launch.jobs + 2) * sizeof(Start) + size > launch.back or launch.blocks + blocks > MOST_BLOCKS:
        send_launch(launch)
    launch.jobs += 1
    launch.back -= size
    cdef Start start = Start(launch.blocks, launch.back)
    cdef Job job = Job(source, target, units, shift, count - 1, axes[count - 1].stride)
    cdef char* table = <char*>launch.table
    memcpy(table + launch.jobs * sizeof(Start), &start, sizeof(Start))
    memcpy(table + launch.back, &job, sizeof(Job))
    memcpy(table + launch.back + sizeof(Job), axes, size - sizeof(Job))
    launch.blocks += blocks


# An odd size would narrow the unit of the whole range, so its tail is a job of its own.
cdef void add_range(Launch* launch, uintptr_t source, uintptr_t target, int64_t size) noexcept:
    cdef int64_t tail = size & 15, rest = size - tail
    cdef Axis run = Axis(rest, 1)
    if rest:
        add_job(launch, source, target, &run, 1)
    if tail:
        run = Axis(tail, 1)
        add_job(launch, source + rest, target + rest, &run, 1)


# Without the kernel: the driver copies along the axis `tall`, if that is not 0, and we walk the others.
cdef int copy_rows(
    void* stream, uintptr_t source, uintptr_t target, Axis* axes, int64_t* steps, int axis, int tall
) noexcept nogil:
    cdef Rows rows
    cdef int64_t i
    cdef int error = 0
    if tall and axis == tall:
        axis -= 1
    if axis:
        for i in range(axes[axis].extent):
            error = error or copy_rows(
                stream, source + i * axes[axis].stride, target + i * steps[axis], axes, steps, axis - 1, tall
            )
        return error
    if not tall:
        return cu.copy(target, source, axes[0].extent, stream)
    rows.source = RowsEnd(0, 0, UNIFIED_MEMORY, NULL, source, NULL, axes[tall].stride)
    rows.target = RowsEnd(0, 0, UNIFIED_MEMORY, NULL, target, NULL, steps[tall])
    rows.width, rows.height = axes[0].extent, axes[tall].extent
    return cu.copy_rows(&rows, stream)


cdef void add_rows(Launch* launch, uintptr_t source, uintptr_t target, Axis* axes, int count) noexcept:
    cdef int64_t steps[MAX_DIMENSIONS + 1]
    cdef int i, tall = 0
    steps[0] = 1
    for i in range(1, count):
        steps[i] = steps[i - 1] * axes[i - 1].extent
        if axes[0].extent <= axes[i].stride and max(axes[i].stride, steps[i]) <= LARGEST_PITCH:
            tall = i if not tall or axes[i].extent > axes[tall].extent else tall
    with nogil:
        launch.error = launch.error or copy_rows(launch.stream, source, target, axes, steps, count - 1, tall)


# Dimensions that continue each other merge into one. The array has at least one element.
cdef int add_array(
    Launch* launch, uintptr_t source, uintptr_t target, tuple shape, tuple strides, int64_t itemsize
) except -1:
    cdef Axis axes[MAX_DIMENSIONS + 1]
    cdef int64_t extent, stride
    cdef int i, count = 1
    axes[0] = Axis(itemsize, 1)
    bytes_in(shape, itemsize)  # refuses too many dimensions
    for i in reversed(range(len(shape))):
        extent, stride = shape[i], strides[i]
        if extent > 1 and stride == axes[count - 1].extent * axes[count - 1].stride:
            axes[count - 1].extent *= extent
        elif extent > 1:
            axes[count] = Axis(extent, stride)
            count += 1
    if launch.kernel:
        add_job(launch, source, target, axes, count)
    else:
        add_rows(launch, source, target, axes, count)
    return 0


cdef int check_copy(int error) except -1:
    if error:
        raise CudaUnavailable(f"cannot copy an array on the GPU: CUDA error {error}")
    return 0


def gather(uintptr_t kernel, uintptr_t stream, uintptr_t target, array):
    """Queues a copy of a `Strided` into C order. The caller has made its GPU's context current."""
    cdef Launch launch
    find_driver()
    begin_launch(&launch, kernel, stream)
    add_array(&launch, array.address, target, tuple(array.shape), tuple(array.strides), array.dtype.itemsize)
    check_copy(send_launch(&launch))
