"""When the sweep runs. It reads the whole ledger, so only those who need its result wait for a long one."""

import asyncio
import functools
import itertools
import time
from collections.abc import Iterable, Iterator

from ipcmem.protocol import PoolInfo
from ipcmem.server import log
from ipcmem.server.clients.deaths import Deaths
from ipcmem.server.clients.members import Members
from ipcmem.server.ledger import Ledger
from ipcmem.server.names.dead_letters import DeadLetters
from ipcmem.server.names.names import Names
from ipcmem.server.pacing import after_requests
from ipcmem.server.sweep.sweep import Circles, Sweep
from ipcmem.settings.sizes import format_size

_STEPS_AT_ONCE = 8  # a sweep that needs no more is over before anything else happens
_QUEUES_IN_A_STEP = 256
_REST_FACTOR = 4  # a sweep that nobody waits for begins this many times as long after the last as that took
_LEAST_REST_SECONDS = 0.02


class Sweeper:
    def __init__(
        self, ledger: Ledger, members: Members, names: Names, dead_letters: DeadLetters, deaths: Deaths
    ) -> None:
        self._ledger, self._members, self._names = ledger, members, names
        self._dead_letters, self._deaths = dead_letters, deaths
        self.last = self._new_sweep()
        self.seconds = 0.0  # of CPU, that the last took
        self._steps: Iterator[None] | None = None  # of the one in progress
        self._taken, self._spent = 0, 0.0  # its steps so far, and their seconds
        self._was_long = self._is_wanted = False
        self._rested = 0.0
        self._timer: asyncio.Handle | None = None  # of the next beginning
        # Those who wait for the one in progress, and for the next.
        self._ending: asyncio.Future[None] | None = None
        self._next_ending: asyncio.Future[None] | None = None

    @property
    def lags(self) -> bool:
        """Whether `if_short` leaves something undone."""
        return self._was_long or self._steps is not None or bool(self._deaths.burials)

    def soon(self) -> None:
        """After a rest, since one for each of many deaths or deletions would take quadratic time."""
        self._is_wanted = True
        if self._steps is None and self._timer is None:
            if (rest := self._rested - time.monotonic()) > 0:
                self._timer = asyncio.get_running_loop().call_later(rest, self._begin)
            else:
                self._begin()

    def if_short(self) -> int:
        """Sweeps at once if that is quick, and otherwise soon. Returns the bytes that it has freed."""
        before = self._ledger.swept_bytes
        self.soon() if self._was_long or self._steps is not None else self._begin()
        return self._ledger.swept_bytes - before

    async def sweep(self) -> int:
        """Waits for a whole one that begins after the deaths so far. Returns the bytes that were freed meanwhile."""
        before = self._ledger.swept_bytes
        await self._deaths.burials.done()
        ending = self._next_ending = self._next_ending or asyncio.get_running_loop().create_future()
        if self._ending is None:  # if one is in progress, nobody waits for it
            self._begin()
        await ending
        return self._ledger.swept_bytes - before

    async def expire_tickets(self, pools: Iterable[PoolInfo]) -> bool:
        """Voids the tickets that have outlived their senders by those pools' `ticket_ttl`. Returns whether any had."""
        if expired := self._members.expire(pools, time.monotonic()):
            freed = await self.sweep()
            log.warning("%d pickles expired unloaded, and %s came back", expired, format_size(freed))
        return bool(expired)

    def _begin(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._ending, self._next_ending, self._is_wanted = self._next_ending, None, False
        self._steps, self._taken, self._spent = self._work(), 0, 0.0
        self._advance(self._steps, 1 if self._was_long else _STEPS_AT_ONCE)

    def _advance(self, steps: Iterator[None], most: int) -> None:
        if steps is not self._steps:  # it has been given up for a later one
            return
        started = time.thread_time()
        try:
            taken = len(list(itertools.islice(steps, most)))
        except Exception as error:
            log.exception("the sweep failed")
            return self._end(error)
        self._taken, self._spent = self._taken + taken, self._spent + time.thread_time() - started
        if taken < most:
            return self._end(None)
        after_requests(functools.partial(self._advance, steps, 1))

    def _end(self, error: Exception | None) -> None:
        ending, self._ending, self._steps = self._ending, None, None
        self._was_long, self.seconds = self._taken >= _STEPS_AT_ONCE, self._spent
        self._rested = time.monotonic() + max(self._spent * _REST_FACTOR, _LEAST_REST_SECONDS)
        if ending is not None:
            ending.set_result(None) if error is None else ending.set_exception(error)
        if self._next_ending is not None:
            self._begin()
        elif self._is_wanted:
            self.soon()

    def _new_sweep(self) -> Sweep:
        return Sweep(self._ledger, self._members.pages, self._dead_letters.tend)

    def _work(self) -> Iterator[None]:
        self._names.settle()
        deaths, dead, sweep = self._deaths, len(self._deaths.unswept), self._new_sweep()
        yield from sweep.steps()
        unreachable: list[tuple[int, int]] = []
        if sweep.has_queues_in_items:
            yield from (circles := Circles(self._ledger, self._members.pages, self._dead_letters.parked_for)).steps()
            unreachable = circles.found
        deletions = itertools.chain(map(deaths.delete, unreachable), map(deaths.delete_if_orphaned, sweep.owned))
        has_deleted = False
        for count, is_deleted in enumerate(deletions, 1):
            has_deleted |= is_deleted
            if count % _QUEUES_IN_A_STEP == 0:
                yield
        if has_deleted:
            yield from (sweep := self._new_sweep()).steps()
        self.last = sweep
        deaths.note_swept(dead)
