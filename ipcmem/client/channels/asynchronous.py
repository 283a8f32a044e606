"""Queue operations for asyncio. Items are awaited, taken and put on the loop; helper threads do what blocks."""

import asyncio
import queue
import time
from typing import Any

from ipcmem.client.channels.channel import Channel
from ipcmem.client.channels.hub import has_line, in_thread, limited, retry, turn_for_a_thread
from ipcmem.client.channels.inbox import Delivery, Inbox, acknowledge_all, give_all_back, prepare_batch
from ipcmem.client.channels.watch import Watch
from ipcmem.client.memory.pool import Complaint, message_pool
from ipcmem.client.objects.parcel import Parcel, write_message
from ipcmem.client.references.reference import Reference
from ipcmem.client.transport.limits import deadline
from ipcmem.errors import NeverFits, PoolExhausted


async def _fetch_parked(channel: Inbox, until: float) -> None:
    async with turn_for_a_thread(channel.session, (channel.reference.name, "parked"), until):
        if channel.parked and not channel.qsize():
            await in_thread((until, queue.Empty), channel.fetch_parked)


async def _gather(channel: Inbox, batch: list[Delivery], most: int, until: float, linger: float) -> None:
    session, key = channel.session, (channel.reference.name, "item")

    def begin() -> Watch | None:
        found = limited((until, queue.Empty), channel.gather, batch, most, 0, 0, False)
        return None if found else Watch(session, [channel])

    def extend() -> Watch | None:
        is_complete = limited((until, queue.Empty), channel.extend, batch, most)
        return None if is_complete else Watch(session, [channel])

    await asyncio.sleep(0)  # a queue that is never empty must not starve the other tasks
    if channel.parked:
        await _fetch_parked(channel, until)
    if not await retry(session, key, begin, until):
        raise queue.Empty
    if linger:  # in no line: a task that waits for its first item could keep it there
        await retry(session, object(), extend, time.monotonic() + linger)


async def _load(delivery: Delivery, limit: tuple[Any, ...]) -> Any:
    is_quick = delivery.message.is_mapped(False)
    contents = limited(limit, delivery.open) if is_quick else await in_thread(limit, delivery.open)
    started = time.monotonic()
    while not all(reference.ready for reference in contents.references):
        await asyncio.sleep(min((time.monotonic() - started) / 16, 0.01))
    return limited(limit, delivery.load) if delivery.is_quick() else await in_thread(limit, delivery.load)


async def take(
    channel: Inbox,
    batch: list[Delivery],
    most: int,
    until: float,
    linger: float,
    claimed: bool = False,
    writable: bool | None = None,
) -> list[Any]:
    """Fills the batch, and returns its items. The caller settles it, also if this raises."""
    await _gather(channel, batch, most, until, linger)
    prepare_batch(batch, claimed, writable)
    return [await _load(delivery, (until, queue.Empty)) for delivery in batch]


async def get(channel: Inbox, most: int, until: float, linger: float) -> list[Any]:
    batch: list[Delivery] = []
    try:
        items = await take(channel, batch, most, until, linger)
        acknowledge_all(batch)
        return items
    finally:
        give_all_back(batch)  # if cancelled; otherwise they are settled


async def _write(channel: Channel, parcel: Parcel, until: float) -> Reference:
    """Writers keep their order, but one that finds no memory steps aside: that may depend on the others."""
    session, limit = channel.session, (until, queue.Full, channel)
    is_copied, line, seconds = limited(limit, channel.plan, parcel), (channel.reference.name, "write"), 0.0

    def write_at_once() -> Reference | None:
        return None if is_copied else limited(limit, write_message, message_pool(session), parcel, 0, False)

    if not has_line(session, line) and (message := write_at_once()):
        return message
    complaint = Complaint()
    while True:
        try:
            async with turn_for_a_thread(session, line, until):
                if parcel.order is not None and parcel.order.is_this_threads:
                    await asyncio.sleep(seconds / 10)
                    return limited(limit, channel.write, parcel, 0)
                end = min(until, time.monotonic() + seconds)
                return write_at_once() or await in_thread(limit, channel.write, parcel, end)
        except PoolExhausted as error:
            if time.monotonic() >= until or isinstance(error, NeverFits):
                raise
            complaint.make_if_due(error)
        line, seconds = (channel.reference.name, "memory"), 0.1  # in slices, so that a cancellation frees the thread


async def put(channel: Channel, obj: object, timeout: float | None, stream: object) -> None:
    until, session = deadline(timeout), channel.session
    limit = until, queue.Full, channel
    parcel = limited(limit, Parcel, session, obj, stream)
    await asyncio.sleep(0)
    message = await _write(channel, parcel, until)

    def offer() -> Watch | None:
        full = limited(limit, channel.offer, message)
        return None if full is None else Watch(session, [full], True)

    if not await retry(session, (channel.reference.name, "room"), offer, until):
        raise queue.Full
