"""The pools at work: registration, the requests for room, and the figures."""

import asyncio
import copy
import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence

from ipcmem.backing import BACKINGS
from ipcmem.backing.base import Backing
from ipcmem.errors import PoolExhausted, PoolInUse
from ipcmem.protocol import MESSAGE_POOL, Demand, MakeRoom, PoolInfo, PoolSettings, PoolStats, Room
from ipcmem.server import keeper as ledger
from ipcmem.server import registration
from ipcmem.server.arena import IDLE_SECONDS, Arena, Growth, Need
from ipcmem.server.fdstore import DescriptorStore
from ipcmem.server.holders import Holders
from ipcmem.server.names import Names
from ipcmem.server.options import PoolOptions
from ipcmem.server.pacing import IDLE_SHARE, paced
from ipcmem.server.registry import Registry
from ipcmem.server.roster import Roster
from ipcmem.server.saved import Saved
from ipcmem.server.segment import Segment, Survey, total
from ipcmem.server.space import Numbers
from ipcmem.server.supply import Pool, Supply
from ipcmem.server.sweeper import Sweeper
from ipcmem.settings.checks import is_built_in
from ipcmem.settings.sizes import MiB, format_size
from ipcmem.system import driver

log = logging.getLogger("ipcmem")

# How long to wait for clients. A stopped one, or an endless kernel, must not hold a request up for good.
_FENCE_SECONDS = 2.0
_UNMAP_SECONDS = 2.0
_WORTH_A_WAIT = 16 * MiB
_LONGEST_DECAY_SECONDS = 1.0  # between looks; memory may stay twice this much longer than it should


