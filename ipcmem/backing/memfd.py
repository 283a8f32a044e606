"""Host and pinned memory: a sealed memfd whose pages are reserved up front, so that no write can SIGBUS."""

import contextlib
import ctypes
import functools
import mmap
import os
import threading
from collections.abc import Iterable, Iterator

from ipcmem.backing import headroom
from ipcmem.backing.base import Backing, Memory, Region
from ipcmem.errors import PoolExhausted
from ipcmem.protocol import SegmentGrant
from ipcmem.settings.sizes import MiB
from ipcmem.system import driver, linux

_MADV_POPULATE_WRITE = 23
_MAP_FIXED = 0x10
_STRETCH = 32 * MiB
_PUNCH_HOLE_AND_KEEP_SIZE = 3
_NOT_REGISTERED = 713

# Python's own mmap keeps a descriptor per mapping, and holds the GIL in madvise.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = _libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]


def whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def _stretches(size: int) -> Iterator[tuple[int, int]]:
    """Filling a mapping holds up every other thread's `mmap`, and so its `malloc` too. So do a little at a time."""
    return ((start, min(_STRETCH, size - start)) for start in range(0, size, _STRETCH))


def _map(address: int | None, size: int, protection: int, flags: int, fd: int, offset: int) -> int:
    mapped: int = _libc.mmap(address, size, protection, mmap.MAP_SHARED | flags, fd, offset)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
    return mapped


def map_file(fd: int, size: int, *, offset: int = 0, readonly: bool = False, populate: bool = False) -> Region:
    protection = mmap.PROT_READ | (0 if readonly else mmap.PROT_WRITE)
    address = _map(None, size, protection, 0, fd, offset)
    region = Region(address, functools.partial(_libc.munmap, address, size))
    try:
        for start, length in _stretches(size) if populate else ():
            _map(address + start, length, protection, _MAP_FIXED | mmap.MAP_POPULATE, fd, offset + start)
    except BaseException:
        region.unmap()
        raise
    return region


def pin(address: int, size: int, gpu: int, readonly: bool = False) -> int:
    """Registers a mapping with every GPU of this process, and returns its address for kernels."""
    cu, size = driver.api(), whole_pages(size)
    flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
    with driver.context(gpu), contextlib.ExitStack() as after:
        # The driver hides the range from forked children, which is needed only for private memory.
        after.callback(_libc.madvise, address, size, mmap.MADV_DOFORK)
        if readonly and driver.attribute("READ_ONLY_HOST_REGISTER_SUPPORTED", gpu):
            flags |= cu.CU_MEMHOSTREGISTER_READ_ONLY
        elif readonly:  # such a driver takes only writable pages
            after.callback(_libc.mprotect, address, size, mmap.PROT_READ)
            _libc.mprotect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)
        driver.call("cuMemHostRegister", address, size, flags)
        return int(driver.call("cuMemHostGetDevicePointer", address, 0))


def unpin(address: int, gpu: int) -> None:
    """It need not be pinned."""
    try:
        with driver.context(gpu):
            driver.call("cuMemHostUnregister", address)
    except driver.CudaError as error:
        if error.code != _NOT_REGISTERED:
            raise


def _punch(fd: int, start: int, size: int) -> bool:
    return not _libc.fallocate(fd, _PUNCH_HOLE_AND_KEEP_SIZE, start, size)


class _File:
    """Holes are made on threads, and a late one must not reach another file that has got the descriptor's number."""

    def __init__(self, fd: int, size: int) -> None:
        self._fd, self._size, self._lock = fd, size, threading.Lock()

    def punch(self, holes: Iterable[tuple[int, int]]) -> None:
        with self._lock:
            for start, size in holes if self._fd >= 0 else ():
                _punch(self._fd, start, size)

    def destroy(self) -> None:
        self.punch([(0, whole_pages(self._size))])
        with self._lock:
            fd, self._fd = self._fd, -1
        os.close(fd)


class Memfd(Backing):
    def create(self, size: int) -> Memory:
        with headroom.claim(size) as spend:
            fd = linux.sealed_memfd("ipcmem-segment", whole_pages(size))
            can_have_holes = self.kind == "host" and _punch(fd, 0, mmap.PAGESIZE)  # not every sandbox makes them
            try:
                for start, length in _stretches(whole_pages(size)):
                    os.posix_fallocate(fd, start, length)
                    spend(length)
                    # Zeroing the pages once, here, makes each client's mapping several times cheaper.
                    region = map_file(fd, length, offset=start)
                    _libc.madvise(region.address, length, _MADV_POPULATE_WRITE)
                    region.unmap()
            except OSError as error:
                os.close(fd)
                raise PoolExhausted(f"the kernel refused the memory ({error.strerror})") from None
        return self.adopt(fd, size, b"", can_have_holes)

    def adopt(self, fd: int, size: int, descriptor: bytes, can_punch: bool) -> Memory:
        file = _File(fd, size)
        return Memory(fd, file.destroy, punch=file.punch if can_punch else None)

    @staticmethod
    def map(segment: SegmentGrant, fd: int, readonly: bool) -> Region:
        return map_file(fd, segment.size, readonly=readonly, populate=not segment.has_holes)
