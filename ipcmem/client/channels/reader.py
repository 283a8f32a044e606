"""Reading from a queue or a subscription."""

import queue
from typing import Any, Self

from ipcmem import protocol
from ipcmem.client.channels import asynchronous
from ipcmem.client.channels.channel import MAX_SIZE, Channel
from ipcmem.client.channels.claim import AsyncClaim, Claim
from ipcmem.client.channels.inbox import BaseReader
from ipcmem.client.transport.limits import Limit, deadline
from ipcmem.errors import ShutDown
from ipcmem.settings.checks import check_count, check_linger, check_writable


def _batch(size: int, timeout: float | None, linger: float) -> tuple[int, float, float]:
    """The most items, the deadline for the first, and the seconds to wait for more."""
    return check_count(size, "the batch's size", MAX_SIZE), deadline(timeout), check_linger(linger)


def stats_of(channel: Channel) -> protocol.QueueStats:
    channel.qsize()  # which also settles this process's claims whose GPU work has finished
    found = channel.session.link.call(protocol.GetQueueStatus(*channel.reference.name))
    others = {field: getattr(found, field) for field in protocol.QueueStats.__struct_fields__[1:]}
    return protocol.QueueStats(found.waiting, **others)


class Reader(BaseReader):
    """What a queue and a subscription have in common. `get` is native."""

    def get_nowait(self) -> Any:
        return self.get(False)

    async def aget(self, timeout: float | None = None) -> Any:
        """As `get`, and it also waits for the sender's GPU work. If it is cancelled, the item stays."""
        return (await asynchronous.get(self._channel, 1, deadline(timeout), 0))[0]

    def get_batch(self, size: int, timeout: float | None = None, *, linger: float = 0) -> list[Any]:
        """Waits for one item, and then up to `linger` seconds for more. It takes at most `size`, and `maxsize`."""
        most, until, linger = _batch(size, timeout, linger)
        with Limit(until, queue.Empty):
            return self._channel.get_batch(most, until, linger)

    async def aget_batch(self, size: int, timeout: float | None = None, *, linger: float = 0) -> list[Any]:
        """As `get_batch`. If it is cancelled, the items stay."""
        return await asynchronous.get(self._channel, *_batch(size, timeout, linger))

    def claim(self, timeout: float | None = None, *, writable: bool | None = None) -> Claim:
        """`with q.claim() as obj:` delivers the item again if this process dies or raises inside the block.

        A retry gets the item as it was put. With `writable=False` it is read-only, and with True changed in place.
        """
        return Claim(self._channel, None, deadline(timeout), 0, check_writable(writable))

    def aclaim(self, timeout: float | None = None, *, writable: bool | None = None) -> AsyncClaim:
        """As `claim`, for `async with`. A cancellation does not count as a delivery."""
        return AsyncClaim(self._channel, None, deadline(timeout), 0, check_writable(writable))

    def claim_batch(
        self, size: int, timeout: float | None = None, *, linger: float = 0, writable: bool | None = None
    ) -> Claim:
        """Claims what `get_batch` would take. If the batch fails, its items come again one at a time."""
        return Claim(self._channel, *_batch(size, timeout, linger), check_writable(writable))

    def aclaim_batch(
        self, size: int, timeout: float | None = None, *, linger: float = 0, writable: bool | None = None
    ) -> AsyncClaim:
        """As `claim_batch`, for `async with`."""
        return AsyncClaim(self._channel, *_batch(size, timeout, linger), check_writable(writable))

    def stats(self) -> protocol.QueueStats:
        return stats_of(self._channel)

    def qsize(self) -> int:
        """The items that wait. Claimed ones are left out, though they still take up room."""
        return self._channel.parked + self._channel.qsize()  # in this order, or one that moves could be in neither

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        return self._channel.full()

    @property
    def dropped(self) -> int:
        """How many items have used up their deliveries, or been pushed out by newer ones."""
        return self._channel.dropped

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self.get()
        except ShutDown:
            if self._has_lost_items():
                raise
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self.aget()
        except ShutDown:
            if self._has_lost_items():
                raise
            raise StopAsyncIteration from None

    def _has_lost_items(self) -> bool:
        return self._channel.discarded > 0
