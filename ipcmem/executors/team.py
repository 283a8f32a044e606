"""Worker processes, the service that feeds them, and the thread that replaces those that end."""

import contextlib
import functools
import logging
import multiprocessing.connection
import os
import signal
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import util
from multiprocessing.process import BaseProcess

from ipcmem.client.calls.caller import new_service
from ipcmem.client.calls.futures import Dispatcher, Future
from ipcmem.client.channels.channel import MAX_SIZE, Channel
from ipcmem.client.objects.contents import Access
from ipcmem.client.session.session import Session
from ipcmem.errors import DaemonUnavailable
from ipcmem.executors.dialect import Dialect
from ipcmem.executors.worker import DONE, READY, Orders, work
from ipcmem.settings.sizes import MiB
from ipcmem.system import linux

log = logging.getLogger("ipcmem")

_BYTES_IN_FLIGHT = 16 * MiB  # beyond one task for each worker, and one more
_EARLY_DEATHS = 3  # for each worker; after so many in a row, starting more would be in vain
_BEFORE_CHILDREN_ARE_JOINED = 20  # among multiprocessing's finalizers

AFTER_SHUTDOWN = functools.partial(RuntimeError, "cannot schedule new futures after shutdown")
_AFTER_EXIT = functools.partial(RuntimeError, "cannot schedule new futures after interpreter shutdown")


class _Worker:
    """It is watched by a pidfd, since its own children would keep its sentinel open."""

    def __init__(self, make_process: Callable[..., BaseProcess], *arguments: object) -> None:
        self._reports, theirs = multiprocessing.Pipe(duplex=False)
        with theirs:
            self.process = make_process(target=work, args=(*arguments, theirs))
            self.process.start()
        self.pid: int = self.process.pid or 0
        try:
            self._ending = linux.pidfd_open(self.pid)
        except OSError:  # a fork server has reaped it already
            self._ending = os.dup(self.process.sentinel)

    def fileno(self) -> int:
        return self._ending

    def bury(self) -> list[bytes]:
        """Returns what it has reported."""
        self.process.join()
        os.close(self._ending)
        reports = []
        with self._reports, contextlib.suppress(EOFError):
            while self._reports.poll():
                reports.append(self._reports.recv_bytes())
        return reports

    @property
    def fate(self) -> str:
        code = self.process.exitcode
        if code is not None and code < 0:
            return f"pid {self.pid} was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"pid {self.pid} exited with {code}"


def _death(broken: type[BrokenProcessPool], fates: deque[str], retries: int) -> BrokenProcessPool:
    again = f", in each of {retries + 1} tries" * bool(retries)
    last = "".join(f" The last to die: {fate}." for fate in list(fates))
    return broken(f"The worker process that ran this task was terminated abruptly{again}.{last} The others go on.")


