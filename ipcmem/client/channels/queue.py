"""Queues in shared memory."""

from ipcmem import protocol
from ipcmem.client import native
from ipcmem.client.channels import asynchronous
from ipcmem.client.channels.reader import Reader
from ipcmem.client.channels.writer import Writer
from ipcmem.client.memory.pool import Pool, message_pool
from ipcmem.client.session.session import Session
from ipcmem.settings import check_count

MAX_SIZE = 4096  # each operation scans the cells
DEFAULT_SIZE = 8
DEFAULT_DELIVERIES = 3


class Queue(native.Queue, Reader, Writer):  # the native half first: its constructor must be the one that runs
    """A bounded queue for many producers and consumers, any of which may die. Get one from `Client.queue`."""

    __module__ = "ipcmem"
    _space = "queue"

    @property
    def maxsize(self) -> int:
        return self._settings.maxsize or DEFAULT_SIZE

    def put_nowait(self, obj: object) -> None:
        self.put(obj, False)

    async def aput(self, obj: object, timeout: float | None = None) -> None:
        """As `put`. If it is cancelled, nothing has been put."""
        await asynchronous.put(self, obj, timeout)

    def shutdown(self) -> None:
        """From now on `put` raises ShutDown. So does `get`, once every item is taken and every claim has ended."""
        self._shut_down()

    def delete(self) -> None:
        """Shuts the queue down, discards its items and frees its name."""
        self._unbind()


def open_queue(
    session: Session, name: str | None, maxsize: int | None, pool: Pool | None, max_deliveries: int | None
) -> Queue:
    asked = protocol.ChannelSettings(
        None if maxsize is None else check_count(maxsize, "maxsize", MAX_SIZE),
        None if max_deliveries is None else check_count(max_deliveries, "max_deliveries", 10**9),
        None if pool is None else pool._info.id,
    )

    def create() -> tuple[native.Reference, protocol.ChannelSettings]:
        size, deliveries = asked.maxsize or DEFAULT_SIZE, asked.max_deliveries or DEFAULT_DELIVERIES
        reference = native.format_channel(message_pool(session), size, deliveries, False)
        return reference, protocol.ChannelSettings(size, deliveries, asked.pool)

    return Queue._attach(session, name, asked, create)
