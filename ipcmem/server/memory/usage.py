"""What a pool's memory is used for: in figures, and in words for a refusal."""

import itertools
import math
import time
from typing import TypeAlias

from ipcmem.errors import NeverFits
from ipcmem.protocol import PoolStats
from ipcmem.server.allocator.segment import total
from ipcmem.server.clients.members import Members
from ipcmem.server.ledger import KIND_DRAINING, KIND_TICKET, Ledger
from ipcmem.server.memory.pool import Pool
from ipcmem.server.names.dead_letters import DeadLetters
from ipcmem.server.names.names import Names
from ipcmem.server.sweep.sweeper import Sweeper
from ipcmem.settings.sizes import format_size

Unread: TypeAlias = dict[int, list[int]]  # as `DeadLetters.unread` gives it


class Usage:
    def __init__(
        self, ledger: Ledger, members: Members, names: Names, dead_letters: DeadLetters, sweeper: Sweeper
    ) -> None:
        self._ledger, self._members, self._names = ledger, members, names
        self._dead_letters, self._sweeper = dead_letters, sweeper

    def is_draining(self, pool_id: int) -> bool:
        """Whether it has replaced values, or dropped buffers, that wait only for some GPU work."""
        dropped = self._ledger.tally(self._members.pages(), KIND_DRAINING)
        return pool_id in dropped or any(pool == pool_id for pool, _ in self._names.replaced())

    async def stats(self, pool: Pool) -> PoolStats:
        """What is in queues is as the last sweep saw it."""
        found, number = total((await pool.surveys(math.inf)).values()), pool.info.id
        tickets = self._ledger.tally(self._members.pages(), KIND_TICKET).get(number, (0,))[0]
        in_transit = self._sweeper.last.in_messages(number)[0] + tickets
        return PoolStats(pool.info.capacity, pool.reserved, found.used, found.buffers, in_transit)

    async def describe(self, pool: Pool) -> str:
        """What is in queues is as the last sweep saw it."""
        holders = (await self._members.usage()).get(pool.info.id, [])
        parts = [f"pid {holder.pid} holds {format_size(holder.bytes)}" for holder in holders if holder.bytes][:3]
        if pickled := sum(holder.pickled_bytes for holder in holders):
            parts.append(f"{format_size(pickled)} is in pickles that nobody has loaded")
        if in_messages := self._sweeper.last.in_messages(pool.info.id)[1]:
            parts.append(f"{format_size(in_messages)} is in queues and stored values")
        if unread := await self._dead_letters.unread(pool.info.id):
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
        return self._dead_letters.weigh([*values, *itertools.chain(*unread.values())], pool.info.id)

    async def check_dead_letters(self, pool: Pool, size: int, is_last_resort: bool = False) -> bool:
        """Raises if a wait for so many bytes would be one for dead letters that nobody is reading.

        Returns whether those and the stored values are all that the pool holds. As the last resort, that raises too.
        """
        if not (unread := await self._dead_letters.unread(pool.info.id)):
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
