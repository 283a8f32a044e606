"""Who holds a pool's memory, in words."""

import itertools
import time
from typing import TypeAlias

from ipcmem.errors import NeverFits
from ipcmem.server.letters import DeadLetters
from ipcmem.server.names import Names
from ipcmem.server.roster import Roster
from ipcmem.server.supply import Pool
from ipcmem.server.sweeper import Sweeper
from ipcmem.settings.sizes import format_size

Unread: TypeAlias = dict[int, list[int]]  # as `DeadLetters.unread` gives it


class Holders:
    def __init__(self, roster: Roster, names: Names, letters: DeadLetters, sweeper: Sweeper) -> None:
        self._roster, self._names, self._letters, self._sweeper = roster, names, letters, sweeper

    async def describe(self, pool: Pool) -> str:
        """What is in queues is as the last sweep saw it."""
        holders = (await self._roster.holdings()).get(pool.info.id, [])
        parts = [f"pid {holder.pid} holds {format_size(holder.bytes)}" for holder in holders if holder.bytes][:3]
        if pickled := sum(holder.pickled_bytes for holder in holders):
            parts.append(f"{format_size(pickled)} is in pickles that nobody has loaded")
        if in_messages := self._sweeper.last.in_messages(pool.info.id)[1]:
            parts.append(f"{format_size(in_messages)} is in queues and stored values")
        if unread := await self._letters.unread(pool.info.id):
            parts.append(f"{format_size(self._weigh(pool, unread))} of that is in {self._describe_letters(unread)}")
        if pool.leaving:
            parts.append(f"{format_size(pool.leaving)} more waits for a client to unmap it")
        use = f"{format_size(pool.arena.survey(time.monotonic()).used)} of {format_size(pool.info.capacity)} in use"
        return f"{use} ({'; '.join(parts)})" if parts else use

    def _describe_letters(self, unread: Unread) -> str:
        most, listed = sorted(unread, key=lambda source: -len(unread[source])), []
        for source in most[:3]:
            name = self._names.of_queues.get(source)
            whose = "a nameless queue" if name is None else f'queue "{name}"'
            listed.append(f"{len(unread[source])} dead letter(s) of {whose}")
        return ", ".join(listed) + " and others" * bool(most[3:])

    def _weigh(self, pool: Pool, unread: Unread, with_values: bool = False) -> int:
        """With the stored values, these are the bytes that come back only if somebody decides so."""
        values = [named.block for named in self._names["store"].values()] if with_values else []
        return self._letters.weigh([*values, *itertools.chain(*unread.values())], pool.info.id)

    async def check_letters(self, pool: Pool, size: int, is_last_resort: bool = False) -> bool:
        """Raises if a wait for so many bytes would be one for dead letters that nobody is reading.

        Returns whether those and the stored values are all that the pool holds. As the last resort, that raises too.
        """
        if not (unread := await self._letters.unread(pool.info.id)):
            return False
        staying = self._weigh(pool, unread, with_values=True)
        has_nothing_else = pool.arena.survey(time.monotonic()).used <= staying
        if size > pool.info.capacity - staying or (is_last_resort and has_nothing_else):
            raise NeverFits(
                f'cannot allocate {format_size(size)} from "{pool.info.name}": '
                f"{format_size(self._weigh(pool, unread))} of its {format_size(pool.info.capacity)} is in "
                f"{self._describe_letters(unread)}. Take them from the queue's dead_letter, discard them with "
                "dead_letter.delete(), or make the queue with dead_letter=False"
            )
        return has_nothing_else
