"""The pools at work: growing, shrinking, and giving memory back once nobody has it mapped."""

import asyncio
import itertools
import logging
import time
import uuid
from collections import Counter
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, cast

from msgspec.structs import replace

from ipcmem import driver
from ipcmem.backing import BACKINGS, memfd
from ipcmem.backing.base import Backing, Memory, Region
from ipcmem.errors import PoolExhausted, PoolInUse, StaleBuffer
from ipcmem.protocol import MESSAGE_POOL, Demand, Kind, PoolInfo, PoolSettings, PoolStats, Room
from ipcmem.server import keeper as ledger
from ipcmem.server.arena import Arena
from ipcmem.server.names import Names
from ipcmem.server.registry import Registry
from ipcmem.server.roster import Member, Roster
from ipcmem.server.space import Numbers
from ipcmem.settings import BACKINGS as BACKING_NAMES
from ipcmem.settings import DEFAULT_TICKET_TTL, check_backing, check_same, explaining_default_kind, is_built_in
from ipcmem.sizes import format_size

log = logging.getLogger("ipcmem")

# How long `trim` and `remove` wait for clients. A stopped one, or an endless kernel, must not hold them up for good.
_FENCE_SECONDS = 2.0
_UNMAP_SECONDS = 2.0


@dataclass(eq=False)
class Pool:
    info: PoolInfo
    backing: Backing
    arena: Arena
    keeps_memory: bool = False
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)
    shrunk: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class Segment:
    pool: Pool
    size: int
    memory: Memory
    region: Region | None = None  # the daemon reads messages and queues, and no other bytes


