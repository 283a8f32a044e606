"""A fence is a value that is written into a counter once the GPU work queued before it has finished."""

cimport cython
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy
from ipcmem.client.gpu.contexts cimport LEGACY_STREAM, NOT_READY, PER_THREAD_STREAM, capture_seen, contexts, cu
from ipcmem.client.gpu.contexts cimport declared_captures, device_count, find_contexts, in_stream_callback, is_capturing
from ipcmem.client.gpu.streams cimport follow_contexts, leave_context, query_event, record_context
from ipcmem.ledger.layout cimport COUNTERS, COUNTER_SHIFT, DRAINING, load, load32
from ipcmem.ledger.steps cimport drop, fail_counter, promise_value, reach_value, value_of, write_record

from collections import deque
from ipcmem.errors import CudaUnavailable

cdef enum:
    # The driver blocks when a stream holds about a thousand commands. Past this, fences share one value.
    MAX_OUTSTANDING = 192

@cython.final
@cython.no_gc
cdef class Fencer:
    """Issues the fences of one counter, and keeps the dropped references that wait for them. It has one of three ways.

    A narrow one writes on a stream of the user's. A `wide` one writes on a stream of ours, which first waits for all
    the process's work. One that `watches` covers the same and makes no stream wait: it records an event of each
    context, and the CPU writes the counter once it finds that those have passed.
    """

    def __cinit__(self, Records records, uint32_t index, uintptr_t counter_address):
        if not find_contexts() or not cu.record_context or not cu.context_wait or not cu.write_value:
            raise CudaUnavailable("ipcmem needs an NVIDIA driver for CUDA 12.5 or later")
        self.events = <void**>calloc(MAX_OUTSTANDING * device_count, sizeof(void*))
        if not self.events:
            raise MemoryError
        self.records, self.index, self.counter_address = records, index % COUNTERS, counter_address
        self.counter = &records.t.counters[self.index]
        self.issued, self.nudges = load(&self.counter.reached), load32(&self.counter.nudges)
        self.promised, self.sources = self.issued, deque()
        self.watch()

    def __dealloc__(self):
        free(self.releases)
        free(self.events)

    def bind(self, int device, uintptr_t stream, uint64_t stream_id, stream_owner, bint wide):
        """To another stream only while it is not `busy`."""
        self.device, self.stream, self.stream_id, self.stream_owner = device, stream, stream_id, stream_owner
        self.wide, self.watches = wide, False
        self.can_be_closed = hasattr(stream_owner, "close") and hasattr(stream_owner, "handle")

    # The events cover the writes that the stream has yet to make, so the counter still only rises.
    cpdef void watch(self) noexcept:
        if not self.watches:
            self.wide, self.watches, self.watched = True, True, self.issued
            self.stream, self.can_be_closed = 0, False

    # The work that a closed stream had queued runs on.
    cpdef void watch_if_closed(self) noexcept:
        if not self.can_be_closed:
            return
        try:
            if (int(self.stream_owner.handle) or LEGACY_STREAM) == self.stream:
                return
        except Exception:
            pass
        self.watch()

    @property
    def reached(self):
        return load(&self.counter.reached)

    def has_reached(self, uint64_t fence):
        return load(&self.counter.reached) >= value_of(fence)

    @property
    def postponed(self):
        return self.promised > self.issued and not self.broken

    @property
    def busy(self):
        return self.first < self.end or (self.promised > load(&self.counter.reached) and not load(&self.counter.failed))

    def fail(self, wait_for_work):
        """Fails the pending fences and all later ones. Their releases follow once `wait_for_work` returns."""
        cdef uint64_t value = self.promised
        self.issued = value
        self.broken = True
        wait_for_work()
        fail_counter(self.counter)
        self.stopped = value

    # A promise can be kept later: a fence issued later covers more.
    # It is shared before the GPU can write it, or it leaves this process, so that the daemon knows to fail it. Any
    # other stays private, since a counter that has failed is lost for good.
    cdef uint64_t promise(self) noexcept:
        self.promised = self.issued + 1
        if self.counter_address:
            promise_value(self.counter, self.promised)
        self.records.rouse()
        return <uint64_t>self.index << COUNTER_SHIFT | self.promised

    cpdef uint64_t fence(self) noexcept:
        return self.fence_after(True)

    # No other thread could issue it later on this one's own default stream.
    cdef uint64_t fence_after(self, bint all_work) noexcept:
        cdef bint wait = self.must_postpone()
        cdef bint follow = self.wide and (all_work or self.promised > self.issued)
        cdef uint64_t fence = self.promise()
        if not wait:
            self.issue(follow)
        if self.stream == PER_THREAD_STREAM and value_of(fence) > self.issued:
            self.watch()
        return fence

    cpdef uint64_t fence_to_send(self) noexcept:
        self.last_sent = self.fence()
        promise_value(self.counter, self.promised)
        return self.last_sent

    # If the copies are on our own stream, that has just followed all other work, and need not do so again.
    cdef uint64_t fence_copies(self, uintptr_t stream, list sources) except 0:
        cdef uint64_t fence = self.fence_after(stream != self.stream)
        self.last_sent = fence
        self.keep(sources, fence)
        return fence

    cpdef keep(self, sources, uint64_t fence):
        """Holds an object until one of this counter's fences has passed."""
        self.sources.append((value_of(fence), sources))
        self.records.draining += 1

    cpdef void flush(self) noexcept:
        """Issues the postponed fence, if there is one and it can be issued now."""
        if self.promised > self.issued and not self.must_postpone():
            self.issue(self.wide)

    cdef bint must_postpone(self) noexcept:
        if self.broken or self.issued - load(&self.counter.reached) >= MAX_OUTSTANDING or in_stream_callback():
            return True
        self.watch_if_closed()
        return capture_seen() if self.wide else declared_captures or is_capturing(self.device, self.stream)

    cdef void issue(self, bint follow) noexcept:
        cdef int error
        if self.watches:
            self.error = self.record_events(self.issued + 1)
        elif not (error := cu.push(contexts[self.device])):
            self.error = (follow_contexts(<void*>self.stream) if follow else 0) or cu.write_value(
                <void*>self.stream, self.counter_address, self.issued + 1, 0
            )
            leave_context()
        else:
            self.error = error
        self.issued += not self.error

    cdef void** events_of(self, uint64_t value) noexcept:
        return self.events + value % MAX_OUTSTANDING * device_count

    cdef int record_events(self, uint64_t value) noexcept:
        cdef int device, error = 0
        find_contexts()
        for device in range(device_count):
            if contexts[device] and not error:
                error = record_context(device, self.events_of(value) + device)
        return error

    cdef void poll(self) noexcept:
        cdef void** events
        cdef int device, result
        if not self.watches or self.watched == self.issued or self.broken or in_stream_callback():
            return
        while self.watched < self.issued:
            events = self.events_of(self.watched + 1)
            for device in range(device_count):
                if events[device] and (result := query_event(events[device])):
                    self.error = self.error if result == NOT_READY else result
                    return
            self.watched += 1
            reach_value(self.counter, self.watched)

    # Most of a hop is the GPU switching from the sender's process to ours. It starts on that when it sees a
    # kernel of ours, so a tiny one now lets the switch overlap the Python that leads to the user's own.
    # cuStreamWriteValue64 would not do: it needs no switch. With work of ours pending, there is no need.
    cdef void nudge(self, int device) noexcept:
        cdef uintptr_t address = self.counter_address + (<char*>&self.counter.nudges - <char*>self.counter)
        if self.watches or device != self.device:
            return
        if self.issued != load(&self.counter.reached) or self.nudges != load32(&self.counter.nudges):
            return
        if not cu.push(contexts[device]):
            self.nudges += not cu.set_words(address, self.nudges + 1, 1, <void*>self.stream)
            leave_context()

    # Without memory to remember it in, the reference stays until the process ends.
    cdef void drop_after(self, Ref* ref, uint64_t fence) noexcept:
        cdef uint64_t value = value_of(fence)
        if self.end == self.capacity and not self.make_room():
            return
        write_record(self.records.t, ref.record, DRAINING, ref.block)
        self.releases[self.end] = Release(value, ref.generation, ref.block, ref.record)
        self.end += 1
        self.records.draining += 1

    cdef bint make_room(self) noexcept:
        cdef size_t count = self.end - self.first
        cdef Release* grown = <Release*>malloc((2 * count + 64) * sizeof(Release))
        if not grown:
            return False
        if count:
            memcpy(grown, self.releases + self.first, count * sizeof(Release))
        free(self.releases)
        self.releases, self.first, self.end, self.capacity = grown, 0, count, 2 * count + 64
        return True

    cdef void collect(self) noexcept:
        cdef Release* release
        self.poll()
        cdef uint64_t reached = max(load(&self.counter.reached), self.stopped)
        while self.first < self.end and self.releases[self.first].value <= reached:
            release = &self.releases[self.first]
            drop(self.records.t, release.record, release.block, release.generation)
            self.records.return_record(release.record)
            self.first += 1
            self.records.draining -= 1
        while self.sources and self.sources[0][0] <= reached:
            self.records.draining -= 1
            self.sources.popleft()  # last: their destructors can let another thread in


@cython.final
@cython.no_gc
cdef class Lease:
    """Keeps a fencer from being given to another stream."""

    cdef readonly Fencer fencer
    cdef readonly uintptr_t stream

    def __cinit__(self, Fencer fencer not None, uintptr_t stream):
        self.fencer, self.stream = fencer, stream
        fencer.users += 1

    def __dealloc__(self):
        if self.fencer is not None:
            self.fencer.users -= 1
