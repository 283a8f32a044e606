"""The server has one thread, so long work, and a burst of short work, must leave turns for the requests."""

import asyncio
import functools
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

IDLE_SHARE = 0.004  # of one CPU, for each kind of work that nobody asked for
_STRETCH_SECONDS = 0.001
_TURNS = 6  # of the loop, that a request takes from its arrival to its reply

_tasks: set[asyncio.Task[None]] = set()  # the loop keeps only weak references


def in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    _tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(_tasks.discard)
    return task


def after_requests(work: Callable[[], object], turns: int = _TURNS) -> None:
    """Calls it once the requests that wait have been answered."""
    asyncio.get_running_loop().call_soon(functools.partial(after_requests, work, turns - 1) if turns else work)


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Anything may have changed between two items."""
    until = time.monotonic() + _STRETCH_SECONDS
    for item in items:
        yield item
        if time.monotonic() > until:
            for _ in range(_TURNS):
                await asyncio.sleep(0)
            until = time.monotonic() + _STRETCH_SECONDS


class Chores:
    """Does them in order, with the requests in between, and begins the first at once. Each yields between its steps."""

    def __init__(self) -> None:
        self._waiting: deque[Iterator[None]] = deque()
        self._has_had_turn = False

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, chore: Iterator[None]) -> None:
        self._waiting.append(chore)
        if not self._has_had_turn:
            self._take_turn()

    def _take_turn(self) -> None:
        self._has_had_turn = bool(self._waiting)
        if self._waiting:
            after_requests(self._take_turn)
            chore, until = self._waiting.popleft(), time.monotonic() + _STRETCH_SECONDS
            if any(time.monotonic() > until for _ in chore):
                self._waiting.appendleft(chore)

    async def done(self) -> None:
        """Waits for those that have been added so far."""

        def announce() -> Iterator[None]:
            reached.set()
            yield

        if self._waiting:
            reached = asyncio.Event()
            self.add(announce())
            await reached.wait()
