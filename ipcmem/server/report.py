"""The daemon's state, as `ipcmem status`, `ipcmem ls` and a queue's `stats()` show it."""

import os
import time
from typing import Any

from ipcmem import protocol as p
from ipcmem.server.keeper import Keeper, Queues
from ipcmem.server.letters import DeadLetters
from ipcmem.server.names import Names
from ipcmem.server.pools import Pools
from ipcmem.server.roster import Roster
from ipcmem.server.saved import Saved


class Report:
    def __init__(
        self, keeper: Keeper, roster: Roster, names: Names, pools: Pools, letters: DeadLetters, saved: Saved
    ) -> None:
        self._keeper, self._roster, self._pools, self._letters, self._saved = keeper, roster, pools, letters, saved
        self._names, self._queues = names, Queues(keeper)

    def _process(self, number: int | None) -> p.Process | None:
        member = self._roster.by_number.get(-1 if number is None else number)
        return None if member is None else p.Process(member.pid, member.name)

    def _census(self, queue: tuple[int, int]) -> dict[str, Any] | None:
        return self._queues.census(queue[0], self._letters.parked_for(queue))

    def queue(self, block: int, generation: int, names: dict[int, str] | None = None) -> p.QueueStatus | None:
        if (found := self._census((block, generation))) is None:
            return None
        name = (self._names.of_queues() if names is None else names).get(block)
        if (own := self._queues.own_letters(block, generation)) and (letters := self._census(own)):
            found.update(dead_letter=None, dead_letters=letters["waiting"], dead_letter_bytes=letters["nbytes"])
        claims = [(self._process(number), age) for number, age in found["claims"]]
        found["claims"] = sorted(
            (p.ClaimStats(who.pid, who.name, age) for who, age in claims if who), key=_oldest_first
        )
        found["owner"] = self._process(found["owner"])
        for end in ("waiting_to_get", "waiting_to_put"):
            found[end] = list(filter(None, map(self._process, found[end])))
        return p.QueueStatus(name=name, id=f"{block}.{generation}", claimed=len(found["claims"]), **found)

    def status(self, pid: int) -> p.Status:
        saved, names = self._saved, self._saved.names
        stats, holdings, listed = self._pools.stats(), self._roster.holdings(), self._keeper.listed()
        queue_names, found_queues = self._names.of_queues(), self._queues.all()
        own_letters = {self._queues.own_letters(*queue) for queue in found_queues}
        queues = {
            queue[0]: found
            for queue in found_queues
            if queue not in own_letters and not self._queues.is_deleted(queue[0], False)
            if (found := self.queue(*queue, queue_names))
        }
        topics = [
            p.TopicStatus(
                name, [queues.pop(block) for block in self._queues.subscribers(topic.block) if block in queues]
            )
            for name, topic in names["topic"].items()
        ]
        return p.Status(
            pid=pid,
            server_pid=os.getpid(),
            restarts=saved.daemon.restarts,
            version=p.VERSION,
            uptime_seconds=time.monotonic() - saved.daemon.started,
            clients=self._roster.clients,
            reaped_bytes=saved.counts.get("reaped bytes", 0),
            pools=[p.PoolStatus(info, stats[info.id], holdings.get(info.id, [])) for info in self._pools.registry],
            values=[
                p.ValueStatus(name, value.version, sum(size for _, size in listed.get(value.block, ())))
                for name, value in names["store"].items()
            ],
            queues=list(queues.values()),
            topics=topics,
        )


def _oldest_first(claim: p.ClaimStats) -> float:
    return -claim.age
