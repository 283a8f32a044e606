"""What the server does with caches: it lists them, and deletes them. Their users do all the rest."""

import asyncio
import os

from ipcmem.backing import pages
from ipcmem.protocol import CACHE_POOL, CacheStatus, DeleteCache
from ipcmem.server.allocator.segment import Segment
from ipcmem.server.ledger import CACHE_HEADER_SIZE, describe_cache, empty_cache
from ipcmem.server.memory.pools import Pools
from ipcmem.server.memory.provisioning import Provisioner
from ipcmem.server.names.names import Names
from ipcmem.server.pacing import paced


class Caches:
    """A cache's block is all of a segment, so its header is at the start of that file."""

    def __init__(self, pools: Pools, provisioner: Provisioner, names: Names) -> None:
        self._pools, self._provisioner, self._names = pools, provisioner, names

    def _segments(self) -> list[Segment]:
        return [each for pool in self._pools if pool.info.name == CACHE_POOL for each in pool.arena.segments.values()]

    def _header_of(self, segment: Segment) -> bytes:
        return os.pread(self._provisioner.memory_of(segment.number).fd, CACHE_HEADER_SIZE, 0)

    async def status(self) -> list[CacheStatus]:
        names = {(named.block, named.generation): name for name, named in self._names["cache"].items()}
        return [
            CacheStatus(*figures, names.get((block, generation)), f"{block}.{generation}")
            async for segment in paced(self._segments())
            for block, generation in segment.live_blocks()
            if (figures := describe_cache(self._header_of(segment)))
        ]

    async def delete(self, request: DeleteCache) -> None:
        """The name goes first, so that a server's death cannot leave one to a cache that stores nothing."""
        block = request.block, request.generation
        segment = next((each for each in self._segments() if block in each.live_blocks()), None)
        if segment is None:
            return
        memory = self._provisioner.memory_of(segment.number)
        self._names.unbind("cache", request.name or "", block)
        header = pages.map_file(memory.fd, CACHE_HEADER_SIZE)
        empty_cache(header.address)
        header.unmap()
        if memory.punch is not None:
            first = pages.whole_pages(CACHE_HEADER_SIZE)
            await asyncio.to_thread(memory.punch, [(first, pages.whole_pages(segment.size))])
