"""Gives one of several readers of a value bytes of its own."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.object cimport PyObject
from libc.errno cimport errno
from libc.math cimport INFINITY
from libc.stdint cimport uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc
from posix.mman cimport MADV_DONTNEED, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE
from posix.mman cimport madvise, mmap, munmap
from ipcmem.client.gpu.streams cimport is_idle
from ipcmem.client.memory.base_pool cimport BasePool
from ipcmem.client.memory.copier cimport copy_into_pool
from ipcmem.client.memory.copies cimport Copy, copy_on_host
from ipcmem.client.objects.builtin cimport count_references, items_of
from ipcmem.client.objects.payload cimport PIECE_ALIGNMENT
from ipcmem.client.references.base_session cimport BaseSession
from ipcmem.client.references.mapping cimport Mapping
from ipcmem.ledger.layout cimport CLASSES, LENT, LENT_TO_WRITE, class_of, size_of
from ipcmem.system.clib cimport getpagesize, private_add

import os
from ipcmem.backing import pages
from ipcmem.client.memory import copying
from ipcmem.client.memory.pool import built_in_pool, named_pool, pool_by_id
from ipcmem.errors import DaemonUnavailable, PoolExhausted
from ipcmem.interop import torch_streams

cpdef enum:
    MAPPED_BYTES = 4 << 20  # of an item's values on the host; a copy of less is quicker than the page faults
    SPARE_BYTES = 32 << 20

cdef uint64_t HUGE_PAGE = pages.HUGE_PAGE

# The heap memory of copies that have ended, in a list for each size class. malloc would return a batch's to the kernel,
# and the page faults of the next would take several times as long as its copies.
cdef void* spare[CLASSES]
cdef uint64_t spare_bytes = 0


cdef void* reuse_or_allocate(uint64_t size) noexcept:
    global spare_bytes
    cdef void* found = spare[class_of(size)]
    if not found:
        return malloc(size_of(class_of(size)) + PIECE_ALIGNMENT)
    spare[class_of(size)] = (<void**>found)[0]
    spare_bytes -= size_of(class_of(size))
    return found


# A full store is emptied, since the sizes may have changed.
cdef void keep_or_free(void* allocation, uint64_t size) noexcept:
    global spare_bytes
    cdef int size_class
    if size >= MAPPED_BYTES:
        free(allocation)
        return
    if spare_bytes + size > SPARE_BYTES:
        for size_class in range(CLASSES):
            while spare[size_class]:
                free(reuse_or_allocate(size_of(size_class)))
    (<void**>allocation)[0] = spare[class_of(size)]
    spare[class_of(size)] = allocation
    spare_bytes += size_of(class_of(size))


@cython.final
@cython.no_gc
cdef class Overlay(Mapping):
    """A copy-on-write mapping of part of a segment. It lies on whole huge pages, so that one fault maps each."""

    cdef uint64_t offset

    def __dealloc__(self):
        if self.address:
            munmap(<void*>self.address, self.size)


# Also inside a pickle, where a lack of memory could otherwise be the item's.
cdef receivers_fault(error):
    error.while_mapping = True
    return error


cdef Overlay map_overlay(BaseSession session, uint32_t segment, list references):
    cdef Reference reference
    cdef uint64_t start = <uint64_t>-1, end = 0
    for reference in references:
        start, end = min(start, reference.block().offset), max(end, reference.block().offset + reference.extent())
    cdef Overlay overlay = Overlay.__new__(Overlay)
    cdef int fd = session.segments.file_of(segment).fd
    overlay.offset, overlay.device = start - start % HUGE_PAGE, -1
    overlay.size = (end + HUGE_PAGE - 1) // HUGE_PAGE * HUGE_PAGE - overlay.offset
    try:
        overlay.address = pages.reserve(overlay.size).address
    except OSError as error:
        raise receivers_fault(error)
    cdef int flags = MAP_PRIVATE | MAP_NORESERVE | MAP_FIXED
    cdef void* address = mmap(<void*>overlay.address, overlay.size, PROT_READ | PROT_WRITE, flags, fd, overlay.offset)
    cdef int code = errno
    if address == MAP_FAILED:
        raise receivers_fault(OSError(code, f"cannot map {end - start} bytes: {os.strerror(code)}"))
    return overlay


@cython.final
@cython.no_gc
cdef class PrivateBytes:
    """A block's bytes, on the heap or in an overlay. No pool knows their address."""

    def __dealloc__(self):
        cdef uintptr_t page = getpagesize()
        cdef uintptr_t start = (<uintptr_t>self.data + page - 1) // page * page
        cdef uintptr_t end = (<uintptr_t>self.data + self.size) // page * page
        if self.allocation:
            keep_or_free(self.allocation, self.size)
        if self.reference is not None and start < end and not self.ends_overlay:  # that may stay for other arrays
            madvise(<void*>start, end - start, MADV_DONTNEED)

    # Writes to each page without changing it, even beside another thread's writes.
    cdef void detach(self) noexcept:
        cdef uintptr_t page = getpagesize(), address = <uintptr_t>self.data // page * page
        if self.reference is not None:
            with nogil:
                while address < <uintptr_t>self.data + self.size:
                    private_add(<uint64_t*>address, 0)
                    address += page

    def __getbuffer__(self, Py_buffer* exported, int flags):
        PyBuffer_FillInfo(exported, self, self.data, self.size, False, flags)


