from libc.stdint cimport uint32_t, uint64_t
from ipcmem.client.references.fencer cimport Fencer
from ipcmem.client.references.mapping cimport Mapping
from ipcmem.client.references.records cimport Records

cdef dict sessions_by_identity  # of the daemons that this process has reached

cdef class BaseSession(Records):
    cdef public object link, fences, segments  # for the layers above
    cdef readonly dict mappings  # by 2 * segment + readonly
    cdef readonly list fencers
    # These two are present before any mapping has a device address.
    cdef public Fencer fencer  # the wide one, for sends; it watches until it has a stream
    cdef public Fencer watcher  # for releases
    cdef dict beyond_torch  # by block: the generation whose address others than torch have had
    cdef readonly list parents  # in a forked child: the links and doorbells that are still to be closed
    cdef double collected_at
    cdef list claims  # each one's fences, and what to call if they pass and if one fails
    cdef dict waits  # by the address of an End: how many of our threads and tasks wait there
    cdef dict copiers  # by GPU
    cdef readonly dict built_in_pools  # for copies: by GPU, and -1 for the host

    cpdef Mapping map_segment(self, uint32_t segment, bint readonly)
    cpdef pin(self, Mapping mapping)
    cpdef tuple choose_fences(self, list references, bint is_wide)
    cpdef collect(self)
    cdef collect_if_due(self)
    cdef collect_claims(self)
    cpdef bint wait_for_fence(self, uint64_t fence, double until) except -1
    cdef Fencer keep_own_promise(self, uint64_t fence, double until)
    cdef tuple default_fences(self, list references, bint is_wide)
    cdef Mapping mapping(self, uint32_t segment, bint readonly)
