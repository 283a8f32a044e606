"""A process that is forked along with the first workers, and does nothing but fork their replacements.

Forked from the program itself, a replacement would come at a moment that the program did not choose. It would keep the
locks that other threads hold, such as that of `sys.stdout`, and the pipes and buffers that the program has by then.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing import popen_fork, reduction, util
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.process import BaseProcess
from typing import NoReturn

from ipcmem.system import linux

_UNKNOWN_CODE = 255  # as a fork server's


class Template:
    """`make_process` is called there, with a connection of the program's."""

    def __init__(self, make_process: Callable[[Connection], BaseProcess]) -> None:
        self._connection, theirs = Pipe()
        self._lock, program = threading.Lock(), linux.pidfd_open(os.getpid())
        util._flush_std_streams()  # type: ignore[attr-defined]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._pid = os.fork()
            if not self._pid:
                self._connection.close()
                _serve(theirs, program, make_process, mask)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(program)
            theirs.close()
        self._ending = linux.pidfd_open(self._pid)

    def is_alive(self) -> bool:
        return not wait([self._ending], 0)

    def ask(self, pid: int, connection: Connection | None = None) -> int:
        """For the exit code of a process that has ended, or with no `pid` for the pid of a new one."""
        with self._lock:
            self._connection.send(pid)
            if connection is not None:
                reduction.send_handle(self._connection, connection.fileno(), self._pid)
            answer: int | Exception = self._connection.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def kill(self) -> None:
        if self.is_alive():
            os.kill(self._pid, signal.SIGKILL)

    def end(self) -> None:
        self.kill()
        with contextlib.suppress(ChildProcessError):  # the program has reaped it
            os.waitpid(self._pid, 0)
        os.close(self._ending)
        self._connection.close()


def _serve(
    requests: Connection, program: int, make_process: Callable[[Connection], BaseProcess], mask: object
) -> NoReturn:
    """No signal but SIGKILL reaches it, so none runs the program's handlers here."""
    try:
        started: dict[int, BaseProcess] = {}
        util.register_after_fork(requests, lambda _: signal.pthread_sigmask(signal.SIG_SETMASK, mask))  # type: ignore[arg-type]
        util.register_after_fork(requests, Connection.close)
        while wait([requests, program]) == [requests]:
            if pid := requests.recv():
                started[pid].join()
                requests.send(started.pop(pid).exitcode)
                continue
            try:
                with Connection(reduction.recv_handle(requests)) as connection:
                    (process := make_process(connection)).start()
            except OSError as error:
                requests.send(error)
            else:
                started[process.pid or 0] = process
                requests.send(process.pid)
    finally:
        os._exit(0)


class _Popen(popen_fork.Popen):
    def _launch(self, process: "Replacement") -> None:
        self._template, self._owner = process.template, os.getpid()
        self.pid = process.template.ask(0, process.connection)
        self.sentinel = linux.pidfd_open(self.pid)
        self.finalizer = util.Finalize(self, os.close, [self.sentinel])
        self._lock = threading.Lock()

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        if self.returncode is None and self._owner == os.getpid() and wait([self.sentinel], 0 if flag else None):
            with self._lock:
                try:
                    self.returncode = self._template.ask(self.pid) if self.returncode is None else self.returncode
                except (OSError, EOFError):
                    self.returncode = _UNKNOWN_CODE
        return self.returncode


class Replacement(BaseProcess):
    """Stands in the program for a process that the template starts."""

    _Popen = _Popen

    def __init__(self, template: Template, connection: Connection) -> None:
        super().__init__()
        self.template, self.connection = template, connection
