"""Threads that map, copy and ask the daemon for event loops.

A loop's default executor would not do: every ThreadPoolExecutor refuses work once the main thread has returned.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_THREADS = 64


class _Helpers:
    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._idle, self._unstarted = threading.Semaphore(0), threading.Semaphore(_MOST_THREADS)

    def submit(self, work: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        if not self._idle.acquire(blocking=False) and self._unstarted.acquire(blocking=False):
            try:
                threading.Thread(target=self._serve, name="ipcmem-asyncio", daemon=True).start()
            except RuntimeError:  # at a limit; and Python 3.12.0 to 3.12.2 start none once the main thread has returned
                self._unstarted.release()
                _run(future, work)
                return future
        self._tasks.put((future, work))
        return future

    def _serve(self) -> None:
        while True:
            _run(*self._tasks.get())
            self._idle.release()


def _run(future: "Future[T]", work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            del future, work  # the error's traceback has this frame


@functools.cache
def _of_process(_pid: int) -> _Helpers:
    return _Helpers()


def submit(function: Callable[..., T], *arguments: Any) -> "Future[T]":
    return _of_process(os.getpid()).submit(functools.partial(function, *arguments))
