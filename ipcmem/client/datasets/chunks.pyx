"""Packed elements lie in chunks. Each is a block with a word for the end of each element, and then the elements.

Nobody else sees a chunk until it is complete, and nobody writes to it afterwards.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free, realloc
from ipcmem.client.datasets.elements cimport Encoder, load_in_place
from ipcmem.client.memory.copies cimport copy_bytes
from ipcmem.client.references.reference cimport Reference
from ipcmem.ledger.layout cimport class_of, size_of

from bisect import bisect_right
from itertools import accumulate
from numpy import integer
from ipcmem.client.datasets.indices import positions
from ipcmem.errors import StaleBuffer

cdef extern from "Python.h":
    Py_ssize_t PyNumber_AsSsize_t(object, void*) except? -1

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void*)  # of any address: it never faults

cdef enum:
    # Between these, a chunk has an eighth of what came before it. So there are few, and the last is a small share.
    SMALLEST_CHUNK = 8 << 20
    LARGEST_CHUNK = 256 << 20
    BETWEEN_SIGNALS = 1024  # elements

cdef struct Scratch:
    char* data
    uint64_t size, room

cdef struct Chunk:
    Py_ssize_t first  # its first element's index
    const uint64_t* ends  # NULL until it is mapped
    const char* data
    uint64_t room
    double mean_size


cdef char* extend(Scratch* scratch, uint64_t size) except NULL:
    cdef char* data
    if scratch.size + size > scratch.room:
        data = <char*>realloc(scratch.data, 2 * (scratch.size + size))
        if not data:
            raise MemoryError
        scratch.data, scratch.room = data, 2 * (scratch.size + size)
    scratch.size += size
    return scratch.data + scratch.size - size


@cython.final
cdef class Packer:
    """Gathers each chunk in private memory, since only then is its size known. `allocate` gives a block for that."""

    cdef readonly list references, counts
    cdef object allocate
    cdef Encoder encoder
    cdef Scratch ends, elements
    cdef uint64_t total, limit

    def __cinit__(self, session, allocate):
        self.references, self.counts, self.limit = [], [], SMALLEST_CHUNK
        self.encoder, self.allocate = Encoder(session), allocate

    def __dealloc__(self):
        free(self.ends.data)
        free(self.elements.data)

    def pack(self, elements):
        cdef Encoder encoder = self.encoder
        cdef Py_ssize_t index = 0
        for element in elements:
            encoder.take(element, index)
            if self.ends.size + self.elements.size + 8 + encoder.size > self.limit:
                self.flush()
            if 8 + encoder.size > self.limit:
                encoder.write(self.add_chunk(&encoder.size, 1))
            else:
                encoder.write(extend(&self.elements, encoder.size))
                (<uint64_t*>extend(&self.ends, 8))[0] = self.elements.size
            encoder.let_go()
            index += 1
            if index % BETWEEN_SIGNALS == 0:
                PyErr_CheckSignals()
        self.flush()

    cdef int flush(self) except -1:
        cdef char* target
        if self.ends.size:
            target = self.add_chunk(<uint64_t*>self.ends.data, self.ends.size // 8)
            copy_bytes(target, self.elements.data, self.elements.size)
            self.ends.size = self.elements.size = 0
        return 0

    # Returns where its elements go.
    cdef char* add_chunk(self, const uint64_t* ends, uint64_t count) except NULL:
        cdef Reference reference = self.allocate(8 * count + ends[count - 1])
        cdef char* target = reference.host_bytes()
        self.references.append(reference)
        self.counts.append(count)
        copy_bytes(target, ends, 8 * count)
        self.total += 8 * count + ends[count - 1]
        self.limit = size_of(class_of(min(max(self.total // 8, <uint64_t>SMALLEST_CHUNK), <uint64_t>LARGEST_CHUNK)))
        return target + 8 * count


cdef class BasePacked:
    """The elements of its chunks that have its `indices`."""

    cdef list references, counts
    cdef object indices
    cdef Py_ssize_t start, step, length
    cdef Chunk* chunks  # and one more, for the end of the last

    def __dealloc__(self):
        free(self.chunks)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        cdef Py_ssize_t position = -1
        if type(index) is int or isinstance(index, integer):
            position = PyNumber_AsSsize_t(index, NULL)  # which clips it
        if 0 <= position < self.length:
            return self.element(position)
        chosen = positions(index, self.length)
        if type(chosen) is int:
            return self.element(chosen)
        return self.part(self.indices[index]) if type(chosen) is range else [self.element(each) for each in chosen]

    cdef element(self, Py_ssize_t position):
        cdef Py_ssize_t middle, low = 0, high = len(self.references), index = self.start + position * self.step
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.chunks[middle].first <= index else (low, middle)
        cdef Chunk* chunk = self.mapped(low)
        index -= chunk.first
        # In a long list, the table's word and the element both miss the CPU's caches. A guess overlaps the two waits.
        prefetch(chunk.data + <uint64_t>(index * chunk.mean_size))
        cdef uint64_t start = chunk.ends[index - 1] if index else 0, end = chunk.ends[index]
        if not start <= end <= chunk.room:
            raise StaleBuffer("this element has been overwritten")
        return load_in_place(chunk.data + start, end - start)

    cdef Chunk* mapped(self, Py_ssize_t number) except NULL:
        cdef Reference reference = self.references[number]
        cdef Chunk* chunk = &self.chunks[number]
        cdef uint64_t table_size = 8 * (chunk[1].first - chunk.first)
        cdef char* start
        reference.check()  # a forked child may have lost it
        if not chunk.ends:
            start = reference.host_bytes()
            if not reference.covers(0, table_size):
                raise StaleBuffer("this dataset's block is not what its pickle says")
            chunk.ends, chunk.data, chunk.room = <uint64_t*>start, start + table_size, reference.extent() - table_size
            chunk.mean_size = min(chunk.ends[table_size // 8 - 1], chunk.room) / (table_size / 8.0)
        return chunk

    # It keeps only the chunks from its first element's to its last one's.
    cdef part(self, indices):
        if not indices:
            return new_packed(type(self), [], [], range(0))
        firsts = [0, *accumulate(self.counts)]
        low, high = [bisect_right(firsts, index) for index in sorted((indices[0], indices[-1]))]
        start, step = indices.start - firsts[low - 1], indices.step if len(indices) > 1 else 1
        own = range(start, start + step * len(indices), step)
        return new_packed(type(self), self.references[low - 1:high], self.counts[low - 1:high], own)


cpdef BasePacked new_packed(cls, list references, list counts, indices):
    cdef BasePacked packed = cls.__new__(cls)
    cdef Py_ssize_t i, count = len(references)
    packed.chunks = <Chunk*>calloc(count + 1, sizeof(Chunk))
    if not packed.chunks:
        raise MemoryError
    for i in range(count):
        packed.chunks[i + 1].first = packed.chunks[i].first + <Py_ssize_t>counts[i]
    packed.references, packed.counts, packed.indices = references, counts, indices
    packed.start, packed.step, packed.length = indices.start, indices.step, len(indices)
    return packed


def parts_of(BasePacked packed not None):
    return packed.references, packed.counts, packed.indices


def map_chunks(BasePacked packed not None):
    for number in range(len(packed.references)):
        packed.mapped(number)
