"""The daemon's state, as `ipcmem status`, `ipcmem ls` and a queue's `stats()` show it."""

import os
import time

from ipcmem import protocol as p
from ipcmem.server.keeper import Keeper, Queues
from ipcmem.server.letters import DeadLetters
from ipcmem.server.pools import Pools
from ipcmem.server.roster import Roster
from ipcmem.server.saved import Saved


class Report:
    def __init__(self, keeper: Keeper, roster: Roster, pools: Pools, letters: DeadLetters, saved: Saved) -> None:
        self._keeper, self._roster, self._pools, self._letters, self._saved = keeper, roster, pools, letters, saved
        self._queues = Queues(keeper)

    def _process(self, number: int | None) -> p.Process | None:
        member = self._roster.by_number.get(-1 if number is None else number)
        return None if member is None else p.Process(member.pid, member.name)

    def queue(self, block: int, generation: int, name: str | None = None) -> p.QueueStatus | None:
        found = self._queues.census(block, self._letters.parked_for((block, generation)))
        if found is None:
            return None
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
        queue_names = {named.block: name for name, named in names["queue"].items()}
        queues = {
            block: found
            for block, generation in self._queues.all()
            if not self._queues.is_deleted(block, False)
            and (found := self.queue(block, generation, queue_names.get(block)))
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
            clients=sum(member.has_process for member in self._roster.living.values()),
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
