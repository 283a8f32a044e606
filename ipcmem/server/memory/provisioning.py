"""The memory behind the segments: making it, granting it to clients, and giving it back to the machine."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from ipcmem.backing import pages
from ipcmem.backing.base import Memory, Region
from ipcmem.errors import PoolExhausted, ProtocolError, StaleBuffer
from ipcmem.protocol import MESSAGE_POOL, GrantSegment, SegmentGrant
from ipcmem.server.allocator.arena import Growth, Need
from ipcmem.server.clients.members import Members
from ipcmem.server.ledger import Ledger
from ipcmem.server.memory.pool import Pool
from ipcmem.server.pacing import in_background
from ipcmem.server.state.descriptor_store import DescriptorStore
from ipcmem.server.state.saved import Member, Saved, SavedSegment

# A client that has not unmapped a segment by then is stopped or busy, and no allocation waits for it any longer.
_OVERDUE_SECONDS = 0.5
_HELD_UP = 0  # as the time when a segment is overdue: a client cannot unmap it until its GPU work ends


@dataclass(eq=False)
class _Backed:
    """A segment with its memory."""

    pool: Pool
    memory: Memory
    saved: SavedSegment  # in the journal, and its descriptor in the store, for as long as it is active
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


class Provisioner:
    def __init__(self, ledger: Ledger, members: Members, saved: Saved, store: DescriptorStore) -> None:
        self._ledger, self._members, self._saved, self._store = ledger, members, saved, store
        self._active: dict[int, _Backed] = {}
        self._unmapping: dict[_Backed, float] = {}  # retired and still mapped, each with when it is overdue
        self.returns = 0  # how often memory has gone back

    def adopt(self, pools: dict[int, Pool]) -> list[int]:
        """Takes over an earlier server's segments. Returns the indices of their groups."""
        groups, indices = defaultdict(list), []
        for index, key, number in self._ledger.carved_groups():
            groups[number].append((index, key))
        for number, saved in self._saved.segments.items():
            pool, memory = pools[saved.pool], Memory(-1, lambda: None)
            if pool.backing.outlives_server:
                fd = self._store.take(_stored_name(number))
                memory = pool.backing.adopt(fd, saved.size, saved.descriptor, saved.can_punch)
            self._enter(number, made := _Backed(pool, memory, saved))
            segment = pool.arena.add_segment(number, saved.size, now := time.monotonic(), None, made.can_have_holes)
            indices += pool.arena.adopt_blocks(segment, saved.tier, saved.holes, groups[number], now)
            segment.withhold(saved.withheld)
            if not pool.backing.outlives_server:
                pool.is_lost = True
                segment.condemn()
            if saved.holes:  # the last may have been saved and not made
                in_background(self._give_back(pool, 0, memory.punch, tuple(saved.holes)))
        return indices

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
                saved = SavedSegment(pool.info.id, size, None, memory.descriptor, bool(memory.punch))
                try:
                    return self._activate(_Backed(pool, memory, saved), pool, need)
                except (PoolExhausted, OSError):
                    await asyncio.to_thread(memory.destroy)
                    raise

    async def _await_room(self, pool: Pool, size: int) -> None:
        """Lets what is leaving go first, if the pool would otherwise pass its bound. A trifle waits for no giant."""
        while pool.arena.size + pool.leaving > (pool.info.capacity if pool.leaving > 32 * size else pool.arena.bound):
            if pool.leaving == self._overdue_bytes(pool, time.monotonic()):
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
            self._activate(made, pool, need)
            del self._unmapping[made]
            self._note_return(former, made.size)
        return bool(fitting)

    def _activate(self, made: _Backed, pool: Pool, need: Need | None) -> None:
        """The descriptor is stored before the segment is saved, and that before it has a block."""
        counts = self._saved.counts
        counts["segments"] = number = counts.get("segments", 0) + 1
        if pool.backing.outlives_server:
            self._store.keep(_stored_name(number), made.memory.fd)
        made.pool = pool
        try:
            self._enter(number, made)
        except OSError:
            self._store.drop(_stored_name(number))
            raise
        segment = pool.arena.add_segment(number, made.size, time.monotonic(), need, made.can_have_holes)
        made.saved.pool, made.saved.tier = pool.info.id, segment.tier
        self._saved.segments[number] = made.saved

    def _enter(self, number: int, made: _Backed) -> None:
        if made.pool.info.name == MESSAGE_POOL:
            made.region = pages.map_file(made.memory.fd, made.size)
            self._ledger.add_message_segment(made.pool.info.id, number, made.region.address, made.size)
        made.numbers.add(number)
        self._active[number] = made

    # Clients

    def _find(self, number: int) -> _Backed:
        if number not in self._active:
            raise StaleBuffer("this buffer's memory has been given back")
        if (made := self._active[number]).pool.is_lost:
            raise made.pool.loss()
        return made

    def grant(self, member: Member, request: GrantSegment) -> SegmentGrant:
        number, made = request.segment, self._find(request.segment)
        if request.mapping and number not in member.mapped:
            member.mapped.add(number)
            self._members.save(member)
        if request.registering and not made.saved.holes:
            made.saved.is_registered, made.pool.arena.segments[number].can_have_holes = True, False
            self._saved.segments[number] = made.saved
        grant = member.token + number.to_bytes(4, "big")
        has_holes = bool(made.saved.holes) or made.pool.backing.is_sparse
        return SegmentGrant(made.pool.info, made.size, grant, made.memory.descriptor, has_holes)

    def memory_of(self, number: int) -> Memory:
        return self._find(number).memory

    def granted_descriptor(self, grant: bytes, uid: int) -> int:
        if len(grant) != 20:
            raise ProtocolError("malformed grant")
        self._members.member(grant[:16], uid)
        return self.memory_of(int.from_bytes(grant[16:], "big")).fd

    def withhold(self, dead: Member) -> None:
        """Keeps the blocks that its kernels can reach out of use, until their segments go back."""
        reached = {
            number for number, made in self._active.items() if made.pool.info.kind != "host" or made.saved.is_registered
        }
        for number, ranges in self._ledger.condemn_held(dead.pages, reached).items():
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
                in_background(self._give_back(pool, size, made.memory.punch, holes))
            else:
                self._retire(number, size)
        if releases:
            self.destroy_unmapped()

    def _retire(self, number: int, size: int) -> None:
        made = self._active.pop(number)
        del self._saved.segments[number]
        self._store.drop(_stored_name(number))
        if made.region is not None:
            self._ledger.remove_message_segment(number)
            in_background(self._give_back(made.pool, 0, made.region.unmap))
            made.region = None
        for member in self._members.living.values():
            if number in member.mapped:
                member.tell_to_unmap(number)
        if made.can_have_holes:  # its pages go back whoever has them mapped
            in_background(self._give_back(made.pool, size, self._destroy, made))
        else:
            self._unmapping[made] = time.monotonic() + _OVERDUE_SECONDS

    def note_unmapped(self, member: Member, number: int) -> None:
        member.mapped.discard(number)
        self._members.save(member)
        self.destroy_unmapped()

    def note_busy(self, number: int) -> None:
        for made in [made for made in self._unmapping if number in made.numbers]:
            self._unmapping[made] = _HELD_UP
            made.pool.shrunk.set()

    def _overdue_bytes(self, pool: Pool, by: float) -> int:
        return sum(made.size for made, overdue in self._unmapping.items() if made.pool is pool and overdue <= by)

    def destroy_unmapped(self) -> None:
        for made in list(self._unmapping):
            if all(made.numbers.isdisjoint(member.mapped) for member in self._members.living.values()):
                del self._unmapping[made]
                in_background(self._give_back(made.pool, made.size, self._destroy, made))

    def _destroy(self, made: _Backed) -> None:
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
        self._ledger.wake_waiters(pool.info.id)

    async def await_leaving(self, pool: Pool, seconds: float | None) -> bool:
        """Returns whether all that the pool has parted with went back. With `seconds`, it waits for no GPU work."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while pool.leaving > (self._overdue_bytes(pool, _HELD_UP) if seconds else 0):
                    pool.shrunk.clear()
                    await pool.shrunk.wait()
        return not pool.leaving
