"""Queues in shared memory."""

from msgspec.structs import replace

from ipcmem import protocol
from ipcmem.client import native
from ipcmem.client.channels import asynchronous
from ipcmem.client.channels.reader import MAX_SIZE, Reader
from ipcmem.client.channels.writer import Writer
from ipcmem.client.memory.pool import Pool, message_pool
from ipcmem.client.session.session import Session
from ipcmem.settings import check_count, check_flag, check_name, check_overflow

DEFAULT_SIZE = 8
DEFAULT_DELIVERIES = 3


class Queue(native.Queue, Reader, Writer):  # the native half first: its constructor must be the one that runs
    """A bounded queue for many producers and consumers, any of which may die. Get one from `Client.queue`."""

    __module__ = "ipcmem"
    _space = "queue"

    @property
    def maxsize(self) -> int:
        return self._settings.maxsize or DEFAULT_SIZE

    def put_nowait(self, obj: object, *, stream: object = None) -> None:
        self.put(obj, False, stream=stream)

    async def aput(self, obj: object, timeout: float | None = None, *, stream: object = None) -> None:
        """As `put`. If it is cancelled, nothing has been put."""
        await asynchronous.put(self, obj, timeout, stream)

    def shutdown(self) -> None:
        """From now on `put` raises ShutDown. So does `get`, once every item is taken and every claim has ended."""
        self._shut_down()

    def delete(self) -> None:
        """Shuts the queue down, discards its items and frees its name."""
        self._unbind()


def _dead_letter_queue(session: Session, name: str | None, given: object) -> Queue:
    if not isinstance(given, Queue | str):
        raise TypeError(f"dead_letter must be a Queue or a queue's name, not {given!r}")
    if name is not None and name == (given if isinstance(given, str) else given.name):
        raise ValueError(f'dead_letter must be another queue than "{name}" itself')
    found = open_queue(session, check_name(given, "dead_letter queue")) if isinstance(given, str) else given
    if found._session is not session:
        raise ValueError(f"dead_letter {found!r} belongs to another daemon")
    if found._settings.overflow == "drop_oldest":
        raise ValueError(f'dead_letter {found!r} would lose items: it must have overflow="block"')
    return found


def open_queue(
    session: Session,
    name: str | None,
    maxsize: int | None = None,
    pool: Pool | None = None,
    max_deliveries: int | None = None,
    dead_letter: Queue | str | None = None,
    overflow: str | None = None,
    owned: bool | None = None,
) -> Queue:
    asked = protocol.ChannelSettings(
        None if maxsize is None else check_count(maxsize, "maxsize", MAX_SIZE),
        None if max_deliveries is None else check_count(max_deliveries, "max_deliveries", 10**9),
        None if pool is None else pool._info.id,
        None if overflow is None else check_overflow(overflow),
        None if owned is None else check_flag(owned, "owned"),
    )
    letters = None if dead_letter is None else _dead_letter_queue(session, name, dead_letter)._reference
    asked = replace(asked, dead_letter=letters and letters.name)

    def create() -> tuple[native.Reference, protocol.ChannelSettings]:
        size, deliveries = asked.maxsize or DEFAULT_SIZE, asked.max_deliveries or DEFAULT_DELIVERIES
        made = replace(asked, maxsize=size, max_deliveries=deliveries, overflow=overflow or "block", owned=bool(owned))
        options = overflow == "drop_oldest", bool(owned), letters
        return native.format_channel(message_pool(session), size, deliveries, False, *options), made

    return Queue._attach(session, name, asked, create)
