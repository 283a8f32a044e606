"""Waiting for an item, room, a reply or a stored name: spinning while that pays, and otherwise sleeping on a futex."""

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uintptr_t
from ipcmem.client.transport.limits cimport NAP
from ipcmem.ledger.call_steps cimport attendant_of
from ipcmem.ledger.layout cimport EMPTY, OPEN, SEALED, cells_of, end_of_name, futex_wait, is_waiting, load, load32
from ipcmem.ledger.queue_steps cimport can_be_sealed, count_unread, find_empty, has_run_dry, has_waiting
from ipcmem.ledger.steps cimport arm, join_waiters, leave_waiters
from ipcmem.system.clib cimport monotonic, sched_yield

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

cdef double SPIN = 250e-6  # longer than a sleeping peer takes to wake and answer
cdef double GPU_SPIN = 1e-3  # where an answer also takes the GPU's switch between two processes
cdef double SELFISH_SPIN = 6e-6  # after this, yield: the scheduler likes to wake the peer on our own core
cdef double SPIN_GAIN = 30e-6  # what a sleep and a wake would have cost
cdef double SPIN_DEBT = 8e-3

# Whether it is worth trying again.
cdef bint is_ready(Wish* wish) noexcept nogil:
    cdef QueueHeader* queue = wish.queue
    cdef uint64_t i, cell, size = wish.size, sealed = 0
    if wish.want == REPLY:
        return is_waiting(load(&cells_of(queue)[wish.index]))
    if wish.want == ROOM:
        return load(&queue.state) != OPEN or find_empty(queue, size) >= 0
    if wish.want == NEXT:
        return load(&queue.state) != OPEN or has_waiting(queue, size)
    if wish.want == FEWER:
        return count_unread(queue, size) < wish.unread
    cdef bint closed = can_be_sealed(queue)
    for i in range(size):
        cell = load(&cells_of(queue)[i])
        if is_waiting(cell) or (closed and cell == EMPTY):
            return True
        sealed += cell == SEALED
    return closed and sealed == size


cdef bint any_is_ready(Wish* wishes, size_t count) noexcept nogil:
    cdef Wish* wish
    for wish in wishes[:count]:
        if is_ready(wish):
            return True
        if wish.upstream and wish.want == ITEM and load(&wish.queue.state) == OPEN:
            if has_run_dry(wish.upstream, wish.upstream_size):
                return True
    return False


cdef bint spin(Wish* wishes, size_t count, Patience* patience, double seconds) noexcept nogil:
    cdef double started = monotonic(), spun = 0
    while spun < min(patience.longest, seconds):
        if any_is_ready(wishes, count):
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


# A client has one bit at each end, for all its threads and tasks.
cdef int join_end(BaseSession session, End* end) except -1:
    count = session.waits.get(<uintptr_t>end, 0)
    session.waits[<uintptr_t>end] = count + 1
    if not count:
        join_waiters(end, session.taker - 1)
    return 0


cdef int leave_end(BaseSession session, End* end) except -1:
    count = session.waits.pop(<uintptr_t>end, 1) - 1  # a forked child starts with none
    if count:
        session.waits[<uintptr_t>end] = count
    else:
        leave_waiters(end, session.taker - 1)
    return 0


# Waits for a nap at most. Returns False if the time is up.
cdef bint await_wishes(BaseSession session, Wish* wishes, size_t count, Patience* patience, double until) except -1:
    cdef double slept, seconds = min(until - monotonic(), NAP)
    cdef bint found = False
    if seconds <= 0:
        return False
    if session.draining:  # what we wait for may be our own acknowledgement
        session.collect()
        seconds = min(seconds, 2e-4) if session.claims else seconds
    patience.longest = SPIN if session.fencer is None else GPU_SPIN
    if patience.rest:
        patience.rest -= 1
    elif not patience.slow:
        with nogil:
            found = spin(wishes, count, patience, seconds)
    if not found:
        slept = sleep_on(session, wishes, count, seconds)
        patience.slow = slept > patience.longest
        if slept < seconds and session.fencer is not None and not patience.rest:  # see `Channel.herald`
            with nogil:
                spin(wishes, count, patience, seconds - slept)
    PyErr_CheckSignals()
    return True


cdef inline Signal* signal_of(Wish* wish) noexcept:
    if wish.want == REPLY:
        return <Signal*>&attendant_of(wish.queue, wish.size, wish.index).signal
    return &end_of(wish.queue, wish.want).signal


# Returns for how long.
cdef double sleep_on(BaseSession session, Wish* wishes, size_t count, double seconds) except -1:
    cdef Signal* signal = signal_of(wishes) if count == 1 else session.bell()
    cdef double started = monotonic()
    cdef size_t i, joined = 0
    cdef uint32_t token
    try:
        for i in range(count):
            join_end(session, end_of(wishes[i].queue, wishes[i].want))
            joined += 1
        with nogil:
            token = arm(signal)
            if not any_is_ready(wishes, count):
                futex_wait(&signal.word, token, seconds)
    finally:
        for i in range(joined):
            leave_end(session, end_of(wishes[i].queue, wishes[i].want))
    return max(monotonic() - started, 0)


# After `arm`, which gave the token. Returns False if the time is up.
cdef bint nap_on(Signal* signal, uint32_t token, double until) except -1:
    cdef double left = until - monotonic()
    if left <= 0:
        return False
    with nogil:
        futex_wait(&signal.word, token, min(left, NAP))
    PyErr_CheckSignals()
    return True


def await_change(BaseSession session, uint32_t checksum, token, double until):
    """Sleeps until a name with that checksum is stored, and returns False if the time runs out first.

    With no token, returns the one to pass next. Take it before looking at the names.
    """
    cdef Signal* signal = &end_of_name(session.t, checksum).signal
    if token is None:
        return arm(signal)
    while load32(&signal.word) == <uint32_t>token:
        session.check()
        if not nap_on(signal, token, until):
            return False
    return True
