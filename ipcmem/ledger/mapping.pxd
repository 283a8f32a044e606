from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE
from posix.mman cimport MADV_DONTDUMP, madvise, mmap

from cpython.exc cimport PyErr_SetFromErrno


# Maps a file, or with fd -1 private zeroes. A core dump leaves it out: reading the holes would fill them.
cdef inline void* map_sparse(int fd, size_t size) except NULL:
    cdef int flags = MAP_SHARED if fd >= 0 else MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE
    cdef void* address = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, 0)
    if address == MAP_FAILED:
        PyErr_SetFromErrno(OSError)
    madvise(address, size, MADV_DONTDUMP)
    return address
