"""What the daemon does for each request, for a death, and as time passes."""

import asyncio
import os
import time
from collections.abc import Iterator
from typing import Any

from msgspec.structs import astuple

from ipcmem import protocol as p
from ipcmem.errors import StaleBuffer
from ipcmem.server import log
from ipcmem.server.clients.deaths import Deaths
from ipcmem.server.clients.members import Members
from ipcmem.server.ledger import Ledger
from ipcmem.server.memory.caches import Caches
from ipcmem.server.memory.growing import Grower
from ipcmem.server.memory.pools import Pools
from ipcmem.server.memory.provisioning import Provisioner
from ipcmem.server.memory.shrinking import Shrinker
from ipcmem.server.memory.usage import Usage
from ipcmem.server.names.dead_letters import DeadLetters
from ipcmem.server.names.names import Names
from ipcmem.server.names.queues import Queues
from ipcmem.server.pacing import IDLE_SHARE, paced
from ipcmem.server.state.descriptor_store import DescriptorStore
from ipcmem.server.state.saved import Member, Saved
from ipcmem.server.status.report import Report
from ipcmem.server.sweep.sweeper import Sweeper
from ipcmem.settings.checks import pool_settings

_ONCE = p.Bind, p.Unbind, p.GrantPages, p.GrantCounter, p.RemovePool

_TICK_SECONDS = 0.5
_LONGEST_SWEEP_PAUSE_SECONDS = 10.0
_FIRST_SETTLE_SECONDS = 0.001
_LONGEST_SETTLE_SECONDS = 0.02


