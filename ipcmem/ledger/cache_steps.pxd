# The format of a cache, and every step that changes it. As in `steps.pxd`, a process may die between any two writes.
#
# A cache is one block: a header, and then bytes that are only appended. Those are samples, each after its size, and
# the nodes of a radix tree that leads from an index to its sample. A link is an offset in the block, or 0.
# `size` is that of the header and the capacity. It comes from the caller, who has checked it against the block.

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset
from ipcmem.ledger.atomics cimport cas, fetch_add, store
from ipcmem.ledger.layout cimport Tables, load, load_after_reads
from ipcmem.ledger.steps cimport condemn_block

cdef enum:
    CACHE_HEADER_BYTES = 4096
    NODE_BITS = 6
    NODE_BYTES = 512
    TALLIES = 32

    IN_USE = 1
    EMPTIED = 0  # it has been deleted or freed, and any byte may turn to zero

cdef struct Lookups:
    uint64_t hits, misses
    uint64_t padding[6]

cdef struct CacheHeader:
    uint64_t state, length, capacity
    uint64_t root  # a link
    uint64_t readers_padding[4]
    uint64_t end  # of the bytes that have been reserved
    uint64_t filled  # how far the block has pages
    uint64_t items  # a death can leave it one short
    uint64_t writers_padding[5]
    Lookups tallies[TALLIES]  # so that few clients share a cache line

# Where the way to an index ends, and how many levels of nodes it lacks from there.
cdef struct Spot:
    uint64_t* link
    int levels


cdef inline int levels_for(uint64_t length) noexcept nogil:
    cdef int levels = 0
    while length > 1:
        length, levels = ((length - 1) >> NODE_BITS) + 1, levels + 1
    return levels

cdef inline uint64_t* word_at(CacheHeader* cache, uint64_t offset) noexcept nogil:
    return <uint64_t*>(<char*>cache + offset)

cdef inline uint64_t* link_in(CacheHeader* cache, uint64_t node, uint64_t index, int levels_below) noexcept nogil:
    return word_at(cache, node) + (index >> NODE_BITS * levels_below) % (NODE_BYTES // 8)

# Any client can overwrite a link or a size.
cdef inline bint lies_within(uint64_t size, uint64_t offset, uint64_t nbytes) noexcept nogil:
    return CACHE_HEADER_BYTES <= offset <= size and offset % 8 == 0 and nbytes <= size - offset

# Returns the link to the index's sample, or 0.
cdef inline uint64_t descend(CacheHeader* cache, uint64_t size, int levels, uint64_t index, Spot* spot) noexcept nogil:
    cdef uint64_t target
    spot[0] = Spot(&cache.root, levels)
    while lies_within(size, target := load(spot.link), NODE_BYTES if spot.levels else 8):
        if not spot.levels:
            return target
        spot[0] = Spot(link_in(cache, target, index, spot.levels - 1), spot.levels - 1)
    return 0

# After a sample has been copied out, it says whether the copy is whole.
cdef inline bint is_in_use(CacheHeader* cache) noexcept nogil:
    return load_after_reads(&cache.state) == IN_USE

# The items, the bytes, the capacity, the hits and the misses.
cdef inline tuple census_of(CacheHeader* cache):
    cdef uint64_t hits = 0, misses = 0
    cdef int i
    for i in range(TALLIES):
        hits, misses = hits + load(&cache.tallies[i].hits), misses + load(&cache.tallies[i].misses)
    if not is_in_use(cache):
        return 0, 0, load(&cache.capacity), hits, misses
    return load(&cache.items), load(&cache.end) - CACHE_HEADER_BYTES, load(&cache.capacity), hits, misses


# First nobody can allocate the block again, so its bytes are never another cache's. The state comes last.
cdef inline void format_cache(
    Tables* t, uint32_t block, CacheHeader* cache, uint64_t length, uint64_t capacity
) noexcept nogil:
    condemn_block(t, block)
    memset(cache, 0, sizeof(CacheHeader))
    cache.length, cache.capacity = length, capacity
    cache.end = cache.filled = CACHE_HEADER_BYTES
    store(&cache.state, IN_USE)

# At any time: only statistics read it.
cdef inline void count_lookup(CacheHeader* cache, uint64_t client, bint is_hit) noexcept nogil:
    fetch_add(&cache.tallies[client % TALLIES].hits if is_hit else &cache.tallies[client % TALLIES].misses, 1)

# Only once every page before it exists.
cdef inline void raise_filled(CacheHeader* cache, uint64_t filled) noexcept nogil:
    cdef uint64_t was
    while (was := load(&cache.filled)) < filled:
        cas(&cache.filled, was, filled)

# The bytes are the caller's alone until it links them, and a death wastes them. Returns their offset, or 0.
cdef inline uint64_t reserve_bytes(CacheHeader* cache, uint64_t size, uint64_t nbytes) noexcept nogil:
    cdef uint64_t end
    while lies_within(min(size, load(&cache.filled)), end := load(&cache.end), nbytes):
        if cas(&cache.end, end, end + nbytes):
            return end
    return 0

# Reserved bytes begin with the nodes that the way to the index lacked. The sample must be in place after them, since
# one swap shows it all. If another writer has linked a node meanwhile, the way goes on from that. If it has linked the
# sample, the bytes go back, unless more have been reserved since.
cdef inline void link_sample(
    CacheHeader* cache, uint64_t size, int levels, uint64_t index, Spot spot, uint64_t start, uint64_t nbytes
) noexcept nogil:
    cdef int level, own_levels = spot.levels
    cdef uint64_t node, sample = start + own_levels * NODE_BYTES
    cdef uint64_t* lost = NULL
    memset(word_at(cache, start), 0, sample - start)
    for level in range(own_levels):
        node = sample - (level + 1) * NODE_BYTES
        link_in(cache, node, index, level)[0] = node + NODE_BYTES
    while spot.link != lost and spot.levels <= own_levels:
        if cas(spot.link, 0, sample - spot.levels * NODE_BYTES):
            fetch_add(&cache.items, 1)
            return
        lost = spot.link
        if descend(cache, size, levels, index, &spot):
            break
    cas(&cache.end, start + nbytes, start)

# Before any of its pages goes back.
cdef inline void mark_emptied(CacheHeader* cache) noexcept nogil:
    store(&cache.state, EMPTIED)
