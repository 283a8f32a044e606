# The native half of `Store`.

def await_change(Session session, token, double until):
    """Sleeps until a stored name changes, and returns False if the time runs out first.

    With no token, returns the one to pass next. Take it before looking at the names.
    """
    cdef Signal* signal = &session.t.names.signal
    if token is None:
        return arm(signal)
    cdef uint32_t expected = token
    cdef double left
    while load32(&signal.word) == expected:
        session.check_alive()
        left = until - monotonic()
        if left <= 0:
            return False
        with nogil:
            futex_wait(&signal.word, expected, min(left, NAP))
        PyErr_CheckSignals()
    return True
