"""Queues in shared memory."""

from typing import Any, Literal

from msgspec.structs import replace

from ipcmem import protocol
from ipcmem.client.channels import asynchronous
from ipcmem.client.channels.channel import DEFAULT_DELIVERIES, Channel, new_channel
from ipcmem.client.channels.inbox import BaseQueue, Inbox, inbox_of
from ipcmem.client.channels.named import Named, find_or_make, settings_of
from ipcmem.client.channels.reader import Reader
from ipcmem.client.memory.pool import Pool
from ipcmem.client.references.reference import Reference
from ipcmem.client.session.session import Made, Session
from ipcmem.settings.checks import check_flag, check_name, check_overflow

DEFAULT_SIZE = 8
_NO_DEAD_LETTERS = 0, 0  # in the settings, where None means a queue's own. Generations start at 1.


class Queue(BaseQueue, Reader, Named[Inbox]):
    """A bounded queue for many producers and consumers, any of which may die. Get one from `Client.queue`."""

    __module__ = "ipcmem"
    _space, _native = "queue", Inbox

    @property
    def maxsize(self) -> int:
        return self._settings.maxsize or DEFAULT_SIZE

    @property
    def dead_letter(self) -> "Queue | None":
        """Where its items go that have used up their deliveries, or cannot be loaded."""
        if self._settings.dead_letter is None:
            return _OwnLetters(self)
        reference = self._channel.dead_letters()
        return None if reference is None else _queue_at(reference)

    def put_nowait(self, obj: object, *, stream: object = None) -> None:
        self.put(obj, False, stream=stream)

    async def aput(self, obj: object, timeout: float | None = None, *, stream: object = None) -> None:
        """As `put`. If it is cancelled, nothing has been put."""
        await asynchronous.put(self._channel, obj, timeout, stream)

    def shutdown(self) -> None:
        """From now on `put` raises ShutDown. So does `get`, once every item is taken and every claim has ended."""
        self._channel.shut_down()

    def delete(self) -> None:
        """Shuts the queue down, discards its items and its own dead letters, and frees its name."""
        self._unbind()


class _OwnLetters(Queue):
    """They shut down once their queue is drained, and are deleted with it."""

    def __init__(self, source: Queue) -> None:
        self._source, upstream = source, inbox_of(source)
        self._name, self._settings = None, protocol.ChannelSettings(pool=upstream.pool_id)
        label = f"the dead-letter queue of {upstream.label}"
        self._channel = Inbox(_own_letters(upstream), label, upstream.pool_id, False, upstream)

    @property
    def dead_letter(self) -> Queue:
        return self

    def delete(self) -> None:
        """Discards those that wait. Later failures are kept as before."""
        self._channel.session.link.call(protocol.DiscardLetters(*inbox_of(self._source).reference.name))

    def __reduce__(self) -> Any:
        return _OwnLetters, (self._source,)


def _own_letters(queue: Channel) -> Reference:
    """Whoever opens a queue sees to this, so a maker's death cannot leave one without."""
    while (letters := queue.dead_letters()) is None:
        queue.adopt_dead_letters(new_channel(queue.session, DEFAULT_SIZE, source=queue.reference))
    return letters


def _queue_at(reference: Reference) -> Queue:
    session: Session = reference.session
    name = session.link.call(protocol.GetQueueStatus(*reference.name)).name
    if name is not None and (found := session.look_up("queue", name)) and found[0].name == reference.name:
        return Queue(reference, name, found[1].settings)
    channel = Channel(reference)
    target = letters.name if (letters := channel.dead_letters()) else _NO_DEAD_LETTERS
    return Queue(reference, None, protocol.ChannelSettings(*channel.limits, dead_letter=target))


def _dead_letter_queue(session: Session, name: str | None, given: object) -> Reference:
    if not isinstance(given, Queue | str):
        raise TypeError(f"dead_letter must be a Queue, a queue's name or False, not {given!r}")
    if name is not None and name == (given if isinstance(given, str) else given.name):
        raise ValueError(f'dead_letter must be another queue than "{name}" itself')
    found = open_queue(session, check_name(given, "dead_letter queue")) if isinstance(given, str) else given
    if inbox_of(found).session is not session:
        raise ValueError(f"dead_letter {found!r} belongs to another daemon")
    if inbox_of(found).drops_oldest:
        raise ValueError(f'dead_letter {found!r} would lose items: it must have overflow="block"')
    return inbox_of(found).reference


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
    asked = replace(
        settings_of(maxsize, max_deliveries, pool),
        overflow=None if overflow is None else check_overflow(overflow),
        owned=None if owned is None else check_flag(owned, "owned"),
    )
    letters = None if dead_letter is None or dead_letter is False else _dead_letter_queue(session, name, dead_letter)
    if dead_letter is not None:
        asked = replace(asked, dead_letter=_NO_DEAD_LETTERS if letters is None else letters.name)

    def make() -> Made:
        size, deliveries = asked.maxsize or DEFAULT_SIZE, asked.max_deliveries or DEFAULT_DELIVERIES
        made = replace(asked, maxsize=size, max_deliveries=deliveries, overflow=overflow or "block", owned=bool(owned))
        reference = new_channel(session, size, deliveries, False, overflow == "drop_oldest", bool(owned))
        if letters is not None:
            Channel(reference).adopt_dead_letters(letters)
        return reference, made

    reference, settings = find_or_make(session, "queue", name, asked, make)
    queue = Queue(reference, name, settings)
    if settings.dead_letter is None:
        _own_letters(inbox_of(queue))
    return queue
