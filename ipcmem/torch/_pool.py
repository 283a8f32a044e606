"""multiprocessing's Pool, on queues that move tensors and that a killed worker cannot jam."""

import contextlib
import multiprocessing.connection
import multiprocessing.pool
import pickle
import threading
import time
from collections import deque
from collections.abc import ValuesView
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ipcmem.client import Buffer, Shared
from ipcmem.client.client import session_of_client
from ipcmem.client.objects.parts import may_hold_tensors
from ipcmem.client.references.reference import Reference
from ipcmem.errors import DaemonUnavailable
from ipcmem.torch._moving import Mover, Overtaken
from ipcmem.torch._queues import SimpleQueue

_LOOK_SECONDS = 0.05
_WITHOUT_TENSORS = np.ndarray | Buffer | Shared | Reference | multiprocessing.connection.Connection


class _Search(pickle.Pickler):
    """Finds the tensors that a pickle would send, and writes nothing."""

    def __init__(self, mover: Mover) -> None:
        super().__init__(SimpleNamespace(write=len), pickle.HIGHEST_PROTOCOL)
        self._mover = mover

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, torch.Tensor | torch.UntypedStorage):
            self._mover.reduce(obj)
        elif not isinstance(obj, _WITHOUT_TENSORS):
            return NotImplemented
        return int, ()


def _move_tensors(function: object, items: object) -> None:
    """A task is pickled later, on a thread, where a move could lose the caller's next writes.

    Items that an iterator makes as it goes are moved on that thread, which is also the one that makes them.
    """
    if isinstance(items, ValuesView):
        items = list(items)
    with contextlib.suppress(Overtaken), Mover() as mover:
        for obj in (function, items if isinstance(items, list | tuple | set | deque | torch.Tensor) else None):
            with contextlib.suppress(Exception):  # the task's own pickle meets it again, and reports it in the result
                if may_hold_tensors(obj):
                    _Search(mover).dump(obj)


class _Traffic:
    """The owner's ends of the two queues. If the daemon ends, each task that is out gets that error as its result."""

    def __init__(self) -> None:
        self.tasks, self.results = SimpleQueue(), _Results()
        self.session = session_of_client()
        self._out: dict[tuple[int, int], None] = {}  # by job and place, oldest first
        self._lock = threading.Lock()

    def _settle(self, key: tuple[int, int]) -> bool:
        with self._lock:
            return self._out.pop(key, False) is None

    def send(self, task: Any) -> None:
        """The pool fails a task for which this raises, so it must not if the other thread has."""
        if task is None:
            return self.tasks.put(None)
        with self._lock:
            self._out[task[:2]] = None
        try:
            self.tasks.put(task)
        except BaseException:
            if self._settle(task[:2]):
                raise

    def receive(self) -> Any:
        while True:
            try:
                if (result := self.results.get()) is not None:
                    self._settle(result[:2])
                return result
            except DaemonUnavailable as error:
                with self._lock:
                    oldest = next(iter(self._out), None) if self.session.dead else None
                if oldest is not None and self._settle(oldest):
                    return *oldest, (False, DaemonUnavailable(str(error)))
                if oldest is None and self.results.has_missed_end:
                    return None
            time.sleep(_LOOK_SECONDS)


class _Results(SimpleQueue):
    has_missed_end = False  # the None with which the owner ends its own reader

    def put(self, obj: object) -> None:
        try:
            super().put(obj)
        except DaemonUnavailable:
            if obj is not None:
                raise
            self.has_missed_end = True


class _NoWorker:
    """Takes the place of one that could only fail, and be replaced again, since the daemon has ended."""

    name, pid, exitcode = "Process", None, None

    def start(self) -> None:
        pass

    terminate = join = start

    def is_alive(self) -> bool:
        return False


class Pool(multiprocessing.pool.Pool):
    _change_notifier: Any

    def __init__(self, *arguments: Any, context: Any, **options: Any) -> None:
        """The pool's own threads wake each other through a plain pipe, so the base class gets a plain context."""
        self._context = context
        super().__init__(*arguments, **options, context=multiprocessing.get_context(context.get_start_method()))  # type: ignore[misc]

    def _setup_queues(self) -> None:
        traffic, context = _Traffic(), self._context

        def make_worker(_: object, *args: Any, **kwargs: Any) -> Any:
            return _NoWorker() if traffic.session.link.has_ended() else context.Process(*args, **kwargs)

        self.Process = make_worker  # type: ignore[method-assign,assignment]
        self._inqueue, self._outqueue = traffic.tasks, traffic.results
        self._quick_put, self._quick_get = traffic.send, traffic.receive

    def _get_sentinels(self) -> list[Any]:
        return [self._change_notifier._reader]

    def apply_async(
        self, func: Any, args: Any = (), kwds: Any = None, callback: Any = None, error_callback: Any = None
    ) -> Any:
        _move_tensors(func, (args, kwds))
        return super().apply_async(func, args, kwds or {}, callback, error_callback)

    def _map_async(self, func: Any, iterable: Any, *arguments: Any, **options: Any) -> Any:
        items = iterable if hasattr(iterable, "__len__") else list(iterable)
        _move_tensors(func, items)
        return super()._map_async(func, items, *arguments, **options)  # type: ignore[misc]

    def imap(self, func: Any, iterable: Any, chunksize: Any = 1) -> Any:
        _move_tensors(func, iterable)
        return super().imap(func, iterable, chunksize)

    def imap_unordered(self, func: Any, iterable: Any, chunksize: Any = 1) -> Any:
        _move_tensors(func, iterable)
        return super().imap_unordered(func, iterable, chunksize)
