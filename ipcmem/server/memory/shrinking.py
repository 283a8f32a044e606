"""Giving memory back: when a client asks, when it has long been idle, and when its pool is removed."""

import asyncio
import math
import time
from collections.abc import Callable

from ipcmem.errors import PoolInUse
from ipcmem.server import log
from ipcmem.server.allocator.arena import IDLE_SECONDS
from ipcmem.server.ledger import Ledger
from ipcmem.server.memory.pool import Pool
from ipcmem.server.memory.pools import Pools
from ipcmem.server.memory.provisioning import Provisioner
from ipcmem.server.memory.usage import Usage
from ipcmem.server.pacing import IDLE_SHARE, in_background, paced
from ipcmem.server.state.journal import Journal
from ipcmem.server.sweep.sweeper import Sweeper
from ipcmem.settings.checks import is_built_in

# How long to wait for clients. A stopped one, or an endless kernel, must not hold a request up for good.
_FENCE_SECONDS = 2.0
_UNMAP_SECONDS = 2.0
_LONGEST_DECAY_SECONDS = 1.0  # between looks; memory may stay twice this much longer than it should


async def await_fences(is_pending: Callable[[], bool]) -> bool:
    """Returns whether something was pending, and no longer is."""
    until, pause = time.monotonic() + _FENCE_SECONDS, 0.0
    while is_pending():
        if time.monotonic() >= until:
            return False
        await asyncio.sleep(pause := min(pause + 0.001, 0.01))
    return bool(pause)


class Shrinker:
    def __init__(
        self, ledger: Ledger, pools: Pools, provisioner: Provisioner, sweeper: Sweeper, usage: Usage, journal: Journal
    ) -> None:
        self._ledger, self._pools, self._provisioner = ledger, pools, provisioner
        self._sweeper, self._usage, self._journal = sweeper, usage, journal

    async def trim(self, pool_id: int) -> int:
        await await_fences(lambda: self._usage.is_draining(pool_id))
        await self._sweeper.sweep()
        async for segment in paced(list(self._pools[pool_id].arena.segments.values())):  # the long part
            segment.reclaim(time.monotonic(), math.inf)
        pool = self._pools[pool_id]
        if pool.is_lost:
            self._pools.empty(pool)
        pool.arena.trim(time.monotonic())
        self._provisioner.release(pool)
        leaving = pool.leaving
        await self._await_unmapping(pool)
        return max(leaving - pool.leaving, 0)

    async def decay(self) -> None:
        """A pool with many blocks is looked at less often, and delays no other's turn."""
        async for pool in paced(self._pools):
            now, busy_from = time.monotonic(), time.thread_time()
            if pool.backing.gives_back and now >= pool.next_decay:
                async for _ in paced(pool.arena.decay(now, await pool.surveys(now - IDLE_SECONDS))):
                    self._provisioner.release(pool)
                pool.next_decay = now + min((time.thread_time() - busy_from) / IDLE_SHARE, _LONGEST_DECAY_SECONDS)
        self._pools.renew_lost()
        self._pools.save_histories()

    async def remove(self, pool_id: int, note_done: Callable[[], None]) -> None:
        """`note_done` is saved together with the removal."""
        await await_fences(lambda: self._usage.is_draining(pool_id))
        await self._sweeper.sweep()
        while self._pools[pool_id].arena.unmade:
            await asyncio.sleep(0.005)
        pool = self._pools[pool_id]
        if is_built_in(pool.info.name):
            raise ValueError(f'"{pool.info.name}" is built in and cannot be removed: trim() gives its memory back')
        if not pool.arena.close(time.monotonic()):
            raise PoolInUse(f'pool "{pool.info.name}" still has buffers: {await self._usage.describe(pool)}')
        self._provisioner.release(pool)
        with self._journal:
            self._pools.forget(pool_id)
            note_done()
        self._ledger.wake_waiters(pool_id)
        log.info("removed pool %r", pool.info.name)
        in_background(self._close(pool))
        await self._await_unmapping(pool)

    async def _close(self, pool: Pool) -> None:
        await self._provisioner.await_leaving(pool, None)
        await asyncio.to_thread(pool.backing.close)

    async def _await_unmapping(self, pool: Pool) -> None:
        if not await self._provisioner.await_leaving(pool, _UNMAP_SECONDS):
            log.warning("a client is slow to unmap memory of pool %r, which stays reserved", pool.info.name)

    async def endangered(self, for_good: bool) -> list[str]:
        """Says of each pool whose buffers a restart would cost what it has. `for_good` keeps the others empty."""
        await self._sweeper.sweep()
        found = [
            pool
            for pool in self._pools
            if not pool.backing.outlives_server and not pool.is_lost
            if pool.arena.survey(time.monotonic()).buffers or (for_good and not self._pools.empty(pool))
        ]
        return [f'"{pool.info.name}" has {await self._usage.describe(pool)}' for pool in found]
