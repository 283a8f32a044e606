"""Queues in shared memory."""

from typing import Any, Literal

from msgspec.structs import replace

from ipcmem import protocol
from ipcmem.client import native
from ipcmem.client.channels import asynchronous
from ipcmem.client.channels.reader import MAX_SIZE, Reader
from ipcmem.client.channels.writer import Writer
from ipcmem.client.memory.pool import Pool, message_pool
from ipcmem.client.session.session import Session
from ipcmem.settings.checks import check_count, check_flag, check_name, check_overflow

DEFAULT_SIZE = 8
DEFAULT_DELIVERIES = 3
_NO_DEAD_LETTERS = 0, 0  # in the settings, where None means a queue's own. Generations start at 1.


class Queue(native.Queue, Reader, Writer):  # the native half first: its constructor must be the one that runs
    """A bounded queue for many producers and consumers, any of which may die. Get one from `Client.queue`."""

    __module__ = "ipcmem"
    _space = "queue"

    @property
    def maxsize(self) -> int:
        return self._settings.maxsize or DEFAULT_SIZE

    @property
    def dead_letter(self) -> "Queue | None":
        """Where its items go that have used up their deliveries, or cannot be loaded."""
        if self._settings.dead_letter is None:
            return _OwnLetters(self)
        reference = self._letters()
        return None if reference is None else _queue_at(reference)

    def _ensure_letters(self) -> native.Reference:
        """Whoever opens a queue sees to this, so one that an earlier release made gets them too."""
        if self._letters() is None:
            messages = message_pool(self._session)
            made = native.format_channel(messages, DEFAULT_SIZE, DEFAULT_DELIVERIES, False, source=self._reference)
            self._adopt_letters(Queue(made, None, protocol.ChannelSettings()))
        reference = self._letters()
        assert reference is not None
        return reference

    def put_nowait(self, obj: object, *, stream: object = None) -> None:
        self.put(obj, False, stream=stream)

    async def aput(self, obj: object, timeout: float | None = None, *, stream: object = None) -> None:
        """As `put`. If it is cancelled, nothing has been put."""
        await asynchronous.put(self, obj, timeout, stream)

    def shutdown(self) -> None:
        """From now on `put` raises ShutDown. So does `get`, once every item is taken and every claim has ended."""
        self._shut_down()

    def delete(self) -> None:
        """Shuts the queue down, discards its items and its own dead letters, and frees its name."""
        self._unbind()


class _OwnLetters(Queue):
    """They shut down once their queue is drained, and are deleted with it."""

    def __init__(self, source: Queue) -> None:
        self._source, self._session = source, source._session
        self._name, self._settings = None, protocol.ChannelSettings(pool=source._settings.pool)
        self._open(source._ensure_letters(), message_pool(self._session), source)

    @property
    def dead_letter(self) -> Queue:
        return self

    def delete(self) -> None:
        """Discards those that wait. Later failures are kept as before."""
        self._ask(protocol.DiscardLetters(*self._source._reference.name))

    def _label(self) -> str:
        return f"the dead-letter queue of {self._source._label()}"

    def __reduce__(self) -> Any:
        return _OwnLetters, (self._source,)


def _queue_at(reference: native.Reference) -> Queue:
    session: Session = reference.session
    name = session.link.call(protocol.GetQueueStatus(*reference.name)).name
    if name is not None and (found := session.look_up("queue", name)) and found[0].name == reference.name:
        return Queue(reference, name, found[1].settings)
    queue = Queue(reference, None, protocol.ChannelSettings())
    (size, deliveries), letters = queue._limits, queue._letters()
    target = letters.name if letters else _NO_DEAD_LETTERS
    queue._settings = protocol.ChannelSettings(size, deliveries, dead_letter=target)
    return queue


def _dead_letter_queue(session: Session, name: str | None, given: object) -> Queue:
    if not isinstance(given, Queue | str):
        raise TypeError(f"dead_letter must be a Queue, a queue's name or False, not {given!r}")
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
    dead_letter: Queue | str | Literal[False] | None = None,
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
    letters = None if dead_letter is None or dead_letter is False else _dead_letter_queue(session, name, dead_letter)
    if dead_letter is not None:
        asked = replace(asked, dead_letter=_NO_DEAD_LETTERS if letters is None else letters._reference.name)

    def create() -> tuple[native.Reference, protocol.ChannelSettings]:
        size, deliveries = asked.maxsize or DEFAULT_SIZE, asked.max_deliveries or DEFAULT_DELIVERIES
        made = replace(asked, maxsize=size, max_deliveries=deliveries, overflow=overflow or "block", owned=bool(owned))
        options = overflow == "drop_oldest", bool(owned)
        reference = native.format_channel(message_pool(session), size, deliveries, False, *options)
        if letters is not None:
            Queue(reference, name, made)._adopt_letters(letters)
        return reference, made

    queue = Queue._attach(session, name, asked, create)
    if queue._settings.dead_letter is None:
        queue._ensure_letters()
    return queue
