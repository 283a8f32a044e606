cimport cython
from cpython.object cimport PyObject

cdef double NAP  # a sleep is cut this short for signals, a dead daemon, and a waker that died half-way
cdef double GRACE
cdef double LONG_GRACE  # where a timeout of zero is the default, and callers do not expect to try again

cdef struct Bounds:
    double until
    double grace
    PyObject* destination  # owned; None if the call is no send, and NULL if there is no limit

cpdef double deadline(timeout) except? -1
cdef time_left(double until)

cdef class Destination:
    cdef int check_open(self) except -1
    cdef int show_waiting(self, bint is_waiting) except -1

cdef Bounds begin_limit(double until, double grace, Destination destination) noexcept
cdef void end_limit(Bounds outer) noexcept
cdef Destination current_destination()

@cython.final
cdef class Limit:
    cdef double until, grace
    cdef object error
    cdef Destination destination
    cdef Bounds outer
