# DLPack's structures, and what the client's native code needs in order to leave Python out of a loop over tensors.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t

cdef enum:
    DLPACK_CPU = 1
    DLPACK_CUDA = 2

cdef struct Tensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

cdef struct Legacy:
    Tensor tensor
    void* owner
    void (*deleter)(Legacy*) noexcept nogil

cdef struct Versioned:
    uint32_t major
    uint32_t minor
    void* owner
    void (*deleter)(Versioned*) noexcept nogil
    uint64_t flags
    Tensor tensor

# A library's C exchange table. Its functions set a Python exception if they return nonzero.
cdef struct Exchange:
    uint32_t major
    uint32_t minor
    void* older
    void* allocate
    int (*export)(void*, Versioned**) noexcept
    int (*adopt)(Versioned*, void**) noexcept
    int (*describe)(void*, Tensor*) noexcept
    void* current_stream

cdef Exchange* exchange_of(cls) except? NULL
cdef Versioned* manage(
    owner, uintptr_t address, int device_type, int device, uint8_t code, int64_t itemsize, tuple shape, tuple strides
) except NULL
