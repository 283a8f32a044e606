"""The standard library's process pool, on a team."""

import concurrent.futures
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any, ParamSpec, TypeVar

from ipcmem.client.client import session_of_client
from ipcmem.executors.dialect import Dialect
from ipcmem.executors.team import AFTER_SHUTDOWN, Team
from ipcmem.executors.worker import Orders
from ipcmem.settings.checks import check_count

P = ParamSpec("P")
T = TypeVar("T")

_DIALECT = Dialect()


class ProcessPoolExecutor(concurrent.futures.ProcessPoolExecutor):
    """As the standard library's, but arrays go through `ipcmem.connect()`'s daemon, and a worker may die.

    A task whose worker dies runs again, up to `retries` times, and then fails alone with BrokenProcessPool.
    """

    __module__ = "ipcmem"

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: Any = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        *,
        max_tasks_per_child: int | None = None,
        retries: int = 0,
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        context = mp_context or multiprocessing.get_context(None if max_tasks_per_child is None else "spawn")
        self._forks = context.get_start_method(allow_none=False) == "fork"
        if max_tasks_per_child is not None:
            if not isinstance(max_tasks_per_child, int):
                raise TypeError("max_tasks_per_child must be an integer")
            if max_tasks_per_child <= 0:
                raise ValueError("max_tasks_per_child must be >= 1")
            if self._forks:
                raise ValueError("max_tasks_per_child is incompatible with the 'fork' start method")
        self._retries = check_count(retries, "retries", 10**9, 0)
        self._orders = Orders(initializer, initargs, max_tasks_per_child, _DIALECT)
        self._team: Team | None = None
        self._is_shut_down, self._lock = False, threading.RLock()
        # Programs read these three of the original's, although they are private.
        self._max_workers: int = max_workers or getattr(os, "process_cpu_count", os.cpu_count)() or 1
        self._mp_context = context
        self._processes: dict[int, BaseProcess] = {}  # type: ignore[assignment]

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> "concurrent.futures.Future[T]":
        """Never waits. The task may be pickled later, as with the original."""
        return (self._team or self._start()).submit(fn, args, kwargs, _DIALECT)

    def map(self, fn: Callable[..., T], *iterables: Iterable[Any], chunksize: int = 1, **options: Any) -> Iterator[T]:
        """As the original's, which would wrap each task even in a chunk of one."""
        if chunksize == 1:
            return concurrent.futures.Executor.map(self, fn, *iterables, **options)
        return super().map(fn, *iterables, chunksize=chunksize, **options)

    def _start(self) -> Team:
        with self._lock:
            if self._is_shut_down:
                raise AFTER_SHUTDOWN()
            if self._team is None:
                process, size = self._mp_context.Process, self._max_workers  # type: ignore[union-attr]
                team = Team(
                    session_of_client(),
                    process,
                    size,
                    self._orders,
                    "forked" if self._forks else "on demand",
                    self._retries,
                )
                team.end_with(self)
                self._team, self._processes = team, team.processes
            return self._team

    def _close(self, cancel: bool) -> Team | None:
        with self._lock:
            self._is_shut_down, team = True, self._team
        if team is not None:
            team.close(cancel)
        return team

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if (team := self._close(cancel_futures)) and wait:
            team.join()
            self._team = None

    def terminate_workers(self) -> None:
        """Cancels the tasks that have not begun, fails the others, and sends each worker SIGTERM."""
        if team := self._close(True):
            team.abort(BaseProcess.terminate)

    def kill_workers(self) -> None:
        """As `terminate_workers`, with SIGKILL."""
        if team := self._close(True):
            team.abort(BaseProcess.kill)
