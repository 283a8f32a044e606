"""The daemon's state, as `ipcmem status`, `ipcmem ls` and a queue's `stats()` show it."""

import os
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec

from ipcmem import protocol as p
from ipcmem.server.clients.members import Members
from ipcmem.server.ledger import Ledger
from ipcmem.server.memory.caches import Caches
from ipcmem.server.memory.pools import Pools
from ipcmem.server.memory.usage import Usage
from ipcmem.server.names.dead_letters import DeadLetters
from ipcmem.server.names.names import Names
from ipcmem.server.names.queues import Queues
from ipcmem.server.pacing import paced
from ipcmem.server.state.saved import Saved


class Report:
    def __init__(
        self,
        ledger: Ledger,
        members: Members,
        names: Names,
        dead_letters: DeadLetters,
        pools: Pools,
        usage: Usage,
        caches: Caches,
        saved: Saved,
    ) -> None:
        self._ledger, self._members, self._names, self._dead_letters = ledger, members, names, dead_letters
        self._pools, self._usage, self._saved, self._queues = pools, usage, saved, Queues(ledger)
        self._caches = caches

    def _process(self, number: int | None) -> p.Process | None:
        member = self._members.by_number.get(-1 if number is None else number)
        return None if member is None else p.Process(member.pid, member.name)

    def _census(self, queue: tuple[int, int]) -> dict[str, Any] | None:
        return self._queues.census(queue[0], self._dead_letters.parked_for(queue))

    def queue(self, block: int, generation: int) -> p.QueueStatus | None:
        if (found := self._census((block, generation))) is None:
            return None
        name = self._names.of_queues.get(block)
        if (own := self._queues.own_letters(block, generation)) and (letters := self._census(own)):
            found.update(dead_letter=None, dead_letters=letters["waiting"], dead_letter_bytes=letters["nbytes"])
        claims = [(self._process(number), age) for number, age in sorted(found["claims"], key=lambda each: -each[1])]
        found["claims"] = [p.ClaimStats(who.pid, who.name, age) for who, age in claims if who]
        found["owner"] = self._process(found["owner"])
        for end in ("waiting_to_get", "waiting_to_put"):
            found[end] = list(filter(None, map(self._process, found[end])))
        return p.QueueStatus(name=name, id=f"{block}.{generation}", claimed=len(found["claims"]), **found)

    async def _queues_and_services(self, form: Callable[[Any], Any]) -> list[dict[int, p.QueueStatus]]:
        """Each by block. Mailboxes and a queue's own dead letters are left out."""
        listed: dict[str, dict[int, p.QueueStatus]] = {"queue": {}, "service": {}}
        async for queue in paced(self._queues.all()):
            kind = self._queues.kind_of(queue[0])
            if kind in listed and not self._queues.is_deleted(queue[0], False) and (found := self.queue(*queue)):
                listed[kind][queue[0]] = form(found)
        return list(listed.values())

    async def _each(self, space: p.Space) -> AsyncIterator[tuple[str, p.Named]]:
        names = self._names[space]
        async for name in paced(list(names)):
            if named := names.get(name):
                yield name, named

    async def status(self, pid: int, encode: bool) -> p.Status:
        """A large one is put together over many turns, so its parts may be of different moments.

        With `encode`, it is only for a reply: each queue and value is encoded already, which would be one long step.
        """
        form: Callable[[Any], Any] = _encoded if encode else lambda part: part
        queues, services = await self._queues_and_services(form)
        saved, holders = self._saved, await self._members.usage()
        topics = [
            p.TopicStatus(
                name, [queues.pop(block) for block in self._queues.subscribers(topic.block) if block in queues]
            )
            async for name, topic in self._each("topic")
        ]
        pools = [
            p.PoolStatus(pool.info, await self._usage.stats(pool), holders.get(pool.info.id, []))
            async for pool in paced(self._pools)
            if pool.info.id in saved.pools and not pool.backing.is_sparse
        ]
        values = [
            form(p.ValueStatus(name, value.version, sum(size for _, size in self._ledger.listed_by(value.block))))
            async for name, value in self._each("store")
        ]
        return p.Status(
            pid=pid,
            server_pid=os.getpid(),
            restarts=saved.daemon.restarts,
            version=p.VERSION,
            uptime_seconds=time.monotonic() - saved.daemon.started,
            clients=self._members.clients,
            reaped_bytes=saved.counts.get("reaped bytes", 0),
            pools=pools,
            values=values,
            queues=list(queues.values()),
            topics=topics,
            services=list(services.values()),
            caches=await self._caches.status(),
        )


def _encoded(part: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(part))
