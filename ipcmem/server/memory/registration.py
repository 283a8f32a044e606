"""From the settings that were asked for to a pool in the registry."""

import asyncio
import uuid
from collections.abc import Sequence
from typing import cast

from msgspec.structs import replace

from ipcmem.backing import BACKINGS
from ipcmem.backing.base import Backing
from ipcmem.errors import SettingsConflict
from ipcmem.protocol import Kind, PoolInfo, PoolSettings
from ipcmem.server.memory.registry import Registry
from ipcmem.server.options import PoolOptions
from ipcmem.settings.checks import (
    ASK_THE_SAME,
    DEFAULT_TICKET_TTL,
    check_backing,
    check_keep,
    check_same,
    explaining_default_kind,
)
from ipcmem.settings.checks import BACKINGS as BACKING_NAMES
from ipcmem.system import driver


def _adjustable(settings: PoolSettings, capacity: int) -> tuple[float, int]:
    """The ticket_ttl and the keep, which no client depends on."""
    ttl = DEFAULT_TICKET_TTL if settings.ticket_ttl is None else settings.ticket_ttl
    return ttl, check_keep(settings.keep or 0, capacity)


async def register(registry: Registry, settings: PoolSettings) -> tuple[PoolInfo, Backing | None]:
    """The pool, and if it is new its backing. Nothing yields between its entry in the registry and the return."""
    if settings.name in ("host", "pinned"):
        check_same(f'the built-in pool "{settings.name}"', "kind", settings.name, settings.kind)
        settings = replace(settings, kind=settings.name)
    if existing := registry.match(settings):
        return existing, None
    kind = cast(Kind, settings.kind or "device")
    check_backing(kind, settings.backing)
    name = settings.backing or BACKING_NAMES[kind][0]
    device = settings.device
    if kind == "device" and device is None:
        with explaining_default_kind(settings.name, settings.kind):
            device = (await asyncio.to_thread(driver.devices))[0]
    backing, info = BACKINGS[name](kind, device), None
    try:
        await asyncio.to_thread(backing.check)
        capacity = settings.capacity or await asyncio.to_thread(backing.default_capacity)
        if existing := registry.match(settings):  # of two racing registrations, the second meets the first
            return existing, None
        (ttl, keep), largest = _adjustable(settings, capacity), min(capacity, backing.largest_segment)
        identity = settings.uuid or uuid.uuid4()
        info = PoolInfo(registry.new_id(), identity, settings.name, kind, capacity, device, name, ttl, largest, keep)
        registry.add(info)
        return info, backing
    finally:
        if info is None:
            await asyncio.to_thread(backing.close)


def readjust(registry: Registry, pools: Sequence[PoolOptions]) -> None:
    """Gives the existing pools the adjustable settings of a new configuration, unless it conflicts with one."""
    adjusted: dict[int, PoolInfo] = {}
    for settings in (pool.settings for pool in pools):
        try:
            pool = registry.match(replace(settings, ticket_ttl=None, keep=None))
        except SettingsConflict as conflict:
            advice = "of a pool that exists, a restart can change only keep, ticket_ttl and reserve"
            raise SettingsConflict(f"{str(conflict).removesuffix(ASK_THE_SAME)}: {advice}") from None
        if pool is not None:
            ttl, keep = _adjustable(settings, pool.capacity)
            adjusted.setdefault(pool.id, replace(pool, ticket_ttl=ttl, keep=keep))
    for pool in adjusted.values():
        registry.add(pool)
