"""Takes the items that have used up their deliveries to their dead-letter queues, exactly once.

An item is saved here before it leaves its cell, and is in the other queue before it is deleted here. Readers can take
it only after that, so a server that takes over can tell how far the last one came.
"""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Sequence

from ipcmem.server.keeper import Keeper, LetterSteps
from ipcmem.server.saved import Letter, Saved

log = logging.getLogger("ipcmem")

_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.05


class DeadLetters:
    def __init__(self, keeper: Keeper, saved: Saved) -> None:
        self._keeper, self._steps, self._letters = keeper, LetterSteps(keeper), saved.letters
        self._lines: dict[tuple[int, int], deque[str]] = {}  # by dead-letter queue, those that wait for room
        self._next_try: asyncio.TimerHandle | None = None
        for key, letter in self._letters.items():
            keeper.adopt_name(letter.message[0])
            self._lines.setdefault(letter.queue, deque()).append(key)

    def resume(self) -> None:
        self._collect()
        for queue in self._steps.all():
            self._steps.announce(*queue, len(self._lines.get(queue, ())), True)

    def parked_for(self, queue: tuple[int, int]) -> list[int]:
        """Their messages' blocks."""
        return [self._letters[key].message[0] for key in self._lines.get(queue, ())]

    def delete_circles(self, pages: list[int]) -> bool:
        """Deletes the queues that only hold each other, also through their dead letters. Returns whether any did."""
        if not self._keeper.has_queues_in_items:
            return False
        found = self._keeper.find_circles(pages, {queue[0]: self.parked_for(queue) for queue in self._lines})
        for queue in found:
            self._steps.delete(*queue, topic=False)
        if found:
            self._collect()
        return bool(found)

    def unread(self, pool: int, others: Sequence[int] = ()) -> tuple[int, dict[int, int]]:
        """The pool's bytes in dead letters that nobody is reading, and by source how many there are.

        The bytes of the `others`, which are messages, count too.
        """
        found = {source: waiting + self.parked_for(queue) for queue, (source, waiting) in self._steps.unread().items()}
        found = {source: messages for source, messages in found.items() if self._steps.weigh(messages, 0, pool)[0]}
        nbytes, _ = self._steps.weigh([*others, *itertools.chain(*found.values())], 0, pool)
        return nbytes, {source: len(messages) for source, messages in found.items()}

    def discard(self, source: tuple[int, int]) -> int:
        """That queue's own. Returns how many."""
        self.tend()
        if (queue := self._steps.own_letters(*source)) is None:
            return 0
        line = self._lines.pop(queue, deque())
        for key in line:
            self._forget(key)
        self._steps.announce(*queue, parked=0, release=True)
        return len(line) + self._steps.discard_waiting(*queue)

    def _forget(self, key: str) -> None:
        message = self._letters[key].message
        del self._letters[key]
        self._keeper.remove_name(*message)

    def tend(self) -> None:
        if self._steps.take_notice():
            self._collect()
        else:
            self._deliver(_LONGEST_PAUSE_SECONDS)

    def _collect(self) -> None:
        for source in self._steps.all():
            for place, cell, message, queue in self._steps.doomed(source[0]):
                key = f"{source} {cell}"
                if key not in self._letters and self._keeper.add_name(*message):
                    self._letters[key] = Letter(message, queue)
                    self._lines.setdefault(queue, deque()).append(key)
                self._steps.announce(*queue, len(self._lines.get(queue, ())), False)
                self._steps.vacate(*source, place, cell)
        self._deliver()

    def _deliver(self, pause: float = _FIRST_PAUSE_SECONDS) -> None:
        """A reader that makes room does not call us, so we look until none is left."""
        if self._next_try is not None:
            self._next_try.cancel()
        dropped = 0
        for queue, line in list(self._lines.items()):
            while line and (placed := self._steps.place(*queue, *self._letters[line[0]].message)) is not False:
                dropped += placed is None
                self._forget(line.popleft())
                self._steps.announce(*queue, len(line), True)
                pause = _FIRST_PAUSE_SECONDS
            if not line:
                del self._lines[queue]
        if dropped:
            log.warning("%d dead letter(s) are dropped, because their queue has ended", dropped)
        if self._lines:
            later = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self._next_try = asyncio.get_running_loop().call_later(pause, self._deliver, later)
