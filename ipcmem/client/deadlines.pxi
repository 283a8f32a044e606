# Every wait runs to a deadline on the monotonic clock.

cdef double NAP = 0.1  # a sleep is cut this short for signals, a dead daemon, and a waker that died half-way
FOREVER = 1e300


cdef double deadline_after(timeout) except? -1:
    if timeout is None:
        return 1e300
    if isinstance(timeout, (str, bytes)) or not hasattr(timeout, "__float__"):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be zero or more seconds, not {timeout!r}")
    return monotonic() + <double>timeout


def deadline(timeout):
    """The `time.monotonic()` at which a wait of `timeout` seconds ends."""
    return deadline_after(timeout)


cdef inline double deadline_of(bint block, timeout) except? -1:
    return deadline_after(timeout) if block else 0


cdef time_left(double until):
    return None if until >= 1e300 else max(until - monotonic(), 0)
