from libc.stdint cimport int64_t, uint32_t
from ipcmem.client.references.base_session cimport BaseSession
from ipcmem.client.references.reference cimport Reference

cdef class BasePool:
    cdef BaseSession session
    cdef object info
    cdef uint32_t pool_id
    cdef readonly int64_t _largest
    cdef bint is_host, is_device

    cpdef Reference _make_room(self, int64_t size, timeout)
    cdef Reference allocate(self, int64_t size, timeout)
    cdef Reference take(self, int64_t size)
