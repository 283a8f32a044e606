"""The memory behind the segments: making it, granting it to clients, and giving it back to the machine."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from ipcmem.backing import memfd
from ipcmem.backing.base import Backing, Memory, Region
from ipcmem.errors import PoolExhausted, PoolLost, StaleBuffer
from ipcmem.protocol import MESSAGE_POOL, GrantSegment, PoolInfo, SegmentGrant
from ipcmem.server.arena import Arena, Growth, Need
from ipcmem.server.fdstore import DescriptorStore
from ipcmem.server.keeper import Keeper
from ipcmem.server.roster import Roster
from ipcmem.server.saved import Member, Saved, Segment

# A client that has not unmapped a segment by then is stopped or busy, and no allocation waits for it any longer.
_OVERDUE_SECONDS = 0.5


@dataclass(eq=False)
class Pool:
    info: PoolInfo
    backing: Backing
    arena: Arena
    leaving: int = 0  # bytes that the arena has parted with, and that the machine does not have back yet
    lines: dict[int, asyncio.Lock] = field(default_factory=dict)  # see `Need.line`
    shrunk: asyncio.Event = field(default_factory=asyncio.Event)
    next_decay: float = 0
    is_lost: bool = False  # its segments were an earlier server's, and did not outlive that

    @property
    def reserved(self) -> int:
        return self.arena.size - self.arena.unmade + self.leaving

    def loss(self) -> PoolLost:
        return PoolLost(
            f'the daemon\'s server has restarted, and the memory of pool "{self.info.name}" ended with the old one, as '
            f'that of a "{self.info.backing}" pool does. Buffers that a process has mapped stay valid there, and the '
            "pool works again once all its buffers are dropped"
        )

    def line_for(self, need: Need) -> asyncio.Lock:
        return asyncio.Lock() if need.line is None else self.lines.setdefault(need.line, asyncio.Lock())


@dataclass(eq=False)
class _Made:
    pool: Pool
    memory: Memory
    saved: Segment  # in the journal, and its descriptor in the store, for as long as it is active
    numbers: set[int] = field(default_factory=set)  # that clients may know it by; more than one if it was revived
    region: Region | None = None  # the daemon reads messages and queues, and no other bytes

    @property
    def size(self) -> int:
        return self.saved.size

    @property
    def can_have_holes(self) -> bool:
        return self.saved.can_punch and not self.saved.is_registered


def _stored_name(number: int) -> str:
    return f"s{number:x}"


class Supply:
    def __init__(self, keeper: Keeper, roster: Roster, saved: Saved, store: DescriptorStore) -> None:
        self._keeper, self._roster, self._saved, self._store = keeper, roster, saved, store
        self._active: dict[int, _Made] = {}
        self._unmapping: dict[_Made, float] = {}  # retired and still mapped, each with when it is overdue
        self._held_up: set[_Made] = set()  # those of them that wait for a client's GPU work
        self._tasks: set[asyncio.Task[None]] = set()
        self.returns = 0  # how often memory has gone back

    def adopt(self, pools: dict[int, Pool]) -> list[int]:
        """Takes over an earlier server's segments. Returns the indices of their shelves."""
        shelves, indices = defaultdict(list), []
        for index, key, number in self._keeper.carved_shelves():
            shelves[number].append((index, key))
        for number, saved in self._saved.segments.items():
            pool, memory = pools[saved.pool], Memory(-1, lambda: None)
            if pool.backing.outlives_server:
                fd = self._store.take(_stored_name(number))
                memory = pool.backing.adopt(fd, saved.size, saved.descriptor, saved.can_punch)
            self._enter(number, made := _Made(pool, memory, saved))
            indices += pool.arena.adopt_segment(
                number, saved.size, saved.tier, made.can_have_holes, saved.holes, shelves[number], time.monotonic()
            )
            pool.arena.segments[number].withhold(saved.withheld)
            if not pool.backing.outlives_server:
                pool.is_lost = True
                pool.arena.segments[number].condemn()
            if saved.holes:  # the last may have been saved and not made
                self.start(self._give_back(pool, 0, memory.punch, tuple(saved.holes)))
        return indices

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # the loop keeps only a weak reference
        task.add_done_callback(self._tasks.discard)

    # Growing

    async def grow(self, pool: Pool, growth: Growth, need: Need | None) -> None:
        """Raises PoolExhausted if the machine has no room."""
        with pool.arena.making(growth.best, growth.least):
            await self._await_room(pool, growth.best)
            is_full = pool.arena.size + pool.leaving > pool.info.capacity
        if is_full and self._revive(pool, growth.least, need):
            return
        for size in dict.fromkeys(growth):
            try:
                with pool.arena.making(size, growth.least):
                    memory = await asyncio.to_thread(pool.backing.create, size)
            except PoolExhausted:
                if self._revive(pool, growth.least, need):
                    return
                if size == growth.least:
                    raise
            else:
                made = _Made(pool, memory, Segment(pool.info.id, size, None, memory.descriptor, bool(memory.punch)))
                try:
                    return self._activate(made, need)
                except (PoolExhausted, OSError):
                    await asyncio.to_thread(memory.destroy)
                    raise

    async def _await_room(self, pool: Pool, size: int) -> None:
        """Lets what is leaving go first, if the pool would otherwise pass its bound. A trifle waits for no giant."""
        while pool.arena.size + pool.leaving > (pool.info.capacity if pool.leaving > 32 * size else pool.arena.bound):
            now = time.monotonic()
            mapped = {made: overdue for made, overdue in self._unmapping.items() if made.pool is pool}
            if pool.leaving == sum(made.size for made, overdue in mapped.items() if overdue <= now):
                return
            pool.shrunk.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(pool.shrunk.wait(), _OVERDUE_SECONDS / 10)

    def _revive(self, pool: Pool, least: int, need: Need | None) -> bool:
        """Uses a segment again that a client is slow to unmap. It gets a new number, since that client still will."""
        now = time.monotonic()
        fitting = [
            made
            for made, overdue in self._unmapping.items()
            if overdue <= now
            and not made.saved.withheld
            and least <= made.size <= pool.info.capacity - pool.arena.size
            and pool.backing.can_take_over(made.pool.backing)
        ]
        if fitting:
            made = min(fitting, key=lambda made: made.size)
            former = made.pool
            self._activate(made, need, pool)
            self._end_unmapping(made)
            self._note_return(former, made.size)
        return bool(fitting)

    def _activate(self, made: _Made, need: Need | None, pool: Pool | None = None) -> None:
        """The descriptor is stored before the segment is saved, and that before it has a block."""
        pool, counts = pool or made.pool, self._saved.counts
        counts["segments"] = number = counts.get("segments", 0) + 1
        if pool.backing.outlives_server:
            self._store.keep(_stored_name(number), made.memory.fd)
        made.pool = pool
        try:
            self._enter(number, made)
        except OSError:
            self._store.drop(_stored_name(number))
            raise
        pool.arena.add_segment(number, made.size, time.monotonic(), need, made.can_have_holes)
        made.saved.pool, made.saved.tier = pool.info.id, pool.arena.segments[number].tier
        self._saved.segments[number] = made.saved

    def _enter(self, number: int, made: _Made) -> None:
        if made.pool.info.name == MESSAGE_POOL:
            made.region = memfd.map_file(made.memory.fd, made.size)
            self._keeper.add_message_segment(made.pool.info.id, number, made.region.address, made.size)
        made.numbers.add(number)
        self._active[number] = made

    # Clients

    def _find(self, number: int) -> _Made:
        if number not in self._active:
            raise StaleBuffer("this buffer's memory has been given back")
        if (made := self._active[number]).pool.is_lost:
            raise made.pool.loss()
        return made

    def grant(self, member: Member, request: GrantSegment) -> SegmentGrant:
        number, made = request.segment, self._find(request.segment)
        if request.mapping and number not in member.mapped:
            member.mapped.add(number)
            self._roster.save(member)
        if request.registering and not made.saved.holes:
            made.saved.is_registered, made.pool.arena.segments[number].can_have_holes = True, False
            self._saved.segments[number] = made.saved
        grant = member.token + number.to_bytes(4, "big")
        return SegmentGrant(made.pool.info, made.size, grant, made.memory.descriptor, bool(made.saved.holes))

    def descriptor(self, number: int) -> int:
        return self._find(number).memory.fd

    def withhold(self, dead: Member) -> None:
        """Keeps the blocks that its kernels can reach out of use, until their segments go back."""
        reached = {
            number for number, made in self._active.items() if made.pool.info.kind != "host" or made.saved.is_registered
        }
        for number, ranges in self._keeper.condemn_held(dead.pages, reached).items():
            made = self._active[number]
            made.saved.withheld = sorted({*made.saved.withheld, *ranges})
            self._saved.segments[number] = made.saved
            made.pool.arena.segments[number].withhold(made.saved.withheld)

    def remind(self, member: Member) -> None:
        """For a forked child, and for a client that an earlier server may not have told."""
        for number in member.mapped - self._active.keys():
            member.tell_to_unmap(number)

    # Shrinking

    def release(self, pool: Pool) -> None:
        """Carries out what the arena has decided. Call it before yielding to the loop."""
        releases, pool.arena.releases = pool.arena.releases, []
        for number, size, holes in releases:
            pool.leaving += size
            if holes:
                made = self._active[number]
                made.saved.holes += holes
                self._saved.segments[number] = made.saved
                self.start(self._give_back(pool, size, made.memory.punch, holes))
            else:
                self._retire(number, size)
        if releases:
            self.destroy_unmapped()

    def _retire(self, number: int, size: int) -> None:
        made = self._active.pop(number)
        del self._saved.segments[number]
        self._store.drop(_stored_name(number))
        if made.region is not None:
            self._keeper.remove_message_segment(number)
            self.start(self._give_back(made.pool, 0, made.region.unmap))
            made.region = None
        for member in self._roster.living.values():
            if number in member.mapped:
                member.tell_to_unmap(number)
        if made.can_have_holes:  # its pages go back whoever has them mapped
            self.start(self._give_back(made.pool, size, self._destroy, made))
        else:
            self._unmapping[made] = time.monotonic() + _OVERDUE_SECONDS

    def note_busy(self, number: int) -> None:
        for made in [made for made in self._unmapping if number in made.numbers]:
            self._unmapping[made] = 0
            self._held_up.add(made)
            made.pool.shrunk.set()

    def _end_unmapping(self, made: _Made) -> None:
        del self._unmapping[made]
        self._held_up.discard(made)

    def destroy_unmapped(self) -> None:
        for made in list(self._unmapping):
            if all(made.numbers.isdisjoint(member.mapped) for member in self._roster.living.values()):
                self._end_unmapping(made)
                self.start(self._give_back(made.pool, made.size, self._destroy, made))

    def _destroy(self, made: _Made) -> None:
        if made.pool.info.kind == "device":  # its memory goes back with the last copy of its descriptor
            with contextlib.suppress(OSError):
                self._store.await_drops()
        made.memory.destroy()

    async def _give_back(self, pool: Pool, size: int, step: Callable[..., None] | None, *arguments: object) -> None:
        assert step is not None
        try:
            await asyncio.to_thread(step, *arguments)
        finally:
            self._note_return(pool, size)

    def _note_return(self, pool: Pool, size: int) -> None:
        self.returns += 1
        pool.leaving -= size
        pool.shrunk.set()
        self._keeper.wake_waiters(pool.info.id)

    async def await_leaving(self, pool: Pool, seconds: float | None) -> bool:
        """Returns whether all that the pool has parted with went back. With `seconds`, it waits for no GPU work."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while pool.leaving > sum(made.size for made in self._held_up if seconds and made.pool is pool):
                    pool.shrunk.clear()
                    await pool.shrunk.wait()
        return not pool.leaving
