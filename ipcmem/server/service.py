"""What the daemon does for each request, for a death, and as time passes."""

import asyncio
import functools
import logging
import os
import time
from collections.abc import Callable
from typing import Any, TypeAlias

from msgspec.structs import astuple

from ipcmem import protocol as p
from ipcmem.address import Address
from ipcmem.errors import AccessDenied, ProtocolError, StaleBuffer
from ipcmem.server.fdstore import DescriptorStore
from ipcmem.server.keeper import Keeper, Queues
from ipcmem.server.letters import DeadLetters
from ipcmem.server.names import Names
from ipcmem.server.pools import Pools
from ipcmem.server.replies import Replies
from ipcmem.server.report import Report
from ipcmem.server.roster import Roster
from ipcmem.server.saved import Member, Saved
from ipcmem.settings import pool_settings
from ipcmem.sizes import format_size

log = logging.getLogger("ipcmem")

AnyRequest: TypeAlias = (
    p.Ping
    | p.RegisterPool
    | p.FindPool
    | p.ListPools
    | p.RemovePool
    | p.GetStats
    | p.Trim
    | p.MakeRoom
    | p.Stock
    | p.GrantSegment
    | p.GrantPages
    | p.GrantCounter
    | p.KernelsMayOutlive
    | p.Bind
    | p.NextVersion
    | p.LookUp
    | p.Unbind
    | p.ListNames
    | p.DeleteChannel
    | p.MoveDeadLetters
    | p.DiscardLetters
    | p.CheckLetters
    | p.GetQueueStatus
    | p.GetStatus
    | p.GetAudit
    | p.Collect
    | p.Move
    | p.Stop
)

_ONCE = p.Bind, p.Unbind, p.GrantPages, p.GrantCounter, p.RemovePool

_TICK_SECONDS = 0.5
_IDLE_SHARE = 0.004  # of one CPU, for sweeps that nobody asked for
_REST_FACTOR = 4  # after a sweep for a death or a lost name, the next waits this many times as long as it took
_LEAST_REST_SECONDS = 0.02
_FIRST_SETTLE_SECONDS = 0.001
_LONGEST_SETTLE_SECONDS = 0.02


