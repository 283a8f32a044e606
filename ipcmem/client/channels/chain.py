"""An unbounded queue, as a chain of bounded ones.

A writer that finds the newest queue full shuts it down and appends another. Readers drain the oldest and unlink it.
Whoever looks at the chain first finishes what a dead process may have left half done, so nobody waits for another.
"""

from typing import Any, Self

from ipcmem import protocol
from ipcmem.client import native
from ipcmem.client.channels.queue import DEFAULT_DELIVERIES, Queue
from ipcmem.client.channels.reader import MAX_SIZE
from ipcmem.client.memory.pool import message_pool
from ipcmem.client.session.session import Session
from ipcmem.errors import PoolExhausted, ShutDown

_LINKS = 1024  # enough for about as many items as the ledger has blocks
_FIRST_SIZE = 64


class Chain(native.Chain):
    def __init__(self, reference: native.Reference) -> None:
        reference.wait(0)
        self._open(reference, message_pool(reference.session))
        queues = self._queues()
        self._oldest, self._newest = queues[0], queues[-1]

    @classmethod
    def new(cls, session: Session) -> Self:
        return cls(native.format_channel(message_pool(session), _LINKS, 0, False))

    def _queues(self) -> list[Queue]:
        """Oldest first. Only the last is open, so no item can get in ahead of one that was put earlier."""
        while True:
            links = [(Queue(found, None, protocol.ChannelSettings()), i, cell) for found, i, cell in self._links()]
            for queue, _, _ in links[:-1]:
                queue._shut_down()
            queues = [link[0] for link in links if not self._unlink_if_drained(*link)]
            if queues and queues[-1]._is_open:
                return queues
            size = min(_FIRST_SIZE << len(queues), MAX_SIZE)
            if not self._append(
                native.format_channel(message_pool(self._reference.session), size, DEFAULT_DELIVERIES, False)
            ):
                raise PoolExhausted(f"this queue has reached its limit of about {_LINKS * MAX_SIZE:,} items")

    def _pool(self) -> None:
        return None

    def _herald(self) -> None:
        self._newest._herald()

    def _send(self, message: native.Reference, until: float) -> bool:
        while True:
            newest = self._newest
            try:
                if newest._send(message, 0):
                    return True
                newest._shut_down()
            except ShutDown:
                pass
            self._newest = self._queues()[-1]

    def _take(self, until: float) -> native.Delivery | None:
        while True:
            try:
                return self._oldest._take(until)
            except ShutDown:
                self._oldest = self._queues()[0]

    def _await_item(self) -> None:
        if not self._oldest._is_open:
            self._oldest = self._queues()[0]
        self._oldest._await_item()

    def qsize(self) -> int:
        oldest = self._oldest
        waiting = oldest.qsize()
        return waiting if oldest._is_open else sum(queue.qsize() for queue in self._queues())

    def __reduce__(self) -> Any:
        return Chain, (self._reference,)
