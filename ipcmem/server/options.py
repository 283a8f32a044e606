"""A daemon's settings."""

from collections.abc import Sequence
from dataclasses import dataclass

from ipcmem.protocol import PoolSettings
from ipcmem.settings.address import Address


@dataclass(frozen=True)
class Guests:
    """Who is admitted besides the daemon's own user."""

    uids: frozenset[int] = frozenset()
    gids: frozenset[int] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.uids or self.gids)


@dataclass(frozen=True)
class PoolOptions:
    settings: PoolSettings
    reserve: bool = False  # take the whole capacity at start, and keep it


@dataclass(frozen=True)
class Options:
    address: Address
    pools: Sequence[PoolOptions] = ()
    guests: Guests = Guests()
    metrics: tuple[str, int] | None = None
