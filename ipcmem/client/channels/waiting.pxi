# Waiting for an item or for room: spinning while that pays, and otherwise sleeping on a futex.

cdef extern from *:
    """
    #if defined(__x86_64__)
    #define relax() __builtin_ia32_pause()
    #elif defined(__aarch64__)
    #define relax() __asm__ volatile("yield")
    #else
    #define relax()
    #endif
    """
    void relax() nogil

cdef enum Want:
    ITEM
    ROOM

cdef double SPIN = 250e-6  # longer than a sleeping peer takes to wake and answer
cdef double GPU_SPIN = 1e-3  # where an answer also takes the GPU's switch between two processes
cdef double SELFISH_SPIN = 6e-6  # after this, yield: the scheduler likes to wake the peer on our own core
cdef double SPIN_GAIN = 30e-6  # what a sleep and a wake would have cost
cdef double SPIN_DEBT = 8e-3

# Spin only while waits are short, and while it pays: spins in vain add to a debt, and too much of that buys a
# rest. Giving up at the first miss would be wrong. Two processes that sleep in turn get packed onto one core,
# by a hypervisor too, and only some milliseconds of both being busy part them again.
cdef struct Patience:
    double longest  # spin
    double debt
    uint32_t rest  # waits that go straight to sleep
    bint slow  # the last wait was long


cdef bint is_ready(QueueHeader* queue, uint64_t size, Want want) noexcept nogil:
    cdef uint64_t i, cell, sealed = 0
    cdef bint closed = load(&queue.state) != OPEN
    if want == ROOM:
        return closed or find_empty(queue, size) >= 0
    for i in range(size):
        cell = load(&cells_of(queue)[i])
        if is_waiting(cell) or (closed and cell == EMPTY):
            return True
        sealed += cell == SEALED
    return sealed == size


cdef bint spin(QueueHeader* queue, uint64_t size, Want want, Patience* patience, double seconds) noexcept nogil:
    cdef double started = monotonic(), spun = 0
    while spun < min(patience.longest, seconds):
        if is_ready(queue, size, want):
            patience.debt = max(patience.debt - SPIN_GAIN, 0)
            return True
        if spun < SELFISH_SPIN:
            relax()
        else:
            sched_yield()
        spun = monotonic() - started
    patience.debt += spun
    if patience.debt > SPIN_DEBT:
        patience.debt, patience.rest = 0, 512
    return False


cdef void await_ready(QueueHeader* queue, uint64_t size, Want want, Patience* patience, double seconds) noexcept nogil:
    cdef Signal* signal = &queue.items if want == ITEM else &queue.room
    if patience and patience.rest:
        patience.rest -= 1
    elif patience and not patience.slow and spin(queue, size, want, patience, seconds):
        return
    cdef double started = monotonic()
    cdef uint32_t token = arm(signal)
    if not is_ready(queue, size, want):
        futex_wait(&signal.word, token, seconds)
    if patience:
        patience.slow = monotonic() - started > patience.longest
