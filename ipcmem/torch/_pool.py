"""multiprocessing's Pool, on queues that move tensors and that a killed worker cannot jam."""

import contextlib
import multiprocessing.connection
import multiprocessing.pool
import pickle
from collections import deque
from collections.abc import ValuesView
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ipcmem.client import Buffer, Shared, native
from ipcmem.torch._moving import Mover, Overtaken
from ipcmem.torch._queues import SimpleQueue

_WITHOUT_TENSORS = np.ndarray | Buffer | Shared | native.Reference | multiprocessing.connection.Connection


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
                if native.may_hold_tensors(obj):
                    _Search(mover).dump(obj)


class Pool(multiprocessing.pool.Pool):
    _change_notifier: Any

    def __init__(self, *arguments: Any, context: Any, **options: Any) -> None:
        """The pool's own threads wake each other through a plain pipe, so the base class gets a plain context."""
        self.Process = lambda _, *args, **kwargs: context.Process(*args, **kwargs)  # type: ignore[method-assign]
        super().__init__(*arguments, **options, context=multiprocessing.get_context(context.get_start_method()))  # type: ignore[misc]

    def _setup_queues(self) -> None:
        self._inqueue, self._outqueue = SimpleQueue(), SimpleQueue()
        self._quick_put, self._quick_get = self._inqueue.put, self._outqueue.get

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
