"""Finds the files behind ranges of this process's memory.

Reading such a file is quicker than reading its mapping, where each page costs a fault, and as much again to unmap.
"""

import contextlib
import mmap
import os
import re
import stat
from bisect import bisect_right
from pathlib import Path
from typing import TypeAlias

import numpy as np

Place: TypeAlias = tuple[int, int]  # a descriptor and an offset
NOWHERE: Place = -1, 0

_MAPPING = re.compile(rb"(?m)^(\w+)-(\w+) r\S+ (\w+) (\w+):(\w+) (\d+) +(/.*)$")
_IS_FILE, _IS_SWAPPED, _IS_PRESENT = 1, 2, 4  # the top three bits of a page's word in /proc/self/pagemap


def _has_own_pages(pagemap: int, address: int, size: int) -> bool:
    """As a private mapping does where it has been written to."""
    first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
    words = np.frombuffer(os.pread(pagemap, 8 * (last - first + 1), 8 * first), np.uint64)
    states = words[words != 0] >> 61
    return len(words) <= last - first or bool(((states == _IS_PRESENT) | (states & _IS_SWAPPED > 0)).any())


def _open(mapping: re.Match[bytes], files: contextlib.ExitStack) -> int:
    """-1 if the path leads elsewhere by now, or if the file has a lock, which closing it could end."""
    wanted = os.makedev(int(mapping[4], 16), int(mapping[5], 16)), int(mapping[6])

    def is_the_file(status: os.stat_result) -> bool:
        return stat.S_ISREG(status.st_mode) and (status.st_dev, status.st_ino) == wanted

    with contextlib.suppress(OSError):
        if is_the_file(os.stat(mapping[7])) and b":%b " % mapping[6] not in Path("/proc/locks").read_bytes():
            fd = files.enter_context(open(mapping[7], "rb", 0)).fileno()  # noqa: SIM115
            return fd if is_the_file(os.fstat(fd)) else -1
    return -1


def places_of(ranges: list[tuple[int, int]], files: contextlib.ExitStack) -> list[Place]:
    """For each address and size, where a file has those very bytes. The descriptors last as long as `files`."""
    places = [NOWHERE] * len(ranges)
    opened: dict[int, int] = {}
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", 0) as pagemap:
        if not _has_own_pages(pagemap.fileno(), id(places), 1):  # a sandbox that does not tell
            return places
        mappings = list(_MAPPING.finditer(Path("/proc/self/maps").read_bytes()))
        starts = [int(mapping[1], 16) for mapping in mappings]
        for index, (address, size) in enumerate(ranges):
            found = bisect_right(starts, address) - 1
            if size and found >= 0 and address + size <= int(mappings[found][2], 16):
                if found not in opened:
                    opened[found] = _open(mappings[found], files)
                if opened[found] >= 0 and not _has_own_pages(pagemap.fileno(), address, size):
                    places[index] = opened[found], int(mappings[found][3], 16) + address - starts[found]
    return places
