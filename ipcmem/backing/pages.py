"""Host memory as the kernel has it: mapping a file, and giving it pages."""

import contextlib
import ctypes
import functools
import mmap
import os
import threading
from collections.abc import Callable

from ipcmem.backing.base import Region
from ipcmem.settings.sizes import MiB

HUGE_PAGE = 2 * MiB
_STRETCH = 32 * MiB  # filling a mapping holds up every other thread's `mmap`, and so its `malloc` too
_MOST_THREADS = 8

_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23  # from Linux 5.14
_MADV_COLLAPSE = 25  # from Linux 6.1
_MAP_FIXED = 0x10
PROT_NONE = 0

# Python's own mmap keeps a descriptor per mapping, and holds the GIL in madvise.
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]


def whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def _map(address: int | None, size: int, protection: int, flags: int, fd: int = -1, offset: int = 0) -> int:
    mapped: int = libc.mmap(address, size, protection, flags, fd, offset)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
    return mapped


def reserve(size: int) -> Region:
    """Addresses with no memory yet. They begin where a huge page does, or none could be mapped there."""
    size, slack = whole_pages(size), HUGE_PAGE * (size >= HUGE_PAGE)
    low = _map(None, size + slack, PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    address = low + (-low % slack if slack else 0)
    for start, end in (low, address), (address + size, low + size + slack):
        if end > start:
            libc.munmap(start, end - start)
    return Region(address, functools.partial(libc.munmap, address, size))


def map_file(fd: int, size: int, *, offset: int = 0, readonly: bool = False) -> Region:
    region, protection = reserve(size), mmap.PROT_READ | (0 if readonly else mmap.PROT_WRITE)
    try:
        _map(region.address, size, protection, mmap.MAP_SHARED | _MAP_FIXED, fd, offset)
    except BaseException:
        region.unmap()
        raise
    return region


def _by_stretches(size: int, step: Callable[[int, int], object]) -> None:
    """Calls it with the start and the length of each, on this thread and as many others as will start."""
    starts = iter(range(0, size, _STRETCH))
    errors: list[OSError] = []

    def work() -> None:
        try:
            for start in starts:
                if not errors:
                    step(start, min(_STRETCH, size - start))
        except OSError as error:
            errors.append(OSError(*error.args))

    helpers = []
    with contextlib.suppress(RuntimeError):
        for _ in range(min(size // _STRETCH, _MOST_THREADS, len(os.sched_getaffinity(0))) - 1):
            (helper := threading.Thread(target=work, name="ipcmem-pages", daemon=True)).start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors.pop()


def fill(fd: int, size: int, note_filled: Callable[[int], object] = lambda _: None, offset: int = 0) -> None:
    """Gives a memfd the pages that it lacks there, so that no write can SIGBUS. Raises OSError if there are none.

    It changes no byte, so others may be writing there meanwhile.

    Huge pages are many times quicker to make, to map and to register with CUDA. Few machines give them to shared
    memory by themselves, but the kernel collapses a range into one on request, if the range has a page already.
    """

    def fill_stretch(start: int, length: int) -> None:
        region = map_file(fd, length, offset=offset + start)
        try:
            for address in range(region.address, region.address + length, HUGE_PAGE):
                libc.madvise(address, mmap.PAGESIZE, _MADV_POPULATE_WRITE)
            libc.madvise(region.address, length, _MADV_COLLAPSE)
            if libc.madvise(region.address, length, _MADV_POPULATE_WRITE):
                os.posix_fallocate(fd, offset + start, length)
        finally:
            region.unmap()
        note_filled(length)

    _by_stretches(size, fill_stretch)


def populate(address: int, size: int) -> None:
    """Spares a mapping of a filled file its page faults. It changes no byte, so it may outlast the mapping."""
    _by_stretches(size, lambda start, length: libc.madvise(address + start, length, _MADV_POPULATE_READ))
