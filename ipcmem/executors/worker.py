"""A worker process: what it runs, and how its parent sees it."""

import contextlib
import logging
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from ipcmem.client.calls.serving import Server
from ipcmem.client.channels.inbox import Inbox
from ipcmem.client.references.reference import reference_to
from ipcmem.client.session.session import Session
from ipcmem.errors import DaemonUnavailable
from ipcmem.executors.dialect import Dialect
from ipcmem.system import linux

# What it tells its parent, besides why its initializer failed.
_READY, _DONE = b"ready", b"done"
_LONGEST_REPORT = 4000  # so that it is written at once


@dataclass(frozen=True)
class Orders:
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    most_tasks: int | None
    dialect: Dialect  # of the results
    finalizer: Callable[[], object] | None = None


def _run_task(task: tuple[Callable[..., object], tuple[Any, ...], dict[str, Any]]) -> object:
    return task[0](*task[1], **task[2])


def work(session: Session, service: tuple[int, int], orders: Orders, parent: Connection) -> None:
    """The service comes by its name, since the ticket of a worker that never starts would keep it."""
    try:
        if orders.initializer is not None:
            orders.initializer(*orders.initargs)
    except BaseException:
        logging.getLogger("concurrent.futures").critical("Exception in initializer:", exc_info=True)
        return _tell(parent, traceback.format_exc().encode(errors="replace")[-_LONGEST_REPORT:])
    with contextlib.suppress(DaemonUnavailable, KeyboardInterrupt):  # the parent has had the same
        _tell(parent, _READY)
        if reference := reference_to(session, *service):
            Server(Inbox(reference, "the executor"), _run_task, dialect=orders.dialect).run(orders.most_tasks or -1)
        _tell(parent, _DONE)
    if orders.finalizer is not None:
        orders.finalizer()


def _tell(parent: Connection, report: bytes) -> None:
    with contextlib.suppress(OSError):  # it has died, or a task has closed every descriptor
        parent.send_bytes(report)


class Worker:
    """It is watched by a pidfd, since its own children would keep its sentinel open."""

    def __init__(self, make_process: Callable[[Connection], BaseProcess], follows_death: bool) -> None:
        self._pipe, theirs = multiprocessing.Pipe(duplex=False)
        with theirs:
            self.process = make_process(theirs)
            self.process.start()
        self.pid, self.follows_death = self.process.pid or 0, follows_death
        self._reports: list[bytes] = []
        try:
            self._ending = linux.pidfd_open(self.pid)
        except OSError:  # a fork server has reaped it already
            self._ending = os.dup(self.process.sentinel)

    def fileno(self) -> int:
        return self._ending

    def _listen(self) -> list[bytes]:
        with contextlib.suppress(EOFError):
            while not self._pipe.closed and self._pipe.poll():
                self._reports.append(self._pipe.recv_bytes())
        return self._reports

    def has_started(self) -> bool:
        return _READY in self._listen()

    def has_retired(self) -> bool:
        return _DONE in self._listen()

    def bury(self) -> None:
        self.process.join()
        self._listen()
        self._pipe.close()
        os.close(self._ending)

    def fate(self) -> str:
        code = self.process.exitcode
        if self._reports and not self.has_started():
            return f"the initializer of pid {self.pid} failed:\n{self._reports[0].decode(errors='replace')}"
        if code is not None and code < 0:
            return f"pid {self.pid} was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"pid {self.pid} exited with {code}"
