"""Where to cut a large value into blocks. They are made side by side, and waste less than one that is rounded up."""

import functools
from bisect import bisect_left, bisect_right
from itertools import pairwise

from ipcmem.client.memory.base_pool import block_size
from ipcmem.settings.sizes import MiB

LEAST_BYTES = 256 * MiB  # from which a block gets a segment that is exactly its own
_MOST_BLOCKS = 16


def _cuts(starts: tuple[int, ...], least: int, largest: int) -> list[int]:
    """Each block ends where it is fullest, after one to three times `least` bytes, or else as soon as it can."""
    cuts, count = [0], len(starts) - 1
    last = bisect_right(starts, starts[-1] - min(least, LEAST_BYTES)) - 1  # that leaves enough for another block
    while (first := cuts[-1]) < count:
        base = starts[first]
        low, high = bisect_left(starts, base + least), bisect_right(starts, base + 3 * least)
        ends = [*range(low, min(max(high, low + 1), last + 1))]
        ends += [count] * (high > count or not ends)
        fullest = min(ends, key=lambda end: block_size(starts[end] - base) / max(starts[end] - base, 1))
        cuts.append(max(min(fullest, bisect_right(starts, base + largest) - 1), first + 1))
    return cuts


@functools.lru_cache(4)  # a checkpoint has the layout of the one before
def cuts(starts: tuple[int, ...], largest: int, capacity: int) -> list[int]:
    """From where the pieces would start in one block, and its end: the index of each block's first, and their count."""
    total = starts[-1]
    spread = _cuts(starts, max(total // _MOST_BLOCKS, LEAST_BYTES), largest)
    taken = sum(block_size(starts[end] - starts[first]) for first, end in pairwise(spread))
    # A pool that was sized for a few such values may have no room for even a little more.
    is_tight = capacity < 4 * total and taken > min(block_size(total), capacity)
    return _cuts(starts, total + 1, largest) if is_tight else spread
