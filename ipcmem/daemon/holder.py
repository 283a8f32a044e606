"""The daemon's first process. It starts the server, keeps the descriptors that this sends it, and starts it again.

It plays systemd's part in the descriptor-store protocol of sd_notify(3) and sd_listen_fds(3). An upgrade replaces the
server alone, so what the two say to each other can only grow. It runs as a script, and imports nothing of ipcmem's.
"""

import contextlib
import fcntl
import functools
import os
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Callable

SOCKET_VARIABLE = "IPCMEM_HOLDER"  # the descriptor that stands in for $NOTIFY_SOCKET
RESTART_CODE = 75  # with which a server asks for a successor
STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP

_PAUSES = 0, 0.25, 1, 2  # after each failure in a row, and then it gives up; an installation may be half done
_FAILURE_SECONDS = 60.0  # a server that crashes sooner has failed
_MOST_KILLS = 100  # in a row
_KILL_SECONDS = 1.0  # only those that come sooner count
_FATAL_LIMITS = ("AS", "CPU", "DATA", "FSIZE")


def _log(level: str, text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"{time.strftime('%F %T')} ipcmem {level} {text}\n".encode(errors="replace"))


def name_process(name: str) -> None:
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as comm:
        comm.write(name)


def raise_limit(name: str) -> int:
    limit = getattr(resource, f"RLIMIT_{name}")
    _, hard = resource.getrlimit(limit)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(limit, (hard, hard))
    return hard


def heeded_signals() -> list[signal.Signals]:
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if number != signal.SIGHUP or not is_under_nohup]