class Responder:
    def __init__(self, saved: Saved, store: DescriptorStore, ledger_fd: int) -> None:
        self.ledger_fd, self._saved = ledger_fd, saved
        self._pid = os.getppid() if store.has_holder else os.getpid()
        self.ledger = Ledger(ledger_fd)
        self.members = Members(self.ledger, saved)
        self.names = Names(self.ledger, saved)
        self._dead_letters = DeadLetters(self.ledger, saved)
        self._queues = Queues(self.ledger)
        self.deaths = Deaths(self.ledger, self.members, self.names, self._dead_letters, saved)
        self._sweeper = Sweeper(self.ledger, self.members, self.names, self._dead_letters, self.deaths)
        self._usage = Usage(self.ledger, self.members, self.names, self._dead_letters, self._sweeper)
        self.provisioner = Provisioner(self.ledger, self.members, saved, store)
        self.pools = Pools(self.ledger, self.provisioner, self._sweeper, saved)
        self._grower = Grower(self.pools, self.provisioner, self.names, self._sweeper, self._usage)
        self.shrinker = Shrinker(self.ledger, self.pools, self.provisioner, self._sweeper, self._usage, saved.journal)
        self._caches = Caches(self.pools, self.provisioner, self.names)
        self._report = Report(
            self.ledger, self.members, self.names, self._dead_letters, self.pools, self._usage, self._caches, saved
        )
        self.stopping = asyncio.Event()
        self._next_settling: asyncio.TimerHandle | None = None
        self._last_used = time.monotonic()

    def resume(self) -> None:
        """Finishes what an earlier server was doing, and tells the clients to send their calls again."""
        queues = list(self._queues.all())
        self._dead_letters.resume(queues)
        self.names.find_owners()
        for queue in queues:  # before a new client can get a dead owner's number
            self.deaths.delete_if_orphaned(queue)
        for space in ("queue", "topic", "service"):
            for name, named in list(self.names[space].items()):
                if self._queues.is_deleted(named.block, space == "topic"):
                    self.deaths.delete((named.block, named.generation), space, name)
        self._settle()
        self._sweeper.if_short()
        for name in self.pools.renew_lost():
            log.warning("the memory of pool %r ended with the last server, and it still has buffers", name)
        for member in self.members.living.values():
            self.provisioner.remind(member)
        self.ledger.announce_restarts(self._saved.daemon.restarts)

    def is_outdated(self, call: p.Call[p.Request[Any]]) -> bool:
        if call.restarts in (None, self._saved.daemon.restarts):
            return False
        self.ledger.announce_restarts(self._saved.daemon.restarts)  # a client may have written over it
        return True

    async def handle(self, member: Member, call: p.Call[p.Request[Any]]) -> Any:
        """A request that would not do the same a second time is saved with its reply."""
        request = call.request
        if not isinstance(request, _ONCE):
            return await self._answer(member, request)
        if (kept := self.members.kept_reply(member, call)) is not None:
            return kept
        if isinstance(request, p.RemovePool):
            return await self.shrinker.remove(request.pool, lambda: self.members.keep_reply(member, call, None))
        with self._saved.journal:
            self.members.keep_reply(member, call, value := self._change(member, request))
        return value

    def _change(self, member: Member, request: p.Bind | p.Unbind | p.GrantPages | p.GrantCounter) -> object:
        match request:
            case p.Bind():
                named = self.names.bind(request)
                if request.fences and self._next_settling is None:
                    self._settle()
                return named
            case p.Unbind(space, name, only):
                if found := self.names.unbind(space, name, only):
                    self._saved.journal.after(self._sweeper.soon)
                return found
            case p.GrantPages(count):
                return self.members.grant_pages(member, count)
            case p.GrantCounter():
                return self.members.grant_counter(member)

    async def _answer(self, member: Member, request: p.Request[Any]) -> Any:
        match request:
            case p.MakeRoom():
                return await self._grower.make_room(request)
            case p.Stock(pool, demands):
                return await self._grower.stock(pool, demands)
            case p.GrantSegment():
                return self.provisioner.grant(member, request)
            case p.KernelsMayOutlive(may):
                member.kernels_may_outlive = may
                return self.members.save(member) if member.died is None else None
            case p.Ping():
                return p.Pong()
            case p.RegisterPool(settings):
                return await self.pools.register(pool_settings(*astuple(settings)))
            case p.FindPool(key):
                return await self.pools.find(key)
            case p.ListPools():
                return [pool for pool in self.pools.registry if pool.name not in p.OWN_POOLS]
            case p.GetStats(pool):
                await self._sweeper.sweep()
                return await self._usage.stats(self.pools[pool])
            case p.Trim(pool):
                return await self.shrinker.trim(pool)
            case p.NextVersion(name):
                return self.names.next_version("store", name)
            case p.LookUp(space, name):
                self.names.settle()
                return self.names[space].get(name)
            case p.ListNames(space):
                self.names.settle()
                return list(self.names[space])
            case p.DeleteChannel(space, name, block, generation):
                self.deaths.delete((block, generation), space, name)
                self._sweeper.soon()
            case p.DeleteCache():
                await self._caches.delete(request)
            case p.MoveDeadLetters(queue):
                async for each in paced([queue] if queue else self._queues.held_in(member.pages)):
                    self._dead_letters.tend(each)
            case p.DiscardLetters(block, generation):
                count = await self._dead_letters.discard((block, generation))
                self._sweeper.soon()
                return count
            case p.CheckLetters(pool, size):
                await self._usage.check_dead_letters(self.pools[pool], size)
            case p.GetQueueStatus(block, generation):
                if found := self._report.queue(block, generation):
                    return found
                raise StaleBuffer("this queue is gone")
            case p.GetStatus():
                return await self.status(encode=True)
            case p.GetAudit():
                await self._sweeper.sweep()
                return p.Audit(*self.ledger.audit())
            case p.Collect(older_than):
                return await self._collect(older_than)
            case p.Stop():
                log.info("stopping, as %s asked", member)
                self._saved.amend(is_stopping=True)
                return self.stopping.set()
            case _:
                raise NotImplementedError(f"no case answers {type(request).__name__}")

    async def status(self, encode: bool = False) -> p.Status:
        await self._sweeper.sweep()
        return await self._report.status(self._pid, encode)

    async def _collect(self, older_than: float) -> p.Collected:
        await self._sweeper.sweep()
        pools = {pool.id for pool in self.pools.registry}
        pickles = self.ledger.void_tickets(self.members.pages(), pools, older_than)
        return p.Collected(pickles, await self._sweeper.sweep())

    def bury(self, member: Member) -> Iterator[None]:
        if member.kernels_may_outlive:
            self.provisioner.withhold(member)
        has_left_some = yield from self.deaths.bury(member)
        if member.has_process:
            self._last_used = time.monotonic()
        self.provisioner.destroy_unmapped()
        if has_left_some:
            self._sweeper.soon()

    def _settle(self, pause: float = _FIRST_SETTLE_SECONDS) -> None:
        """A GPU cannot call us, so we look at the fences of stored values until none is pending."""
        self.names.settle()
        self._next_settling = None
        if self.names.unsettled:
            later = min(2 * pause, _LONGEST_SETTLE_SECONDS)
            self._next_settling = asyncio.get_running_loop().call_later(pause, self._settle, later)

    def is_empty(self) -> bool:
        """Whether it has no client, and holds no value, item or pickle. Empty queues and topics do not count."""
        return not self._saved.members and self.ledger.has_only_channels()

    async def keep_sweeping(self) -> None:
        while True:
            pause = max(_TICK_SECONDS, self._sweeper.seconds / IDLE_SHARE)
            await asyncio.sleep(min(pause, _LONGEST_SWEEP_PAUSE_SECONDS))
            await self._sweeper.expire_tickets(() if self.members.clients else self.pools.registry)
            await self._sweeper.sweep()
            await self._dead_letters.forget_empty()

    async def keep_house(self, idle_seconds: float | None) -> None:
        """With `idle_seconds`, it stops the daemon once that is so long empty and unused."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self.shrinker.decay()
            if idle_seconds is None or not self.is_empty():
                self._last_used = time.monotonic()
            elif time.monotonic() - self._last_used >= idle_seconds:
                log.info("stopping: empty and unused")
                self.stopping.set()
