# Copies into a pool. Those from a GPU are ordered on the GPU, so that no CPU waits for them.

cdef enum:
    TABLE_BYTES = 4096  # the most that every GPU takes as a kernel's parameters
    TABLE_WORDS = 512
    THREADS = 256
    UNITS_PER_BLOCK = 1024
    MOST_BLOCKS = 0x7FFFFFFF
    MOST_WITHOUT_KERNEL = 768  # copies in all; somewhat more could fill the stream, and would wait as well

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

cdef struct Launch:
    uint64_t table[TABLE_WORDS]
    void* kernel
    void* stream
    uint32_t jobs, back
    uint64_t blocks
    int error


@cython.no_gc
cdef class Copy:
    """One range of bytes, or with `shape` the elements of a strided array, to be packed into a block."""

    cdef readonly object owner  # keeps the source alive
    cdef readonly uintptr_t source
    cdef readonly int64_t nbytes, itemsize
    cdef readonly int device  # of the source, or -1 for the host
    cdef readonly tuple shape, strides  # outermost first
    cdef public Reference reference
    cdef public int64_t start  # in the block
    cdef readonly uintptr_t target
    cdef readonly int target_device

    def __init__(self, owner, uintptr_t source, int64_t nbytes, int device, Reference reference):
        self.owner, self.source, self.nbytes, self.device, self.reference = owner, source, nbytes, device, reference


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
    add_job(launch, source, target, axes, count)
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


@cython.final
cdef class Copier:
    """Copies on one GPU, after all the work that this process has queued and before all that it will queue."""

    cdef int device
    cdef uintptr_t context, stream, event, kernel
    cdef uint64_t batches, batched

    def __init__(self, int device, uintptr_t context, uintptr_t stream, uintptr_t event):
        self.device, self.context, self.stream, self.event = device, context, stream, event

    # Loading the kernel waits for the GPU. Until a copy needs it, that is tried only when the GPU is idle anyway,
    # and ever more rarely.
    cdef bint has_kernel_for(self, list copies) except -1:
        cdef Copy copy
        self.batched += len(copies) - 1
        cdef bint needed = len(copies) > 1 and self.batched > MOST_WITHOUT_KERNEL
        for copy in copies:
            needed |= copy.shape is not None
        self.batches += 1
        if not self.kernel and needed:
            self.kernel = copying.kernel(self.device)
        elif not self.kernel and not self.batches & (self.batches - 1):
            self.kernel = copying.kernel_if_idle(self.device)
        return self.kernel and (needed or len(copies) > 1)

    cdef int queue(self, list copies, bint by_kernel) except -1:
        cdef Copy copy
        cdef Launch launch
        cdef int error = follow_contexts(<void*>self.stream)
        begin_launch(&launch, self.kernel, self.stream)
        for copy in copies:
            if error:
                break
            if copy.shape is not None:
                add_array(&launch, copy.source, copy.target, copy.shape, copy.strides, copy.itemsize)
            elif by_kernel:
                add_range(&launch, copy.source, copy.target, copy.nbytes)
            else:
                with nogil:
                    error = cu.copy(copy.target, copy.source, copy.nbytes, <void*>self.stream)
        return check_copy(error or send_launch(&launch) or lead_contexts(<void*>self.stream, <void*>self.event))

    # Keeping a tensor does not keep its memory, if the program resizes its storage or gives it another. Reuse of that
    # memory is later work, and so is ordered, and cuMemFree waits for the GPU. But torch's expandable segments are
    # unmapped after a wait for one stream, which does not include ours. So torch must hear of our stream unless the
    # memory is cuMemAlloc's, which is all that the driver's old IPC can share.
    cdef int guard_sources(self, list copies) except -1:
        cdef Copy copy
        cdef uint64_t ordinary
        for copy in copies:
            ordinary = 0
            cu.pointer_attribute(&ordinary, POINTER_IS_LEGACY_IPC_CAPABLE, copy.source)
            if not ordinary:
                interop_torch.record_stream(copy.owner, self.stream, self.device)
        return 0

    # Even after an error some copies may be under way, so the blocks and the sources always wait for a fence.
    cdef int run(self, Fencer fencer, list copies) except -1:
        cdef Copy copy
        cdef void* popped
        cdef bint by_kernel = self.has_kernel_for(copies)
        cdef list sources = [copy.owner for copy in copies]
        check_copy(cu.push(<void*>self.context))
        try:
            self.queue(copies, by_kernel)
            self.guard_sources(copies)
        finally:
            cu.pop(&popped)
            fences = (fencer.fence_copies(self.stream, sources),)
            for copy in copies:
                if copy.reference.fencer() is not fencer and copy.reference.filled != fences[0]:
                    copy.reference.filled = fences[0]
                    copy.reference.add_fences(fences)
        return 0


# Where a copy from that GPU can write the segment, or 0.
cdef uintptr_t address_for_gpu(Session session, Mapping mapping, Block* block, int device) except? 0:
    if mapping.device >= 0:
        return mapping.address if mapping.device == device else 0
    if mapping.pinnable:
        session._pin(mapping)
    if not mapping.device_address and not mapping.landing:
        session._land(block.segment, device)
    return mapping.device_address or mapping.landing


cpdef bint copy_into_pool(Session session, list copies) except -1:
    """Returns whether some are left to the GPU. Their references then carry a fence; the others are complete."""
    cdef Copy copy
    cdef Mapping mapping
    cdef Block* block
    cdef uintptr_t address
    cdef dict by_gpu = {}
    cdef list slow = [], on_host = []
    # Ordering a copy against the whole context would ruin a graph capture.
    cdef bint ordered = any([copy.device >= 0 for copy in copies]) and not capture_in_progress()
    for copy in copies:
        if not copy.nbytes:
            continue
        block = copy.reference.block()
        mapping = session.mapping(block.segment, False)
        copy.target, copy.target_device = mapping.address + block.offset + copy.start, mapping.device
        if copy.device < 0 and mapping.device < 0 and copy.shape is None:
            on_host.append(copy)
        elif copy.device >= 0 and ordered and (address := address_for_gpu(session, mapping, block, copy.device)):
            copy.target = address + block.offset + copy.start
            by_gpu.setdefault(copy.device, []).append(copy)
        else:
            slow.append(copy)
    copy_on_host(on_host)
    if slow:
        copying.copy_and_wait(session, slow)
    for device, batch in by_gpu.items():
        if device not in session.copiers:
            session.copiers[device] = copying.new_copier(session, device)
        (<Copier>session.copiers[device]).run(session.fencer, batch)
    return bool(by_gpu)
