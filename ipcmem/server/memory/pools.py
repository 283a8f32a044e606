"""The open pools: finding, registering and configuring them."""

import asyncio
import copy
import time
from collections.abc import Iterator, Sequence

from ipcmem.backing import BACKINGS
from ipcmem.backing.base import Backing
from ipcmem.errors import PoolExhausted
from ipcmem.protocol import OWN_POOLS, PoolInfo, PoolSettings
from ipcmem.server import log
from ipcmem.server.allocator.arena import Arena, Growth
from ipcmem.server.allocator.sole import SoleArena
from ipcmem.server.allocator.space import Numbers
from ipcmem.server.config import PoolOptions
from ipcmem.server.ledger import MAX_GROUPS, Ledger
from ipcmem.server.memory.pool import Pool
from ipcmem.server.memory.provisioning import Provisioner
from ipcmem.server.memory.registry import Registry
from ipcmem.server.state.saved import Saved
from ipcmem.server.sweep.sweeper import Sweeper
from ipcmem.settings.checks import is_built_in
from ipcmem.settings.sizes import format_size
from ipcmem.system import driver


class Pools:
    def __init__(self, ledger: Ledger, provisioner: Provisioner, sweeper: Sweeper, saved: Saved) -> None:
        self._ledger, self._provisioner, self._sweeper, self._saved = ledger, provisioner, sweeper, saved
        self.registry = Registry(saved)
        self._pools: dict[int, Pool] = {}
        self._groups = Numbers(MAX_GROUPS, f"{MAX_GROUPS * 64:,} buffers")
        for info in self.registry:
            arena = self._open(info, BACKINGS[info.backing](info.kind, info.device)).arena
            arena.is_fixed = saved.fixed_pools.get(info.id, False)
            arena.adopt_history(copy.deepcopy(saved.histories.get(info.id, arena.history)))
        self._groups.restore(provisioner.adopt(self._pools))

    def _open(self, info: PoolInfo, backing: Backing) -> Pool:
        if backing.is_sparse:
            self._ledger.note_sparse(info.id)
        policy = SoleArena if backing.is_sparse else Arena
        arena = policy(self._ledger, self._groups, info.id, info.capacity, info.keep)
        arena.renews = backing.gives_back
        return self._pools.setdefault(info.id, Pool(info, backing, arena))

    def __getitem__(self, pool_id: int) -> Pool:
        return self._pools[self.registry.get(pool_id).id]

    def __iter__(self) -> Iterator[Pool]:
        return iter(list(self._pools.values()))

    async def find(self, key: str | int) -> PoolInfo:
        if isinstance(key, int) or not is_built_in(key):
            return self.registry.get(key)
        if key in ("host", "pinned"):
            return await self.register(PoolSettings(key))
        if key in OWN_POOLS:
            return await self.register(PoolSettings(key, "host"))
        device = driver.parse_device(key)
        if isinstance(device, int):
            raise ValueError("a request names a GPU by its UUID")
        ordinal = await asyncio.to_thread(driver.ordinal_of, device)
        return await self.register(PoolSettings(f"cuda:{ordinal}", "device", device=device))

    async def register(self, settings: PoolSettings) -> PoolInfo:
        info, backing = await self.registry.register(settings)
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
        self.registry.readjust(pools)
        reserved = {pool.settings.name for pool in pools if pool.reserve}
        for info in self.registry:
            pool = self._pools[info.id]
            pool.info, pool.arena.keep = info, info.keep
            self._fix(pool, pool.arena.is_fixed and info.name in reserved and info.keep == info.capacity)

    async def _reserve(self, pool: Pool) -> None:
        self.require_memory(pool)
        try:
            while size := min(pool.info.capacity - pool.arena.size, pool.info.largest_buffer):
                await self._provisioner.grow(pool, Growth(size, size), None)
        except PoolExhausted as error:
            raise PoolExhausted(
                f'cannot reserve {format_size(pool.info.capacity)} for "{pool.info.name}": {error}'
            ) from None

    def forget(self, pool_id: int) -> None:
        self.registry.remove(self._pools.pop(pool_id).info)
        for table in (self._saved.fixed_pools, self._saved.histories):
            if pool_id in table:
                del table[pool_id]

    def save_histories(self) -> None:
        """Only now and then: what a crash loses of these is learnt again."""
        for pool_id, pool in self._pools.items():
            if self._saved.histories.get(pool_id) != pool.arena.history:
                self._saved.histories[pool_id] = copy.deepcopy(pool.arena.history)

    # Pools that do not outlive their server

    def empty(self, pool: Pool) -> bool:
        """Parts with all its memory, unless it has a buffer."""
        self._sweeper.if_short()
        is_fixed = pool.arena.is_fixed
        if is_empty := pool.arena.close(time.monotonic()):
            self._provisioner.release(pool)
            pool.arena.is_fixed, pool.is_lost = is_fixed, False
        return is_empty

    def require_memory(self, pool: Pool) -> None:
        if pool.is_lost and not self.empty(pool):
            raise pool.loss()

    def renew_lost(self) -> list[str]:
        """Returns the names of those that stay lost, since they still have buffers."""
        return [pool.info.name for pool in self if pool.is_lost and not self.empty(pool)]
