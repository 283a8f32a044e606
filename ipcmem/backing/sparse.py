"""The memory of caches: a memfd of which only the first page exists. Its users give it the others as they need them."""

import mmap

from ipcmem.backing.base import Backing, Memory, Region
from ipcmem.backing.memfd import Memfd
from ipcmem.backing.pages import libc, map_file, whole_pages
from ipcmem.protocol import SegmentGrant


class Sparse(Memfd):
    is_sparse = True

    def default_capacity(self) -> int:
        return 1 << 62  # it counts only addresses

    def can_take_over(self, other: Backing) -> bool:
        return False

    def create(self, size: int) -> Memory:
        return self._make(size, mmap.PAGESIZE)

    @staticmethod
    def map(segment: SegmentGrant, fd: int, readonly: bool) -> Region:
        region = map_file(fd, segment.size, readonly=readonly)
        libc.madvise(region.address, whole_pages(segment.size), mmap.MADV_DONTDUMP)  # a core dump would fill it
        return region
