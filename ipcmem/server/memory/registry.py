"""Which pools exist, by name, UUID and id, and whether a registration agrees with them."""

from collections.abc import Iterator
from uuid import UUID

from ipcmem.errors import PoolExhausted, PoolNotFound, SettingsConflict
from ipcmem.protocol import MESSAGE_POOL, PoolInfo, PoolSettings
from ipcmem.server.ledger import MAX_POOLS
from ipcmem.server.state.saved import Saved
from ipcmem.settings.checks import as_uuid, check_same

_LAST_ID = (1 << 24) - 1


class Registry:
    def __init__(self, saved: Saved) -> None:
        self._pools, self._counts = saved.pools, saved.counts

    def __iter__(self) -> Iterator[PoolInfo]:
        return iter(list(self._pools.values()))

    def find(self, key: str | int | UUID) -> PoolInfo | None:
        if isinstance(key, int):
            return self._pools.get(key)
        key = as_uuid(key) or key if isinstance(key, str) else key
        return next((pool for pool in self if key in (pool.name, pool.uuid)), None)

    def get(self, key: str | int | UUID) -> PoolInfo:
        pool = self.find(key)
        if pool is not None:
            return pool
        if isinstance(key, int):
            raise PoolNotFound("this pool has been removed")
        names = ", ".join(f'"{pool.name}"' for pool in self if pool.name != MESSAGE_POOL) or "none"
        raise PoolNotFound(
            f'there is no pool "{key}" (the daemon has {names}): register it first, or use "host", "pinned" or "cuda:N"'
        )

    def match(self, settings: PoolSettings) -> PoolInfo | None:
        """The pool that these settings describe, or None if they describe a new one."""
        pool = self.find(settings.name)
        if pool is None:
            other = settings.uuid and self.find(settings.uuid)
            if other:
                raise SettingsConflict(f'uuid {other.uuid} belongs to pool "{other.name}", not "{settings.name}"')
            return None
        for setting in ("uuid", "kind", "capacity", "device", "backing", "ticket_ttl", "keep"):
            check_same(f'pool "{pool.name}"', setting, getattr(pool, setting), getattr(settings, setting))
        return pool

    def new_id(self) -> int:
        """An id that no pool has had, whose low byte, its slot in the ledger, no pool has now."""
        slots, last = {pool.id % MAX_POOLS for pool in self}, self._counts.get("pools", 0)
        if len(slots) == MAX_POOLS or last + MAX_POOLS > _LAST_ID:
            raise PoolExhausted(f"the daemon has reached its limit of {MAX_POOLS} pools")
        self._counts["pools"] = next(new for new in range(last + 1, _LAST_ID + 1) if new % MAX_POOLS not in slots)
        return self._counts["pools"]

    def add(self, pool: PoolInfo) -> None:
        self._pools[pool.id] = pool

    def remove(self, pool: PoolInfo) -> None:
        del self._pools[pool.id]
