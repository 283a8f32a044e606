# The order of the tree that finds a reference again from an address, for arrays that only view a pool.

from cpython.ref cimport PyObject
from libc.stdint cimport uintptr_t

cdef extern from "<search.h>" nogil:
    ctypedef int (*Compare)(const void*, const void*) noexcept nogil
    void* tsearch(const void*, void**, Compare)
    void* tfind(const void*, void**, Compare)
    void* tdelete(const void*, void**, Compare)

# Spans of live blocks are equal or apart. They are ordered by their start, and then by their use.
cdef struct Span:
    uintptr_t start
    uintptr_t end
    uintptr_t use  # {whether the reference is a value's: 1, the address of its narrow fencer or 0: 63}
    PyObject* reference  # NULL while it is not in the index

cdef inline int order(uintptr_t a, uintptr_t b) noexcept nogil:
    return (a > b) - (a < b)

cdef inline int compare_spans(const void* left, const void* right) noexcept nogil:
    cdef Span* a = <Span*>left
    cdef Span* b = <Span*>right
    return order(a.start, b.start) or order(a.use, b.use) or order(<uintptr_t>a, <uintptr_t>b)

cdef inline int compare_address(const void* address, const void* span) noexcept nogil:
    return (<uintptr_t>address >= (<Span*>span).end) - (<uintptr_t>address < (<Span*>span).start)

cdef inline int match_lower_use(const void* key, const void* span) noexcept nogil:
    return order((<Span*>key).start, (<Span*>span).start) or -((<Span*>span).use >= (<Span*>key).use)

cdef inline int match_higher_use(const void* key, const void* span) noexcept nogil:
    return order((<Span*>key).start, (<Span*>span).start) or (<Span*>span).use <= (<Span*>key).use
