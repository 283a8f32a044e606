"""Deadlines on the monotonic clock, and the limit that a call's timeout sets on its waits for the daemon.

Those waits may lie deep inside the call. So the call sets a limit for its thread, and the link consults that. A daemon
that answers pings is at work on the request, and is waited for. So a silent one needs some time to be told.
"""

cimport cython
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from ipcmem.ledger.layout cimport Tables
from ipcmem.system.clib cimport monotonic

from threading import RLock
from ipcmem.errors import Overdue

NAP = 0.1
GRACE = 1
LONG_GRACE = 10
RESTARTS_OFFSET = sizeof(Tables) - sizeof(uint64_t)  # in the ledger's file, where a link learns of a new server

cdef extern from *:
    """
    static _Thread_local struct { double until, grace; PyObject *destination; } thread_bounds;
    """
    Bounds thread_bounds


cpdef double deadline(timeout) except? -1:
    """The `time.monotonic()` at which a wait of `timeout` seconds ends."""
    if timeout is None:
        return INFINITY
    if isinstance(timeout, (str, bytes)) or not hasattr(timeout, "__float__"):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be zero or more seconds, not {timeout!r}")
    return monotonic() + <double>timeout


cdef time_left(double until):
    return None if until >= INFINITY else max(until - monotonic(), 0)


cdef class Destination:
    """The channel that a limited call sends to."""

    cdef int check_open(self) except -1:
        raise NotImplementedError

    # Whether its statistics show this process as waiting to put.
    cdef int show_waiting(self, bint is_waiting) except -1:
        raise NotImplementedError


cdef inline Bounds* bounds() noexcept:
    return <Bounds*>&thread_bounds


# Returns what to pass to `end_limit`.
cdef Bounds begin_limit(double until, double grace, Destination destination) noexcept:
    cdef Bounds outer = bounds()[0]
    Py_INCREF(destination)
    bounds()[0] = Bounds(until, grace, <PyObject*>destination)
    return outer


cdef void end_limit(Bounds outer) noexcept:
    cdef PyObject* destination = bounds().destination
    bounds()[0] = outer
    Py_XDECREF(destination)


cdef Destination current_destination():
    return <Destination>bounds().destination if bounds().destination else None


@cython.final
cdef class Limit:
    """Inside its `with` block, a wait for a silent daemon raises `error` once `until` has passed.

    A shutdown of the `destination` raises ShutDown. The block must not await.
    """

    def __cinit__(self, double until, error, Destination destination=None, bint patient=False):
        self.until, self.error, self.destination = until, error, destination
        self.grace = LONG_GRACE if patient else GRACE

    def __enter__(self):
        self.outer = begin_limit(self.until, self.grace, self.destination)

    def __exit__(self, kind, error, traceback):
        end_limit(self.outer)
        if isinstance(error, Overdue):
            raise self.error(str(error)) from None


def has_limit():
    return bounds().destination != NULL


cpdef heed_shutdown():
    if current_destination() is not None:
        current_destination().check_open()


def is_overdue(double silent):
    """Whether to give up on a daemon that has been silent for so many seconds."""
    if silent >= GRACE:
        heed_shutdown()
    return bounds().destination != NULL and silent >= bounds().grace and monotonic() >= bounds().until


@cython.final
cdef class Turn:
    """A reentrant lock whose holder may wait for the daemon. The others call `ping`, so that their limits hold."""

    cdef object lock, ping

    def __cinit__(self, ping):
        self.lock, self.ping = RLock(), ping

    def __enter__(self):
        while not self.lock.acquire(True, NAP):
            self.ping()

    def __exit__(self, *exception):
        self.lock.release()
