"""Who holds a pool's memory, in words."""

import time

from ipcmem.errors import NeverFits
from ipcmem.server import keeper as ledger
from ipcmem.server.letters import DeadLetters
from ipcmem.server.names import Names
from ipcmem.server.roster import Roster
from ipcmem.server.supply import Pool
from ipcmem.sizes import format_size


class Holders:
    def __init__(self, keeper: ledger.Keeper, roster: Roster, names: Names, letters: DeadLetters) -> None:
        self._keeper, self._roster, self._names, self._letters = keeper, roster, names, letters

    def describe(self, pool: Pool) -> str:
        holders = self._roster.holdings().get(pool.info.id, [])
        parts = [f"pid {holder.pid} holds {format_size(holder.bytes)}" for holder in holders if holder.bytes][:3]
        if pickled := sum(holder.pickled_bytes for holder in holders):
            parts.append(f"{format_size(pickled)} is in pickles that nobody has loaded")
        listed = (
            size for blocks in self._keeper.listed().values() for pool_id, size in blocks if pool_id == pool.info.id
        )
        if in_messages := sum(listed):
            parts.append(f"{format_size(in_messages)} is in queues and stored values")
        nbytes, counts = self._letters.unread(pool.info.id)
        if nbytes:
            parts.append(f"{format_size(nbytes)} of that is in {self._describe_letters(counts)}")
        if pool.leaving:
            parts.append(f"{format_size(pool.leaving)} more waits for a client to unmap it")
        use = f"{format_size(pool.arena.survey(time.monotonic()).used)} of {format_size(pool.info.capacity)} in use"
        return f"{use} ({'; '.join(parts)})" if parts else use

    def _describe_letters(self, counts: dict[int, int]) -> str:
        names = {block: f'queue "{name}"' for block, name in self._names.of_queues().items()}
        most = sorted(counts, key=counts.__getitem__, reverse=True)
        listed = [f"{counts[source]} dead letter(s) of {names.get(source, 'a nameless queue')}" for source in most[:3]]
        return ", ".join(listed) + " and others" * bool(most[3:])

    def has_only_letters(self, pool: Pool) -> bool:
        """Apart from stored values."""
        has_some = self._letters.unread(pool.info.id)[0] > 0
        return has_some and pool.arena.survey(time.monotonic()).used <= self._staying(pool)

    def _staying(self, pool: Pool) -> int:
        """The bytes that come back only if somebody decides so: those of such letters, and of stored values."""
        return self._letters.unread(pool.info.id, [named.block for named in self._names["store"].values()])[0]

    def check_letters(self, pool: Pool, size: int, nothing_else_helps: bool = False) -> None:
        """Raises if a wait for so many bytes would be one for dead letters that nobody is reading."""
        nbytes, counts = self._letters.unread(pool.info.id)
        if nbytes and (nothing_else_helps or size > pool.info.capacity - self._staying(pool)):
            raise NeverFits(
                f'cannot allocate {format_size(size)} from "{pool.info.name}": {format_size(nbytes)} of its '
                f"{format_size(pool.info.capacity)} is in {self._describe_letters(counts)}. Take them from the queue's "
                "dead_letter, discard them with dead_letter.delete(), or make the queue with dead_letter=False"
            )