class Pools:
    def __init__(
        self,
        keeper: ledger.Keeper,
        roster: Roster,
        names: Names,
        sweeper: Sweeper,
        holders: Holders,
        saved: Saved,
        store: DescriptorStore,
    ) -> None:
        self.registry, self.supply = Registry(saved), Supply(keeper, roster, saved, store)
        self._keeper, self._roster, self._names, self._saved = keeper, roster, names, saved
        self._sweeper, self._holders = sweeper, holders
        self._pools: dict[int, Pool] = {}
        self._shelves = Numbers(ledger.MAX_SHELVES, f"{ledger.MAX_SHELVES * 64:,} buffers")
        for info in self.registry:
            arena = self._open(info, BACKINGS[info.backing](info.kind, info.device)).arena
            arena.is_fixed = saved.fixed_pools.get(info.id, False)
            arena.adopt_demand(copy.deepcopy(saved.demands.get(info.id, arena.demand)))
        self._shelves.restore(self.supply.adopt(self._pools))

    def _open(self, info: PoolInfo, backing: Backing) -> Pool:
        arena = Arena(self._keeper, self._shelves, info.id, info.capacity, info.keep)
        arena.renews = backing.gives_back
        return self._pools.setdefault(info.id, Pool(info, backing, arena))

    def __getitem__(self, pool_id: int) -> Pool:
        return self._pools[self.registry.get(pool_id).id]

    async def expire_tickets(self, pools: Iterable[PoolInfo]) -> bool:
        """Voids the tickets that have outlived their senders by those pools' `ticket_ttl`. Returns whether any had."""
        if expired := self._roster.expire(pools, time.monotonic()):
            freed = await self._sweeper.sweep()
            log.warning("%d pickles expired unloaded, and %s came back", expired, format_size(freed))
        return bool(expired)

    # Registration

    async def find(self, key: str | int) -> PoolInfo:
        if isinstance(key, int) or not is_built_in(key):
            return self.registry.get(key)
        if key in ("host", "pinned"):
            return await self.register(PoolSettings(key))
        if key == MESSAGE_POOL:
            return await self.register(PoolSettings(key, "host"))
        device = driver.parse_device(key)
        if isinstance(device, int):
            raise ValueError("a request names a GPU by its UUID")
        ordinal = await asyncio.to_thread(driver.ordinal_of, device)
        return await self.register(PoolSettings(f"cuda:{ordinal}", "device", device=device))

    async def register(self, settings: PoolSettings) -> PoolInfo:
        info, backing = await registration.register(self.registry, settings)
        if backing is not None:
            self._open(info, backing)
            log.info("registered %s pool %r (%s, %s)", info.kind, info.name, format_size(info.capacity), info.uuid)
        return info

    async def configure(self, options: PoolOptions) -> None:
        pool = self[(await self.register(options.settings)).id]
        if options.reserve:
            await self._reserve(pool)
            self._fix(pool, pool.info.keep == pool.info.capacity)

    def _fix(self, pool: Pool, is_fixed: bool) -> None:
        pool.arena.is_fixed = self._saved.fixed_pools[pool.info.id] = is_fixed

    def reconfigure(self, pools: Sequence[PoolOptions]) -> None:
        """Adjusts those that exist, ahead of `configure`."""
        registration.readjust(self.registry, pools)
        reserved = {pool.settings.name for pool in pools if pool.reserve}
        for info in self.registry:
            pool = self._pools[info.id]
            pool.info, pool.arena.keep = info, info.keep
            self._fix(pool, pool.arena.is_fixed and info.name in reserved and info.keep == info.capacity)

    async def remove(self, pool_id: int, note_done: Callable[[], None]) -> None:
        """`note_done` is saved together with the removal."""
        await self._await_fences(lambda: self._is_draining(pool_id))
        await self._sweeper.sweep()
        while self[pool_id].arena.unmade:
            await asyncio.sleep(0.005)
        pool = self[pool_id]
        if is_built_in(pool.info.name):
            raise ValueError(f'"{pool.info.name}" is built in and cannot be removed: trim() gives its memory back')
        if not pool.arena.close(time.monotonic()):
            raise PoolInUse(f'pool "{pool.info.name}" still has buffers: {await self._holders.describe(pool)}')
        self.supply.release(pool)
        with self._saved.journal:
            self.registry.remove(pool.info)
            for table in (self._saved.fixed_pools, self._saved.demands):
                if pool_id in table:
                    del table[pool_id]
            note_done()
        del self._pools[pool_id]
        self._keeper.wake_waiters(pool_id)
        log.info("removed pool %r", pool.info.name)
        self.supply.start(self._close(pool))
        await self._await_unmapping(pool)

    async def _close(self, pool: Pool) -> None:
        await self.supply.await_leaving(pool, None)
        await asyncio.to_thread(pool.backing.close)

    async def _reserve(self, pool: Pool) -> None:
        self._require_memory(pool)
        try:
            while size := min(pool.info.capacity - pool.arena.size, pool.info.largest_buffer):
                await self.supply.grow(pool, Growth(size, size), None)
        except PoolExhausted as error:
            raise PoolExhausted(
                f'cannot reserve {format_size(pool.info.capacity)} for "{pool.info.name}": {error}'
            ) from None

    # Pools that do not outlive their server

    def _empty(self, pool: Pool) -> bool:
        """Parts with all its memory, unless it has a buffer."""
        self._sweeper.if_short()
        is_fixed = pool.arena.is_fixed
        if is_empty := pool.arena.close(time.monotonic()):
            self.supply.release(pool)
            pool.arena.is_fixed, pool.is_lost = is_fixed, False
        return is_empty

    def _require_memory(self, pool: Pool) -> None:
        if pool.is_lost and not self._empty(pool):
            raise pool.loss()

    def renew_lost(self) -> list[str]:
        """Returns the names of those that stay lost, since they still have buffers."""
        return [pool.info.name for pool in self._pools.values() if pool.is_lost and not self._empty(pool)]

    async def endangered(self, for_good: bool) -> list[str]:
        """Says of each pool whose buffers a restart would cost what it has. `for_good` keeps the others empty."""
        await self._sweeper.sweep()
        found = [
            pool
            for pool in self._pools.values()
            if not pool.backing.outlives_server and not pool.is_lost
            if pool.arena.survey(time.monotonic()).buffers or (for_good and not self._empty(pool))
        ]
        return [f'"{pool.info.name}" has {await self._holders.describe(pool)}' for pool in found]

    # Growing

    async def make_room(self, request: MakeRoom, has_swept: bool = False) -> Room:
        """Sees to it that a block for so many bytes is free, which the client then takes like any other."""
        pool, size = self[request.pool], request.size
        self._require_memory(pool)
        if size > pool.info.largest_buffer:
            raise PoolExhausted(f'{size} bytes do not fit in "{pool.info.name}"')
        need = pool.arena.need(size, time.monotonic())
        if pool.arena.carve(need, time.monotonic()):
            return Room(True)
        if size >= _WORTH_A_WAIT and not request.urgent and await self._await_replaced(pool, need):
            return Room(True)
        returns, shortage, soon = self.supply.returns, None, False
        try:
            if await self._provide(pool, need, request.urgent or request.explain):
                return Room(True)
        except PoolExhausted as error:
            # The machine's refusal comes from a thread, and is out of date if memory has gone back since we asked.
            shortage, soon = error, returns != self.supply.returns
            now = time.monotonic()  # read once, so that a block which is spared counts as coming soon
            for other in self._pools.values():
                if other.info.device == pool.info.device:
                    other.arena.give_way(now)
                    self.supply.release(other)
                    soon = soon or bool(other.leaving) or other.arena.has_promised(now)
        if request.explain and self._sweeper.lags and not has_swept:  # it will give up, so it waits for a long one too
            await self._sweeper.sweep()
            return await self.make_room(request, has_swept=True)
        rivals = [info for info in self.registry if info.device == pool.info.device] if shortage else [pool.info]
        if await self.expire_tickets(rivals):
            return Room(False, soon=True)
        block = min(ledger.class_size(need.exact), pool.info.capacity)
        is_stuck = await self._holders.check_letters(pool, block) and request.urgent
        room = await self._refuse(pool, size, shortage, soon) if request.explain or is_stuck else Room(False)
        if is_stuck and not room.soon and not pool.leaving:
            await self._holders.check_letters(pool, size, is_last_resort=True)
        return room

    async def _await_replaced(self, pool: Pool, need: Need) -> bool:
        """Whether a stored value's old block has come back. One that is replaced often would else take a new one."""
        block = pool.info.id, ledger.class_size(need.exact)
        if block not in self._names.ever_replaced:
            return False
        return await self._await_fences(lambda: block in self._names.replaced()) or pool.arena.has_free(need)

    async def _provide(self, pool: Pool, need: Need, urgent: bool) -> int:
        """Returns how many blocks it made free. Raises PoolExhausted if it is the machine that has no room."""
        arena, line = pool.arena, pool.line_for(need)
        queued = line.locked()
        async with line:
            self.registry.get(pool.info.id)
            # A block that a client has freed meanwhile is no reason not to grow: a pipeline that is just short
            # of blocks would be told so at every turn, and run at the pace of these requests.
            if (self._sweeper.if_short() or queued) and not need.blocks and arena.has_free(need):
                return 1
            if made := arena.carve(need, time.monotonic()):
                return made
            growth = arena.make_room(need, time.monotonic(), urgent)
            self.supply.release(pool)
            try:
                if growth is not None:
                    await self.supply.grow(pool, growth, need)
            except PoolExhausted:
                arena.merge_anywhere(need, time.monotonic())
                if made := arena.carve(need, time.monotonic(), anywhere=True):
                    return made
                raise
            return arena.carve(need, time.monotonic(), anywhere=True) or (not need.blocks and arena.has_free(need))

    async def _refuse(self, pool: Pool, size: int, shortage: PoolExhausted | None, soon: bool) -> Room:
        holders = await self._holders.describe(pool)
        machine = await asyncio.to_thread(pool.backing.room) if shortage else None
        soon = soon or self._is_draining(pool.info.id)  # first, or a block that is freed meanwhile counts as neither
        now = time.monotonic()
        found, largest = pool.arena.survey(now), pool.arena.largest_fit(now, machine)
        soon = soon or (largest >= size and not shortage) or pool.arena.has_promised(now)
        soon = soon or pool.arena.unmade - pool.arena.awaited >= size
        why_not = (
            f'cannot allocate {format_size(size)} from "{pool.info.name}": {f"{shortage}; " if shortage else ""}'
            f"live buffers have {holders}. {format_size(pool.reserved - found.used)} is idle, "
            f"and the largest size that would fit is {format_size(largest)}. "
            "Drop buffers, pass timeout=, or raise the capacity. `ipcmem ls` shows the holders."
        )
        return Room(False, soon, why_not)

    async def stock(self, pool_id: int, demands: list[Demand]) -> None:
        """Stops at the first shortage. The client then asks for room, block by block, and hears why there is none."""
        pool = self[pool_id]
        self._require_memory(pool)
        demands = [Demand(max(demand.size, ledger.class_size(0)), demand.blocks) for demand in demands]
        left = sum(demand.size * demand.blocks for demand in demands)
        if left > pool.info.capacity or any(not 0 < demand.size <= pool.info.largest_buffer for demand in demands):
            return
        for demand in sorted(demands, key=lambda demand: -demand.size):
            number, wanted = pool.arena.need(demand.size, time.monotonic()).exact, demand.blocks
            while wanted > 0:
                need = Need(number, number, wanted, left)
                try:
                    made = pool.arena.carve(need, time.monotonic()) or await self._provide(pool, need, urgent=False)
                except PoolExhausted:
                    return
                if not made:
                    return
                left, wanted = left - made * demand.size, wanted - made
                await asyncio.sleep(0)  # other clients' turn
                self.registry.get(pool_id)

    # Shrinking

    def _is_draining(self, pool_id: int) -> bool:
        """Whether it has replaced values, or dropped buffers, that wait only for some GPU work."""
        dropped = self._keeper.tally(self._roster.pages(), ledger.KIND_DRAINING)
        return pool_id in dropped or any(pool == pool_id for pool, _ in self._names.replaced())

    async def _await_fences(self, is_pending: Callable[[], bool]) -> bool:
        """Returns whether something was pending, and no longer is."""
        until, pause = time.monotonic() + _FENCE_SECONDS, 0.0
        while is_pending():
            if time.monotonic() >= until:
                return False
            await asyncio.sleep(pause := min(pause + 0.001, 0.01))
        return bool(pause)

    async def _await_unmapping(self, pool: Pool) -> None:
        if not await self.supply.await_leaving(pool, _UNMAP_SECONDS):
            log.warning("a client is slow to unmap memory of pool %r, which stays reserved", pool.info.name)

    async def trim(self, pool_id: int) -> int:
        await self._await_fences(lambda: self._is_draining(pool_id))
        await self._sweeper.sweep()
        async for segment in paced(list(self[pool_id].arena.segments.values())):  # the long part
            segment.reclaim(time.monotonic(), math.inf)
        pool = self[pool_id]
        if pool.is_lost:
            self._empty(pool)
        pool.arena.trim(time.monotonic())
        self.supply.release(pool)
        leaving = pool.leaving
        await self._await_unmapping(pool)
        return max(leaving - pool.leaving, 0)

    async def decay(self) -> None:
        """A pool with many blocks is looked at less often, and delays no other's turn."""
        async for pool in paced(list(self._pools.values())):
            now, busy_from = time.monotonic(), time.thread_time()
            if pool.backing.gives_back and now >= pool.next_decay:
                async for _ in paced(pool.arena.decay(now, await self._surveys(pool, now - IDLE_SECONDS))):
                    self.supply.release(pool)
                pool.next_decay = now + min((time.thread_time() - busy_from) / IDLE_SHARE, _LONGEST_DECAY_SECONDS)
        self.renew_lost()
        self.save_demands()

    def save_demands(self) -> None:
        """Only now and then: what a crash loses of these is learnt again."""
        for pool_id, pool in self._pools.items():
            if self._saved.demands.get(pool_id) != pool.arena.demand:
                self._saved.demands[pool_id] = copy.deepcopy(pool.arena.demand)

    # Figures

    async def _surveys(self, pool: Pool, before: float) -> dict[Segment, Survey]:
        """A segment at a time, since a million blocks take 10 ms. It leaves out those that went back meanwhile."""
        segments = pool.arena.segments
        found = {each: each.survey(time.monotonic(), before) async for each in paced(list(segments.values()))}
        return pool.arena.note_surveys({each: survey for each, survey in found.items() if each.number in segments})

    async def stats(self, pool: Pool) -> PoolStats:
        """What is in queues is as the last sweep saw it."""
        found, number = total((await self._surveys(pool, math.inf)).values()), pool.info.id
        tickets = self._keeper.tally(self._roster.pages(), ledger.KIND_TICKET).get(number, (0,))[0]
        in_transit = self._sweeper.last.in_messages(number)[0] + tickets
        return PoolStats(pool.info.capacity, pool.reserved, found.used, found.buffers, in_transit)
