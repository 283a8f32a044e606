"""Stored values, queues and topics by name. Each name is a reference of the daemon's own."""

from ipcmem.errors import IpcMemError, StaleBuffer
from ipcmem.protocol import Bind, Named, Space
from ipcmem.server.keeper import Keeper
from ipcmem.settings import check_name

MAX_NAMES = 100_000


class Names:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._spaces: dict[Space, dict[str, Named]] = {"store": {}, "queue": {}, "topic": {}}
        self._deleted_version = 0  # a name that comes back starts above it, so that watchers see it as newer

    def __getitem__(self, space: Space) -> dict[str, Named]:
        return self._spaces[space]

    def bind(self, request: Bind) -> Named:
        """A stored value replaces the old one. A queue or topic that exists stays."""
        names = self._spaces[request.space]
        old = names.get(check_name(request.name, request.space))
        if old is not None and request.space != "store":
            return old
        if old is None and sum(map(len, self._spaces.values())) >= MAX_NAMES:
            raise IpcMemError(f"the daemon has reached its limit of {MAX_NAMES:,} names")
        if not self._keeper.add_name(request.block, request.generation):
            raise StaleBuffer(f'what was to be called "{request.name}" is gone')
        version = (self._deleted_version if old is None else old.version) + 1
        names[request.name] = Named(request.block, request.generation, version, request.settings)
        if old is not None:
            self._keeper.remove_name(old.block, old.generation)
        return names[request.name]

    def unbind(self, space: Space, name: str) -> bool:
        old = self._spaces[space].pop(name, None)
        if old is not None:
            self._keeper.remove_name(old.block, old.generation)
            if space == "store":
                self._deleted_version = max(self._deleted_version, old.version)
        return old is not None
