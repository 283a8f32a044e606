"""Stored values, queues, topics, services and caches by name. Each name is a reference of the daemon's own."""

import functools
from collections import defaultdict

from ipcmem.errors import IncompleteBuffer, IpcMemError, StaleBuffer
from ipcmem.protocol import Bind, Named, Space, checksum
from ipcmem.server.ledger import AS_NAMED, Ledger
from ipcmem.server.names.queues import Queues
from ipcmem.server.state.saved import Saved, Versions
from ipcmem.settings.checks import check_name

MAX_NAMES = 100_000
_OF_QUEUES: tuple[Space, ...] = "queue", "service"
_DELETED = "deleted version"  # a name that comes back starts above it, so that watchers see it as newer


class Names:
    """A count goes up before its name is saved and down afterwards, so that a crash cannot leave it too low."""

    def __init__(self, ledger: Ledger, saved: Saved) -> None:
        self._ledger, self._journal, self._spaces, self._counts = ledger, saved.journal, saved.names, saved.counts
        # The stored values that a GPU is still writing: each version with its fences, back to the last complete one.
        self.unsettled = saved.unsettled
        self.ever_replaced: set[tuple[int, int]] = set()  # the pool and size of each block of a replaced value
        for space, names in self._spaces.items():
            for name in names:
                for named, _ in self._versions(space, name):
                    ledger.adopt(AS_NAMED, named.block)
        self.of_queues = {named.block: name for space in _OF_QUEUES for name, named in self._spaces[space].items()}
        self._queues = Queues(ledger)
        self._owned: defaultdict[int | None, set[tuple[int, int]]] = defaultdict(set)  # by the owner's number

    def find_owners(self) -> None:
        """Once the queues are mapped."""
        for named in self._spaces["queue"].values():
            self._note_owner(named)

    def _note_owner(self, named: Named) -> None:
        if named.settings.owned:
            self._owned[self._queues.owner(named.block)].add((named.block, named.generation))

    def owned_by(self, number: int) -> set[tuple[int, int]]:
        return self._owned.get(number, set())

    def __getitem__(self, space: Space) -> dict[str, Named]:
        return self._spaces[space]

    def _versions(self, space: Space, name: str) -> Versions:
        if space == "store" and name in self.unsettled:
            return self.unsettled[name]
        return [(self._spaces[space][name], [])] if name in self._spaces[space] else []

    def _let_go(self, named: Named) -> None:
        self._journal.after(functools.partial(self._ledger.let_go, AS_NAMED, named.block, named.generation))

    def next_version(self, space: Space, name: str) -> int:
        old = self._spaces[space].get(name)
        return (self._counts.get(_DELETED, 0) if old is None else old.version) + 1

    def bind(self, request: Bind) -> Named:
        """A stored value replaces the old one. Anything else that exists stays."""
        names, name = self._spaces[request.space], check_name(request.name, request.space)
        old = names.get(name)
        if old is not None and (request.space != "store" or not request.replace):
            return old
        if old is not None and request.stamp and request.stamp.is_covered_by(old.stamp):
            return old
        if old is None and sum(map(len, self._spaces.values())) >= MAX_NAMES:
            raise IpcMemError(f"the daemon has reached its limit of {MAX_NAMES:,} names")
        if not self._ledger.hold(AS_NAMED, request.block, request.generation):
            raise StaleBuffer(f'what was to be called "{name}" is gone')
        version = max(self.next_version(request.space, name), request.stamp.version if request.stamp else 0)
        named = Named(request.block, request.generation, version, request.settings, request.stamp)
        if request.space != "store":
            names[name] = named
            if request.space in _OF_QUEUES:
                self.of_queues[named.block] = name
                self._note_owner(named)
            return named
        self._ledger.announce_value(checksum(name))  # first: a waiter then asks after this, or asks the next server
        self._settle(name, [*self._versions("store", name), (named, request.fences)])
        if names.get(name) is not named:
            raise IncompleteBuffer(f'the GPU work that was writing the new "{name}" never finished')
        return named

    def settle(self) -> None:
        for name, versions in list(self.unsettled.items()):
            self._settle(name, versions)

    def _settle(self, name: str, versions: Versions) -> None:
        """Lets go of the versions that failed, and of those that a complete one has replaced."""
        kept: Versions = []
        store, complete, pending = self._spaces["store"], False, False
        self.ever_replaced.update(block for named, _ in versions[:-1] for block in self._ledger.listed_by(named.block))
        with self._journal:
            for named, fences in reversed(versions):
                passed = False if complete else not fences or self._ledger.have_passed(fences)
                if passed is False:
                    self._let_go(named)
                else:
                    kept.insert(0, (named, fences))
                    complete, pending = bool(passed), pending or not passed
            if pending and kept != self.unsettled.get(name):
                self.unsettled[name] = kept
            elif not pending and name in self.unsettled:
                del self.unsettled[name]
            if kept and store.get(name) is not kept[-1][0]:
                store[name] = kept[-1][0]
            elif not kept and name in store:
                del store[name]

    def replaced(self) -> list[tuple[int, int]]:
        """The pool and size of each block of the values that stay only until the GPU has written their successors."""
        self.settle()
        versions = (named for kept in self.unsettled.values() for named, _ in kept[:-1])
        return [block for named in versions for block in self._ledger.listed_by(named.block)]

    def unbind(self, space: Space, name: str, only: tuple[int, int] | None = None) -> bool:
        old = self._spaces[space].get(name)
        if old is None or only not in (None, (old.block, old.generation)):
            return False
        with self._journal:
            for named, _ in self._versions(space, name):
                self._let_go(named)
            del self._spaces[space][name]
            self.of_queues.pop(old.block, None)
            if old.settings.owned:
                self._owned[self._queues.owner(old.block)].discard((old.block, old.generation))
            if space == "store":
                self._counts[_DELETED] = max(self._counts.get(_DELETED, 0), old.version)
                if name in self.unsettled:
                    del self.unsettled[name]
        return True
