"""Waiting for any of several queues and subscriptions."""

import asyncio
import itertools
from collections.abc import Iterable
from typing import TypeVar

from ipcmem.client.channels.hub import retry
from ipcmem.client.channels.reader import Reader
from ipcmem.client.channels.watch import Watch, watch_readers
from ipcmem.client.transport.limits import deadline

R = TypeVar("R", bound=Reader)

MAX_READERS = 1024


def _watch(readers: Iterable[Reader]) -> Watch:
    if isinstance(readers, Reader | str) or not isinstance(readers, Iterable):  # iterating a queue would empty it
        raise TypeError(f"readers must be a list of queues and subscriptions, not {readers!r}")
    listed = list(itertools.islice(readers, MAX_READERS + 1))
    if not 0 < len(listed) <= MAX_READERS:
        raise ValueError(
            f"readers must have 1 to {MAX_READERS:,} queues and subscriptions, not {'more' if listed else 0}"
        )
    return watch_readers(listed)


def wait(readers: Iterable[R], timeout: float | None = None) -> list[R]:
    """The queues and subscriptions that have an item or have ended, as soon as there is one. [] if the time runs out.

    Another consumer may be quicker, so follow it with `get_nowait`.
    """
    until = deadline(timeout)
    return _watch(readers).await_news(until)


async def await_any(readers: Iterable[R], timeout: float | None = None) -> list[R]:
    """As `wait`."""
    until, watch = deadline(timeout), _watch(readers)
    found: list[R] = []

    def look() -> Watch | None:
        found.extend(watch.readers_with_news())
        return None if found else watch

    await asyncio.sleep(0)  # readers that are always ready must not starve the other tasks
    await retry(watch.session, watch, look, until)
    return found
