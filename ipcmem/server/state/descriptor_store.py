"""The descriptors that outlive the server, in the holder or in systemd: see sd_notify(3) and sd_listen_fds(3)."""

import os
import socket

from ipcmem.daemon import holder
from ipcmem.errors import IpcMemError, PoolExhausted
from ipcmem.system import descriptors, linux

_MOST_NAME_BYTES = 128 * 1024 - 64  # the names come back in one environment variable
_OWN_SHARE = 16  # of the store's room, for what the server must be able to keep when clients have taken the rest
_BARRIER_SECONDS = 5


class CannotTakeOver(IpcMemError):
    """What an earlier server has left is of no use to this one."""


class DescriptorStore:
    """The store handles its messages in order, and all of them before it starts another server."""

    def __init__(self) -> None:
        env = os.environ
        self.has_holder = holder.SOCKET_VARIABLE in env
        if self.has_holder:
            self._socket, self._room = socket.socket(fileno=int(env.pop(holder.SOCKET_VARIABLE))), _MOST_NAME_BYTES
            self._socket.set_inheritable(False)
            linux.die_with_parent()
            if descriptors.is_hung_up(self._socket.fileno()):  # too late for that
                os._exit(1)
        else:
            self._socket, self._room = holder.connect_to_systemd(env.pop("NOTIFY_SOCKET")), int(env["FDSTORE"])
        count = int(env.pop("LISTEN_FDS", 0)) if env.pop("LISTEN_PID", None) == str(os.getpid()) else 0
        names = env.pop("LISTEN_FDNAMES", "").split(":")
        self.left = dict(zip(names, range(3, 3 + count), strict=False))  # by earlier servers, and not yet taken
        for fd in self.left.values():
            os.set_inheritable(fd, False)
        self._names = set(self.left)
        self._name_bytes = sum(len(name) + 1 for name in self._names)

    def take(self, name: str) -> int:
        """It stays in the store too. The caller closes it."""
        if name not in self.left:
            raise CannotTakeOver(f"the descriptor store has lost {name!r}")
        return self.left.pop(name)

    def make_room(self, name: str, is_own: bool = False) -> None:
        """After this, `keep` cannot refuse that name. systemd would drop one too many without a word, so we count."""
        if name in self._names:
            return
        spare = 0 if is_own else _OWN_SHARE
        is_full = len(self._names) + spare >= self._room
        if is_full or self._name_bytes + len(name) + 64 * spare >= _MOST_NAME_BYTES:
            advice = ": raise FileDescriptorStoreMax= and FDSTORE in its unit" * is_full
            raise PoolExhausted(f"the daemon has reached its limit of {len(self._names):,} stored descriptors{advice}")
        self._names.add(name)
        self._name_bytes += len(name) + 1

    def keep(self, name: str, fd: int, is_own: bool = False) -> None:
        self.make_room(name, is_own)
        # Without FDPOLL=0, systemd would drop a dead client's pidfd, and a socket with a last message in it.
        socket.send_fds(self._socket, [f"FDSTORE=1\nFDPOLL=0\nFDNAME={name}".encode()], [fd])

    def drop(self, name: str) -> None:
        if name in self._names:
            self._socket.send(f"FDSTOREREMOVE=1\nFDNAME={name}".encode())
            self._names.remove(name)
            self._name_bytes -= len(name) + 1

    def drop_left(self) -> None:
        """A descriptor is kept before the journal names it and dropped afterwards, so a crash can leave strays."""
        while self.left:
            name, fd = self.left.popitem()
            self.drop(name)
            os.close(fd)

    def await_drops(self) -> None:
        """Until the store has closed what was dropped. Any thread may call it."""
        done, barrier = os.pipe()
        try:
            try:
                socket.send_fds(self._socket, [b"BARRIER=1"], [barrier])
            finally:
                os.close(barrier)
            descriptors.is_hung_up(done, within=_BARRIER_SECONDS)
        finally:
            os.close(done)

    def report_ready(self) -> None:
        self._socket.send(b"READY=1")