class Pools:
    def __init__(self, keeper: ledger.Keeper, roster: Roster, names: Names) -> None:
        self.registry = Registry()
        self._keeper, self._roster, self._names = keeper, roster, names
        self._pools: dict[int, Pool] = {}
        self._segments: dict[int, Segment] = {}
        self._unmapping: set[int] = set()
        self._destroyed = 0  # segments, so far
        self._segment_ids = itertools.count(1)
        self._shelves = Numbers(ledger.MAX_SHELVES, f"{ledger.MAX_SHELVES * 64:,} buffers")
        self._tasks: set[asyncio.Task[None]] = set()

    def __getitem__(self, pool_id: int) -> Pool:
        return self._pools[self.registry.get(pool_id).id]

    def sweep(self) -> int:
        self._names.settle()
        return self._keeper.sweep(self._roster.pages())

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
        if settings.name in ("host", "pinned"):
            check_same(f'the built-in pool "{settings.name}"', "kind", settings.name, settings.kind)
            settings = replace(settings, kind=settings.name)
        if existing := self.registry.match(settings):
            return existing
        kind = cast(Kind, settings.kind or "device")
        check_backing(kind, settings.backing)
        name = settings.backing or BACKING_NAMES[kind][0]
        device = settings.device
        if kind == "device" and device is None:
            with explaining_default_kind(settings.name, settings.kind):
                device = (await asyncio.to_thread(driver.devices))[0]
        backing = await asyncio.to_thread(BACKINGS[name], kind, device)
        try:
            capacity = settings.capacity or await asyncio.to_thread(backing.default_capacity)
            # From here to the end nothing yields, so of two racing registrations the second meets the first.
            if existing := self.registry.match(settings):
                return existing
            ttl = DEFAULT_TICKET_TTL if settings.ticket_ttl is None else settings.ticket_ttl
            largest = min(capacity, backing.largest_segment)
            identity = settings.uuid or uuid.uuid4()
            info = PoolInfo(self.registry.new_id(), identity, settings.name, kind, capacity, device, name, ttl, largest)
            self.registry.add(info)
            self._pools[info.id] = Pool(info, backing, Arena(self._keeper, self._shelves, info.id, capacity))
        finally:
            if all(pool.backing is not backing for pool in self._pools.values()):
                await asyncio.to_thread(backing.close)
        log.info("registered %s pool %r (%s, %s)", kind, info.name, format_size(capacity), info.uuid)
        return info

    async def remove(self, pool_id: int) -> None:
        await self._await_fences(pool_id)
        async with self[pool_id].changing:
            pool = self[pool_id]
            if is_built_in(pool.info.name):
                raise ValueError(f'"{pool.info.name}" is built in and cannot be removed: trim() gives its memory back')
            self.sweep()
            pool.arena.reclaim(spared=set())  # first: a client can allocate any block that is left
            if any(space.free < space.size for space in pool.arena.segments.values()):
                raise PoolInUse(f'pool "{pool.info.name}" still has buffers: {self._describe_use(pool)}')
            pool.keeps_memory = False
            self._retire_empty(pool)
            self.registry.remove(pool.info)
            del self._pools[pool_id]
            self._keeper.wake_waiters(pool_id)
        log.info("removed pool %r", pool.info.name)
        self._start(self._close(pool))
        await self._await_unmapping(pool)

    async def _close(self, pool: Pool) -> None:
        await self._await_unmapping(pool, None)
        await asyncio.to_thread(pool.backing.close)

    # Growing

    async def make_room(self, pool_id: int, size: int, explain: bool) -> Room:
        """Sees to it that a block for `size` bytes is free, which the client then takes like any other."""
        pool = self[pool_id]
        if size > pool.info.largest_buffer:
            raise PoolExhausted(f'{size} bytes do not fit in "{pool.info.name}"')
        if pool.arena.carve(size, time.monotonic()):
            return Room(True)
        queued = pool.changing.locked()
        async with pool.changing:
            self.registry.get(pool_id)
            # A block that a client has freed meanwhile is no reason not to grow: a pipeline that is just short
            # of blocks would be told so at every turn, and run at the pace of these requests.
            relieved = (self.sweep() or queued) and pool.arena.has_free(size)
            if relieved or pool.arena.carve(size, time.monotonic()):
                return Room(True)
            shrinking, destroyed = [pool], self._destroyed
            try:
                if await self._grow(pool, size) and pool.arena.carve(size, time.monotonic()):
                    return Room(True)
                cause = ""
            except PoolExhausted as error:
                # The machine is short, so other pools' idle memory stands in the way too.
                cause = f"{error}; "
                shrinking = [other for other in self._pools.values() if other.info.device == pool.info.device]
            if pool.arena.has_free(size):
                return Room(True)
            now = time.monotonic()  # read once, so that a block which is spared here counts as coming soon below
            for other in shrinking:
                other.arena.reclaim(other.arena.promised(now))
            if pool.arena.carve(size, time.monotonic()):
                return Room(True)
            for other in shrinking:
                self._retire_empty(other)
        if not explain:
            return Room(False)
        soon = any(other.arena.retired or other.arena.promised(now) for other in shrinking)
        # A refusal comes from a thread, and is out of date if memory has gone back since we asked.
        soon = soon or (bool(cause) and destroyed != self._destroyed) or self._is_draining(pool_id)
        why_not = (
            f'cannot allocate {format_size(size)} from "{pool.info.name}": {cause}{self._describe_use(pool)}. '
            "Drop buffers, pass timeout=, or raise the capacity. `ipcmem ls` shows the holders."
        )
        return Room(False, soon, why_not)

    async def stock(self, pool_id: int, demands: list[Demand]) -> None:
        """Stops at the first shortage. The client then asks for room, block by block, and hears why there is none."""
        pool = self[pool_id]
        left = sum(demand.size * demand.blocks for demand in demands)
        if left > pool.info.capacity or any(not 0 < demand.size <= pool.info.largest_buffer for demand in demands):
            return
        for demand in sorted(demands, key=lambda demand: -demand.size):
            wanted = demand.blocks
            while wanted > 0:
                made = pool.arena.carve(demand.size, time.monotonic(), wanted)
                left -= min(made, wanted) * demand.size
                wanted -= made
                if not made and not await self._grow_for(pool_id, demand.size, left):
                    return
                await asyncio.sleep(0)  # other clients' turn
                self.registry.get(pool_id)

    async def _grow_for(self, pool_id: int, size: int, total: int) -> bool:
        async with self[pool_id].changing:
            try:
                return not self.sweep() and await self._grow(self[pool_id], size, total)
            except PoolExhausted:
                return False

    async def reserve(self, pool_id: int) -> None:
        pool = self[pool_id]
        pool.keeps_memory = True
        try:
            while missing := pool.info.capacity - pool.arena.reserved:
                await self._add_segment(pool, min(missing, pool.info.largest_buffer))
        except PoolExhausted as error:
            raise PoolExhausted(
                f'cannot reserve {format_size(pool.info.capacity)} for "{pool.info.name}": {error}'
            ) from None

    async def _grow(self, pool: Pool, size: int, total: int = 0) -> bool:
        best, least = pool.arena.next_segment(size, total)
        if not best:
            return False
        try:
            await self._add_segment(pool, best)
        except PoolExhausted:
            if best == least:
                raise
            await self._add_segment(pool, least)
        return True

    async def _add_segment(self, pool: Pool, size: int) -> None:
        memory = await asyncio.to_thread(pool.backing.create, size)
        segment = next(self._segment_ids)
        self._segments[segment] = Segment(pool, size, memory)
        pool.arena.add_segment(segment, size)
        if pool.info.name == MESSAGE_POOL:
            self._segments[segment].region = region = memfd.map_file(memory.fd, size)
            self._keeper.add_message_segment(pool.info.id, segment, region.address, size)

    def segment(self, segment: int) -> Segment:
        found = self._segments.get(segment)
        if found is None or segment in found.pool.arena.retired:
            raise StaleBuffer("this buffer's memory has been given back")
        return found

    # Shrinking

    def _is_draining(self, pool_id: int) -> bool:
        """Whether it has dropped buffers, or replaced values, that wait only for some GPU work."""
        if pool_id in self._keeper.tally(self._roster.pages(), ledger.KIND_DRAINING):
            return True
        replaced = [named.block for kept in self._names.unsettled.values() for named, _ in kept[:-1]]
        listed = self._keeper.listed() if replaced else {}
        return any(pool == pool_id for block in replaced for pool, _ in listed.get(block, ()))

    async def _await_fences(self, pool_id: int) -> None:
        until = time.monotonic() + _FENCE_SECONDS
        while self._is_draining(pool_id) and time.monotonic() < until:
            await asyncio.sleep(0.01)

    async def trim(self, pool_id: int) -> int:
        await self._await_fences(pool_id)
        pool = self[pool_id]
        async with pool.changing:
            self.sweep()
            pool.arena.reclaim(spared=set())
            self._retire_empty(pool)
            retired = dict(pool.arena.retired)
        await self._await_unmapping(pool)
        return sum(size for segment, size in retired.items() if segment not in pool.arena.retired)

    def _retire_empty(self, pool: Pool) -> None:
        for segment in () if pool.keeps_memory else pool.arena.retire_empty():
            self._unmapping.add(segment)
            for member in self._roster.living.values():
                if segment in member.mapped:
                    member.tell_to_unmap(segment)
        self.destroy_unmapped()

    def inherit_mappings(self, child: Member, parent: Member) -> None:
        child.mapped = set(parent.mapped)
        for segment in child.mapped & self._unmapping:
            child.tell_to_unmap(segment)

    def destroy_unmapped(self) -> None:
        for segment in list(self._unmapping):
            if all(segment not in member.mapped for member in self._roster.living.values()):
                self._unmapping.remove(segment)
                self._start(self._destroy(segment))

    async def _destroy(self, segment: int) -> None:
        gone = self._segments.pop(segment)
        if gone.region is not None:
            self._keeper.remove_message_segment(segment)
            gone.region.unmap()
        try:
            await asyncio.to_thread(gone.memory.destroy)
        finally:
            self._destroyed += 1
            gone.pool.arena.forget(segment)
            gone.pool.shrunk.set()
            self._keeper.wake_waiters(gone.pool.info.id)

    async def _await_unmapping(self, pool: Pool, seconds: float | None = _UNMAP_SECONDS) -> None:
        try:
            async with asyncio.timeout(seconds):
                while pool.arena.retired:
                    pool.shrunk.clear()
                    await pool.shrunk.wait()
        except TimeoutError:
            log.warning("a client is slow to unmap memory of pool %r, which stays reserved", pool.info.name)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # the loop keeps only a weak reference
        task.add_done_callback(self._tasks.discard)

    # Figures

    def stats(self) -> dict[int, PoolStats]:
        self.sweep()
        tickets = self._keeper.tally(self._roster.pages(), ledger.KIND_TICKET)
        listed = self._keeper.listed()
        stored = self._names.stored_blocks()
        queued = Counter(pool for block, blocks in listed.items() if block not in stored for pool, _ in blocks)
        stats = {}
        for pool_id, pool in self._pools.items():
            buffers, used = pool.arena.usage()
            in_transit = queued[pool_id] + (tickets[pool_id][0] if pool_id in tickets else 0)
            stats[pool_id] = PoolStats(pool.info.capacity, pool.arena.reserved, used, buffers, in_transit)
        return stats

    def _describe_use(self, pool: Pool) -> str:
        holders = self._roster.holdings().get(pool.info.id, [])
        parts = [f"pid {holder.pid} holds {format_size(holder.bytes)}" for holder in holders if holder.bytes][:3]
        if pickled := sum(holder.pickled_bytes for holder in holders):
            parts.append(f"{format_size(pickled)} is in pickles that nobody has loaded")
        listed = (
            size for blocks in self._keeper.listed().values() for pool_id, size in blocks if pool_id == pool.info.id
        )
        if in_messages := sum(listed):
            parts.append(f"{format_size(in_messages)} is in queues and stored values")
        if retired := sum(pool.arena.retired.values()):
            parts.append(f"{format_size(retired)} waits for a client to unmap it")
        use = f"{format_size(pool.arena.usage()[1])} of {format_size(pool.info.capacity)} in use"
        return f"{use} ({'; '.join(parts)})" if parts else use
