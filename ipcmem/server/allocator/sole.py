"""The policy of a sparse pool: each block has a segment to itself, which goes back as soon as the block is free."""

from collections.abc import Iterator

from ipcmem.server.allocator.arena import Arena, Growth, Need
from ipcmem.server.allocator.segment import Segment, Survey
from ipcmem.server.ledger import size_class


class SoleArena(Arena):
    """Its sizes are those of files, and say nothing of how much memory the files have."""

    _fresh: Segment | None = None  # no other gets a block, since a forked child may still be reading any that had one

    @property
    def bound(self) -> int:
        return self.capacity

    def add_segment(self, number: int, size: int, now: float, need: Need | None, can_have_holes: bool) -> Segment:
        segment = super().add_segment(number, size, now, need, can_have_holes)
        self._fresh = None if need is None else segment
        return segment

    def need(self, size: int, now: float) -> Need:
        return Need(size_class(size), size_class(size))

    def carve(self, need: Need, now: float, anywhere: bool = False) -> int:
        fresh, self._fresh = self._fresh, None
        return self._carve([fresh] if fresh else [], need.exact, 1, now)

    def make_room(self, need: Need, now: float, urgent: bool = True) -> Growth:
        self._retire_down_to(0, self._surveys(now, now), now)
        return Growth(self._block_size(need.exact), self._block_size(need.exact))

    def decay(self, now: float, surveys: dict[Segment, Survey]) -> Iterator[None]:
        for segment, survey in surveys.items():
            if not survey.buffers and segment.number in self.segments:
                self._retire(segment, now, now)
                yield
