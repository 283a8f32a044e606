"""Claims an address: binds the daemon's two sockets, and binds them again if they are cleaned away.

The holder removes them at the end.
"""

import contextlib
import errno
import fcntl
import os
import socket
import stat
import time
from collections.abc import Iterator

from ipcmem.daemon.holder import file_identity
from ipcmem.errors import IpcMemError
from ipcmem.server.config import Options
from ipcmem.server.state.descriptor_store import DescriptorStore
from ipcmem.server.state.saved import Directory


class AddressInUse(IpcMemError):
    pass


@contextlib.contextmanager
def _locked(directory: str, seconds: float) -> Iterator[None]:
    """Keeps two daemons that start together from each taking the other's socket for a leftover."""
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        deadline = time.monotonic() + seconds
        while True:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise IpcMemError(f"another process keeps {directory} locked") from None
                time.sleep(0.01)
        yield
    finally:
        os.close(fd)


def _is_leftover(path: str, kind: int) -> bool:
    """False if nothing is there. Raises if something is that must be left alone."""
    try:
        mode = os.lstat(path).st_mode
    except FileNotFoundError:
        return False
    if not stat.S_ISSOCK(mode):
        raise IpcMemError(f"{path} exists and is not a socket: move it, or choose another address")
    with socket.socket(socket.AF_UNIX, kind) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) == errno.ECONNREFUSED:
            return True
    raise AddressInUse(f"a daemon is already listening at {path}: stop it, or choose another address")


def _stored_name(path: str) -> str:
    return f"listener-{file_identity(path)}"


class Listeners:
    """The control socket and the descriptor socket. ZeroMQ's own bind would unlink whatever is at the path."""

    def __init__(self, store: DescriptorStore, options: Options) -> None:
        self._store, self._address, self._shared = store, options.address, bool(options.guests)
        self._directory = os.path.dirname(self._address.path)
        self._kinds = {self._address.path: socket.SOCK_STREAM, self._address.descriptor_path: socket.SOCK_SEQPACKET}
        self._bound: dict[str, str] = {}  # by path: the name in the store, which has the identity of the file
        self._claim = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)

    def open(self) -> list[socket.socket]:
        is_ours = not os.path.exists(self._directory)
        os.makedirs(self._directory, 0o755 if self._shared else 0o700, exist_ok=True)
        found = os.stat(self._directory)
        self.directory = Directory(stat.S_IMODE(found.st_mode), found.st_uid, is_ours)
        with _locked(self._directory, 5):
            leftovers = [path for path, kind in self._kinds.items() if _is_leftover(path, kind)]
            self._take_claim()
            for path in leftovers:
                os.unlink(path)
            return [self._bind(path) for path in self._kinds]

    def take_over(self, directory: Directory) -> list[socket.socket]:
        """The listeners of an earlier server, as far as they can still be reached. The others count as lost."""
        self.directory = directory
        if "claim" in self._store.left:
            self._claim = socket.socket(fileno=self._store.take("claim"))
        names = {path: _stored_name(path) for path in self._kinds}
        self._bound = {path: name if name in self._store.left else "" for path, name in names.items()}
        found = [socket.socket(fileno=self._store.take(name)) for name in self._bound.values() if name]
        for listener in (*found, self._claim):
            listener.setblocking(False)
        self.share(self._shared)
        return found

    def share(self, shared: bool) -> None:
        self._shared = shared
        if shared and self.directory.is_ours and self.directory.mode == 0o700:
            self.directory.mode = 0o755
            with contextlib.suppress(OSError):
                os.chmod(self._directory, self.directory.mode)
        for path in self._bound.keys() - self.lost():
            with contextlib.suppress(FileNotFoundError):
                os.chmod(path, 0o666 if shared else 0o600)

    def _take_claim(self) -> None:
        try:
            self._claim.bind(self._address.claim)
        except OSError:
            if (pid := self._address.claimant()) is not None:
                raise AddressInUse(
                    f"a daemon (pid {pid}) still serves {self._address}. Its socket was removed, "
                    "and it will bind it again: stop it, or choose another address"
                ) from None
        else:
            self._claim.listen(socket.SOMAXCONN)
            self._store.keep("claim", self._claim.fileno(), is_own=True)

    def dismiss_rivals(self) -> None:
        """Hangs up on the daemons that have asked who has the claim."""
        with contextlib.suppress(OSError):
            for _ in range(socket.SOMAXCONN):
                self._claim.accept()[0].close()

    def _bind(self, path: str) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX, self._kinds[path])
        try:
            listener.bind(path)
        except OSError:
            listener.close()
            raise
        self._store.drop(self._bound.get(path, ""))
        self._bound[path] = ""  # until it is certain that the file was there to be identified
        name = _stored_name(path)
        os.chmod(path, 0o666 if self._shared else 0o600)
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        self._store.keep(name, listener.fileno(), is_own=True)
        self._bound[path] = name
        return listener

    def lost(self) -> list[str]:
        return [path for path, name in self._bound.items() if _stored_name(path) != name]

    def bind_again(self) -> Iterator[socket.socket]:
        """Makes the socket directory if need be, but not its parent. Raises if the address cannot be had."""
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._directory, 0o700)
            os.chmod(self._directory, self.directory.mode)
        if os.stat(self._directory).st_uid not in (os.geteuid(), self.directory.owner):
            raise IpcMemError(f"{self._directory} belongs to another user now")
        with _locked(self._directory, 0):
            for path in self.lost():
                if _is_leftover(path, self._kinds[path]):
                    os.unlink(path)
                yield self._bind(path)
