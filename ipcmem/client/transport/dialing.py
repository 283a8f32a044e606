"""The descriptor socket: dialling it, the first exchange, and reading from it."""

import contextlib
import errno
import math
import os
import select
import socket
import time
from typing import Any

from ipcmem import protocol
from ipcmem.client.transport.limits import has_limit, is_overdue
from ipcmem.errors import AccessDenied, DaemonUnavailable, Overdue, PoolExhausted, ProtocolError
from ipcmem.settings.address import Address
from ipcmem.system import descriptors

REACH_SECONDS = 10.0
POLL_MILLISECONDS = 50
_DIALS = 8


class NoDaemon(DaemonUnavailable):
    """Nothing listens at the address."""


class _HungUp(DaemonUnavailable):
    pass


def _milliseconds(until: float) -> int:
    """A poll's timeout, short enough to fit an int."""
    return math.ceil(min(max(until - time.monotonic(), 0), 3600) * 1000)


class Silence:
    """How long the daemon has said nothing. It counts polls, so a time when this process was stopped is left out."""

    def __init__(self, address: Address) -> None:
        self._address, self.seconds = address, 0.0

    def after_poll(self) -> None:
        self.seconds += POLL_MILLISECONDS / 1000
        if is_overdue(self.seconds):
            raise Overdue(f"the daemon at {self._address} did not answer in time")


def _dial(address: Address, until: float) -> socket.socket:
    connection, silence = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), Silence(address)
    try:
        connection.setblocking(False)
        while (result := connection.connect_ex(address.descriptor_path)) == errno.EAGAIN and time.monotonic() <= until:
            time.sleep(POLL_MILLISECONDS / 1000)  # its backlog is full
            silence.after_poll()
    except BaseException:
        connection.close()
        raise
    if not result:
        connection.setblocking(True)
        return connection
    connection.close()
    if result in (errno.EACCES, errno.EPERM):
        raise AccessDenied(f"uid {os.geteuid()} may not use the daemon at {address}: {os.strerror(result)}")
    if result in (errno.ENOENT, errno.ECONNREFUSED):
        raise NoDaemon(f"no daemon is listening at {address}: start one with `ipcmem serve`")
    raise DaemonUnavailable(f"cannot reach a daemon at {address}: {os.strerror(result)}")


def receive(
    address: Address, connection: socket.socket, expected: Any, until: float, fd_count: int, version: int | None = None
) -> tuple[Any, list[int]]:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    silence, longest = Silence(address), POLL_MILLISECONDS if has_limit() else math.inf
    while not poller.poll(min(_milliseconds(until), longest)):
        silence.after_poll()
        if time.monotonic() >= until:
            raise DaemonUnavailable(f"the daemon at {address} did not answer in time")
    fds: list[int] = []
    try:
        # socket.recv_fds ignores its flags, and so would leak descriptors into subprocesses.
        data, extras, _, _ = connection.recvmsg(1 << 18, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
        fds = descriptors.received(extras)
    except OSError:
        data = b""
    try:
        if not data:
            raise _HungUp(f"the daemon at {address} has stopped")
        message = protocol.decode(data, expected | protocol.Failure, version)
        if len(fds) < fd_count:
            raise OSError(errno.EMFILE, "no room for a descriptor from the daemon: raise `ulimit -n`")
        kept, fds = fds[:fd_count], fds[fd_count:]
        return message, kept
    finally:
        for fd in fds:
            os.close(fd)


def greet(
    address: Address, message: protocol.Message, expected: type, until: float, version: int | None = None
) -> tuple[socket.socket, Any, list[int]]:
    """A new connection and the answer to its first message. A server that dies before it answers hangs up."""
    for dials_left in reversed(range(_DIALS)):
        with contextlib.ExitStack() as undo:
            connection = undo.enter_context(_dial(address, until))
            with contextlib.suppress(OSError):  # the answer says why
                connection.send(protocol.encode(message, version), socket.MSG_NOSIGNAL)
            with contextlib.suppress(*[_HungUp] if dials_left else ()):
                answer, fds = receive(address, connection, expected, until, int(version is None), version)
                undo.pop_all()
                break
    return connection, answer, fds


def ask_for_restart(address: Address, force: bool, until: float) -> protocol.Restarted:
    """It needs no `Link`, since the daemon may be of another release."""
    with contextlib.suppress(ProtocolError, PoolExhausted):  # any answer will do: the restart itself may take minutes
        connection, _, (ledger_fd,) = greet(
            address, protocol.Hello(), protocol.Welcome, time.monotonic() + REACH_SECONDS
        )
        connection.close()
        os.close(ledger_fd)
    connection, done, _ = greet(address, protocol.Restart(force), protocol.Restarted, until, protocol.RESTART_VERSION)
    connection.close()
    return done  # type: ignore[no-any-return]
