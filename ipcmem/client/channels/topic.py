"""Topics: one queue per subscriber, all citing one message."""

from typing import Any, Literal, Self

from ipcmem import protocol
from ipcmem.client import native
from ipcmem.client.channels import asynchronous
from ipcmem.client.channels.queue import DEFAULT_DELIVERIES, DEFAULT_SIZE
from ipcmem.client.channels.reader import MAX_SIZE, Reader
from ipcmem.client.channels.writer import Writer
from ipcmem.client.memory.pool import Pool, message_pool
from ipcmem.client.session.session import Session
from ipcmem.errors import IpcMemError
from ipcmem.settings.checks import check_count, check_overflow


class Topic(native.Topic, Writer):  # in this order, as for `Queue`
    """Gives each item to everyone who is subscribed at the time. Get one from `Client.topic`."""

    __module__ = "ipcmem"
    _space = "topic"

    async def apublish(self, obj: object, timeout: float | None = None, *, stream: object = None) -> None:
        """As `publish`. If it is cancelled, nobody has got the object."""
        await asynchronous.put(self, obj, timeout, stream)

    def subscribe(
        self,
        *,
        maxsize: int = DEFAULT_SIZE,
        overflow: Literal["block", "drop_oldest"] = "block",
        writable: bool = False,
    ) -> "Subscription":
        """With `maxsize` items waiting, "block" holds the publisher back and "drop_oldest" counts a drop."""
        return Subscription(self, check_count(maxsize, "maxsize", MAX_SIZE), check_overflow(overflow), writable)

    def wait_for_subscribers(self, n: int = 1, timeout: float | None = None) -> None:
        """Returns once there are at least `n`. Raises TimeoutError."""
        count = check_count(n, "the number of subscribers", native.MAX_SUBSCRIBERS, least=0)
        with native.Limit(until := native.deadline(timeout), TimeoutError, self):
            if not self._await_subscribers(count, until):
                raise TimeoutError(f"{self._label()} has {len(self._subscribers())} of {n} subscribers")

    def shutdown(self) -> None:
        """From now on `publish` raises ShutDown, and each subscription ends once it is drained."""
        self._shut_down()
        for subscriber in self._subscribers():
            subscriber._shut_down()

    def delete(self) -> None:
        """Shuts the topic down and frees its name."""
        self.shutdown()
        self._unbind()


class Subscription(Reader):
    """Reads like a queue. It ends with `close()`, a `with` block, its last reference, or its process."""

    __module__ = "ipcmem"

    def __init__(self, topic: Topic, maxsize: int, overflow: str, writable: bool) -> None:
        messages, self._topic_label = message_pool(topic._session), topic._label()
        reference = native.format_channel(messages, maxsize, DEFAULT_DELIVERIES, False, overflow == "drop_oldest", True)
        self._open(reference, messages, topic, native.Access.COMMON if writable else native.Access.READ)
        if not topic._enlist(reference):
            raise IpcMemError(f"{topic._label()} has reached its limit of {native.MAX_SUBSCRIBERS} subscribers")

    def _label(self) -> str:
        return f"this subscription to {self._topic_label}"

    def _has_lost_items(self) -> bool:
        return False  # only its own `close` discards any

    def close(self) -> None:
        """Stops holding the publisher back, and gives up the items that wait."""
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._end()  # which needs no global, since Python may be shutting down

    def __reduce__(self) -> Any:
        raise TypeError("a subscription belongs to one process: send the topic, and subscribe there")

    def __repr__(self) -> str:
        return f"<ipcmem: a subscription to {self._topic_label}>"


def open_topic(session: Session, name: str | None, pool: Pool | None) -> Topic:
    settings = protocol.ChannelSettings(pool=None if pool is None else pool._info.id)

    def create() -> tuple[native.Reference, protocol.ChannelSettings]:
        return native.format_channel(message_pool(session), native.MAX_SUBSCRIBERS, 0, True), settings

    return Topic._attach(session, name, settings, create)
