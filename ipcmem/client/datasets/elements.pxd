cimport cython
from libc.stdint cimport uint64_t

@cython.final
cdef class Encoder:
    cdef object pickler
    cdef list body, buffers  # of the element in hand
    cdef uint64_t body_size, size

    cdef int take(self, element, Py_ssize_t index) except -1
    cdef int write(self, char* target) except -1
    cdef int write_body(self, char* target) except -1
    cdef copy_of_element(self)
    cdef int let_go(self) except -1

cdef tuple copy_out(const char* data, uint64_t size)
cdef load_copy(tuple parts)
cdef load_in_place(const char* data, uint64_t size)
