cimport cython
from libc.stdint cimport uint64_t, uintptr_t

# A handler may read these at any moment, so they are used again and never freed.
cdef struct Forbidden:
    Forbidden* next
    uint64_t start, size  # a size of 0 is unused
    const char* why

@cython.no_gc
cdef class Mapping:
    cdef readonly uintptr_t address
    cdef readonly size_t size
    cdef readonly int device  # the GPU that the bytes are on, or -1 for the host
    cdef readonly bint needs_cuda
    cdef readonly bint readonly
    cdef public uintptr_t device_address  # where kernels find the bytes; 0 until CUDA knows them
    cdef public uintptr_t landing  # where the GPU's copies reach a host pool's bytes; see `Segments.land`
    cdef public uintptr_t registered  # the address that CUDA was asked to register, or 0
    cdef public bint pinnable  # to be registered as soon as this process uses CUDA
    cdef bint barred
    cdef Forbidden* forbidden

    cdef void bar(self) noexcept
