"""Worker processes, the service that feeds them, and the thread that replaces those that end."""

import functools
import logging
import multiprocessing.connection
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import util
from multiprocessing.process import BaseProcess
from typing import Any, Literal

from ipcmem.client.calls.caller import new_service
from ipcmem.client.calls.futures import Dispatcher, Future
from ipcmem.client.channels.channel import MAX_SIZE, Channel
from ipcmem.client.objects.contents import Access
from ipcmem.client.objects.parts import are_inert
from ipcmem.client.session.session import Session
from ipcmem.errors import DaemonUnavailable
from ipcmem.executors.dialect import Dialect
from ipcmem.executors.template import Replacement, Template
from ipcmem.executors.worker import Orders, Worker, work
from ipcmem.settings.sizes import MiB

log = logging.getLogger("ipcmem")

_BYTES_IN_FLIGHT = 16 * MiB  # beyond one task for each worker, and one more
_EARLY_DEATHS = 3  # for each worker; after so many in a row, starting more would be in vain
_LOOK_SECONDS = 0.1
_BEFORE_CHILDREN_ARE_JOINED = 20  # among multiprocessing's finalizers

AFTER_SHUTDOWN = functools.partial(RuntimeError, "cannot schedule new futures after shutdown")
_AFTER_EXIT = functools.partial(RuntimeError, "cannot schedule new futures after interpreter shutdown")


def _death(broken: type[BrokenProcessPool], fates: deque[str], retries: int) -> BrokenProcessPool:
    again = f", in each of {retries + 1} tries" * bool(retries)
    last = "".join(f" The last to die: {fate}." for fate in list(fates))
    return broken(f"The worker process that ran this task was terminated abruptly{again}.{last} The others go on.")


class Team:
    """Of up to `size` workers. They `start` with the first task, or one whenever a task finds them all busy.

    Small tasks are sent ahead, until `in_flight` of them are, or two for each worker.
    """

    def __init__(
        self,
        session: Session,
        make_process: Callable[..., BaseProcess],
        size: int,
        orders: Orders,
        start: Literal["forked", "at once", "on demand"],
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
        arguments = session, service.name, orders
        self._make_process = lambda parent: make_process(target=work, args=(*arguments, parent))
        self._main_file = getattr(sys.modules["__main__"], "__file__", None)
        self._template: Template | None = None
        self._session, self._size, self._start, self._broken = session, size, start, broken
        self.processes: dict[int, BaseProcess] = {}  # by pid
        self._workers: list[Worker] = []
        self._early_deaths, self._is_broken = 0, False
        self._lock = threading.RLock()
        self._supervisor: threading.Thread | None = None
        self._doorbell = -1
        _teams.add(self)

    def submit(self, function: object, args: tuple[Any, ...], kwargs: dict[str, Any], dialect: Dialect) -> Future:
        """The program's own pickling code runs on another thread, as with the originals: it may need a lock."""
        count = len(self._workers)
        if count < self._size and (self._start != "on demand" or self._dispatcher.outstanding >= count):
            self._grow()
        return self._dispatcher.enqueue((function, args, kwargs), dialect, are_inert(function, *args, *kwargs.values()))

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

    def abort(self, end: Callable[[BaseProcess], object], failure: Callable[[], BaseException] | None = None) -> None:
        """Calls `end` with each worker, and fails the tasks that are left."""
        if self._dispatcher.is_ours:
            with self._lock:
                self._is_broken = True
                self._dispatcher.fail_all(failure or functools.partial(self._broken, "The workers have been ended."))
                for worker in self._workers:
                    if worker.process.exitcode is None:
                        end(worker.process)

    def _grow(self) -> None:
        self._dispatcher.check_open()  # in a forked child, the lock may be taken for good
        with self._lock:
            self._dispatcher.check_open()
            wanted = self._size if self._start != "on demand" else min(len(self._workers) + 1, self._size)
            try:
                while len(self._workers) < wanted:
                    self._hire()
                if self._start == "forked" and self._supervisor is None:
                    self._template = Template(self._make_process)
            finally:
                if self._supervisor is not None:
                    os.eventfd_write(self._doorbell, 1)
                elif self._workers:  # only now, so that the forks have no thread of ours beside them
                    self._doorbell = os.eventfd(0, os.EFD_CLOEXEC)
                    self._supervisor = threading.Thread(target=self._supervise, name="ipcmem-workers", daemon=False)
                    self._supervisor.start()

    def _hire(self, follows_death: bool = False) -> None:
        if self._main_file is not None:  # Python removes it as the script ends, and a spawn needs it
            vars(sys.modules["__main__"]).setdefault("__file__", self._main_file)
        has_template = self._template is not None and self._template.is_alive()
        make_process = functools.partial(Replacement, self._template) if has_template else self._make_process  # type: ignore[arg-type]
        self._workers.append(worker := Worker(make_process, follows_death))
        self.processes[worker.pid] = worker.process

    # The supervisor

    def _supervise(self) -> None:
        while self._bury_next():
            pass
        os.close(self._doorbell)
        if self._template is not None:
            self._template.end()
        self._dispatcher.join()

    def _bury_next(self) -> bool:
        """Returns False once there is no worker, and there will be none."""
        # An initializer may wait for what the program has provided only for its first workers.
        late = [worker for worker in list(self._workers) if worker.follows_death and not worker.has_started()]
        for worker in late if late and self._dispatcher.has_run_dry else ():
            worker.process.terminate()
        watched: list[Any] = [self._doorbell, *self._workers]
        for ended in multiprocessing.connection.wait(watched, _LOOK_SECONDS if late else None):
            if isinstance(ended, Worker):
                with self._lock:
                    self._bury(ended)
            else:
                os.eventfd_read(self._doorbell)
        with self._lock:
            return bool(self._workers)

    def _bury(self, worker: Worker) -> None:
        worker.bury()
        self._workers.remove(worker)
        del self.processes[worker.pid]
        if not worker.has_retired():
            self._fates.append(worker.fate())
        self._early_deaths = 0 if worker.has_started() else self._early_deaths + 1
        was_killed = (worker.process.exitcode or 0) < 0
        if self._is_broken or self._dispatcher.has_run_dry:
            self.close()
            if self._template is not None and Replacement not in map(type, self.processes.values()):
                self._template.kill()  # so that it ends beside the other workers
        elif self._session.link.has_ended():
            gone = f"the daemon at {self._session.link.address} has stopped"
            self.abort(BaseProcess.terminate, functools.partial(DaemonUnavailable, gone))
        elif self._early_deaths > was_killed * _EARLY_DEATHS * self._size:
            self._go_without(worker.fate(), worker.follows_death)
        else:
            try:
                self._hire(not worker.has_retired())
            except Exception as error:
                self._go_without(repr(error), True)

    def _go_without(self, why: str, is_replacement: bool) -> None:
        """Another worker that cannot start breaks the team, as it does the standard executor."""
        if is_replacement and self._workers:
            self._size -= 1
            log.warning("a worker process cannot be replaced, so %d go on: %s", self._size, why)
        else:
            text = f"A worker process could not start, so the process pool is not usable any more: {why}"
            self.abort(BaseProcess.terminate, functools.partial(self._broken, text))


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
