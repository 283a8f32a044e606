"""A queue of any length, as a chain of bounded ones. An item that a reader is loading is in nobody's way.

A writer that finds the newest queue full appends another, and shuts it down. Readers take from the oldest that has an
item, and unlink those that are drained. Whoever looks at the chain first finishes what a dead process may have left
half done, so nobody waits for another.
"""

from typing import Any, Self

from ipcmem import protocol
from ipcmem.client import native
from ipcmem.client.channels.queue import DEFAULT_DELIVERIES, Queue
from ipcmem.client.channels.reader import MAX_SIZE
from ipcmem.client.memory.pool import message_pool
from ipcmem.client.session.session import Session
from ipcmem.errors import PoolExhausted

_LINKS = 1024  # enough for about as many items as the ledger has blocks
_FIRST_SIZE = 64


class Chain(native.Chain):
    def __init__(self, reference: native.Reference, maxsize: int = 0) -> None:
        reference.wait(0)
        self._open(reference, message_pool(reference.session))
        self._maxsize = maxsize
        self._look()

    @classmethod
    def new(cls, session: Session, maxsize: int = 0) -> Self:
        return cls(native.format_channel(message_pool(session), _LINKS, 0, False), maxsize)

    def _look(self) -> None:
        """Only the last link is left open, so no item can get in ahead of one that was put earlier."""
        while True:
            links = [(Queue(found, None, protocol.ChannelSettings()), i, cell) for found, i, cell in self._links()]
            for queue, _, _ in links[:-1]:
                queue._shut_down()
            queues = [link[0] for link in links if not self._unlink_if_drained(*link)]
            if queues and queues[-1]._is_open:
                return self._see(queues)
            self._extend(_FIRST_SIZE)

    def _grow(self) -> None:
        """The full link stays open until there is a next, so that no reader needs memory in order to go on."""
        self._extend(min(max(2 * self.qsize(), _FIRST_SIZE), MAX_SIZE))
        self._look()

    def _extend(self, size: int) -> None:
        link = native.format_channel(message_pool(self._reference.session), size, DEFAULT_DELIVERIES, False)
        if not self._append(link):
            raise PoolExhausted(f"this queue has reached its limit of about {_LINKS * MAX_SIZE:,} items")

    def _pool(self) -> None:
        return None

    def __reduce__(self) -> Any:
        return Chain, (self._reference, self._maxsize)
