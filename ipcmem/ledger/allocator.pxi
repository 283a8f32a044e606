# The native half of `Pool`: allocation from the free blocks, with no word to the daemon.

@cython.no_gc_clear
cdef class Allocator:
    """The subclass supplies `_make_room`, for when no block is free, and `_refuse`."""

    cdef readonly Holder _session
    cdef uint32_t pool_id
    cdef int64_t largest

    def __init__(self, Holder session, uint32_t pool_id, int64_t largest):
        self._session, self.pool_id = session, pool_id
        self.largest = min(largest, <int64_t>size_of(LARGEST_CLASS))

    def empty(self, shape, dtype="uint8", *, timeout=0, stream=None):
        """Allocates a buffer and leaves its bytes as they are.

        `timeout` is how long to wait for memory that others hold; None waits forever. `stream` narrows the
        buffer's fences to that CUDA stream.
        """
        cdef View view = new_view(shape, dtype)
        if timeout is not None and (type(timeout) is not int or timeout < 0):
            deadline_after(timeout)
        view._hold = self.allocate(view.nbytes, timeout)
        if stream is not None:
            view.use_stream(stream)
        return view

    cdef Hold allocate(self, int64_t size, timeout):
        self._session.check_alive()
        if size > self.largest:
            self._refuse(size)
        cdef Hold hold = self.take(size)
        return <Hold?>self._make_room(size, timeout) if hold is None else hold

    cdef inline Hold take(self, int64_t size):
        return self._session.allocate(self.pool_id << 8 | class_of(size))

    def _try_allocate(self, int64_t size):
        return self.take(size)

    def _allocate_within(self, int64_t size, double seconds):
        """Allocates, or sleeps until a block of the pool is freed and tries once more."""
        cdef Signal* room = &self._session.t.room[self.pool_id & 0xFF]
        cdef uint32_t token = arm(room)
        cdef Hold hold = self.take(size)
        if hold is not None:
            return hold
        with nogil:
            futex_wait(&room.word, token, seconds)
        return self.take(size)
