"""Claims an address: binds the daemon's two sockets, and removes them again."""

import contextlib
import errno
import fcntl
import os
import socket
import stat
import time
from collections.abc import Iterator

from ipcmem.address import Address
from ipcmem.errors import IpcMemError


class AddressInUse(IpcMemError):
    pass


@contextlib.contextmanager
def _locked(directory: str) -> Iterator[None]:
    """Keeps two daemons that start together from each taking the other's socket for a leftover."""
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        deadline = time.monotonic() + 5
        while True:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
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


@contextlib.contextmanager
def listen(address: Address, shared: bool) -> Iterator[tuple[socket.socket, socket.socket]]:
    """The control socket and the descriptor socket. ZeroMQ's own bind would unlink whatever is at the path."""
    directory = os.path.dirname(address.path)
    os.makedirs(directory, 0o755 if shared else 0o700, exist_ok=True)
    kinds = {address.path: socket.SOCK_STREAM, address.descriptor_path: socket.SOCK_SEQPACKET}
    with contextlib.ExitStack() as stack:
        sockets = []
        with _locked(directory):
            for path in [path for path, kind in kinds.items() if _is_leftover(path, kind)]:
                os.unlink(path)
            for path, kind in kinds.items():
                listener = stack.enter_context(socket.socket(socket.AF_UNIX, kind))
                listener.bind(path)
                stack.callback(_unlink_own, path, os.lstat(path).st_ino)
                os.chmod(path, 0o666 if shared else 0o600)
                listener.listen(socket.SOMAXCONN)
                listener.setblocking(False)
                sockets.append(listener)
        yield sockets[0], sockets[1]


def _unlink_own(path: str, inode: int) -> None:
    with contextlib.suppress(OSError):
        if os.lstat(path).st_ino == inode:
            os.unlink(path)
