# The native half of `Pool`: allocation from the free blocks, with no word to the daemon.

@cython.no_gc_clear
cdef class Pool:
    """The subclass supplies `_make_room`, for when no block is free, and `_refuse`."""

    cdef readonly Session _session
    cdef uint32_t pool_id
    cdef int64_t largest
    cdef bint is_host, is_device

    def __init__(self, Session session, uint32_t pool_id, int64_t largest, str kind):
        self.is_host, self.is_device = kind == "host", kind == "device"
        self._session, self.pool_id = session, pool_id
        self.largest = min(largest, <int64_t>size_of(LARGEST_CLASS))

    def empty(self, shape, dtype="uint8", *, timeout=0, stream=None):
        """Allocates a buffer and leaves its bytes as they are.

        `timeout` is how long to wait for memory that others hold; None waits forever. `stream` narrows the
        buffer's fences to that CUDA stream.
        """
        cdef Buffer buffer = new_buffer(shape, dtype)
        cdef double until = 0 if type(timeout) is int and timeout == 0 else deadline_after(timeout)
        cdef Bounds outer = begin_limit(until, GRACE if timeout else LONG_GRACE, None)
        try:
            buffer._reference = self.allocate(buffer.nbytes, timeout)
            if stream is not None:
                buffer.use_stream(stream)
        except Overdue as error:
            raise PoolExhausted(str(error)) from None
        finally:
            end_limit(outer)
        return buffer

    cdef Reference allocate(self, int64_t size, timeout):
        self._session.check_alive()
        if size > self.largest:
            self._refuse(size)
        cdef Reference reference = self.take(size)
        if reference is not None:
            return reference
        sending = [<object>bounds.channel] if bounds.channel and isinstance(<object>bounds.channel, Queue) else []
        with Watch(self._session, sending, True):  # so that a put which waits for memory shows as waiting
            return <Reference?>self._make_room(size, timeout)

    def _allocate(self, int64_t size, timeout):
        return self.allocate(size, timeout)

    cdef inline Reference take(self, int64_t size):
        if size > self.largest:
            return None
        cdef Reference reference = self._session.allocate(self.pool_id << 8 | class_of(size))
        if reference is None and self._session.draining:
            self._session.collect()
            return self._session.allocate(self.pool_id << 8 | class_of(size))
        return reference

    def _try_allocate(self, int64_t size):
        return self.take(size)

    def _allocate_within(self, int64_t size, double seconds):
        """Allocates, or sleeps until a block of the pool is freed and tries once more."""
        cdef Signal* room = &self._session.t.room[self.pool_id & 0xFF]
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
