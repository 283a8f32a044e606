"""Where the tasks of one event loop wait: for news from other processes, for a helper thread, and for each other."""

import asyncio
import contextlib
import math
import os
import time
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from typing import Any, TypeVar

from ipcmem.client.channels import helpers
from ipcmem.client.channels.watch import Relay, Watch
from ipcmem.client.references.base_session import BaseSession
from ipcmem.client.transport.limits import Limit
from ipcmem.system.forking import current_incarnation

T = TypeVar("T")

_TICK_SECONDS = 0.1  # for a dead daemon, and a waker that died half-way
_LONGEST_TIMER = 86400.0
_PATIENCE_SECONDS = 0.1  # with those ahead in a line for a thread, whatever the timeout


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done() and not future.get_loop().is_closed():
        future.set_result(None)


async def _await_until(future: "asyncio.Future[None]", until: float) -> None:
    """It may also return early."""
    timer = None
    if until < math.inf:
        timer = future.get_loop().call_later(min(until - time.monotonic(), _LONGEST_TIMER), _resolve, future)
    try:
        await future
    finally:
        if timer is not None:
            timer.cancel()


class Place:
    """In a line. Only the first in it waits for news, so a backlog costs each task the same however long it is."""

    def __init__(self, line: "OrderedDict[Place, None]") -> None:
        self._line = line
        self.turn: asyncio.Future[None] | None = None

    async def reach_front(self, until: float) -> None:
        """Or the time."""
        while next(iter(self._line)) is not self and time.monotonic() < until:
            self.turn = asyncio.get_running_loop().create_future()
            await _await_until(self.turn, until)


class Hub:
    """It lasts while something waits. Only the loop and its tasks refer to it, so it also ends with those."""

    def __init__(self, loop: asyncio.AbstractEventLoop, session: BaseSession) -> None:
        self._loop, self._session, self._key = loop, session, _key(loop, session)
        self._relay: Relay | None = None
        self._sleepers: dict[asyncio.Future[None], Watch] = {}
        self.lines: dict[Hashable, OrderedDict[Place, None]] = {}
        self._was_used = True
        loop.call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._look()
        if self._sleepers or self.lines or self._was_used:
            self._was_used = False
            self._loop.call_later(_TICK_SECONDS, self._tick)
            return
        del _hubs[self._key]
        if self._relay is not None:
            self._loop.remove_reader(self._relay.fd)
            self._relay = None

    def _hear(self, fd: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(fd)
        self._look()

    def _look(self) -> None:
        for future, watch in self._sleepers.items():
            if watch.is_ready():
                _resolve(future)

    async def sleep(self, watch: Watch, until: float) -> bool:
        """Returns when it is worth trying again, or False if the time is up."""
        if time.monotonic() >= until:
            return False
        if self._relay is None:
            self._relay = relay = Relay(self._session)
            self._loop.add_reader(relay.fd, self._hear, relay.fd)
        with watch:
            if watch.is_ready():
                await asyncio.sleep(0)
                return True
            self._sleepers[future := self._loop.create_future()], self._was_used = watch, True
            try:
                await _await_until(future, until)
            finally:
                del self._sleepers[future]
        return True

    @contextlib.contextmanager
    def line_up(self, key: Hashable) -> Iterator[Place]:
        line = self.lines.setdefault(key, OrderedDict())
        line[place := Place(line)] = None
        try:
            yield place
        finally:
            del line[place]
            if not line:
                del self.lines[key]
            elif turn := next(iter(line)).turn:
                _resolve(turn)


_hubs: "weakref.WeakValueDictionary[Hashable, Hub]" = weakref.WeakValueDictionary()


def _key(loop: asyncio.AbstractEventLoop, session: BaseSession) -> Hashable:
    return id(loop), id(session), current_incarnation()


def hub_of(session: BaseSession) -> Hub:
    loop = asyncio.get_running_loop()
    return _hubs.get(key := _key(loop, session)) or _hubs.setdefault(key, Hub(loop, session))


def has_line(session: BaseSession, key: Hashable) -> bool:
    hub = _hubs.get(_key(asyncio.get_running_loop(), session))
    return hub is not None and key in hub.lines


async def retry(session: BaseSession, key: Hashable, attempt: Callable[[], Watch | None], until: float) -> bool:
    """Calls `attempt`, after those with the same key, until it returns nothing to watch. False if the time runs out."""
    if not has_line(session, key) and attempt() is None:
        return True
    with (hub := hub_of(session)).line_up(key) as place:
        await place.reach_front(until)
        while (watch := attempt()) is not None:
            if not await hub.sleep(watch, until):
                return False
    return True


@contextlib.asynccontextmanager
async def turn_for_a_thread(session: BaseSession, key: Hashable, until: float) -> AsyncIterator[None]:
    """So that a backlog takes one thread. A task whose time is up goes ahead, to end as its own attempt does."""
    with hub_of(session).line_up(key) as place:
        await place.reach_front(max(until, time.monotonic() + _PATIENCE_SECONDS))
        yield


def limited(limit: tuple[Any, ...], function: Callable[..., T], *arguments: Any) -> T:
    with Limit(*limit):
        return function(*arguments)


def in_thread(limit: tuple[Any, ...], function: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
    return asyncio.wrap_future(helpers.submit(limited, limit, function, *arguments))
