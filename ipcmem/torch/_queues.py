"""multiprocessing's three queues, on ipcmem's. `put` pickles, and moves tensors, before it returns."""

import contextlib
import math
import multiprocessing.queues
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ipcmem.client.channels.chain import Chain, new_chain
from ipcmem.client.channels.inbox import inbox_of
from ipcmem.client.client import session_of_client
from ipcmem.client.objects.parcel import Parcel
from ipcmem.client.references.reference import Reference
from ipcmem.client.transport.limits import Limit, deadline
from ipcmem.errors import DaemonUnavailable, NeverFits, PoolExhausted
from ipcmem.torch._moving import Mover, Overtaken

_PIPE_BYTES = 65536
_UNBOUNDED = 2**31 - 1
_LONGEST_PAUSE = 0.005
_ORPHAN_SECONDS = 0.2


def _deadline(block: bool, timeout: float | None) -> float:
    return deadline(None if timeout is None else max(timeout, 0)) if block else 0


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

    def __init__(self, channel: Chain) -> None:
        self._channel, self.pid = channel, os.getpid()
        self._fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._lock, self._watched = threading.Lock(), False
        self.closed = False
        weakref.finalize(self, os.close, self._fd).atexit = False

    def fileno(self) -> int:
        """Brings the descriptor up to date, and returns it. It is readable while the queue has an item."""
        with self._lock:
            if not self._update() and not self._watched:
                self._watched = True
                threading.Thread(target=_Reader._watch, args=(weakref.ref(self),), daemon=True).start()
        return self._fd

    def _update(self) -> bool:
        ready = self._channel.session.dead or not self._channel.empty()
        if ready:
            os.eventfd_write(self._fd, 1)
        else:
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(self._fd)
        return ready

    @staticmethod
    def _watch(alive: "weakref.ref[_Reader]") -> None:
        while reader := alive():
            with reader._lock:
                if reader._update():
                    reader._watched = False
                    return
            channel = reader._channel
            del reader
            with contextlib.suppress(DaemonUnavailable):  # the next round sees that
                channel.await_item(math.inf)

    def poll(self, timeout: float | None = 0) -> bool:
        return not self.closed and _poll(lambda: not self._channel.empty(), _deadline(True, timeout))

    def recv(self) -> Any:
        try:
            return _receive(self._channel, math.inf)
        finally:
            self.fileno()

    def close(self) -> None:
        self.closed = True


def _is_orphan() -> bool:
    parent = multiprocessing.parent_process()
    return parent is not None and not parent.is_alive()


def _receive(channel: Chain, until: float) -> Any:
    with Limit(until, queue.Empty):
        if (delivery := channel.take(until)) is None:
            raise queue.Empty
        try:
            return delivery.consume()
        finally:
            delivery.give_back()  # unless it is settled


class _Common:
    def __init__(self, channel: Chain) -> None:
        self._channel, self._closed = channel, False
        self._own_reader: _Reader | None = None

    def _pack(self, obj: object, until: float) -> tuple[Reference, int]:
        """The message, and the size of its pickle."""
        session = self._channel.session
        session.check_alive()
        self._channel.herald()
        try:
            with Mover(session) as mover:
                parcel = Parcel(session, obj, mover=mover)
        except Overtaken:
            return self._pack(obj, until)  # which sees the new view
        return self._channel.write(parcel, until), parcel.pickle_size

    def _get(self, until: float) -> Any:
        try:
            return _receive(self._channel, until)
        finally:
            if self._own_reader is not None and self._own_reader.pid == os.getpid() and not self._own_reader.closed:
                self._own_reader.fileno()

    @property
    def _reader(self) -> _Reader:
        if self._own_reader is None or self._own_reader.pid != os.getpid():
            self._own_reader = _Reader(self._channel)
        return self._own_reader

    def _check_handle(self) -> None:
        if self._closed:
            raise OSError("handle is closed")

    def empty(self) -> bool:
        self._check_handle()
        return self._channel.empty()

    def close(self) -> None:
        self._closed = True

    def __getstate__(self) -> Any:
        return {**vars(self), "_closed": False, "_own_reader": None}

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)


