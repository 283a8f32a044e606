"""Finds and stores the samples of a cache. Neither asks the daemon, or waits for another process."""

cimport cython
from libc.stdint cimport uint64_t
from ipcmem.client.datasets.elements cimport Encoder, copy_out, load_copy
from ipcmem.client.references.reference cimport Reference
from ipcmem.ledger.cache_steps cimport CACHE_HEADER_BYTES, NODE_BYTES, CacheHeader, Spot, census_of, count_lookup
from ipcmem.ledger.cache_steps cimport descend, format_cache, is_in_use, levels_for, lies_within, link_sample
from ipcmem.ledger.cache_steps cimport raise_filled, reserve_bytes, word_at
from ipcmem.ledger.layout cimport load

from ipcmem.errors import StaleBuffer

HEADER_BYTES = CACHE_HEADER_BYTES


def format_samples(Reference reference not None, uint64_t length, uint64_t capacity):
    cdef CacheHeader* cache = <CacheHeader*>reference.host_bytes()
    format_cache(reference.session.t, reference.ref.block, cache, length, capacity)


def private_copy(session, Py_ssize_t index, sample):
    """What `Samples.keep` would return."""
    cdef Encoder encoder = Encoder(session)
    encoder.take(sample, index)
    return encoder.copy_of_element()


@cython.final
cdef class Samples:
    """It works on in a forked child that has lost the reference: the block is then a miss for good, or still this."""

    cdef readonly uint64_t length, capacity
    cdef Reference reference
    cdef object filler
    cdef CacheHeader* cache
    cdef uint64_t size
    cdef int levels

    def __cinit__(self, Reference reference not None, filler):
        self.reference, self.filler, self.cache = reference, filler, <CacheHeader*>reference.host_bytes()
        self.length, self.capacity = load(&self.cache.length), load(&self.cache.capacity)
        self.size, self.levels = CACHE_HEADER_BYTES + self.capacity, levels_for(self.length)
        if self.capacity >> 62 or not reference.covers(0, self.size):
            raise StaleBuffer("this cache has been overwritten")

    def find(self, uint64_t index, missing):
        """A copy of the stored sample, or `missing`."""
        cdef Spot spot
        cdef uint64_t nbytes, start = 0
        cdef tuple parts = None
        if is_in_use(self.cache):
            start = descend(self.cache, self.size, self.levels, index, &spot)
        if start and lies_within(self.size, start + 8, nbytes := load(word_at(self.cache, start))):
            parts = copy_out(<char*>word_at(self.cache, start + 8), nbytes)
        cdef bint is_hit = parts is not None and not self.was_emptied()
        count_lookup(self.cache, self.reference.session.taker, is_hit)
        return load_copy(parts) if is_hit else missing

    def keep(self, uint64_t index, sample):
        """Stores it if there is room, and returns the copy that a hit would."""
        cdef Encoder encoder = Encoder(self.reference.session)
        cdef Spot spot
        cdef uint64_t start, nodes, nbytes
        encoder.take(sample, index)
        copy = encoder.copy_of_element()  # first, so that one which does not load is not stored
        while is_in_use(self.cache) and not descend(self.cache, self.size, self.levels, index, &spot):
            nodes = spot.levels * NODE_BYTES
            nbytes = nodes + 8 + (encoder.size + 7) // 8 * 8
            if start := reserve_bytes(self.cache, self.size, nbytes):
                word_at(self.cache, start + nodes)[0] = encoder.size
                encoder.write(<char*>word_at(self.cache, start + nodes + 8))
                link_sample(self.cache, self.size, self.levels, index, spot, start, nbytes)
            elif self.make_room(nbytes) and is_in_use(self.cache):
                continue
            self.was_emptied()
            break
        return copy

    # After its bytes were touched. That may have made pages behind the deletion's back.
    cdef bint was_emptied(self) except -1:
        if is_in_use(self.cache):
            return False
        self.filler.give_back(CACHE_HEADER_BYTES, self.size)
        return True

    cdef bint make_room(self, uint64_t nbytes) except -1:
        cdef uint64_t end = load(&self.cache.end), filled = load(&self.cache.filled)
        if nbytes > self.capacity:
            self.filler.note_too_large(nbytes, self.capacity)
        if not lies_within(self.size, end, nbytes):
            return False
        if filled < end + nbytes:
            filled = self.filler.fill(filled, end + nbytes, self.size)
            raise_filled(self.cache, filled)
        return filled >= end + nbytes

    def census(self):
        return census_of(self.cache)
