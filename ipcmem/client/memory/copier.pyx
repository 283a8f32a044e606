"""Copies into a pool. Those from a GPU are ordered on the GPU, so that no CPU waits for them."""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t
from ipcmem.client.gpu.contexts cimport POINTER_IS_LEGACY_IPC_CAPABLE, capture_in_progress, cu, pointer_attribute
from ipcmem.client.gpu.streams cimport enter_context, follow_contexts, lead_contexts, leave_context
from ipcmem.client.memory.copies cimport Copy, Launch, add_array, add_range, begin_launch, check_copy, copy_on_host
from ipcmem.client.memory.copies cimport send_launch
from ipcmem.client.references.fencer cimport Fencer
from ipcmem.client.references.mapping cimport Mapping
from ipcmem.ledger.layout cimport Block

from ipcmem.client.memory import copying
from ipcmem.interop import torch as interop_torch

cdef enum:
    MOST_WITHOUT_KERNEL = 768  # copies in all; somewhat more could fill the stream, and would wait as well
    RAREST_TRY = 64  # in batches
    WORTH_THE_ENGINE = 256 << 10
    WORTH_OVERLAPPING = 128 << 20  # on their way to the host


@cython.final
cdef class Copier:
    """Copies on one GPU."""

    cdef int device
    cdef uintptr_t side_stream, kernel
    cdef uint64_t batches, batched

    def __init__(self, int device):
        self.device = device

    # Loading the kernel waits for the GPU, so it is tried only when that is idle anyway, and ever more rarely.
    # A send that follows every stream may also wait, once it needs the kernel.
    cdef bint has_kernel_for(self, list copies, bint is_wide) except -1:
        cdef Copy copy
        self.batched += len(copies) - 1
        cdef bint needed = len(copies) > 1 and self.batched > MOST_WITHOUT_KERNEL
        for copy in copies:
            needed |= copy.shape is not None
        self.batches += 1
        if not self.kernel and (needed or not self.batches & (self.batches - 1) or not self.batches % RAREST_TRY):
            self.kernel = copying.kernel(self.device, needed and is_wide)
        return self.kernel and (needed or len(copies) > 1)

    # A kernel that waits for the bus takes the GPU from the other streams, which a copy engine leaves to them.
    cdef int queue(self, void* stream, list copies, bint by_kernel, bint is_wide) except -1:
        cdef Copy copy
        cdef Launch launch
        begin_launch(&launch, self.kernel, <uintptr_t>stream)
        for copy in copies:
            if launch.error:
                break
            if copy.shape is not None:
                add_array(&launch, copy.source, copy.target, copy.shape, copy.strides, copy.itemsize)
            elif by_kernel and (is_wide or copy.target_device >= 0 or copy.nbytes < WORTH_THE_ENGINE):
                add_range(&launch, copy.source, copy.target, copy.nbytes)
            else:
                with nogil:
                    launch.error = cu.copy(copy.target, copy.source, copy.nbytes, stream)
        return check_copy(send_launch(&launch))

    # Keeping a tensor does not keep its memory, if the program resizes its storage or gives it another. Reuse of that
    # memory is later work, and so is ordered, and cuMemFree waits for the GPU. But torch's expandable segments are
    # unmapped after a wait for one stream, which does not include ours. So torch must hear of our stream unless the
    # memory is cuMemAlloc's, which is all that the driver's old IPC can share.
    cdef int guard_sources(self, list copies) except -1:
        cdef Copy copy
        for copy in copies:
            if not pointer_attribute(POINTER_IS_LEGACY_IPC_CAPABLE, copy.source):
                interop_torch.record_stream(copy.owner, self.side_stream, self.device)
        return 0

    # Even after an error some copies may be under way, so the blocks and the sources always wait for a fence.
    cdef uint64_t run(self, Fencer fencer, uintptr_t stream, list copies, bint is_wide) except 0:
        cdef Copy copy
        cdef uint64_t fence
        cdef bint by_kernel = self.has_kernel_for(copies, is_wide)
        cdef list sources = [copy.owner for copy in copies]
        enter_context(self.device)
        try:
            check_copy(follow_contexts(<void*>stream) if is_wide else 0)
            self.queue(<void*>stream, copies, by_kernel, is_wide)
            if is_wide:
                check_copy(lead_contexts(self.device, <void*>stream))
                self.guard_sources(copies)
        finally:
            leave_context()
            fence = fencer.fence_copies(stream, sources)
            fences = (fence,)
            for copy in copies:
                if copy.reference.filled != fence:
                    copy.reference.filler, copy.reference.filled = fencer, fence
                    copy.reference.add_fences(fences)
        return fence

    # After all the work that this process has queued, and before all that it will queue.
    cdef int run_between_all(self, BaseSession session, list copies) except -1:
        if not self.side_stream:
            self.side_stream = session.fences.side_stream(self.device)
        self.run(session.fencer, self.side_stream, copies, True)
        return 0

    def run_on(self, Fencer fencer, uintptr_t stream, list copies):
        """On one of the program's streams, which is the fencer's. Returns the fence."""
        return self.run(fencer, stream, copies, False)


