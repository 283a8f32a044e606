# The native half of `Store`.

def await_change(Session session, uint32_t checksum, token, double until):
    """Sleeps until a name with that checksum is stored, and returns False if the time runs out first.

    With no token, returns the one to pass next. Take it before looking at the names.
    """
    cdef Signal* signal = &end_of_name(session.t, checksum).signal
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
