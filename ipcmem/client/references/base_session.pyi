from typing import Any

from ipcmem.client.references.fencer import Fencer
from ipcmem.client.references.records import Records

sessions: dict[bytes, Any]

class BaseSession(Records):
    mappings: dict[int, Any]
    built_in_pools: dict[int, Any]
    fencers: list[Fencer]
    fencer: Fencer | None
    watcher: Fencer | None
    parents: list[tuple[Any, int]]
    def collect(self) -> None: ...
    def wait_for_fence(self, fence: int, until: float) -> bool: ...
    def pop_unused_mappings(self) -> list[Any]: ...
