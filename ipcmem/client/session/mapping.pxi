# The native half of `Mapping`.

@cython.no_gc
cdef class Mapping:
    """One segment in this process's address space."""

    cdef readonly uintptr_t address
    cdef readonly size_t size
    cdef readonly int device  # the GPU that the bytes are on, or -1 for the host
    cdef readonly bint needs_cuda
    cdef readonly bint readonly
    cdef public uintptr_t device_address  # where kernels find the bytes; 0 until CUDA knows them
    cdef public uintptr_t landing  # where the GPU's copies reach a host pool's bytes; see `Segments.land`
    cdef public uintptr_t registered  # the address that CUDA was asked to register, or 0
    cdef public bint pinnable  # to be registered as soon as this process uses CUDA
    cdef bint barred  # in a forked child: any access faults
    cdef Forbidden* forbidden

    def __init__(self, uintptr_t address, size_t size, int device, bint needs_cuda, bint readonly):
        self.address, self.size, self.device, self.needs_cuda = address, size, device, needs_cuda
        self.readonly = readonly
        if readonly and device < 0:
            self.forbidden = forbid(NULL, address, size, READ_ONLY_WRITE)

    def __dealloc__(self):
        if self.forbidden:
            self.forbidden.size = 0

    def close(self):
        if self.forbidden:
            self.forbidden.size, self.forbidden = 0, NULL
