# The writes to shared words. Only the steps in this package may make them.

from libc.stdint cimport uint32_t, uint64_t

cdef extern from "atomics.h" nogil:
    void store(uint64_t*, uint64_t)
    void store32 "store"(uint32_t*, uint32_t)
    void publish(uint64_t*, uint64_t)
    bint cas(uint64_t*, uint64_t, uint64_t)
    bint cas32 "cas"(uint32_t*, uint32_t, uint32_t)
    uint64_t fetch_add(uint64_t*, uint64_t)
    uint64_t fetch_or(uint64_t*, uint64_t)
    uint32_t fetch_or32 "fetch_or"(uint32_t*, uint32_t)
    uint64_t fetch_and(uint64_t*, uint64_t)
    void futex_wake(uint32_t*)