def connect_to_systemd(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    connection.connect("\0" + address[1:] if address.startswith("@") else address)
    return connection


def file_identity(path: str) -> str | None:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return f"{found.st_dev}-{found.st_ino}"


def describe_end(code: int) -> str:
    return f"exited with code {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"


class Holder:
    """`become_server` runs in a forked child, and does not return. The daemon ends with the pidfd `owner`."""

    def __init__(self, become_server: Callable[[], object], owner: int | None = None) -> None:
        self._become_server, self._owner = become_server, owner
        self._kept: dict[str, int] = {}
        self._systemd = os.environ.pop("NOTIFY_SOCKET", None)  # of a unit that has no store; it waits to hear "ready"
        self._ready_at: float | None = None  # of the present server
        self._has_served = self._is_stopping = False
        self._signalled, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (*heeded_signals(), signal.SIGCHLD):
            signal.signal(number, self._note_signal)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def _note_signal(self, number: int, _frame: object) -> None:
        self._is_stopping |= number != signal.SIGCHLD

    def run(self) -> int:
        """Returns the daemon's exit code."""
        try:
            return self._keep_serving()
        finally:
            self._remove_sockets()

    def _keep_serving(self) -> int:
        failures = kills = 0
        while not self._is_stopping:
            self._ready_at = None
            try:
                pid, code = self._run_server()
                death = f"the server (pid {pid}) {describe_end(code)}"
            except OSError as error:  # as it may well be after a kill for want of memory
                code, death = 1, f"a server cannot be started ({error})"
                _log("ERROR", death)
            if self._is_stopping or not code:
                break
            if code > 0 and code != RESTART_CODE and not self._has_served:
                return code  # it has said why
            served = None if self._ready_at is None else time.monotonic() - self._ready_at
            if served is not None and code == RESTART_CODE:
                failures = kills = 0
                continue
            has_failed = served is None or (code != -signal.SIGKILL and served < _FAILURE_SECONDS)
            failures = failures + 1 if has_failed else 0
            kills = kills + 1 if (served or 0) < _KILL_SECONDS else 0
            if failures > len(_PAUSES) or kills >= _MOST_KILLS:
                count = failures if failures > len(_PAUSES) else kills
                _log("ERROR", f"{death}. It keeps dying, {count} times in a row, so the daemon ends with all it holds")
                return 1
            _log("WARNING", f"{death}; starting another")
            until = time.monotonic() + _PAUSES[max(failures - 1, 0)]
            while not self._is_stopping and (left := until - time.monotonic()) > 0:
                self._wait(None, left)
        return 0

    def _wait(self, server: socket.socket | None, seconds: float | None = None) -> None:
        poller = select.poll()
        for fd in (self._signalled, self._owner, server):
            if fd is not None:
                poller.register(fd, select.POLLIN)
        for fd, _ in poller.poll(None if seconds is None else seconds * 1000):
            if fd == self._signalled:
                os.read(fd, 4096)
            self._is_stopping |= fd == self._owner

    def _run_server(self) -> tuple[int, int]:
        """Its pid and exit code, once all that it has sent has been heard."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                pid = self._start(theirs)
            ours.setblocking(False)
            is_open = True
            while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
                if self._is_stopping:
                    os.kill(pid, signal.SIGKILL)  # it has nothing to save
                    ended = os.waitpid(pid, 0)
                    break
                self._wait(ours if is_open else None)
                is_open = is_open and self._listen(ours)
            self._listen(ours)
        return pid, os.waitstatus_to_exitcode(ended[1])

    def _start(self, connection: socket.socket) -> int:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # the server unblocks them when it can handle them
        pid = -1
        try:
            if pid := os.fork():
                return pid
        finally:
            if pid:
                signal.pthread_sigmask(signal.SIG_SETMASK, ())
        try:
            signal.set_wakeup_fd(-1)
            kept = sorted(self._kept.items(), key=lambda each: each[1])  # so that no move overwrites a later one
            line = fcntl.fcntl(connection, fcntl.F_DUPFD, 3 + len(kept))
            for place, (_, fd) in enumerate(kept, 3):
                os.set_inheritable(os.dup2(fd, place), True)
            os.environ[SOCKET_VARIABLE] = str(line)
            names = ":".join(name for name, _ in kept)
            os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS=str(len(kept)), LISTEN_FDNAMES=names)
            self._become_server()
        except OSError as error:
            _log("ERROR", f"cannot start the server: {error}")
        finally:
            os._exit(1)

    def _listen(self, server: socket.socket) -> bool:
        """Returns whether more may come."""
        while True:
            try:
                data, extras, _, _ = server.recvmsg(4096, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
            except BlockingIOError:
                return True
            if not data:
                return False
            said = dict(line.partition("=")[::2] for line in data.decode().splitlines())
            self._hear(said, [fd for _, _, packed in extras for fd in memoryview(packed).cast("i")])

    def _hear(self, said: dict[str, str], fds: list[int]) -> None:
        name = said.get("FDNAME", "")
        if "FDSTOREREMOVE" in said and name in self._kept:
            fds.append(self._kept.pop(name))
        if "FDSTORE" in said and fds:
            self._kept[name] = fds.pop()
            if name == "claim":  # a rival asks who listens there, and should learn the daemon's pid
                with socket.socket(fileno=os.dup(self._kept[name])) as claim:
                    claim.listen(socket.SOMAXCONN)
        if "READY" in said:
            self._ready_at, self._has_served = time.monotonic(), True
            self._tell_systemd()
        for fd in fds:  # which answers a barrier
            os.close(fd)

    def _tell_systemd(self) -> None:
        address, self._systemd = self._systemd, None
        try:
            if address:
                with connect_to_systemd(address) as systemd:
                    systemd.send(b"READY=1")
        except OSError as error:
            _log("WARNING", f"cannot tell systemd that the daemon is ready: {error}")

    def _remove_sockets(self) -> None:
        """A listener's name has the identity of its file, since another may have taken the path."""
        if "claim" in self._kept:
            os.close(self._kept.pop("claim"))  # first, or a successor could take us for one that has lost its socket
        for name, fd in self._kept.items():
            if name.startswith("listener-"):
                with socket.socket(fileno=fd) as listener, contextlib.suppress(OSError):
                    if name == f"listener-{file_identity(listener.getsockname())}":
                        os.unlink(listener.getsockname())


def _shed_inheritance() -> None:
    """The user's own daemon serves all their programs, so it keeps none of what one of them chose for itself."""
    os.umask(0o077)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    for name in (*_FATAL_LIMITS, "MEMLOCK", "NPROC"):
        if (hard := raise_limit(name)) != resource.RLIM_INFINITY and name in _FATAL_LIMITS:
            _log("WARNING", f"the program that started this daemon had a hard RLIMIT_{name} of {hard}, which stays")


def main(arguments: list[str]) -> int:
    """The arguments are `ipcmem serve`, `ipcmem detach` or `ipcmem private PIDFD DIRECTORY`, `--` and a command."""
    (_, role, *details), command = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    if role == "detach":
        if os.fork():
            return 0
        _shed_inheritance()
    name_process("ipcmem")
    raise_limit("NOFILE")  # each client takes two, and each segment one
    owner = int(details[0]) if role == "private" else None
    if owner is not None:
        os.set_inheritable(owner, False)
    code = Holder(functools.partial(os.execv, command[0], command), owner).run()
    if role == "private":
        with contextlib.suppress(OSError):
            os.rmdir(details[1])
    elif not code:
        _log("INFO", "stopped")
    return code


if __name__ == "__main__":
    os._exit(main(sys.argv[1:]))  # Python's own exit would let a second Ctrl-C in
