"""Takes the items that have used up their deliveries to their dead-letter queues, exactly once.

An item is saved here before it leaves its cell, and is in the other queue before it is deleted here. Readers can take
it only after that, so a server that takes over can tell how far the last one came.
"""

import asyncio
import logging
from collections import deque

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
        for queue, line in list(self._lines.items()):
            while line and (placed := self._steps.place(*queue, *self._letters[line[0]].message)) is not False:
                if placed is None:
                    log.warning("an item is dropped, because its dead-letter queue has ended")
                message = self._letters[line[0]].message
                del self._letters[line.popleft()]
                self._keeper.remove_name(*message)
                self._steps.announce(*queue, len(line), True)
                pause = _FIRST_PAUSE_SECONDS
            if not line:
                del self._lines[queue]
        if self._lines:
            later = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self._next_try = asyncio.get_running_loop().call_later(pause, self._deliver, later)
