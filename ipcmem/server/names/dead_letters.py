"""Takes the items that have used up their deliveries to their dead-letter queues, exactly once.

An item is saved here before it leaves its cell, and is in the other queue before it is deleted here. Readers can take
it only after that, so a server that takes over can tell how far the last one came.
"""

import asyncio
import itertools
import time
from collections import defaultdict, deque
from typing import TypeAlias

from ipcmem.server import log
from ipcmem.server.ledger import AS_DEAD_LETTER, Ledger
from ipcmem.server.names.queues import Queues
from ipcmem.server.pacing import paced
from ipcmem.server.state.saved import DeadLetter, Saved

Queue: TypeAlias = tuple[int, int]  # its block and generation

_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.05
_MOST_AT_ONCE = 256


class DeadLetters:
    def __init__(self, ledger: Ledger, saved: Saved) -> None:
        self._ledger, self._queues, self._saved = ledger, Queues(ledger), saved.dead_letters
        self._lines: dict[Queue, deque[str]] = {}  # by dead-letter queue, those that wait for room
        self._sources: dict[Queue, int] = {}  # of each dead-letter queue that may have some, one source's block
        self._pools: defaultdict[Queue, set[int]] = defaultdict(set)  # that the letters in its line may hold
        self._retrying: asyncio.Task[None] | None = None
        self._pause = _FIRST_PAUSE_SECONDS
        for key, letter in self._saved.items():
            ledger.adopt(AS_DEAD_LETTER, letter.message[0])
            self._lines.setdefault(letter.queue, deque()).append(key)

    def resume(self, queues: list[Queue]) -> None:
        for queue in queues:
            self._collect(queue)
            if target := self._queues.target(queue[0]):
                self._sources[target] = queue[0]
        for letter in self._saved.values():
            self._note_pools(letter)
        for queue in list(self._lines):
            self._deliver(queue)
        for queue in queues:
            self._queues.announce(*queue, len(self._lines.get(queue, ())), True)

    def parked_for(self, queue: Queue) -> list[int]:
        """Their messages' blocks."""
        return [self._saved[key].message[0] for key in self._lines.get(queue, ())]

    async def unread(self, pool: int) -> dict[int, list[int]]:
        """By source, the messages of the dead letters that nobody is reading, where those hold some of the pool."""
        found = {}
        async for queue, source in paced(self._sources.copy().items()):
            messages, is_read = self._queues.letters_in(*queue)
            if not is_read and (pool in self._pools.get(queue, ()) or self.weigh(messages, pool)):
                found[source] = messages + self.parked_for(queue)
        return {source: messages for source, messages in found.items() if self.weigh(messages, pool)}

    async def forget_empty(self) -> None:
        async for queue in paced(list(self._sources)):
            if queue not in self._lines and not self._queues.letters_in(*queue)[0]:
                del self._sources[queue]

    def _note_pools(self, letter: DeadLetter) -> None:
        listed = self._ledger.listed_by(letter.message[0])
        self._pools[letter.queue].update([self._ledger.message_pool, *(pool for pool, _ in listed)])

    def weigh(self, messages: list[int], pool: int) -> int:
        return self._queues.weigh(messages, 0, pool)[0]

    async def discard(self, source: Queue) -> int:
        """That queue's own. Returns how many."""
        self.tend(source)
        if (queue := self._queues.own_letters(*source)) is None:
            return 0
        count = 0
        async for _ in paced(range(len(self._lines.get(queue, ())))):
            if line := self._lines.get(queue):
                self._forget(line.popleft())
                count += 1
        self._queues.announce(*queue, parked=len(self._lines.get(queue, ())), release=True)
        return count + self._queues.discard_waiting(*queue)

    def _forget(self, key: str) -> None:
        message = self._saved[key].message
        del self._saved[key]
        self._ledger.let_go(AS_DEAD_LETTER, *message)

    def tend(self, queue: Queue) -> None:
        """Moves on the items that have failed in that queue, and those that wait for room in it."""
        self._collect(queue)
        self._deliver(queue)
        if target := self._queues.target(queue[0]):
            self._deliver(target)

    def _collect(self, source: Queue) -> None:
        for place, cell, message, queue in self._queues.doomed(*source):
            key = f"{source} {cell}"
            if key not in self._saved and self._ledger.hold(AS_DEAD_LETTER, *message):
                self._saved[key] = DeadLetter(message, queue)
                self._note_pools(self._saved[key])
                self._lines.setdefault(queue, deque()).append(key)
            self._sources.setdefault(queue, source[0])
            self._queues.announce(*queue, len(self._lines.get(queue, ())), False)
            self._queues.vacate(*source, place, cell)

    def _deliver(self, queue: Queue) -> None:
        if (line := self._lines.get(queue)) is None:
            return
        dropped = 0
        for key in list(itertools.islice(line, _MOST_AT_ONCE)):
            if (placed := self._queues.place(*queue, *self._saved[key].message)) is False:
                break
            dropped += placed is None
            self._forget(line.popleft())
            self._queues.announce(*queue, len(line), True)
            self._pause = _FIRST_PAUSE_SECONDS
        if dropped:
            log.warning("%d dead letter(s) are dropped, because their queue has ended", dropped)
        if not line:
            del self._lines[queue], self._pools[queue]
        elif self._retrying is None or self._retrying.done():
            self._retrying = asyncio.create_task(self._retry())

    async def _retry(self) -> None:
        """A reader that makes room does not call us, so we look until none is left."""
        spent = 0.0
        while self._lines:
            await asyncio.sleep(max(self._pause, 10 * spent))
            self._pause, started = min(2 * self._pause, _LONGEST_PAUSE_SECONDS), time.thread_time()
            async for queue in paced(list(self._lines)):
                self._deliver(queue)
            spent = time.thread_time() - started
