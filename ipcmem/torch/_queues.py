"""multiprocessing's three queues, on ipcmem's. `put` pickles, and moves tensors, before it returns."""

import multiprocessing.queues
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from ipcmem.client import connect, native
from ipcmem.client.channels.chain import Chain
from ipcmem.client.channels.queue import MAX_SIZE
from ipcmem.client.channels.queue import Queue as Bounded
from ipcmem.torch._moving import Mover

_PIPE_BYTES = 65536
_LONGEST_PAUSE = 0.005


def _deadline(block: bool, timeout: float | None) -> float:
    return native.deadline(None if timeout is None else max(timeout, 0)) if block else 0


def _poll(condition: Callable[[], object], until: float) -> bool:
    """Without a lock or a condition variable, which a killed process could leave taken."""
    started = time.monotonic()
    while not condition():
        now = time.monotonic()
        if now >= until:
            return False
        time.sleep(min((now - started) / 16, _LONGEST_PAUSE, until - now))
    return True


class _Reader:
    """A queue's `_reader`, which concurrent.futures and many programs pass to `multiprocessing.connection.wait`."""

    def __init__(self, channel: Chain | Bounded) -> None:
        self._channel, self.pid = channel, os.getpid()
        self._fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._watched = threading.Lock()
        weakref.finalize(self, os.close, self._fd).atexit = False

    def fileno(self) -> int:
        """A descriptor that is readable once the queue has an item. Each wait asks for it anew."""
        os.eventfd_write(self._fd, 1)
        if not self._channel.qsize():
            os.eventfd_read(self._fd)
            if self._watched.acquire(blocking=False):
                threading.Thread(target=_Reader._watch, args=(weakref.ref(self),), daemon=True).start()
        return self._fd

    @staticmethod
    def _watch(alive: "weakref.ref[_Reader]") -> None:
        while reader := alive():
            if reader._channel._reference.session.dead or reader._channel.qsize():
                reader._watched.release()
                os.eventfd_write(reader._fd, 1)
                return
            channel = reader._channel
            del reader
            channel._await(False)

    def poll(self, timeout: float | None = 0) -> bool:
        return _poll(self._channel.qsize, _deadline(True, timeout))

    def recv(self) -> Any:
        return _receive(self._channel, _deadline(True, None))

    def close(self) -> None:
        pass


def _receive(channel: Chain | Bounded, until: float) -> Any:
    delivery = channel._take(until)
    if delivery is None:
        raise queue.Empty
    obj = delivery.load()
    delivery.acknowledge()
    return obj


class _Common:
    def __init__(self, channel: Chain | Bounded) -> None:
        self._channel, self._closed = channel, False
        self._own_reader: _Reader | None = None

    def _pack(self, obj: object) -> tuple[native.Reference, int]:
        """The message, and the size of its pickle."""
        session = self._channel._reference.session
        mover = Mover(session)
        parcel = native.Parcel(session, obj, mover.reduce)
        mover.finish()
        return self._channel._write(parcel, _deadline(True, None)), parcel.pickle_size

    @property
    def _reader(self) -> _Reader:
        if self._own_reader is None or self._own_reader.pid != os.getpid():
            self._own_reader = _Reader(self._channel)
        return self._own_reader

    def empty(self) -> bool:
        return not self._channel.qsize()

    def close(self) -> None:
        self._closed = True

    def __getstate__(self) -> Any:
        return {**vars(self), "_closed": False, "_own_reader": None}

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)


class Queue(_Common, multiprocessing.queues.Queue):  # type: ignore[type-arg]
    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        client = connect()
        super().__init__(client.queue(maxsize=maxsize) if 0 < maxsize <= MAX_SIZE else Chain.new(client._session))
        self._maxsize = maxsize if maxsize > 0 else 2**31 - 1
        self._counts = maxsize > MAX_SIZE  # its channel does not enforce the bound

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(f"Queue {self!r} is closed")

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        self._check_open()
        until = _deadline(block, timeout)
        if (self._counts or not block) and not _poll(lambda: not self.full(), until):
            raise queue.Full
        if not self._channel._send(self._pack(obj)[0], until):
            raise queue.Full

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        self._check_open()
        return _receive(self._channel, _deadline(block, timeout))

    def qsize(self) -> int:
        return self._channel.qsize()

    def full(self) -> bool:
        return (
            self._channel.full()
            if isinstance(self._channel, Bounded)
            else self._counts and self.qsize() >= self._maxsize
        )

    def join_thread(self) -> None:
        """There is no thread: what was put is in shared memory already."""
        assert self._closed, f"Queue {self!r} not closed"

    def cancel_join_thread(self) -> None:
        pass


class JoinableQueue(Queue, multiprocessing.queues.JoinableQueue):  # type: ignore[type-arg]
    def __init__(self, maxsize: int = 0, *, ctx: Any) -> None:
        super().__init__(maxsize)
        self._unfinished_tasks = ctx.Semaphore(0)

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        self._unfinished_tasks.release()  # first: a consumer may be done before `put` returns
        try:
            super().put(obj, block, timeout)
        except BaseException:
            self._unfinished_tasks.acquire(False)
            raise

    def task_done(self) -> None:
        if not self._unfinished_tasks.acquire(False):
            raise ValueError("task_done() called too many times")

    def join(self) -> None:
        session = self._channel._reference.session
        _poll(lambda: session.check_alive() or not self._unfinished_tasks.get_value(), _deadline(True, None))


class SimpleQueue(_Common, multiprocessing.queues.SimpleQueue):  # type: ignore[type-arg]
    """As a pipe does, it holds a writer back who is far ahead. `Pool.imap` relies on that."""

    def __init__(self, *, ctx: object = None) -> None:
        super().__init__(Chain.new(connect()._session))
        self._unread: deque[tuple[tuple[int, int], int]] = deque()  # this process's messages, and the bytes before each
        self._written = 0
        self._holds_back = True

    def _has_room(self) -> bool:
        session, unread = self._channel._reference.session, self._unread
        session.check_alive()
        try:
            while not session.is_live(*unread[0][0]):
                unread.popleft()
            return not self._holds_back or len(unread) < 2 or self._written - unread[0][1] <= _PIPE_BYTES
        except IndexError:
            return True

    def _check_open(self) -> None:
        if self._closed:
            raise OSError("handle is closed")

    def put(self, obj: object) -> None:
        self._check_open()
        message, size = self._pack(obj)
        _poll(self._has_room, _deadline(True, None))
        self._unread.append((message.name, self._written))
        self._written += size
        self._channel._send(message, 0)

    def get(self) -> Any:
        self._check_open()
        return _receive(self._channel, _deadline(True, None))

    def __getstate__(self) -> Any:
        return {**super().__getstate__(), "_unread": deque()}
