"""The clients, living and dead, and the parts of the ledger that each was granted."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from ipcmem.errors import AccessDenied, PoolExhausted
from ipcmem.protocol import PAGE_RECORDS, Holding, PoolInfo
from ipcmem.server import keeper as ledger
from ipcmem.server.space import Numbers

MAX_CLIENTS = 4000
_MAX_COUNTERS_EACH = 1024


@dataclass(eq=False)
class Member:
    uid: int
    number: int
    token: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    pid: int | None = None  # as the daemon sees it; None from a PID namespace that it cannot see into
    name: str = ""
    has_process: bool = False  # its life is a pidfd's and not a socket's
    died: float | None = None
    pages: list[int] = field(default_factory=list)
    counters: list[int] = field(default_factory=list)
    mapped: set[int] = field(default_factory=set)
    calls: int = 0  # in progress
    tell_to_unmap: Callable[[int], None] = lambda segment: None

    def __str__(self) -> str:
        return f"{'a process' if self.pid is None else f'pid {self.pid}'} ({self.name or 'unnamed'})"


class Roster:
    def __init__(self, keeper: ledger.Keeper) -> None:
        self._keeper = keeper
        self.living: dict[bytes, Member] = {}
        self._senders: list[Member] = []  # dead, with tickets still out
        self._numbers = Numbers(MAX_CLIENTS, f"{MAX_CLIENTS:,} clients")
        self._pages = Numbers(ledger.MAX_PAGES, f"{ledger.MAX_PAGES * PAGE_RECORDS:,} references")
        self._counters = Numbers(ledger.MAX_COUNTERS, f"{ledger.MAX_COUNTERS:,} fence counters")

    def __iter__(self) -> Iterator[Member]:
        return iter([*self.living.values(), *self._senders])

    def pages(self) -> list[int]:
        return [page for member in self for page in member.pages]

    def admit(self, uid: int, pages: int) -> Member:
        member = Member(uid, self._numbers.take()[0])
        try:
            self.grant_pages(member, pages)
        except PoolExhausted:
            self._numbers.give_back(member.number)
            raise
        self.living[member.token] = member
        return member

    def member(self, token: bytes, uid: int) -> Member:
        member = self.living.get(token)
        if member is None or member.uid != uid:
            raise AccessDenied(f"the daemon has not admitted this client (uid {uid})")
        return member

    def grant_pages(self, member: Member, count: int) -> list[int]:
        pages = self._pages.take(count)
        member.pages += pages
        return pages

    def grant_counter(self, member: Member) -> int:
        if len(member.counters) == _MAX_COUNTERS_EACH:
            raise PoolExhausted(f"a process can fence {_MAX_COUNTERS_EACH:,} streams at a time")
        member.counters += self._counters.take()
        return member.counters[-1]

    def bury(self, member: Member, now: float) -> None:
        """The one way out, for a goodbye and for a death. The caller sweeps afterwards."""
        if self.living.pop(member.token, None) is None:
            return
        member.died = now
        self._numbers.give_back(member.number)
        for counter in member.counters:
            if self._keeper.close_counter(counter):
                self._counters.give_back(counter)
        self._release_pages(member)
        if member.pages:
            self._senders.append(member)

    def _release_pages(self, dead: Member) -> None:
        pages, dead.pages = dead.pages, []
        for page in pages:
            if self._keeper.reap(page):
                dead.pages.append(page)
            else:
                self._pages.give_back(page)

    def expire(self, pools: Iterable[PoolInfo], now: float) -> int:
        """Voids the tickets whose senders have been dead for their pool's `ticket_ttl`. Returns how many."""
        ttls = {pool.id: pool.ticket_ttl for pool in pools}
        voided = 0
        for dead in self._senders:
            due = {pool for pool, ttl in ttls.items() if now - (dead.died or now) >= ttl}
            if due:
                voided += sum(self._keeper.void_tickets(page, due, 0) for page in dead.pages)
            self._release_pages(dead)
        self._senders = [dead for dead in self._senders if dead.pages]
        return voided

    def holdings(self) -> dict[int, list[Holding]]:
        """By pool id, who holds how much, largest first."""
        found: dict[int, list[Holding]] = {}
        for member in self:
            held, draining, sent = (
                self._keeper.tally(member.pages, kind)
                for kind in (ledger.KIND_HELD, ledger.KIND_DRAINING, ledger.KIND_TICKET)
            )
            for pool in {*held, *draining, *sent}:
                kept, dropped, pickled = (tally.get(pool, (0, 0, 0.0)) for tally in (held, draining, sent))
                counts = kept[0] + dropped[0], kept[1] + dropped[1], *pickled
                found.setdefault(pool, []).append(Holding(member.pid, member.name, member.died is None, *counts))
        for holders in found.values():
            holders.sort(key=lambda holding: -holding.bytes - holding.pickled_bytes)
        return found
