"""The requests for room: finding a free block, or the reason why there is none."""

import asyncio
import time
from collections.abc import Iterable

from ipcmem.errors import PoolExhausted, PoolNotFound
from ipcmem.protocol import MakeRoom, Room
from ipcmem.server.allocator.arena import LARGEST_STEP, Need
from ipcmem.server.ledger import class_size
from ipcmem.server.memory.pool import Pool
from ipcmem.server.memory.pools import Pools
from ipcmem.server.memory.provisioning import Provisioner
from ipcmem.server.memory.shrinking import await_fences
from ipcmem.server.memory.usage import Usage
from ipcmem.server.names.names import Names
from ipcmem.server.sweep.sweeper import Sweeper
from ipcmem.settings.sizes import MiB, format_size

_WORTH_A_WAIT = 16 * MiB
_SIDE_BY_SIDE = 4


class Grower:
    def __init__(self, pools: Pools, provisioner: Provisioner, names: Names, sweeper: Sweeper, usage: Usage) -> None:
        self._pools, self._provisioner, self._names = pools, provisioner, names
        self._sweeper, self._usage = sweeper, usage

    async def make_room(self, request: MakeRoom, has_swept: bool = False) -> Room:
        """Sees to it that a block for so many bytes is free, which the client then takes like any other."""
        pool, size = self._pools[request.pool], request.size
        self._pools.require_memory(pool)
        if size > pool.info.largest_buffer:
            raise PoolExhausted(f'{size} bytes do not fit in "{pool.info.name}"')
        need = pool.arena.need(size, time.monotonic())
        if pool.arena.carve(need, time.monotonic()):
            return Room(True)
        if size >= _WORTH_A_WAIT and not request.urgent and await self._await_replaced(pool, need):
            return Room(True)
        returns, shortage, soon = self._provisioner.returns, None, False
        try:
            if await self._provide(pool, need, request.urgent or request.explain):
                return Room(True)
        except PoolExhausted as error:
            # The machine's refusal comes from a thread, and is out of date if memory has gone back since we asked.
            shortage, soon = error, returns != self._provisioner.returns
            now = time.monotonic()  # read once, so that a block which is spared counts as coming soon
            for other in self._pools:
                if other.info.device == pool.info.device:
                    other.arena.give_way(now)
                    self._provisioner.release(other)
                    soon = soon or bool(other.leaving) or other.arena.has_promised(now)
        if request.explain and self._sweeper.lags and not has_swept:  # it will give up, so it waits for a long one too
            await self._sweeper.sweep()
            return await self.make_room(request, has_swept=True)
        rivals = [info for info in self._pools.registry if info.device == pool.info.device] if shortage else [pool.info]
        if await self._sweeper.expire_tickets(rivals):
            return Room(False, soon=True)
        block = min(class_size(need.exact), pool.info.capacity)
        is_stuck = await self._usage.check_dead_letters(pool, block) and request.urgent
        room = await self._refuse(pool, size, shortage, soon) if request.explain or is_stuck else Room(False)
        if is_stuck and not room.soon and not pool.leaving:
            await self._usage.check_dead_letters(pool, size, is_last_resort=True)
        return room

    async def _await_replaced(self, pool: Pool, need: Need) -> bool:
        """Whether a stored value's old block has come back. One that is replaced often would else take a new one."""
        block = pool.info.id, class_size(need.exact)
        if block not in self._names.ever_replaced:
            return False
        return await await_fences(lambda: block in self._names.replaced()) or pool.arena.has_free(need)

    async def _provide(self, pool: Pool, need: Need, urgent: bool) -> int:
        """Returns how many blocks it made free. Raises PoolExhausted if it is the machine that has no room."""
        arena, line = pool.arena, pool.line_for(need)
        queued = line.locked()
        async with line:
            self._pools.registry.get(pool.info.id)
            # A block that a client has freed meanwhile is no reason not to grow: a pipeline that is just short
            # of blocks would be told so at every turn, and run at the pace of these requests.
            if (self._sweeper.if_short() or queued) and not need.blocks and arena.has_free(need):
                return 1
            if made := arena.carve(need, time.monotonic()):
                return made
            growth = arena.make_room(need, time.monotonic(), urgent)
            self._provisioner.release(pool)
            try:
                if growth is not None:
                    await self._provisioner.grow(pool, growth, need)
            except PoolExhausted:
                arena.merge_anywhere(need, time.monotonic())
                if made := arena.carve(need, time.monotonic(), anywhere=True):
                    return made
                raise
            return arena.carve(need, time.monotonic(), anywhere=True) or (not need.blocks and arena.has_free(need))

    async def _refuse(self, pool: Pool, size: int, shortage: PoolExhausted | None, soon: bool) -> Room:
        holders = await self._usage.describe(pool)
        machine = await asyncio.to_thread(pool.backing.room) if shortage else None
        # First, or a block that is freed meanwhile counts as neither.
        soon = soon or self._usage.is_draining(pool.info.id)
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

    async def stock(self, pool_id: int, demands: list[tuple[int, int]]) -> None:
        """Stops at the first shortage. The client then asks for room, block by block, and hears why there is none."""
        pool = self._pools[pool_id]
        self._pools.require_memory(pool)
        demands = [(max(size, class_size(0)), blocks) for size, blocks in demands]
        left = sum(size * blocks for size, blocks in demands)
        if left > pool.info.capacity or any(size > pool.info.largest_buffer for size, _ in demands):
            return
        large: list[Need] = []
        small: list[Need] = []
        for size, wanted in sorted(demands, reverse=True):
            number = pool.arena.need(size, time.monotonic()).exact
            for blocks in [1] * wanted if size >= LARGEST_STEP else [wanted]:
                (large if size >= LARGEST_STEP else small).append(Need(number, number, blocks, left))
                left -= blocks * size
        # Each large block gets a segment of its own, and the kernel fills several files faster than one.
        turns = iter(large)
        if all(await asyncio.gather(*(self._stock_in_turn(pool, turns) for _ in large[:_SIDE_BY_SIDE]))):
            await self._stock_in_turn(pool, small)

    async def _stock_in_turn(self, pool: Pool, needs: Iterable[Need]) -> bool:
        """Returns False at a shortage, or if the pool has been removed."""
        for need in needs:
            while need.blocks > 0:
                try:
                    self._pools.registry.get(pool.info.id)
                    made = pool.arena.carve(need, time.monotonic()) or await self._provide(pool, need, urgent=False)
                except (PoolExhausted, PoolNotFound):
                    return False
                if not made:
                    return False
                need = need._replace(blocks=need.blocks - made, coming=need.coming - made * class_size(need.exact))
                await asyncio.sleep(0)  # other clients' turn
        return True