class Team:
    """Of up to `size` workers. Unless they come `at_once`, one starts when a task finds them all busy.

    Small tasks are sent ahead, until `in_flight` of them are, or two for each worker.
    """

    def __init__(
        self,
        session: Session,
        make_process: Callable[..., BaseProcess],
        size: int,
        orders: Orders,
        at_once: bool,
        retries: int = 0,
        in_flight: int = 256,
        broken: type[BrokenProcessPool] = BrokenProcessPool,
    ) -> None:
        if _is_exiting:
            raise _AFTER_EXIT()
        in_flight = min(max(in_flight, 2 * size), MAX_SIZE)
        service = new_service(session, min(in_flight + size, MAX_SIZE), retries + 1, True)
        self._fates: deque[str] = deque(maxlen=1)
        self._dispatcher = Dispatcher(
            Channel(service, "the executor"),
            in_flight,
            min(size + 1, in_flight),
            _BYTES_IN_FLIGHT,
            Access.LAST_MAPPED,
            functools.partial(_death, broken, self._fates, retries),
        )
        self._new_worker = functools.partial(_Worker, make_process, session, service.name, orders)
        self._session, self._size, self._at_once, self._broken = session, size, at_once, broken
        self.processes: dict[int, BaseProcess] = {}  # by pid
        self._workers: list[_Worker] = []
        self._early_deaths, self._is_broken = 0, False
        self._lock = threading.RLock()
        self._supervisor: threading.Thread | None = None
        self._doorbell = -1
        _teams.add(self)

    def submit(self, task: object, dialect: Dialect) -> Future:
        count = len(self._workers)
        if count < self._size and (self._at_once or self._dispatcher.outstanding >= count):
            self._grow()
        return self._dispatcher.enqueue(task, dialect)

    @property
    def is_open(self) -> bool:
        return self._dispatcher.is_ours and self._dispatcher.refusal is None and not self._session.link.has_ended()

    def end_with(self, owner: object) -> None:
        """And at the exit of a process of multiprocessing's, which joins its children before `_finish_work` runs."""
        util.Finalize(owner, _close, [weakref.ref(self)], exitpriority=_BEFORE_CHILDREN_ARE_JOINED)

    def close(self, cancel: bool = False, refusal: Callable[[], BaseException] = AFTER_SHUTDOWN) -> None:
        """The workers end once they have run what is left."""
        self._dispatcher.close(self._dispatcher.refusal or refusal)
        if cancel:
            self._dispatcher.cancel_all()

    def join(self) -> None:
        """Once it is closed. A future's callback cannot wait for its own thread."""
        if self._dispatcher.is_ours and threading.get_ident() != self._dispatcher.receiver:
            with self._lock:
                supervisor = self._supervisor
            if supervisor is not None:
                supervisor.join()

    def abort(self, number: signal.Signals, failure: Callable[[], BaseException] | None = None) -> None:
        """Sends the workers that signal, and fails the tasks that are left."""
        if not self._dispatcher.is_ours:
            return
        with self._lock:
            self._is_broken = True
            self._dispatcher.fail_all(failure or functools.partial(self._broken, "The workers have been ended."))
            for worker in self._workers:
                if worker.process.exitcode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(worker.pid, number)

    def _grow(self) -> None:
        self._dispatcher.check_open()  # in a forked child, the lock may be taken for good
        with self._lock:
            self._dispatcher.check_open()
            wanted = self._size if self._at_once else min(len(self._workers) + 1, self._size)
            try:
                while len(self._workers) < wanted:
                    self._hire()
            finally:
                if self._supervisor is not None:
                    os.eventfd_write(self._doorbell, 1)
                elif self._workers:  # only now, so that the first forks have no thread of ours beside them
                    self._doorbell = os.eventfd(0, os.EFD_CLOEXEC)
                    self._supervisor = threading.Thread(target=self._supervise, name="ipcmem-workers", daemon=False)
                    self._supervisor.start()

    def _hire(self) -> None:
        self._workers.append(worker := self._new_worker())
        self.processes[worker.pid] = worker.process

    # The supervisor

    def _supervise(self) -> None:
        while self._bury_next():
            pass
        os.close(self._doorbell)
        self._dispatcher.join()

    def _bury_next(self) -> bool:
        """Returns False once there is no worker, and there will be none."""
        for ended in multiprocessing.connection.wait([self._doorbell, *self._workers]):  # type: ignore[list-item]
            if isinstance(ended, _Worker):
                with self._lock:
                    self._bury(ended)
            else:
                os.eventfd_read(self._doorbell)
        with self._lock:
            return bool(self._workers)

    def _bury(self, worker: _Worker) -> None:
        reports = worker.bury()
        self._workers.remove(worker)
        del self.processes[worker.pid]
        if DONE not in reports:
            self._fates.append(worker.fate)
        self._early_deaths = 0 if READY in reports else self._early_deaths + 1
        was_killed = (worker.process.exitcode or 0) < 0
        if self._is_broken or self._dispatcher.has_run_dry:
            return self.close()
        if self._session.link.has_ended():
            gone = f"the daemon at {self._session.link.address} has stopped"
            return self.abort(signal.SIGTERM, functools.partial(DaemonUnavailable, gone))
        if self._early_deaths > was_killed * _EARLY_DEATHS * self._size:
            why = f"its initializer failed:\n{reports[0].decode(errors='replace')}" if reports else worker.fate
            return self._break(why)
        try:
            self._hire()
        except Exception as error:
            log.warning("cannot replace a worker process: %r", error)
            if not self._workers:
                self._break(repr(error))

    def _break(self, why: str) -> None:
        text = f"A worker process could not start, so the process pool is not usable any more: {why}"
        self.abort(signal.SIGTERM, functools.partial(self._broken, text))


_teams: "weakref.WeakSet[Team]" = weakref.WeakSet()
_is_exiting = False


def _close(alive: "weakref.ref[Team]") -> None:
    if team := alive():
        team.close()


def _finish_work() -> None:
    """Python then waits for the supervisors."""
    global _is_exiting
    _is_exiting = True
    for team in list(_teams):
        team.close(refusal=_AFTER_EXIT)


def _forget_parent() -> None:
    global _is_exiting
    _is_exiting = False


threading._register_atexit(_finish_work)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_forget_parent)
