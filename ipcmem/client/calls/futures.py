"""Calls as futures, and the thread that settles them."""

import _thread
import concurrent.futures
import contextlib
import copy
import functools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ipcmem.client.calls import failures
from ipcmem.client.calls.caller import Call, Caller
from ipcmem.client.channels.blame import is_interruption
from ipcmem.errors import DaemonUnavailable, ShutDown

log = logging.getLogger("ipcmem")

_LOOK_SECONDS = 0.1  # between looks for lost requests and a dead daemon
_FULL_SECONDS = 0.002  # between tries at a full service

_Base = concurrent.futures.Future


class _Condition(_thread.RLock):  # type: ignore[misc]
    """All that a future needs of a `threading.Condition`, which would be half the cost of a small task."""

    __slots__ = ("_waiters",)
    wait = threading.Condition.wait

    def __init__(self) -> None:
        self._waiters: list[object] = []

    def notify_all(self) -> None:
        if self._waiters:
            threading.Condition.notify(self, len(self._waiters))  # type: ignore[arg-type]


class Future(_Base[Any]):
    """It can be cancelled until a server begins its call."""

    def __init__(self, call: Call) -> None:
        self._condition, self._state = _Condition(), "PENDING"  # type: ignore[assignment]
        self._result = self._exception = None
        self._waiters = []
        self._done_callbacks: list[object] = []
        self._call, call.future = call, self

    def settle(self, result: object, error: BaseException | None) -> None:
        try:
            self.set_result(result) if error is None else self.set_exception(error)
        except concurrent.futures.InvalidStateError:  # the program has done it, or an interrupted `attend`
            with self._condition:
                self._condition.notify_all()

    def cancel(self) -> bool:
        try:
            self._call.cancel()
            return self._show_cancellation()
        except BaseException:  # after Ctrl-C, nobody else would
            self._show_cancellation()
            raise

    def _show_cancellation(self) -> bool:
        if self._call.is_cancelled and super().cancel():
            with self._condition:
                self._condition.notify_all()
                if self._state == "CANCELLED":
                    self.set_running_or_notify_cancel()
        return self.cancelled()

    def __repr__(self) -> str:
        return super().__repr__().replace("state=pending", "state=running" if self.running() else "state=pending", 1)

    def running(self) -> bool:
        return self._call.has_begun and not self.done()

    def _attend(self, timeout: float | None) -> float | None:
        """Returns the time that is left."""
        until = math.inf if timeout is None else time.monotonic() + timeout
        with contextlib.suppress(DaemonUnavailable):  # the receiver meets it too
            self._call.attend(until)
        return None if timeout is None else until - time.monotonic()

    def result(self, timeout: float | None = None) -> Any:
        try:
            if self._call.is_alone and not self._done_callbacks and not self._waiters:  # the receiver tells those
                timeout = self._attend(timeout)
            return _Base.result(self, timeout)
        finally:
            del self  # an error's traceback has this frame


class Dispatcher(Caller):
    """A caller with futures. While it has any, its receiver thread sends the backlog and takes the replies."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._backlog: deque[Call] = deque()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._failure: Callable[[], BaseException] | None = None

    def future_for(self, call: Call) -> Future:
        future = Future(call)
        if self._thread is None:
            self._start()
        return future

    def submit(self, request: object) -> Future:
        """Copies the request before it returns, and so waits for room. The receiver must not, and has its backlog."""
        call = self.new_call(request)
        try:
            future = self.future_for(call)
            if threading.get_ident() != self.receiver:
                self._try(call, functools.partial(call.send, math.inf), (ShutDown, DaemonUnavailable))
            else:
                self._try(call, call.write_now)
                self._backlog.append(call)
            return future
        except BaseException:
            call.end()
            raise

    def enqueue(self, request: object, dialect: object, may_send: bool) -> Future:
        """Never waits. Unless this thread `may_send` it and finds room, the request joins the backlog as it is."""
        call = self.new_call(request, dialect)
        try:
            future = self.future_for(call)
            if self.unsent > 1 or not may_send or not self._try(call, call.try_send):
                self._backlog.append(call)
                if len(self._backlog) == 1:
                    self.poke()
            return future
        except BaseException:
            call.end()
            raise

    def _try(self, call: Call, step: Callable[[], object], raised: tuple[type[Exception], ...] = ()) -> object:
        """An error is the call's outcome, unless it interrupts the program's own thread."""
        try:
            return step()
        except raised:
            raise
        except (ShutDown, DaemonUnavailable) as error:
            _settle(call, None, self._failure() if self._failure else error)
        except BaseException as error:
            if threading.get_ident() != self.receiver and is_interruption(error):
                raise
            _settle(call, None, failures.unsendable(error, "request"))
        return True

    def _futures(self) -> list[tuple[Call, Future]]:
        return [(call, future) for call in self.calls_in_flight() + list(self._backlog) if (future := call.future)]

    def cancel_all(self) -> None:
        for _, future in reversed(self._futures()):  # or each would make room for the next
            future.cancel()

    def fail_all(self, failure: Callable[[], BaseException]) -> None:
        """Every call that has no reply yet gets such an error, and so does every later one."""
        self._failure = self._failure or failure
        self.close(self._failure)

    def join(self) -> None:
        """Once it is closed: waits until every future has ended, and its callbacks have run."""
        with self._lock:
            thread = self._thread
        if thread is not None:
            thread.join()

    # The receiver

    def _start(self) -> None:
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._receive, name="ipcmem-replies", daemon=True)
                thread.start()
                self._thread = thread

    def _receive(self) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():  # Ctrl-C came as it was started
                return
        self.receiver, ended, look_at = threading.get_ident(), self.ended, time.monotonic() + _LOOK_SECONDS
        while True:
            is_due = time.monotonic() >= look_at
            try:
                self._round(is_due)
            except BaseException as error:
                if not isinstance(error, DaemonUnavailable):
                    log.exception("the thread that takes replies has failed")
                self.fail_all(functools.partial(copy.copy, copy.copy(error)))
            if self._failure is not None:
                for call, _ in self._futures():
                    _settle(call, None, self._failure())
            if (self.refusal or (is_due and ended == self.ended)) and self._retire():
                return
            if is_due:
                ended, look_at = self.ended, time.monotonic() + _LOOK_SECONDS
            self.await_news(time.monotonic() + _FULL_SECONDS if self._backlog and self.found_full else look_at)

    def _round(self, is_due: bool) -> None:
        self._feed()
        for call in self.answered(is_due and not self._failure):
            _settle(call, *call.outcome())
        self._feed()
        if is_due and not self._failure:
            self.session.check_alive()

    def _feed(self) -> None:
        while self._backlog and not self._failure and self._try(self._backlog[0], self._backlog[0].try_send):
            self._backlog.popleft()

    def _retire(self) -> bool:
        """A new call is counted before it looks for the thread, so one of the two sees the other."""
        with self._lock:
            self._thread, self.receiver = None, 0
            if self.outstanding:
                self._thread, self.receiver = threading.current_thread(), threading.get_ident()
            return self._thread is None


def _settle(call: Call, result: object, error: BaseException | None) -> None:
    if (future := call.end()) is not None:
        try:
            future.settle(result, error)
        except BaseException:  # a future lets through what is no Exception
            log.exception("a future's callback has failed")
