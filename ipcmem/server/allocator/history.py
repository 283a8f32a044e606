"""What one pool has learnt from the requests that found no free block: how sizes vary, and what they need."""

import itertools

from msgspec import Struct

from ipcmem.settings.sizes import MiB

_CHANGES_BEFORE_LENDING = 6
_FEW_CLASSES = 8
_RISES_BEFORE_HEADROOM = 4
_REGRETS_PER_PEAK = 32
_DOUBLING = 8  # size classes


class History(Struct):
    """The journal has it under these fields' names."""

    peak: int = 0  # the most bytes that were seen in use, or asked for
    classes: set[int] = set()
    _last_class: int = -1
    _changes: int = 0
    _rises: int = 0
    _regrets: int = 0
    _most_blocks: dict[int, int] = {}  # by size class

    @property
    def varies(self) -> bool:
        return self._changes >= _CHANGES_BEFORE_LENDING

    @property
    def is_simple(self) -> bool:
        """Whether a size, once it has been left, seems not to come back."""
        return not self.varies and self._regrets < 2

    @property
    def longest_tail(self) -> int:
        """Small loans would keep the largest blocks from those who need them, unless the pool settles no other way."""
        return self.peak // 8 if self._regrets < 2 * _REGRETS_PER_PEAK else self.peak

    @property
    def budget(self) -> int:
        """What the pool may grow to before it rearranges what it has.

        A few distinct sizes each get blocks of their own. Sizes that vary need some to spare, once they can borrow.
        """
        spare = self.peak // 4 if self.varies else 4 * self.peak if self._are_distinct() else self.peak // 16
        return self.peak + spare + self.peak * self._regrets // _REGRETS_PER_PEAK + 16 * MiB

    def _are_distinct(self) -> bool:
        pairs = itertools.pairwise(sorted(self.classes))
        return len(self.classes) <= _FEW_CLASSES and all(high - low > 2 for low, high in pairs)

    def most_blocks(self, number: int) -> int:
        return self._most_blocks.get(number, 0)

    def note_miss(self, number: int, beside_freed: bool) -> None:
        """Sizes vary if one class after another is missing while blocks that others have freed lie idle."""
        if number == self._last_class:
            return
        self._rises = self._rises + 1 if number > self._last_class and number not in self.classes else 0
        self._last_class = number
        self.classes.add(number)
        if beside_freed and not self.varies:
            self._changes += 1
            if self.varies:
                self.forgive()

    def note_shortage(self) -> None:
        self._changes = 0

    def note_blocks(self, number: int, blocks: int) -> None:
        self._most_blocks[number] = max(self.most_blocks(number), blocks)

    def note_rearranging(self, number: int, blocks: int) -> None:
        """To lack a block that the pool once had shows that the budget is too small."""
        self._regrets += blocks < self.most_blocks(number)

    def forgive(self) -> None:
        self._regrets, self._most_blocks = 0, {}

    def roomy_class(self, number: int) -> int:
        """A class whose blocks will also serve the larger requests that are likely to come."""
        if self._rises >= _RISES_BEFORE_HEADROOM:
            return number | _DOUBLING // 2 - 1
        return max(known for known in self.classes if known // _DOUBLING == number // _DOUBLING)
