"""Reading from a queue or a subscription."""

import contextlib
import logging
import numbers
import queue
from collections.abc import Callable
from typing import Any, Self, cast

from ipcmem import protocol
from ipcmem.client import native
from ipcmem.client.channels import asynchronous
from ipcmem.client.channels.claim import AsyncClaim, Claim
from ipcmem.client.session.session import Session
from ipcmem.errors import DaemonUnavailable, ShutDown
from ipcmem.settings.checks import check_count, check_writable

log = logging.getLogger("ipcmem")

MAX_SIZE = 4096  # each operation scans the cells


def _batch(size: int, timeout: float | None, linger: float) -> tuple[int, float, float]:
    """The most items, the deadline for the first, and the seconds to wait for more."""
    if isinstance(linger, bool) or not isinstance(linger, int | float | numbers.Real):
        raise TypeError(f"linger must be a number of seconds, not {linger!r}")
    if not linger >= 0:
        raise ValueError(f"linger must be zero or more seconds, not {linger!r}")
    return check_count(size, "the batch's size", MAX_SIZE), native.deadline(timeout), float(linger)


class Reader(native.Reader):
    """What a queue and a subscription have in common. `get` is native."""

    _label: Callable[[], str]

    def get_nowait(self) -> Any:
        return self.get(False)

    async def aget(self, timeout: float | None = None) -> Any:
        """As `get`, and it also waits for the sender's GPU work. If it is cancelled, the item stays."""
        return (await asynchronous.get(self, 1, native.deadline(timeout), 0))[0]

    def get_batch(self, size: int, timeout: float | None = None, *, linger: float = 0) -> list[Any]:
        """Waits for one item, and then up to `linger` seconds for more. It takes at most `size`, and `maxsize`."""
        most, until, linger = _batch(size, timeout, linger)
        with native.Limit(until, queue.Empty):
            return self._get_batch(most, until, linger)

    async def aget_batch(self, size: int, timeout: float | None = None, *, linger: float = 0) -> list[Any]:
        """As `get_batch`. If it is cancelled, the items stay."""
        return await asynchronous.get(self, *_batch(size, timeout, linger))

    def claim(self, timeout: float | None = None, *, writable: bool | None = None) -> Claim:
        """`with q.claim() as obj:` delivers the item again if this process dies or raises inside the block.

        A retry gets the item as it was put. With `writable=False` it is read-only, and with True changed in place.
        """
        return Claim(self, None, native.deadline(timeout), 0, check_writable(writable))

    def aclaim(self, timeout: float | None = None, *, writable: bool | None = None) -> AsyncClaim:
        """As `claim`, for `async with`. A cancellation does not count as a delivery."""
        return AsyncClaim(self, None, native.deadline(timeout), 0, check_writable(writable))

    def claim_batch(
        self, size: int, timeout: float | None = None, *, linger: float = 0, writable: bool | None = None
    ) -> Claim:
        """Claims what `get_batch` would take. If the batch fails, its items come again one at a time."""
        return Claim(self, *_batch(size, timeout, linger), check_writable(writable))

    def aclaim_batch(
        self, size: int, timeout: float | None = None, *, linger: float = 0, writable: bool | None = None
    ) -> AsyncClaim:
        """As `claim_batch`, for `async with`."""
        return AsyncClaim(self, *_batch(size, timeout, linger), check_writable(writable))

    def _ask(self, request: protocol.Request[Any]) -> Any:
        return cast(Session, self._reference.session).link.call(request)

    def stats(self) -> protocol.QueueStats:
        self._count()  # which also settles this process's claims whose GPU work has finished
        found = self._ask(protocol.GetQueueStatus(*self._reference.name))
        others = {field: getattr(found, field) for field in protocol.QueueStats.__struct_fields__[1:]}
        return protocol.QueueStats(found.waiting, **others)

    def qsize(self) -> int:
        """The items that wait. Claimed ones are left out, though they still take up room."""
        return self._parked + self._count()[0]  # in this order, or an item that moves could be in neither

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        return not self._count()[1]

    @property
    def dropped(self) -> int:
        """How many items have used up their deliveries, or been pushed out by newer ones."""
        return self._dropped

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
        return self._discarded > 0

    def _fetch_parked(self) -> None:
        self._ask(protocol.MoveDeadLetters(self._reference.name))

    def _note_drop(self) -> None:
        if not self._has_dead_letter:
            log.warning("%s dropped an item that had failed", self._label())
            return
        log.warning("%s keeps an item that has failed among its dead letters", self._label())
        with contextlib.suppress(DaemonUnavailable, OSError), native.Limit(0, TimeoutError):  # it looks by itself too
            self._ask(protocol.MoveDeadLetters(self._reference.name))