class Queue(_Common, multiprocessing.queues.Queue):  # type: ignore[type-arg]
    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        self._maxsize = maxsize if maxsize > 0 else _UNBOUNDED
        super().__init__(new_chain(session_of_client(), max(maxsize, 0)))
        self._stored = self._channel

    def __getstate__(self) -> Any:
        return {**super().__getstate__(), "_channel": self._stored}

    def __setstate__(self, state: Any) -> None:
        """One that 0.1 has stored has an `ipcmem.Queue` in place of a chain, or a chain without its bound."""
        super().__setstate__({**state, "_stored": state["_channel"]})
        if not isinstance(self._channel, Chain):
            self._channel = inbox_of(self._channel)
        elif self._maxsize < _UNBOUNDED:
            self._channel.maxsize = self._maxsize

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(f"Queue {self!r} is closed")

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        self._check_open()
        until = _deadline(block, timeout)
        if not block and self.full():
            raise queue.Full  # before moving anything
        try:
            with Limit(until, queue.Full, patient=not block):
                if not self._channel.send(self._pack(obj, until)[0], until):
                    raise queue.Full
        except NeverFits:
            raise
        except PoolExhausted as error:
            raise queue.Full(str(error)) from None

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        self._check_open()
        return self._get(_deadline(block, timeout))

    def qsize(self) -> int:
        return self._channel.qsize()

    def full(self) -> bool:
        return self._channel.full()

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
        session = self._channel.session
        _poll(lambda: session.check_alive() or not self._unfinished_tasks.get_value(), math.inf)


class SimpleQueue(_Common, multiprocessing.queues.SimpleQueue):  # type: ignore[type-arg]
    """As a pipe does, it holds a writer back who is far ahead. `Pool.imap` relies on that."""

    def __init__(self, *, ctx: object = None) -> None:
        super().__init__(new_chain(session_of_client()))
        self._unread: deque[tuple[object, int]] = deque()  # where this process's items are, and the bytes before each
        self._written = 0
        self._holds_back, self._only_reads = True, False

    def _has_room(self) -> bool:
        unread = self._unread
        self._channel.session.check_alive()
        try:
            while not self._channel.still_waits(unread[0][0]):
                unread.popleft()
            if not self._holds_back or len(unread) < 2 or self._written - unread[0][1] <= _PIPE_BYTES:
                return True
        except IndexError:
            return True
        if self._own_reader is not None and self._own_reader.closed and _is_orphan():
            raise BrokenPipeError("the process that read this queue has ended")
        return False

    def put(self, obj: object) -> None:
        self._check_handle()
        message, size = self._pack(obj, math.inf)
        if not self._has_room():
            _poll(self._has_room, math.inf)
        self._unread.append((self._channel.place(message, 0), self._written))
        self._written += size

    def get(self) -> Any:
        self._check_handle()
        while self._only_reads:
            with contextlib.suppress(queue.Empty):
                return self._get(time.monotonic() + _ORPHAN_SECONDS)
            if _is_orphan():
                raise EOFError
        return self._get(math.inf)

    # multiprocessing's Pool treats this as a pipe. A worker closes the ends that it does not use, so as to end with
    # the pool's owner. The owner takes the readers' lock as it terminates, and then needs `put` to block no more.

    @property
    def _writer(self) -> Any:
        return SimpleNamespace(send=self.put, close=lambda: setattr(self, "_only_reads", True))

    @property
    def _rlock(self) -> Any:
        return SimpleNamespace(acquire=self._terminate)

    def _terminate(self) -> None:
        self._holds_back = False
        self._reader.close()

    def __getstate__(self) -> Any:
        return {**super().__getstate__(), "_unread": deque()}
