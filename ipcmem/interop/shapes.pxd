# The size of an array, without overflow.

from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t

cdef extern from *:
    bint multiply_overflows "__builtin_mul_overflow"(int64_t, int64_t, int64_t*)

cdef enum:
    MAX_DIMENSIONS = 64


cdef inline int64_t bytes_in(tuple shape, int64_t itemsize) except -1:
    cdef int64_t extent, size = itemsize
    cdef int overflow
    cdef bint empty = False
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"shape has {len(shape)} dimensions, and the limit is {MAX_DIMENSIONS}")
    for item in shape:
        extent = PyLong_AsLongLongAndOverflow(item, &overflow)
        if extent < 0 and overflow <= 0:
            raise ValueError(f"shape {shape} has a negative dimension")
        if extent == 0:
            empty = True
        elif overflow or multiply_overflows(size, extent, &size):
            raise ValueError(f"shape {shape} is too large for any array")
    return 0 if empty else size
