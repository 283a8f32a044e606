"""What a client's end means for its queues, and what the sweep then gets back."""

import logging
import time
from collections.abc import Generator

from ipcmem.protocol import Space
from ipcmem.server import log
from ipcmem.server.clients.members import Members
from ipcmem.server.ledger import Ledger
from ipcmem.server.names.dead_letters import DeadLetters
from ipcmem.server.names.names import Names
from ipcmem.server.names.queues import Queues
from ipcmem.server.pacing import Chores
from ipcmem.server.state.saved import Member, Saved
from ipcmem.settings.sizes import format_size


class Deaths:
    """A client can have a part only in the queues that its records name, so a burial reads no others.

    But it can own one that it has let go of. The sweep finds those without a name, and until then nobody gets the
    client's number.
    """

    def __init__(self, ledger: Ledger, members: Members, names: Names, dead_letters: DeadLetters, saved: Saved) -> None:
        self._ledger, self._members, self._names, self._dead_letters = ledger, members, names, dead_letters
        self._queues, self._saved = Queues(ledger), saved
        self.burials = Chores()
        self.unswept: list[Member] = []
        self._swept_before = 0  # `ledger.swept_bytes` when the first of them died

    def bury(self, dead: Member) -> Generator[None, None, bool]:
        """Yields between its queues. Returns whether it has left anything to sweep."""
        for queue in dict.fromkeys([*self._queues.held_in(dead.pages), *self._names.owned_by(dead.number)]):
            dropped, are_letters, has_doomed = self._queues.reap_taker(*queue, dead.number)
            if dropped:
                fate, name = "keeps as dead letters" if are_letters else "dropped", self._names.of_queues.get(queue[0])
                kind = "service" if self._queues.kind_of(queue[0]) == "service" else "queue"
                label = f"a nameless {kind}" if name is None else f"{kind} {name!r}"
                log.warning("%s %s %d item(s) whose last delivery ended with %s", label, fate, dropped, dead)
            if self._queues.owner(queue[0]) == dead.number:
                self.delete(queue)
            elif dropped or has_doomed:
                self._dead_letters.tend(queue)
            yield
        had_records = bool(dead.pages)
        with self._saved.journal:
            self._members.bury(dead, time.monotonic())
        if not had_records:
            self._members.release_number(dead)
            return False
        if not self.unswept:
            self._swept_before = self._ledger.swept_bytes
        self.unswept.append(dead)
        return True

    def delete_if_orphaned(self, queue: tuple[int, int]) -> bool:
        """The owner is read after the generation, so it is another queue's only if the deletion does nothing."""
        owner = self._queues.owner(queue[0])
        return owner is not None and owner not in self._members.by_number and self.delete(queue)

    def delete(self, channel: tuple[int, int], space: Space = "queue", name: str | None = None) -> bool:
        """Only a topic's name must be given, and the space of a named one. Returns False if it was deleted already."""
        is_new = not self._queues.is_deleted(channel[0], space == "topic")
        self._queues.delete(*channel, topic=space == "topic")
        self._names.unbind(space, name or self._names.of_queues.get(channel[0], ""), channel)  # not its successor
        self._dead_letters.tend(channel)
        return is_new

    def note_swept(self, count: int) -> None:
        """For so many, which had died when a sweep began."""
        dead, self.unswept = self.unswept[:count], self.unswept[count:]
        if not dead:
            return
        for member in dead:
            self._members.release_number(member)
        freed, self._swept_before = self._ledger.swept_bytes - self._swept_before, self._ledger.swept_bytes
        self._saved.counts["reaped bytes"] = self._saved.counts.get("reaped bytes", 0) + freed
        who = f"{dead[0]} and {len(dead) - 1} more" if dead[1:] else dead[0]
        log.log(logging.INFO if freed else logging.DEBUG, "%s ended, and %s came back", who, format_size(freed))
