"""The part of a session that references need: its fencers and its mappings."""

from cpython.exc cimport PyErr_CheckSignals
from posix.time cimport nanosleep, timespec
from ipcmem.client.gpu.contexts cimport in_stream_callback, thread_captures
from ipcmem.client.references.records cimport Ref
from ipcmem.ledger.layout cimport COUNTER_SHIFT, Tables
from ipcmem.ledger.steps cimport FAILED, PENDING, Outcome, outcome_of, value_of
from ipcmem.system.clib cimport monotonic, sched_yield

from ipcmem.errors import IncompleteBuffer
from ipcmem.interop import torch_streams

sessions_by_identity = {}
sessions = sessions_by_identity

cdef double COLLECT_PAUSE = 100e-6  # asking the driver at every new reference would slow a stream of items by a tenth


# A GPU cannot wake a futex. Spin through a context switch of the GPU, then sleep for a growing share of the wait.
cdef void pause_after(double waited) noexcept nogil:
    cdef timespec pause = timespec(0, <long>(min(waited / 32, 2e-3) * 1e9))
    if waited < 1e-3:
        sched_yield()
    else:
        nanosleep(&pause, NULL)


cdef Outcome watch_fence(Tables* t, uint64_t fence, double started, double until) noexcept nogil:
    cdef Outcome outcome
    cdef double now
    while True:
        outcome = outcome_of(t, fence)
        now = monotonic()
        if outcome != PENDING or now >= until:
            return outcome
        pause_after(now - started)


cdef class BaseSession(Records):
    def __cinit__(self):
        self.mappings, self.fencers, self.claims, self.parents = {}, [], [], []
        self.copiers, self.built_in_pools, self.waits, self.beyond_torch = {}, {}, {}, {}

    cpdef Mapping map_segment(self, uint32_t segment, bint readonly):
        raise NotImplementedError

    cpdef pin(self, Mapping mapping):
        """Registers a pinned pool's mapping with CUDA."""
        raise NotImplementedError

    cpdef tuple choose_fences(self, list references, bint is_wide):
        """As `default_fences`, under NCCL or before the wide fencer has its stream."""
        raise NotImplementedError

    cpdef collect(self):
        """Drops the references, and acknowledges the claims, whose fence has passed."""
        self.check_owner()
        self.collected_at = monotonic()
        for fencer in self.fencers:
            (<Fencer>fencer).collect()
        if self.claims:
            self.collect_claims()

    cdef collect_if_due(self):
        if monotonic() > self.collected_at + COLLECT_PAUSE:
            self.collect()

    cdef collect_claims(self):
        cdef uint64_t fence
        cdef list claims = self.claims
        self.claims = []
        for claim in claims:
            outcomes = [outcome_of(self.t, fence) for fence in claim[0]]
            if PENDING in outcomes:
                self.claims.append(claim)
            else:
                self.draining -= 1
                claim[2 if FAILED in outcomes else 1]()

    cpdef bint wait_for_fence(self, uint64_t fence, double until) except -1:
        cdef Outcome outcome = outcome_of(self.t, fence)
        cdef double started = monotonic()
        cdef Fencer own
        while outcome == PENDING:
            own = self.keep_own_promise(fence, until)
            if own is not None and own.watches:
                own.poll()
                if (outcome := outcome_of(self.t, fence)) == PENDING:
                    with nogil:
                        pause_after(monotonic() - started)
            else:
                with nogil:
                    outcome = watch_fence(self.t, fence, started, min(until, monotonic() + 0.02))
            if outcome == PENDING:
                self.check_alive()
                PyErr_CheckSignals()
                if monotonic() >= until:
                    return False
        if outcome == FAILED:
            raise IncompleteBuffer(
                "the GPU work that was writing this buffer never finished: its sender died or its kernel faulted"
            )
        return True

    # Returns the fence's fencer, if that is ours.
    cdef Fencer keep_own_promise(self, uint64_t fence, double until):
        cdef Fencer fencer
        for fencer in self.fencers:
            if fencer.index == fence >> COUNTER_SHIFT:
                if value_of(fence) > fencer.issued:
                    fencer.flush()
                if value_of(fence) > fencer.issued and until > monotonic() and thread_captures():
                    raise RuntimeError("cannot wait for this process's own GPU work during a graph capture")
                return fencer
        return None

    # What covers a send that names no stream. The references are those of its whole item.
    cdef tuple default_fences(self, list references, bint is_wide):
        if in_stream_callback():
            return ((self.watcher if self.fencer.watches else self.fencer).fence_to_send(),)
        if (torch_streams.has_joined_nccl and not is_wide) or self.fencer.watches:
            return self.choose_fences(references, is_wide)
        return (self.fencer.fence_to_send(),)

    cdef Mapping mapping(self, uint32_t segment, bint readonly):
        mapping = self.mappings.get(2 * <uint64_t>segment + readonly)
        return self.map_segment(segment, readonly) if mapping is None else <Mapping>mapping

    def pop_unused_mappings(self):
        """Forgets and returns the mappings that no reference needs, in one step that no thread can split."""
        cdef set used = set()
        cdef list keys = list(self.mappings), unused = []
        cdef Ref* ref = self.refs.after
        if self.draining:
            return unused
        while ref != &self.refs:
            used.add(self.t.blocks[ref.block].segment)
            ref = ref.after
        for key in keys:
            if key >> 1 not in used and key in self.mappings:
                unused.append(self.mappings.pop(key))
        return unused