# Where a copy from that GPU can write the segment, or 0.
cdef uintptr_t address_for_gpu(BaseSession session, Mapping mapping, Block* block, int device) except? 0:
    if mapping.device >= 0:
        return mapping.address if mapping.device == device else 0
    if mapping.pinnable:
        session.pin(mapping)
    if not mapping.device_address and not mapping.landing:
        session.segments.land(block.segment, device)
    return mapping.device_address or mapping.landing


cdef int start_copies(BaseSession session, dict by_gpu, order) except -1:
    cdef Copier copier
    for device, batch in by_gpu.items():
        if device not in session.copiers:
            session.fences.begin(device)
            session.copiers[device] = Copier(device)
        copier = session.copiers[device]
        if order is None:
            copier.run_between_all(session, batch)
        else:
            order.copy(device, copier.run_on, batch)
    return 0


cpdef bint copy_into_pool(BaseSession session, list copies, order=None) except -1:
    """Returns whether some are left to the GPU. Their references then carry a fence; the others are complete.

    Without an `order`, they follow every stream. The host's sources must be ready to read.
    """
    cdef Copy copy
    cdef Mapping mapping
    cdef Block* block
    cdef uintptr_t address
    cdef uint64_t unstarted = 0
    cdef bint is_queued = False
    cdef dict by_gpu = {}, ordered = {}
    cdef list slow = [], on_host = []
    for copy in copies:
        if not copy.nbytes:
            continue
        block = copy.reference.block()
        if unstarted >= WORTH_OVERLAPPING and not copy.reference.is_mapped(False):
            start_copies(session, by_gpu, order)  # which then run while this segment is mapped and pinned
            by_gpu, unstarted = {}, 0
        mapping = session.mapping(block.segment, False)
        copy.target, copy.target_device = mapping.address + block.offset + copy.start, mapping.device
        if copy.device >= 0 and copy.device not in ordered:
            # Ordering a copy against the whole context would ruin a graph capture.
            ordered[copy.device] = not capture_in_progress() if order is None else order.can_copy_on(copy.device)
        if copy.device < 0 and mapping.device < 0 and copy.shape is None:
            on_host.append(copy)
        elif ordered.get(copy.device) and (address := address_for_gpu(session, mapping, block, copy.device)):
            copy.target = address + block.offset + copy.start
            by_gpu.setdefault(copy.device, []).append(copy)
            unstarted, is_queued = unstarted + copy.nbytes * (mapping.device < 0), True
        else:
            slow.append(copy)
    copy_on_host(on_host)
    if slow:
        copying.copy_and_wait(order or session.fences.every_stream(), slow)
    start_copies(session, by_gpu, order)
    return is_queued
