"""Which pools exist, by name, UUID and id, and what a registration makes of the settings that were asked for."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import cast
from uuid import UUID, uuid4

from msgspec.structs import replace

from ipcmem.backing import BACKINGS
from ipcmem.backing.base import Backing
from ipcmem.errors import PoolExhausted, PoolNotFound, SettingsConflict
from ipcmem.protocol import CACHE_POOL, OWN_POOLS, Kind, PoolInfo, PoolSettings
from ipcmem.server.config import PoolOptions
from ipcmem.server.ledger import MAX_POOLS
from ipcmem.server.state.saved import Saved
from ipcmem.settings import checks
from ipcmem.system import driver

_LAST_ID = (1 << 24) - 1


def _adjustable(settings: PoolSettings, capacity: int) -> tuple[float, int]:
    """The ticket_ttl and the keep, which no client depends on."""
    ttl = checks.DEFAULT_TICKET_TTL if settings.ticket_ttl is None else settings.ticket_ttl
    return ttl, checks.check_keep(settings.keep or 0, capacity)


class Registry:
    def __init__(self, saved: Saved) -> None:
        self._pools, self._counts = saved.pools, saved.counts

    def __iter__(self) -> Iterator[PoolInfo]:
        return iter(list(self._pools.values()))

    def _find(self, key: str | int | UUID) -> PoolInfo | None:
        if isinstance(key, int):
            return self._pools.get(key)
        key = checks.as_uuid(key) or key if isinstance(key, str) else key
        return next((pool for pool in self if key in (pool.name, pool.uuid)), None)

    def get(self, key: str | int | UUID) -> PoolInfo:
        pool = self._find(key)
        if pool is not None:
            return pool
        if isinstance(key, int):
            raise PoolNotFound("this pool has been removed")
        names = ", ".join(f'"{pool.name}"' for pool in self if pool.name not in OWN_POOLS) or "none"
        raise PoolNotFound(
            f'there is no pool "{key}" (the daemon has {names}): register it first, or use "host", "pinned" or "cuda:N"'
        )

    def _match(self, settings: PoolSettings) -> PoolInfo | None:
        """The pool that these settings describe, or None if they describe a new one."""
        pool = self._find(settings.name)
        if pool is None:
            other = settings.uuid and self._find(settings.uuid)
            if other:
                raise SettingsConflict(f'uuid {other.uuid} belongs to pool "{other.name}", not "{settings.name}"')
            return None
        for setting in ("uuid", "kind", "capacity", "device", "backing", "ticket_ttl", "keep"):
            checks.check_same(f'pool "{pool.name}"', setting, getattr(pool, setting), getattr(settings, setting))
        return pool

    def _new_id(self) -> int:
        """An id that no pool has had, whose low byte, its slot in the ledger, no pool has now."""
        slots, last = {pool.id % MAX_POOLS for pool in self}, self._counts.get("pools", 0)
        if len(slots) == MAX_POOLS or last + MAX_POOLS > _LAST_ID:
            raise PoolExhausted(f"the daemon has reached its limit of {MAX_POOLS} pools")
        self._counts["pools"] = next(new for new in range(last + 1, _LAST_ID + 1) if new % MAX_POOLS not in slots)
        return self._counts["pools"]

    async def register(self, settings: PoolSettings) -> tuple[PoolInfo, Backing | None]:
        """The pool, and if it is new its backing. Nothing yields between its entry in the registry and the return."""
        if settings.name in ("host", "pinned"):
            checks.check_same(f'the built-in pool "{settings.name}"', "kind", settings.name, settings.kind)
            settings = replace(settings, kind=settings.name)
        if existing := self._match(settings):
            return existing, None
        kind = cast(Kind, settings.kind or "device")
        checks.check_backing(kind, settings.backing)
        name = "sparse" if settings.name == CACHE_POOL else settings.backing or checks.BACKINGS[kind][0]
        device = settings.device
        if kind == "device" and device is None:
            with checks.explaining_default_kind(settings.name, settings.kind):
                device = (await asyncio.to_thread(driver.devices))[0]
        backing, info = BACKINGS[name](kind, device), None
        try:
            await asyncio.to_thread(backing.check)
            capacity = settings.capacity or await asyncio.to_thread(backing.default_capacity)
            if existing := self._match(settings):  # of two racing registrations, the second meets the first
                return existing, None
            (ttl, keep), largest = _adjustable(settings, capacity), min(capacity, backing.largest_segment)
            number, identity = self._new_id(), settings.uuid or uuid4()
            info = PoolInfo(number, identity, settings.name, kind, capacity, device, name, ttl, largest, keep)
            self._pools[info.id] = info
            return info, backing
        finally:
            if info is None:
                await asyncio.to_thread(backing.close)

    def readjust(self, pools: Sequence[PoolOptions]) -> None:
        """Gives the existing pools the adjustable settings of a new configuration, unless it conflicts with one."""
        adjusted: dict[int, PoolInfo] = {}
        for settings in (pool.settings for pool in pools):
            try:
                pool = self._match(replace(settings, ticket_ttl=None, keep=None))
            except SettingsConflict as conflict:
                advice = "of a pool that exists, a restart can change only keep, ticket_ttl and reserve"
                raise SettingsConflict(f"{str(conflict).removesuffix(checks.ASK_THE_SAME)}: {advice}") from None
            if pool is not None:
                ttl, keep = _adjustable(settings, pool.capacity)
                adjusted.setdefault(pool.id, replace(pool, ticket_ttl=ttl, keep=keep))
        for pool in adjusted.values():
            self._pools[pool.id] = pool

    def remove(self, pool: PoolInfo) -> None:
        del self._pools[pool.id]