class Service:
    def __init__(self, saved: Saved, store: DescriptorStore, ledger_fd: int, move: Callable[[Address], None]) -> None:
        self.ledger_fd, self._saved, self._move = ledger_fd, saved, move
        self._pid = os.getppid() if store.has_holder else os.getpid()
        self.keeper = Keeper(ledger_fd)
        self.roster = Roster(self.keeper, saved)
        self.names = Names(self.keeper, saved)
        self._letters = DeadLetters(self.keeper, saved)
        self.pools = Pools(self.keeper, self.roster, self.names, self._letters, saved, store)
        self.stopping = asyncio.Event()
        self._replies, self._queues = Replies(saved), Queues(self.keeper)
        self._report = Report(self.keeper, self.roster, self.names, self.pools, self._letters, saved)
        self._unswept: list[Member] = []  # dead since the last `_sweep`
        self._swept_before = 0  # `keeper.swept_bytes` when the first of them died
        self._next_sweep: asyncio.TimerHandle | None = None
        self._next_settling: asyncio.TimerHandle | None = None
        self._rested = 0.0
        self._last_used = time.monotonic()

    def resume(self) -> None:
        """Finishes what an earlier server was doing, and tells the clients to send their calls again."""
        for space in ("queue", "topic"):
            for name, named in list(self.names[space].items()):
                if self._queues.is_deleted(named.block, space == "topic"):
                    self._delete_channel(p.DeleteChannel(space, name, named.block, named.generation))
        self._letters.resume()
        self._settle()
        self._sweep()
        for name in self.pools.renew_lost():
            log.warning("the memory of pool %r ended with the last server, and it still has buffers", name)
        for member in self.roster.living.values():
            self.pools.supply.remind(member)
        self.keeper.announce_restarts(self._saved.daemon.restarts)

    def is_outdated(self, call: p.Call[AnyRequest]) -> bool:
        if call.restarts in (None, self._saved.daemon.restarts):
            return False
        self.keeper.announce_restarts(self._saved.daemon.restarts)  # a client may have written over it
        return True

    async def handle(self, member: Member, call: p.Call[AnyRequest]) -> Any:
        """A request that would not do the same a second time is saved with its reply."""
        request = call.request
        if not isinstance(request, _ONCE):
            return await self._answer(member, request)
        if (kept := self._replies.find(member, call)) is not None:
            return kept
        if isinstance(request, p.RemovePool):
            return await self.pools.remove(request.pool, functools.partial(self._replies.keep, member, call, None))
        with self._saved.journal:
            self._replies.keep(member, call, value := self._change(member, request))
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
                    self._saved.journal.after(self._sweep_soon)
                return found
            case p.GrantPages(count):
                return self.roster.grant_pages(member, count)
            case p.GrantCounter():
                return self.roster.grant_counter(member)

    async def _answer(self, member: Member, request: AnyRequest) -> Any:
        match request:
            case p.MakeRoom():
                return await self.pools.make_room(request)
            case p.Stock(pool, demands):
                return await self.pools.stock(pool, demands)
            case p.GrantSegment():
                return self.pools.supply.grant(member, request)
            case p.KernelsMayOutlive(may):
                member.kernels_may_outlive = may
                return self.roster.save(member) if member.died is None else None
            case p.Ping():
                return p.Pong()
            case p.RegisterPool(settings):
                return await self.pools.register(pool_settings(*astuple(settings)))
            case p.FindPool(key):
                return await self.pools.find(key)
            case p.ListPools():
                return [pool for pool in self.pools.registry if pool.name != p.MESSAGE_POOL]
            case p.GetStats(pool):
                return self.pools.stats()[self.pools.registry.get(pool).id]
            case p.Trim(pool):
                return await self.pools.trim(pool)
            case p.NextVersion(name):
                return self.names.next_version("store", name)
            case p.LookUp(space, name):
                self.names.settle()
                return self.names[space].get(name)
            case p.ListNames(space):
                self.names.settle()
                return list(self.names[space])
            case p.DeleteChannel():
                return self._delete_channel(request)
            case p.MoveDeadLetters():
                return self._letters.tend()
            case p.DiscardLetters(block, generation):
                count = self._letters.discard((block, generation))
                self._sweep_soon()
                return count
            case p.CheckLetters(pool, size):
                return self.pools.holders.check_letters(self.pools[pool], size)
            case p.GetQueueStatus(block, generation):
                if found := self._report.queue(block, generation):
                    return found
                raise StaleBuffer("this queue is gone")
            case p.GetStatus():
                return self.status()
            case p.GetAudit():
                self.pools.sweep()
                return p.Audit(*self.keeper.audit())
            case p.Collect(older_than):
                return self._collect(older_than)
            case p.Move(path):
                if member.uid != os.geteuid():
                    raise AccessDenied("only the daemon's own user may move it")
                return self._move(Address.parse(path))
            case p.Stop():
                log.info("stopping, as %s asked", member)
                self._saved.amend(is_stopping=True)
                return self.stopping.set()

    def granted_descriptor(self, grant: bytes, uid: int) -> int:
        if len(grant) != 20:
            raise ProtocolError("malformed grant")
        self.roster.member(grant[:16], uid)
        return self.pools.supply.descriptor(int.from_bytes(grant[16:], "big"))

    def status(self) -> p.Status:
        if self._unswept:
            self._sweep()
        return self._report.status(self._pid)

    def _delete_channel(self, request: p.DeleteChannel) -> None:
        self._queues.delete(request.block, request.generation, request.space == "topic")
        self.names.unbind(request.space, request.name or "", (request.block, request.generation))  # not its successor
        self._letters.tend()
        self._sweep_soon()

    def _collect(self, older_than: float) -> p.Collected:
        self.pools.sweep()
        pools = {pool.id for pool in self.pools.registry}
        pickles = sum(self.keeper.void_tickets(page, pools, older_than) for page in self.roster.pages())
        return p.Collected(pickles, self.pools.sweep())

    def unmapped(self, member: Member, segment: int) -> None:
        member.mapped.discard(segment)
        self.roster.save(member)
        self.pools.supply.destroy_unmapped()

    def bury(self, member: Member) -> None:
        if member.died is not None:
            return
        had_records = bool(member.pages)
        if member.kernels_may_outlive:
            self.pools.supply.withhold(member)
        if had_records:
            self._reap_queues(member)
        with self._saved.journal:
            self._replies.forget(member)
            self.roster.bury(member, time.monotonic())
        if member.has_process:
            self._last_used = time.monotonic()
        self.pools.supply.destroy_unmapped()
        if had_records:
            if not self._unswept:
                self._swept_before = self.keeper.swept_bytes
            self._unswept.append(member)
            self._sweep_soon()

    def _reap_queues(self, dead: Member) -> None:
        dropped, owned = self._queues.reap_taker(dead.number)
        names = self.names.of_queues() if dropped or owned else {}
        for block, (count, are_letters) in dropped.items():
            fate = "keeps as dead letters" if are_letters else "dropped"
            log.warning("queue %r %s %d item(s) whose last delivery ended with %s", names.get(block), fate, count, dead)
        for block in names.keys() & owned:
            self.names.unbind("queue", names[block])
        self._letters.tend()

    def _settle(self, pause: float = _FIRST_SETTLE_SECONDS) -> None:
        """A GPU cannot call us, so we look at the fences of stored values until none is pending."""
        self.names.settle()
        self._next_settling = None
        if self.names.unsettled:
            later = min(2 * pause, _LONGEST_SETTLE_SECONDS)
            self._next_settling = asyncio.get_running_loop().call_later(pause, self._settle, later)

    def _sweep_soon(self) -> None:
        """A sweep reads the whole ledger, so one for each of many deaths or deletions would take quadratic time.

        Nobody sees the delay: a request for figures, or for memory that is short, sweeps for itself.
        """
        if self._next_sweep is None:
            wait = self._rested - time.monotonic()
            if wait > 0:
                self._next_sweep = asyncio.get_running_loop().call_later(wait, self._sweep)
            else:
                self._sweep()

    def _sweep(self) -> None:
        if self._next_sweep is not None:
            self._next_sweep.cancel()
            self._next_sweep = None
        busy_from = time.thread_time()
        self.pools.sweep()
        self._rested = time.monotonic() + max((time.thread_time() - busy_from) * _REST_FACTOR, _LEAST_REST_SECONDS)
        dead, self._unswept = self._unswept, []
        if dead:
            freed = self.keeper.swept_bytes - self._swept_before
            self._saved.counts["reaped bytes"] = self._saved.counts.get("reaped bytes", 0) + freed
            who = f"{dead[0]} and {len(dead) - 1} more" if dead[1:] else dead[0]
            log.log(logging.INFO if freed else logging.DEBUG, "%s ended, and %s came back", who, format_size(freed))

    def is_empty(self) -> bool:
        """Whether it has no client, and holds no value, item or pickle. Empty queues and topics do not count."""
        if self.roster.living or self.roster.has_dead_senders:
            return False
        blocks = sum(stats.buffers for stats in self.pools.stats().values())
        return blocks <= len(self._queues.all()) + len(self.names["topic"])

    async def keep_house(self, idle_seconds: float | None) -> None:
        """Expires tickets, sweeps, and gives idle memory back.

        With `idle_seconds`, it stops the daemon once that is so long empty and unused.
        """
        pause = _TICK_SECONDS
        while True:
            await asyncio.sleep(pause)
            now, busy_from = time.monotonic(), time.thread_time()
            self.pools.expire_tickets(() if self.roster.clients else self.pools.registry)
            self._letters.tend()
            self.pools.sweep()
            self.pools.decay()
            if idle_seconds is not None:
                if not self.is_empty():
                    self._last_used = now
                elif now - self._last_used >= idle_seconds:
                    log.info("stopping: empty and unused")
                    self.stopping.set()
            pause = max(_TICK_SECONDS, (time.thread_time() - busy_from) / _IDLE_SHARE)