# Empties a list of all that one `make_own` gave. If nothing else keeps any, their overlays end in one call each.
cdef int drop_together(list memories) except -1:
    cdef Py_ssize_t i
    for i in range(len(memories)):
        if count_references(items_of(<PyObject*>memories)[i]) > 1:
            break
    else:
        for memory in memories:
            if type(memory) is PrivateBytes:
                (<PrivateBytes>memory).ends_overlay = True
    memories.clear()
    return 0


cdef PrivateBytes bytes_in_overlay(Reference reference, Overlay overlay):
    cdef PrivateBytes private = PrivateBytes.__new__(PrivateBytes)
    cdef Reference own = reference.twin(())
    own.lend(LENT)
    private.data, private.size = <char*>overlay.address + own.block().offset - overlay.offset, own.extent()
    private.reference, own.overlay = own, overlay
    return private


# It leaves the reference unviewed, so that this needs no fence to end.
cdef Copy whole_block(Reference reference):
    cdef Mapping mapping = reference.session.mapping(reference.block().segment, False)
    cdef uint64_t offset = reference.block().offset
    cdef uint64_t size = min(reference.extent(), mapping.size - offset)
    return Copy(reference, mapping.address + offset, size, mapping.device, None)


cdef PrivateBytes bytes_on_heap(Copy copy):
    cdef PrivateBytes private = PrivateBytes.__new__(PrivateBytes)
    private.allocation, private.size = reuse_or_allocate(copy.nbytes), copy.nbytes
    if not private.allocation:
        raise receivers_fault(MemoryError(f"cannot copy {copy.nbytes} bytes of a value"))
    copy.target = (<uintptr_t>private.allocation | (PIECE_ALIGNMENT - 1)) + 1
    private.data = <char*>copy.target
    copy_on_host([copy])
    return private


# Into the built-in pool of its kind: its own may be full of items that wait for this very reader.
# The copy is left to the caller, and joins `copies`.
cdef copy_in_pool(Reference source, BasePool pool, list copies):
    cdef BaseSession session = source.session
    cdef Copy copy = whole_block(source)
    try:
        pool = built_in_pool(session, copy.device) if pool.is_device else named_pool(session, "pinned")
        copy.reference = pool.allocate(copy.nbytes, 0)
    except (PoolExhausted, DaemonUnavailable) as error:
        if copy.device >= 0:
            error.add_note("A reader's own copy of a value needs that room. With writable=False there is none.")
            raise receivers_fault(error)
        return bytes_on_heap(copy)
    copies.append(copy)
    copy.reference.is_value = True
    return copy.reference


# No work is writing the sources, so the copies need follow none, and the CPU can wait for them. But the GPU must first
# switch to this process, and all that the reader does next would come after that. So where following every stream costs
# nothing, they are left to the GPU as a send's are, ahead of all later work.
cdef int copy_within_gpus(BaseSession session, list copies) except -1:
    cdef Copy copy
    cdef Mapping target
    if torch_streams.has_joined_nccl or not is_idle():
        for copy in copies:
            target = session.mapping(copy.reference.block().segment, False)
            copy.target = target.address + copy.reference.block().offset
        copying.copy_on_gpus(copies)
        return 0
    for copy in copies:
        (<Reference>copy.owner).lend(LENT)
    copy_into_pool(session, copies)
    for copy in copies:
        copy.reference.fences = None
    return 0


# Replaces each reference by `PrivateBytes` or by that of a copy.
cdef int make_own(dict references, bint may_map, bint only_host) except -1:
    cdef Reference reference
    cdef BasePool pool
    cdef Overlay overlay
    cdef uint64_t on_host = 0
    cdef dict by_segment = {}
    cdef list pinned = [], on_gpus = []
    for place, reference in references.items():
        reference.wait(INFINITY)
        pool = pool_by_id(reference.session, reference.block().key >> 8)
        if pool.is_host:
            by_segment.setdefault(reference.block().segment, []).append(place)
            on_host += reference.extent()
            may_map &= reference.lending() != LENT_TO_WRITE
        elif not only_host:
            references[place] = copy_in_pool(reference, pool, on_gpus if pool.is_device else pinned)
    if pinned:
        copy_into_pool(reference.session, pinned)
    if on_gpus:
        copy_within_gpus(reference.session, on_gpus)
    for segment, places in by_segment.items():
        sources = [references[place] for place in places]
        reference, overlay = sources[0], None
        if may_map and on_host >= MAPPED_BYTES and not reference.session.dead:
            overlay = map_overlay(reference.session, segment, sources)
        for place, reference in zip(places, sources):
            references[place] = (
                bytes_on_heap(whole_block(reference)) if overlay is None else bytes_in_overlay(reference, overlay)
            )
    return 0
