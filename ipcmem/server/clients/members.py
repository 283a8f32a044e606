"""The clients, living and dead, the parts of the ledger that each was granted, and the replies kept for each."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from ipcmem.errors import AccessDenied, PoolExhausted, ProtocolError
from ipcmem.protocol import LANES, PAGE_RECORDS, VERSION, Call, ClientUsage, PoolInfo
from ipcmem.server.allocator.space import Numbers
from ipcmem.server.ledger import KIND_DRAINING, KIND_HELD, KIND_TICKET, MAX_COUNTERS, MAX_PAGES, Ledger
from ipcmem.server.pacing import paced
from ipcmem.server.state.saved import Member, Saved, SavedReply
from ipcmem.settings.checks import as_printable

MAX_CLIENTS = 4000
_SPARE_NUMBERS = 90  # for the dead, who keep theirs until the sweep; a queue's cell has room for no more
_MAX_COUNTERS_EACH = 1024
_KINDS = KIND_HELD, KIND_DRAINING, KIND_TICKET


class Members:
    def __init__(self, ledger: Ledger, saved: Saved) -> None:
        self._ledger, self._saved, self._pools, self._replies = ledger, saved.members, saved.pools, saved.replies
        self.living = {member.token: member for member in self if member.died is None}
        self._senders = [member for member in self if member.died is not None]  # with tickets still out
        self.by_number = {member.number: member for member in self.living.values()}
        counters = [counter for member in self.living.values() for counter in member.counters]
        self._numbers = Numbers(MAX_CLIENTS + _SPARE_NUMBERS, f"{MAX_CLIENTS:,} clients", self.by_number)
        self._pages = Numbers(MAX_PAGES, f"{MAX_PAGES * PAGE_RECORDS:,} references", self.pages())
        self._counters = Numbers(MAX_COUNTERS, f"{MAX_COUNTERS:,} fence counters", counters)
        self._reply_keys: defaultdict[int, set[int]] = defaultdict(set)  # by client number
        for key in self._replies:
            self._reply_keys[key // LANES].add(key)

    def __iter__(self) -> Iterator[Member]:
        return iter(list(self._saved.values()))

    @property
    def clients(self) -> int:
        """Commands that only look are left out."""
        return sum(member.has_process for member in self.living.values())

    def pages(self) -> list[int]:
        return [page for member in self for page in member.pages]

    def save(self, member: Member) -> None:
        self._saved[member.token] = member

    def admit(self, uid: int, pages: int, mapped: Iterable[int]) -> Member:
        if len(self.living) >= MAX_CLIENTS:
            raise PoolExhausted(f"the daemon has reached its limit of {MAX_CLIENTS:,} clients")
        member = Member(uid, self._numbers.take()[0], VERSION, mapped=set(mapped))
        try:
            self.grant_pages(member, pages)
        except PoolExhausted:
            self._numbers.give_back(member.number)
            raise
        self.living[member.token] = self.by_number[member.number] = member
        return member

    def rename(self, member: Member, name: str) -> None:
        member.name = as_printable(name[:80])
        self.save(member)

    def member(self, token: bytes, uid: int) -> Member:
        member = self.living.get(token)
        if member is None or member.uid != uid:
            raise AccessDenied(f"the daemon has not admitted this client (uid {uid})")
        return member

    def grant_pages(self, member: Member, count: int) -> list[int]:
        try:
            pages = self._pages.take(count)
        except PoolExhausted:
            self.expire(self._pools.values(), time.monotonic())
            pages = self._pages.take(count)
        member.pages += pages
        self.save(member)
        return pages

    def grant_counter(self, member: Member) -> int:
        if len(member.counters) == _MAX_COUNTERS_EACH:
            raise PoolExhausted(f"a process can fence {_MAX_COUNTERS_EACH:,} streams at a time")
        while self._ledger.has_failed(counter := self._counters.take()[0]):
            pass  # under an earlier server
        member.counters.append(counter)
        self.save(member)
        return counter

    def kept_reply(self, member: Member, call: Call[Any]) -> msgspec.Raw | None:
        """A client has one call at a time in each lane, so only the last reply in a lane can be asked for again."""
        kept = self._replies.get(member.number * LANES + call.lane)
        if kept is None or kept.serial < call.serial or not call.serial:
            return None
        if kept.serial > call.serial:
            raise ProtocolError("the client has given this request up")
        return kept.value

    def keep_reply(self, member: Member, call: Call[Any], value: object) -> None:
        """For a client that asks a new server again. Call it in the same `with journal` block as the changes."""
        key = member.number * LANES + call.lane
        if member.died is None and (key not in self._replies or self._replies[key].serial < call.serial):
            self._replies[key] = SavedReply(call.serial, msgspec.Raw(msgspec.msgpack.encode(value)))
            self._reply_keys[member.number].add(key)

    def bury(self, member: Member, now: float) -> None:
        """The one way out, for a goodbye and for a death. The caller sweeps, and then releases its number.

        The ledger comes first: a server that takes over in between does it all again, which does no harm.
        """
        if self.living.pop(member.token, None) is None:
            return
        member.died, member.mapped = now, set()
        del self.by_number[member.number]
        for key in self._reply_keys.pop(member.number, ()):
            del self._replies[key]
        for counter in member.counters:
            if self._ledger.close_counter(counter):
                self._counters.give_back(counter)
        self._release_pages(member)
        self._save_dead(member)
        if member.pages:
            self._senders.append(member)

    def release_number(self, dead: Member) -> None:
        self._numbers.give_back(dead.number)

    def _save_dead(self, dead: Member) -> None:
        if dead.pages:
            self.save(dead)
        else:
            del self._saved[dead.token]

    def _release_pages(self, dead: Member) -> bool:
        """Returns whether there were any without tickets."""
        pages, dead.pages = dead.pages, []
        for page in pages:
            if self._ledger.reap(page):
                dead.pages.append(page)
            else:
                self._pages.give_back(page)
        return pages != dead.pages

    def expire(self, pools: Iterable[PoolInfo], now: float) -> int:
        """Voids the tickets whose senders have been dead for their pool's `ticket_ttl`. Returns how many."""
        ttls = {pool.id: pool.ticket_ttl for pool in pools}
        voided = 0
        for dead in self._senders:
            if due := {pool for pool, ttl in ttls.items() if now - (dead.died or now) >= ttl}:
                voided += self._ledger.void_tickets(dead.pages, due, 0)
            if self._release_pages(dead):
                self._save_dead(dead)
        self._senders = [dead for dead in self._senders if dead.pages]
        return voided

    async def usage(self) -> dict[int, list[ClientUsage]]:
        """By pool id, who holds how much, largest first."""
        found: dict[int, list[ClientUsage]] = {}
        async for member in paced(self):
            held, draining, sent = (self._ledger.tally(member.pages, kind) for kind in _KINDS)
            for pool in {*held, *draining, *sent}:
                kept, dropped, pickled = (tally.get(pool, (0, 0, 0.0)) for tally in (held, draining, sent))
                counts = kept[0] + dropped[0], kept[1] + dropped[1], *pickled
                found.setdefault(pool, []).append(ClientUsage(member.pid, member.name, member.died is None, *counts))
        for holders in found.values():
            holders.sort(key=lambda usage: -usage.bytes - usage.pickled_bytes)
        return found
