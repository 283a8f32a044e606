"""Starts daemons: one under `ipcmem serve`, a private one, and the user's own."""

import contextlib
import fcntl
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from typing import Any, NoReturn, Self

from ipcmem.daemon import holder
from ipcmem.errors import DaemonUnavailable
from ipcmem.settings.address import Address
from ipcmem.system import descriptors, linux

IDLE_SECONDS = 60.0
_START_SECONDS = 60.0
_STOP_SECONDS = 20.0
_TURN_SECONDS = 20.0  # to wait for another starter, which may be stopped
_SERVER_MAIN = "from ipcmem.server.__main__ import main; main()"

_running: set["Daemon"] = set()  # a daemon outlives a forgotten `Daemon` object


def _server_command(flags: list[str]) -> list[str]:
    """The server is whatever is installed where the starter found this package."""
    path = os.pathsep.join(os.path.abspath(entry) for entry in [*sys.path, os.path.dirname(__file__) + "/../.."])
    return [sys.executable, "-c", f"import sys; sys.path[:] = sys.argv.pop(1).split(':')\n{_SERVER_MAIN}", path, *flags]


def _holder_command(role: list[str], flags: list[str]) -> list[str]:
    return [sys.executable, "-S", "-P", holder.__file__, "ipcmem", *role, "--", *_server_command(flags)]


def become_daemon(flags: list[str]) -> NoReturn:
    """This process becomes the holder, or the server itself if systemd has a descriptor store for it."""
    descriptors.fill_standard()
    env, pid = os.environ, str(os.getpid())
    if env.get("NOTIFY_SOCKET") and int(env.get("FDSTORE", 0)) and env.get("SYSTEMD_EXEC_PID", pid) == pid:
        command = _server_command(flags)
    else:
        command = _holder_command(["serve"], flags)
    signal.pthread_sigmask(signal.SIG_BLOCK, holder.STOP_SIGNALS)  # until it can handle them
    os.execv(command[0], command)


def _start(
    address: Address, role: list[str], flags: list[str], env: dict[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    env.pop("NOTIFY_SOCKET", None)  # the starter's own
    process = subprocess.Popen(
        _holder_command(role, [f"--address={address}", "--report", *flags]),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env=env,
        cwd="/",
        start_new_session=True,  # Ctrl-C is for the starter, which may still have buffers to hand over
        **options,
    )
    assert process.stdout is not None
    with process.stdout as report:
        poller = select.poll()
        poller.register(report, select.POLLIN)
        said = os.read(report.fileno(), 4096) if poller.poll(_START_SECONDS * 1000) else b"it took too long"
    if said != b"ready":
        process.kill()
        process.wait()
        raise DaemonUnavailable(f"the daemon did not start at {address}: {said.decode() or 'it crashed'}")
    return process


def start_per_user(address: Address) -> None:
    """It serves all the user's programs, so it takes on neither this one's choice of GPUs nor its pipes.

    Of the programs that find no daemon at the same time, one starts it and the others wait.
    """
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    until = time.monotonic() + _TURN_SECONDS
    with open(address.path + ".log", "ab") as log, open(log.name, "ab") as turn:  # the daemon must not keep the lock
        try:
            while time.monotonic() < until and not address.is_listening():
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.02)
            if not address.is_listening():
                _start(address, ["detach"], [f"--idle={IDLE_SECONDS}"], env, stderr=log).wait()
        finally:
            fcntl.flock(turn, fcntl.LOCK_UN)  # nor a child that another thread has forked


class Daemon:
    """A private daemon. It ends with the `with` block, or with the process that made it."""

    def __init__(self) -> None:
        descriptors.fill_standard()
        base = tempfile.gettempdir()
        self._directory = tempfile.mkdtemp(prefix="ipcmem-", dir=base if len(os.fsencode(base)) < 80 else "/tmp")
        self._address = Address(os.path.join(self._directory, "ctl"))
        self._owner = os.getpid()
        pidfd = linux.pidfd_open(self._owner)
        try:
            role = ["private", str(pidfd), self._directory]
            self._process = _start(self._address, role, ["--quiet"], dict(os.environ), pass_fds=[pidfd])
        except BaseException:
            shutil.rmtree(self._directory, ignore_errors=True)
            raise
        finally:
            os.close(pidfd)
        _running.add(self)

    @property
    def address(self) -> str:
        return str(self._address)

    @property
    def pid(self) -> int:
        return self._process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if os.getpid() != self._owner:
            return  # a forked child leaves the block too
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._directory, ignore_errors=True)
        _running.discard(self)

    def __repr__(self) -> str:
        return f"<ipcmem.Daemon pid {self.pid} at {self.address}>"
