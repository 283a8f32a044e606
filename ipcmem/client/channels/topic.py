"""Topics: one queue per subscriber, all citing one message."""

from typing import Any, Literal, Self

from ipcmem import protocol
from ipcmem.client.channels import asynchronous
from ipcmem.client.channels.channel import MAX_SIZE, MAX_SUBSCRIBERS, BaseTopic, Fanout, new_channel
from ipcmem.client.channels.inbox import TopicInbox
from ipcmem.client.channels.named import Named, find_or_make
from ipcmem.client.channels.queue import DEFAULT_SIZE
from ipcmem.client.channels.reader import Reader
from ipcmem.client.memory.base_pool import info_of
from ipcmem.client.memory.pool import Pool
from ipcmem.client.session.session import Made, Session
from ipcmem.client.transport.limits import Limit, deadline
from ipcmem.errors import IpcMemError
from ipcmem.settings.checks import check_count, check_overflow


class Topic(BaseTopic, Named[Fanout]):
    """Gives each item to everyone who is subscribed at the time. Get one from `Client.topic`."""

    __module__ = "ipcmem"
    _space, _native = "topic", Fanout

    async def apublish(self, obj: object, timeout: float | None = None, *, stream: object = None) -> None:
        """As `publish`. If it is cancelled, nobody has got the object."""
        await asynchronous.put(self._channel, obj, timeout, stream)

    def subscribe(
        self,
        *,
        maxsize: int = DEFAULT_SIZE,
        overflow: Literal["block", "drop_oldest"] = "block",
        writable: bool = False,
    ) -> "Subscription":
        """With `maxsize` items waiting, "block" holds the publisher back and "drop_oldest" counts a drop."""
        size = check_count(maxsize, "maxsize", MAX_SIZE)
        return Subscription(self._channel, size, check_overflow(overflow), writable)

    def wait_for_subscribers(self, n: int = 1, timeout: float | None = None) -> None:
        """Returns once there are at least `n`. Raises TimeoutError."""
        count = check_count(n, "the number of subscribers", MAX_SUBSCRIBERS, least=0)
        with Limit(until := deadline(timeout), TimeoutError, self._channel):
            if not self._channel.await_subscribers(count, until):
                raise TimeoutError(f"{self._channel.label} has {len(self._channel.subscribers())} of {n} subscribers")

    def shutdown(self) -> None:
        """From now on `publish` raises ShutDown, and each subscription ends once it is drained."""
        self._channel.shut_down()
        for subscriber in self._channel.subscribers():
            subscriber.shut_down()

    def delete(self) -> None:
        """Shuts the topic down and frees its name."""
        self.shutdown()
        self._unbind()


class Subscription(Reader):
    """Reads like a queue. It ends with `close()`, a `with` block, its last reference, or its process."""

    __module__ = "ipcmem"

    _channel: TopicInbox

    def __init__(self, topic: Fanout, maxsize: int, overflow: str, writable: bool) -> None:
        reference = new_channel(topic.session, maxsize, drop_oldest=overflow == "drop_oldest", owned=True)
        self._channel = TopicInbox(reference, f"this subscription to {topic.label}", topic, writable)
        if not topic.enlist(reference):
            raise IpcMemError(f"{topic.label} has reached its limit of {MAX_SUBSCRIBERS} subscribers")

    def _has_lost_items(self) -> bool:
        return False  # only its own `close` discards any

    def close(self) -> None:
        """Stops holding the publisher back, and gives up the items that wait."""
        self._channel.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a subscription belongs to one process: send the topic, and subscribe there")

    def __repr__(self) -> str:
        return f"<ipcmem: {self._channel.label.replace('this', 'a', 1)}>"


def open_topic(session: Session, name: str | None, pool: Pool | None) -> Topic:
    asked = protocol.ChannelSettings(pool=None if pool is None else info_of(pool).id)

    def make() -> Made:
        return new_channel(session, MAX_SUBSCRIBERS, 0, is_topic=True), asked

    reference, settings = find_or_make(session, "topic", name, asked, make)
    return Topic(reference, name, settings)
