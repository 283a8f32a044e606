"""The sockets between one client and its daemon."""

import contextlib
import errno
import math
import os
import select
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import zmq

from ipcmem import protocol
from ipcmem.address import Address
from ipcmem.errors import AccessDenied, DaemonUnavailable, ProtocolError

T = TypeVar("T")

_REACH_SECONDS = 10.0
_IDLE_SOCKETS = 4
_NOTICE = protocol.Unmap | protocol.Adopted


class NoDaemon(DaemonUnavailable):
    """Nothing listens at the address."""


def _milliseconds(until: float) -> int:
    """A poll's timeout, short enough to fit an int."""
    return math.ceil(min(max(until - time.monotonic(), 0), 3600) * 1000)


def _dial(address: Address, until: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.setblocking(False)
    while (result := connection.connect_ex(address.descriptor_path)) == errno.EAGAIN:
        if time.monotonic() > until:
            break
        time.sleep(0.005)  # its backlog is full
    if not result:
        connection.setblocking(True)
        return connection
    connection.close()
    if result in (errno.EACCES, errno.EPERM):
        raise AccessDenied(f"uid {os.geteuid()} may not use the daemon at {address}: {os.strerror(result)}")
    if result in (errno.ENOENT, errno.ECONNREFUSED):
        raise NoDaemon(f"no daemon is listening at {address}: start one with `ipcmem serve`")
    raise DaemonUnavailable(f"cannot reach a daemon at {address}: {os.strerror(result)}")


class Link:
    """A client's standing connection, and a ZeroMQ socket for each request in progress.

    One socket per request needs no lock and no matching of replies, so threads do not wait for each other's
    slow calls, and an interrupted call leaves nothing behind.
    """

    def __init__(self, address: Address, until: float, hello: protocol.Hello) -> None:
        self.address = address
        self._idle: list[zmq.Socket[bytes]] = []
        self.connection = _dial(address, until)
        try:
            welcome, (self.ledger_fd,) = self._exchange(self.connection, hello, protocol.Welcome, until, 1)
        except BaseException:
            self.connection.close()
            raise
        self.welcome: protocol.Welcome = welcome

    def _gone(self) -> DaemonUnavailable:
        return DaemonUnavailable(f"the daemon at {self.address} has stopped")

    def _exchange(
        self,
        connection: socket.socket,
        message: protocol.Message,
        expected: type,
        until: float,
        fd_count: int,
    ) -> tuple[Any, list[int]]:
        with contextlib.suppress(OSError):  # the answer says why
            connection.send(protocol.encode(message), socket.MSG_NOSIGNAL)
        return self._receive(connection, expected, until, fd_count)

    def _receive(
        self, connection: socket.socket, expected: Any, until: float, fd_count: int = 0
    ) -> tuple[Any, list[int]]:
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        while not poller.poll(_milliseconds(until)):
            if time.monotonic() >= until:
                raise DaemonUnavailable(f"the daemon at {self.address} did not answer in time")
        fds: list[int] = []
        try:
            # socket.recv_fds ignores its flags, and so would leak descriptors into subprocesses.
            data, extras, _, _ = connection.recvmsg(1 << 18, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
            fds = [fd for _, _, packed in extras for fd in memoryview(packed).cast("i")]
        except OSError:
            data = b""
        try:
            if not data:
                raise self._gone()
            message = protocol.decode(data, expected | protocol.Failure)
            if len(fds) < fd_count:
                raise OSError(errno.EMFILE, "no room for a descriptor from the daemon: raise `ulimit -n`")
            if len(fds) > fd_count:
                raise ProtocolError("the daemon sent a stray descriptor")
        except BaseException:
            for fd in fds:
                os.close(fd)
            raise
        return message, fds

    def announce(self) -> None:
        """Ties the client's life to this process's, where it was tied to the connection's."""
        process = getattr(sys.modules.get("multiprocessing"), "current_process", None)
        role = process().name if process else "MainProcess"
        name = os.path.basename(sys.argv[0] if sys.argv else "") or "python"
        name = name if role == "MainProcess" else f"{name} {role}"
        born = protocol.Born(name[:80].encode(errors="replace").decode())
        pidfd = os.pidfd_open(os.getpid())
        try:
            with contextlib.suppress(OSError):  # the next read meets the end of the connection
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, pidfd.to_bytes(4, sys.byteorder))]
                self.connection.sendmsg([protocol.encode(born)], rights, socket.MSG_NOSIGNAL)
        finally:
            os.close(pidfd)

    def notice(self, until: float = math.inf) -> protocol.Unmap | protocol.Adopted:
        notice: protocol.Unmap | protocol.Adopted = self._receive(self.connection, _NOTICE, until)[0]
        return notice

    def tell(self, message: protocol.Message) -> None:
        with contextlib.suppress(OSError):
            self.connection.send(protocol.encode(message), socket.MSG_NOSIGNAL)

    def fetch(self, grant: bytes) -> int:
        """The descriptor that a reply granted. The caller closes it."""
        with self._blame_death(), _dial(self.address, math.inf) as connection:
            _, (fd,) = self._exchange(connection, protocol.Fetch(grant), protocol.Fetched, math.inf, 1)
        return fd

    def has_ended(self, within: float = 0) -> bool:
        poller = select.poll()
        try:
            poller.register(self.connection, select.POLLRDHUP)
        except ValueError:
            return True
        return bool(poller.poll(within * 1000))

    @contextlib.contextmanager
    def _blame_death(self) -> Iterator[None]:
        try:
            yield
        except AccessDenied:
            if self.has_ended():  # a successor at the same address has never heard of us
                raise self._gone() from None
            raise

    def call(self, request: protocol.Request[T]) -> T:
        if self.has_ended():
            raise self._gone()
        try:
            dealer = self._idle.pop()
        except IndexError:
            dealer = self._new_dealer()
        try:
            reply = self._round_trip(dealer, protocol.encode(protocol.Call(self.welcome.token, request)))
        except BaseException:
            dealer.close()  # its reply may still come
            raise
        if len(self._idle) < _IDLE_SOCKETS:
            self._idle.append(dealer)
        else:
            dealer.close()
        with self._blame_death():
            value: T = protocol.decode(reply, protocol.reply_type(type(request))).value
        return value

    def _new_dealer(self) -> "zmq.Socket[bytes]":
        dealer = _context().socket(zmq.DEALER)
        dealer.setsockopt(zmq.LINGER, 0)
        dealer.setsockopt(zmq.IMMEDIATE, 1)
        dealer.connect(str(self.address))
        return dealer

    def _round_trip(self, dealer: "zmq.Socket[bytes]", data: bytes) -> bytes:
        if len(data) > protocol.MAX_MESSAGE_BYTES:
            raise ValueError(f"a request can have {protocol.MAX_MESSAGE_BYTES} bytes, not {len(data)}")
        until = time.monotonic() + _REACH_SECONDS
        while True:
            try:
                dealer.send(data, zmq.DONTWAIT)
                break
            except zmq.Again:
                if self.has_ended():
                    raise self._gone() from None
                if time.monotonic() > until and not os.path.exists(self.address.path):
                    raise DaemonUnavailable(f"the daemon's socket {self.address.path} has been removed") from None
                dealer.poll(50, zmq.POLLOUT)
        # ZeroMQ says nothing when its peer dies; the standing connection does.
        while not dealer.poll(50):
            if self.has_ended() and not dealer.poll(20):
                raise self._gone()
        return dealer.recv()

    def close(self) -> None:
        self.connection.close()
        fd, self.ledger_fd = self.ledger_fd, -1
        if fd >= 0:
            os.close(fd)
        while self._idle:
            self._idle.pop().close()  # in a forked child, pyzmq knows to leave the parent's sockets alone


_contexts: dict[int, "zmq.Context[zmq.Socket[bytes]]"] = {}


def _context() -> "zmq.Context[zmq.Socket[bytes]]":
    """Our own, so that a program's `Context.instance().term()` does not wait for us; and one per process."""
    pid = os.getpid()
    return _contexts.get(pid) or _contexts.setdefault(pid, zmq.Context())
