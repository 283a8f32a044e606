"""The policy of a sparse pool: each block has a segment to itself, which goes back as soon as the block is free."""

from collections.abc import Iterator

from ipcmem.server.allocator.arena import Arena, Growth, Need
from ipcmem.server.allocator.segment import Segment, Survey
from ipcmem.server.ledger import size_class


class SoleArena(Arena):
    """Its sizes are those of files, and say nothing of how much memory the files have."""

    @property
    def bound(self) -> int:
        return self.capacity

    def need(self, size: int, now: float) -> Need:
        return Need(size_class(size), size_class(size))

    def carve(self, need: Need, now: float, anywhere: bool = False) -> int:
        size = self._block_size(need.exact)
        return self._carve([each for each in self.segments.values() if each.size == size], need.exact, 1, now)

    def make_room(self, need: Need, now: float, urgent: bool = True) -> Growth:
        return Growth(self._block_size(need.exact), self._block_size(need.exact))

    def decay(self, now: float, surveys: dict[Segment, Survey]) -> Iterator[None]:
        for segment, survey in surveys.items():
            if not survey.buffers and segment.number in self.segments:
                self._retire(segment, now, now)
                yield
