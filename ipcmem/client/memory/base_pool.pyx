# cython: binding=True
"""Allocation from a pool's free blocks, with no word to the daemon."""

cimport cython
from libc.stdint cimport uint64_t
from ipcmem.client.memory.base_buffer cimport BaseBuffer, new_buffer
from ipcmem.client.references.reference cimport new_block
from ipcmem.client.transport.limits cimport GRACE, LONG_GRACE, Bounds, Destination, begin_limit, current_destination
from ipcmem.client.transport.limits cimport deadline, end_limit
from ipcmem.ledger.layout cimport LARGEST_CLASS, Signal, class_of, futex_wait, size_of
from ipcmem.ledger.steps cimport arm

from ipcmem.errors import Overdue, PoolExhausted


@cython.no_gc_clear
cdef class BasePool:
    def __init__(self, BaseSession session, info):
        self.is_host, self.is_device = info.kind == "host", info.kind == "device"
        self.session, self.info, self.pool_id = session, info, info.id
        self._largest = min(<int64_t>info.largest_buffer, <int64_t>size_of(LARGEST_CLASS))

    cpdef Reference _make_room(self, int64_t size, timeout):
        """Allocates although no block is free, or raises."""
        raise NotImplementedError

    def empty(self, shape, dtype="uint8", *, timeout=0, stream=None):
        """Allocates a buffer and leaves its bytes as they are.

        `timeout` is how long to wait for memory that others hold; None waits forever. `stream` narrows the
        buffer's fences to that CUDA stream.
        """
        cdef BaseBuffer buffer = new_buffer(shape, dtype)
        cdef double until = 0 if type(timeout) is int and timeout == 0 else deadline(timeout)
        # Taking a free block needs no limit if it cannot ask the daemon.
        if stream is None and self.session.spare_count and not (self.session.dead or self.session.draining):
            buffer.reference = self.take(buffer.nbytes)
            if buffer.reference is not None:
                return buffer
        cdef Bounds outer = begin_limit(until, GRACE if timeout else LONG_GRACE, None)
        try:
            buffer.reference = self.allocate(buffer.nbytes, timeout)
            if stream is not None:
                buffer.use_stream(stream)
        except Overdue as error:
            raise PoolExhausted(str(error)) from None
        finally:
            end_limit(outer)
        return buffer

    cdef Reference allocate(self, int64_t size, timeout):
        self.session.check()
        cdef Reference reference = self.take(size)
        if reference is not None:
            return reference
        cdef Destination destination = current_destination()
        if destination is None:
            return self._make_room(size, timeout)
        destination.show_waiting(True)
        try:
            return self._make_room(size, timeout)
        finally:
            destination.show_waiting(False)

    cdef Reference take(self, int64_t size):
        if size > self._largest:
            return None
        cdef Reference reference = new_block(self.session, self.pool_id << 8 | class_of(size))
        if reference is None and self.session.draining:
            self.session.collect()
            return new_block(self.session, self.pool_id << 8 | class_of(size))
        return reference

    def _allocate_within(self, int64_t size, double seconds):
        """Allocates, or sleeps until a block of the pool is freed and tries once more."""
        cdef Signal* room = &self.session.t.room[self.pool_id & 0xFF]
        cdef uint32_t token = arm(room)
        cdef Reference reference = self.take(size)
        if reference is not None:
            return reference
        with nogil:
            futex_wait(&room.word, token, seconds)
        return self.take(size)


def block_size(uint64_t size):
    """What a buffer of that size takes up."""
    return size_of(class_of(size))


def session_of(BasePool pool not None):
    return pool.session


def info_of(BasePool pool not None):
    return pool.info


def allocate_in(BasePool pool not None, int64_t size, timeout):
    return pool.allocate(size, timeout)


def take_from(BasePool pool not None, int64_t size):
    """None if no block is free."""
    return pool.take(size)
