"""Host and pinned memory: a sealed memfd whose pages are reserved up front, so that no write can SIGBUS."""

import contextlib
import mmap
import os
import threading
from collections.abc import Iterable

from ipcmem.backing import headroom, pages
from ipcmem.backing.base import Backing, Memory, Region
from ipcmem.backing.pages import libc, map_file, whole_pages
from ipcmem.errors import IpcMemError, PoolExhausted
from ipcmem.protocol import SegmentGrant
from ipcmem.system import driver, linux

_PUNCH_HOLE_AND_KEEP_SIZE = 3
_NOT_REGISTERED = 713


def pin(address: int, size: int, gpu: int, readonly: bool = False) -> int:
    """Registers a mapping with every GPU of this process, and returns its address for kernels."""
    cu, size = driver.api(), whole_pages(size)
    flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
    with driver.context(gpu), contextlib.ExitStack() as after:
        # The driver hides the range from forked children, which is needed only for private memory.
        after.callback(libc.madvise, address, size, mmap.MADV_DOFORK)
        if readonly and driver.attribute("READ_ONLY_HOST_REGISTER_SUPPORTED", gpu):
            flags |= cu.CU_MEMHOSTREGISTER_READ_ONLY
        elif readonly:  # such a driver takes only writable pages
            after.callback(libc.mprotect, address, size, mmap.PROT_READ)
            libc.mprotect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)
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


def pinned_for_good(size: int, gpu: int) -> int:
    """The address of new pinned memory that is this process's alone."""
    fd = linux.sealed_memfd("ipcmem-staging", size)
    try:
        pages.fill(fd, size)
        region = map_file(fd, size)
    except OSError:  # not after Ctrl-C, when other threads may still write to that number
        os.close(fd)
        raise
    os.close(fd)
    try:
        pin(region.address, size, gpu)
    except IpcMemError:
        region.unmap()
        raise
    return region.address


def punch(fd: int, start: int, size: int) -> bool:
    return not libc.fallocate(fd, _PUNCH_HOLE_AND_KEEP_SIZE, start, size)


class _File:
    """Holes are made on threads, and a late one must not reach another file that has got the descriptor's number."""

    def __init__(self, fd: int, size: int) -> None:
        self._fd, self._size, self._lock = fd, size, threading.Lock()

    def punch(self, holes: Iterable[tuple[int, int]]) -> None:
        with self._lock:
            for start, size in holes if self._fd >= 0 else ():
                punch(self._fd, start, size)

    def destroy(self) -> None:
        self.punch([(0, whole_pages(self._size))])
        with self._lock:
            fd, self._fd = self._fd, -1
        os.close(fd)


class Memfd(Backing):
    def create(self, size: int) -> Memory:
        return self._make(size, size)

    def _make(self, size: int, filled: int) -> Memory:
        with headroom.claim(filled) as spend:
            fd = linux.sealed_memfd("ipcmem-segment", whole_pages(size))
            can_have_holes = self.kind == "host" and punch(fd, 0, mmap.PAGESIZE)  # not every sandbox makes them
            try:
                pages.fill(fd, whole_pages(filled), spend)
            except OSError as error:
                os.close(fd)
                raise PoolExhausted(f"the kernel refused the memory ({error.strerror})") from None
        return self.adopt(fd, size, b"", can_have_holes)

    def adopt(self, fd: int, size: int, descriptor: bytes, can_punch: bool) -> Memory:
        file = _File(fd, size)
        return Memory(fd, file.destroy, punch=file.punch if can_punch else None)

    @staticmethod
    def map(segment: SegmentGrant, fd: int, readonly: bool) -> Region:
        return map_file(fd, segment.size, readonly=readonly)
