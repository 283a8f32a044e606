"""One pool's segments, and the blocks carved from them."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field

from ipcmem.server.keeper import Keeper, class_size, size_class
from ipcmem.server.space import FreeSpace, Numbers
from ipcmem.sizes import MiB

_SMALLEST_SEGMENT = 8 * MiB
_LARGEST_STEP = 256 * MiB
_LARGEST_BATCH = 4096
_SHELF = 64

# A block carved for one client is not taken back for another at once, or two could starve each other.
_PROMISE_SECONDS = 1.0


@dataclass
class _Shelf:
    blocks: int = 0
    segments: "array[int]" = field(default_factory=lambda: array("I", bytes(4 * _SHELF)))
    offsets: "array[int]" = field(default_factory=lambda: array("Q", bytes(8 * _SHELF)))


@dataclass
class _SizeClass:
    blocks: int = 0
    shelves: dict[int, _Shelf] = field(default_factory=dict)
    vacant: set[int] = field(default_factory=set)


class Arena:
    def __init__(self, keeper: Keeper, shelves: Numbers, pool_id: int, capacity: int) -> None:
        self.capacity = capacity
        self.reserved = 0
        self.segments: dict[int, FreeSpace] = {}
        self.retired: dict[int, int] = {}  # sizes of segments that someone may still have mapped
        self._keeper, self._shelves, self._pool_id = keeper, shelves, pool_id
        self._classes: defaultdict[int, _SizeClass] = defaultdict(_SizeClass)
        self._promised: dict[int, tuple[int, float]] = {}  # by block: its generation, and until when

    def _block_size(self, number: int) -> int:
        return min(class_size(number), self.capacity)

    def next_segment(self, size: int, total: int = 0) -> tuple[int, int]:
        """The best and the least size of a new segment for a buffer; zeroes if the capacity has no room.

        `total` is that of all the buffers that are known to be coming.
        """
        block = self._block_size(size_class(size))
        room = self.capacity - self.reserved
        if block > room:
            return 0, 0
        # Doubling by size class, so that one small buffer beside a huge one does not reserve much.
        popular = self._classes[size_class(size)].blocks * block
        step = min(max(popular, total + block - 1, self.reserved // 32, _SMALLEST_SEGMENT), _LARGEST_STEP, room)
        return max(step // block, 1) * block, block

    def add_segment(self, segment: int, size: int) -> None:
        self.segments[segment] = FreeSpace(size)
        self.reserved += size

    def carve(self, size: int, now: float, wanted: int = 0) -> int:
        """Makes free blocks for buffers of that size, and returns how many.

        Unless so many are `wanted`, it makes more at a time as the size proves popular.
        """
        number = size_class(size)
        block, group = self._block_size(number), self._classes[number]
        batch = min(max(2 * MiB // block, group.blocks // 4), self.capacity // 16 // block)
        batch = max(1, min(wanted or min(batch, max(_SHELF, group.blocks)), _LARGEST_BATCH))
        for segment, space in self.segments.items():
            offsets = space.take(block, batch)
            made: list[int] = []
            try:
                made.extend(self._place(number, segment, offset) for offset in offsets)
            except MemoryError:
                for offset in offsets[len(made) :]:
                    space.give_back(offset, block)
                if not made:
                    raise
            if made:
                self.promised(now)
                self._promised[min(made)] = self._keeper.generation(min(made)), now + _PROMISE_SECONDS
                return len(made)
        return 0

    def _place(self, number: int, segment: int, offset: int) -> int:
        group = self._classes[number]
        while True:
            if not group.vacant:
                (index,) = self._shelves.take()
                group.shelves[index] = _Shelf()
                group.vacant.add(index)
            index = next(iter(group.vacant))
            block = self._keeper.carve(index, self._pool_id << 8 | number, segment, offset)
            if block >= 0:
                shelf = group.shelves[index]
                shelf.segments[block % _SHELF], shelf.offsets[block % _SHELF] = segment, offset
                shelf.blocks += 1
                group.blocks += 1
                return block
            group.vacant.remove(index)

    def promised(self, now: float) -> set[int]:
        """The blocks that wait for the client that asked for them."""
        self._promised = {
            block: (generation, until)
            for block, (generation, until) in self._promised.items()
            if now < until and self._keeper.generation(block) == generation
        }
        return set(self._promised)

    def has_free(self, size: int) -> bool:
        return any(self._keeper.count(index)[1] for index in self._classes[size_class(size)].shelves)

    def reclaim(self, spared: set[int]) -> None:
        """Takes back the idle blocks, so that their space can serve any size."""
        for number, group in self._classes.items():
            size = self._block_size(number)
            for index, shelf in list(group.shelves.items()):
                for block in self._keeper.reclaim(index, spared):
                    self.segments[shelf.segments[block % _SHELF]].give_back(shelf.offsets[block % _SHELF], size)
                    self._promised.pop(block, None)
                    shelf.blocks -= 1
                    group.blocks -= 1
                    group.vacant.add(index)
                if not shelf.blocks:
                    del group.shelves[index]
                    group.vacant.discard(index)
                    self._shelves.give_back(index)

    def retire_empty(self) -> list[int]:
        empty = [segment for segment, space in self.segments.items() if space.free == space.size]
        for segment in empty:
            self.retired[segment] = self.segments.pop(segment).size
        return empty

    def forget(self, segment: int) -> None:
        self.reserved -= self.retired.pop(segment)

    def usage(self) -> tuple[int, int]:
        """The number and the bytes of the blocks in use."""
        counts = {
            number: sum(self._keeper.count(index)[0] for index in group.shelves)
            for number, group in self._classes.items()
        }
        return sum(counts.values()), sum(count * self._block_size(number) for number, count in counts.items())
