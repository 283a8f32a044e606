"""One pool, as the server keeps it."""

import asyncio
import time
from dataclasses import dataclass, field

from ipcmem.backing.base import Backing
from ipcmem.errors import PoolLost
from ipcmem.protocol import PoolInfo
from ipcmem.server.allocator.arena import Arena, Need
from ipcmem.server.allocator.segment import Segment, Survey
from ipcmem.server.pacing import paced


@dataclass(eq=False)
class Pool:
    info: PoolInfo
    backing: Backing
    arena: Arena
    leaving: int = 0  # bytes that the arena has parted with, and that the machine does not have back yet
    lines: dict[int, asyncio.Lock] = field(default_factory=dict)  # see `Need.line`
    shrunk: asyncio.Event = field(default_factory=asyncio.Event)
    next_decay: float = 0
    is_lost: bool = False  # its segments were an earlier server's, and did not outlive that

    @property
    def reserved(self) -> int:
        return self.arena.size - self.arena.unmade + self.leaving

    def loss(self) -> PoolLost:
        return PoolLost(
            f'the daemon\'s server has restarted, and the memory of pool "{self.info.name}" ended with the old one, as '
            f'that of a "{self.info.backing}" pool does. Buffers that a process has mapped stay valid there, and the '
            "pool works again once all its buffers are dropped"
        )

    def line_for(self, need: Need) -> asyncio.Lock:
        return asyncio.Lock() if need.line is None else self.lines.setdefault(need.line, asyncio.Lock())

    async def surveys(self, before: float) -> dict[Segment, Survey]:
        """A segment at a time, since a million blocks take 10 ms. It leaves out those that went back meanwhile."""
        segments = self.arena.segments
        found = {each: each.survey(time.monotonic(), before) async for each in paced(list(segments.values()))}
        return self.arena.note_surveys({each: survey for each, survey in found.items() if each.number in segments})
