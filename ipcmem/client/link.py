"""The sockets between one client and its daemon."""

import contextlib
import errno
import functools
import itertools
import math
import os
import select
import socket
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import zmq

from ipcmem import descriptors, linux, protocol
from ipcmem.address import Address
from ipcmem.client import native
from ipcmem.errors import AccessDenied, DaemonUnavailable, Overdue, PoolExhausted, ProtocolError, Unreachable

T = TypeVar("T")

_REACH_SECONDS = 10.0
_DIALS = 8
_IDLE_SOCKETS = 4
_POLL_MILLISECONDS = 50
_PING_SECONDS = 0.1
_PONG = protocol.encode(protocol.Reply(protocol.Pong()))
_OUTDATED = protocol.encode(protocol.OUTDATED)
_NOTICE = protocol.Unmap | protocol.Adopted | protocol.Welcome  # a server that takes over may repeat the last two


class NoDaemon(DaemonUnavailable):
    """Nothing listens at the address."""


class _HungUp(DaemonUnavailable):
    pass


class _Replaced(Exception):
    """Another server has taken over."""


def _milliseconds(until: float) -> int:
    """A poll's timeout, short enough to fit an int."""
    return math.ceil(min(max(until - time.monotonic(), 0), 3600) * 1000)


class _Silence:
    """How long the daemon has said nothing. It counts polls, so a time when this process was stopped is left out."""

    def __init__(self, address: Address) -> None:
        self._address, self.seconds = address, 0.0

    def after_poll(self) -> None:
        self.seconds += _POLL_MILLISECONDS / 1000
        if native.is_overdue(self.seconds):
            raise Overdue(f"the daemon at {self._address} did not answer in time")


def _dial(address: Address, until: float) -> socket.socket:
    connection, silence = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), _Silence(address)
    try:
        connection.setblocking(False)
        while (result := connection.connect_ex(address.descriptor_path)) == errno.EAGAIN and time.monotonic() <= until:
            time.sleep(_POLL_MILLISECONDS / 1000)  # its backlog is full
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


def _receive(
    address: Address, connection: socket.socket, expected: Any, until: float, fd_count: int, version: int | None = None
) -> tuple[Any, list[int]]:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    silence, longest = _Silence(address), _POLL_MILLISECONDS if native.has_limit() else math.inf
    while not poller.poll(min(_milliseconds(until), longest)):
        silence.after_poll()
        if time.monotonic() >= until:
            raise DaemonUnavailable(f"the daemon at {address} did not answer in time")
    fds: list[int] = []
    try:
        # socket.recv_fds ignores its flags, and so would leak descriptors into subprocesses.
        data, extras, _, _ = connection.recvmsg(1 << 18, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
        fds = [fd for _, _, packed in extras for fd in memoryview(packed).cast("i")]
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


def _greet(
    address: Address, message: protocol.Message, expected: type, until: float, version: int | None = None
) -> tuple[socket.socket, Any, list[int]]:
    """A new connection and the answer to its first message. A server that dies before it answers hangs up."""
    for dials_left in reversed(range(_DIALS)):
        with contextlib.ExitStack() as undo:
            connection = undo.enter_context(_dial(address, until))
            with contextlib.suppress(OSError):  # the answer says why
                connection.send(protocol.encode(message, version), socket.MSG_NOSIGNAL)
            with contextlib.suppress(*[_HungUp] if dials_left else ()):
                answer, fds = _receive(address, connection, expected, until, int(version is None), version)
                undo.pop_all()
                break
    return connection, answer, fds


def process_name() -> str:
    """The program's, and that of its multiprocessing.Process."""
    process = getattr(sys.modules.get("multiprocessing"), "current_process", None)
    role = process().name if process else "MainProcess"
    name = os.path.basename(sys.argv[0] if sys.argv else "") or "python"
    return (name if role == "MainProcess" else f"{name} {role}")[:80].encode(errors="replace").decode()


def ask_for_restart(address: Address, force: bool, until: float) -> protocol.Restarted:
    """It needs no `Link`, since the daemon may be of another release."""
    with contextlib.suppress(ProtocolError, PoolExhausted):  # any answer will do: the restart itself may take minutes
        connection, _, (ledger_fd,) = _greet(
            address, protocol.Hello(), protocol.Welcome, time.monotonic() + _REACH_SECONDS
        )
        connection.close()
        os.close(ledger_fd)
    try:
        connection, done, _ = _greet(
            address, protocol.Restart(force), protocol.Restarted, until, protocol.RESTART_VERSION
        )
    except ProtocolError:
        raise ProtocolError(f"the daemon at {address} is of a release that cannot restart: stop and start it") from None
    connection.close()
    return done  # type: ignore[no-any-return]


class Link:
    """A client's standing connection, and a ZeroMQ socket for each request in progress.

    One socket per request needs no lock and no matching of replies, so threads do not wait for each other's
    slow calls, and an interrupted call leaves nothing behind. Every wait heeds the thread's `native.Limit`.

    The standing connection outlasts the server. The others end with it, which a count in the ledger reveals.
    """

    def __init__(self, address: Address, until: float, hello: protocol.Hello) -> None:
        self.address, self._is_announced = address, False
        self._idle: list[tuple[zmq.Socket[bytes], int]] = []  # each with that count from before it connected
        self._lanes: list[int] = []  # that are free
        self._new_lanes, self._serials = itertools.count(), itertools.count(1)
        self.connection, welcome, (self.ledger_fd,) = _greet(address, hello, protocol.Welcome, until)
        self._inode = os.fstat(self.connection.fileno()).st_ino
        self.welcome: protocol.Welcome = welcome

    def _gone(self) -> DaemonUnavailable:
        return DaemonUnavailable(f"the daemon at {self.address} has stopped")

    def announce(self) -> None:
        """Ties the client's life to this process's, where it was tied to the connection's."""
        if self._is_announced:
            return
        born = protocol.Born(process_name())
        pidfd = linux.pidfd_open(os.getpid())
        try:
            with contextlib.suppress(OSError):  # the next read meets the end of the connection
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, pidfd.to_bytes(4, sys.byteorder))]
                self._is_announced = True
                self.connection.sendmsg([protocol.encode(born)], rights, socket.MSG_NOSIGNAL)
        finally:
            os.close(pidfd)

    def notice(self, until: float = math.inf) -> protocol.Message:
        return _receive(self.address, self.connection, _NOTICE, until, 0)[0]  # type: ignore[no-any-return]

    def tell(self, message: protocol.Message) -> None:
        with contextlib.suppress(OSError):
            self.connection.send(protocol.encode(message), socket.MSG_NOSIGNAL)

    def fetch(self, grant: bytes) -> int:
        """The descriptor that a reply granted. The caller closes it."""
        with self._blame_death():
            greet = functools.partial(_greet, self.address, protocol.Fetch(grant), protocol.Fetched, math.inf)
            connection, _, (fd,) = self._reach(greet, math.inf)
        connection.close()
        return fd

    def sibling(self, until: float, hello: protocol.Hello) -> "Link":
        return self._reach(lambda: Link(self.address, until, hello), until)

    def _reach(self, dial: Callable[[], T], until: float) -> T:
        """A daemon binds its socket again if that is removed."""
        silence = _Silence(self.address)
        while True:
            try:
                return dial()
            except NoDaemon:
                if self.has_ended(within=_POLL_MILLISECONDS / 1000):
                    raise self._gone() from None
            silence.after_poll()
            if silence.seconds > _REACH_SECONDS or time.monotonic() >= until:
                raise self._removed()

    def _removed(self) -> Unreachable:
        return Unreachable(f"the daemon's socket {self.address.path} has been removed")

    def is_hung_up(self, within: float = 0) -> bool:
        """Whether the daemon has ended for certain. `has_ended` is also true if the program closed our socket."""
        try:
            return os.fstat(self.connection.fileno()).st_ino == self._inode and self.has_ended(within)
        except OSError:
            return False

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

    def _restarts(self) -> int:
        try:
            return int.from_bytes(os.pread(self.ledger_fd, 8, native.RESTARTS_OFFSET), sys.byteorder)
        except OSError:  # it has been closed
            raise self._gone() from None

    def call(self, request: protocol.Request[T]) -> T:
        """If the server is replaced meanwhile, the next one is asked, and knows whether it has been done."""
        if self.has_ended():
            raise self._gone()
        try:
            lane = self._lanes.pop()
        except IndexError:
            lane = next(self._new_lanes) % protocol.LANES
        try:
            call, silence = (
                protocol.Call(self.welcome.token, request, 0, lane, next(self._serials)),
                _Silence(self.address),
            )
            while (reply := self._ask(call, silence)) is None:
                pass
        finally:
            self._lanes.append(lane)
        with self._blame_death():
            value: T = protocol.decode(reply, protocol.reply_type(type(request))).value
        return value

    def _ask(self, call: protocol.Call[Any], silence: _Silence) -> bytes | None:
        """The present server's reply, or None if there is another by now."""
        call.restarts = restarts = self._restarts()
        dealer = self._dealer_for(restarts)
        try:
            reply, is_clear = self._round_trip(dealer, call, silence)
        except BaseException as error:
            dealer.close()  # its reply may still come
            if isinstance(error, _Replaced):
                return None
            raise
        if is_clear and len(self._idle) < _IDLE_SOCKETS:
            self._idle.append((dealer, restarts))
        else:
            dealer.close()
        return reply

    def _dealer_for(self, restarts: int) -> "zmq.Socket[bytes]":
        """An older one may not have noticed yet that its server has gone, and would lose the request."""
        while True:
            try:
                dealer, made_at = self._idle.pop()
            except IndexError:
                return self._new_dealer()
            if made_at == restarts:
                return dealer
            dealer.close()

    def ping(self) -> None:
        if native.has_limit():
            self.call(protocol.Ping())

    def _new_dealer(self) -> "zmq.Socket[bytes]":
        try:
            dealer = _new_socket()
        except zmq.ZMQError as error:
            raise OSError(error.errno, f"cannot make a socket to reach the daemon: {error}") from None
        dealer.setsockopt(zmq.LINGER, 0)
        dealer.setsockopt(zmq.IMMEDIATE, 1)
        dealer.connect(str(self.address))
        return dealer

    def _send(self, dealer: "zmq.Socket[bytes]", call: protocol.Call[Any], silence: _Silence) -> None:
        data = protocol.encode(call)
        if len(data) > protocol.MAX_MESSAGE_BYTES:
            raise ValueError(f"a request can have {protocol.MAX_MESSAGE_BYTES} bytes, not {len(data)}")
        while True:
            with contextlib.suppress(zmq.Again):
                dealer.send(data, zmq.DONTWAIT)
                return
            if self.has_ended():
                raise self._gone()
            if not dealer.poll(_POLL_MILLISECONDS, zmq.POLLOUT):
                silence.after_poll()
                if silence.seconds > _REACH_SECONDS and not os.path.exists(self.address.path):
                    raise self._removed()
                if silence.seconds > 1:
                    descriptors.require_spare(1)  # ZeroMQ would try to connect for good
            if self._restarts() != call.restarts:
                raise _Replaced

    def _round_trip(
        self, dealer: "zmq.Socket[bytes]", call: protocol.Call[Any], silence: _Silence
    ) -> tuple[bytes, bool]:
        """The reply, and whether nothing more will come on that socket."""
        is_pinging = False
        self._send(dealer, call, silence)
        while True:
            # ZeroMQ says nothing when its peer dies; the standing connection and the ledger do.
            while not dealer.poll(_POLL_MILLISECONDS):
                if self.has_ended() and not dealer.poll(20):
                    raise self._gone()
                if self._restarts() != call.restarts:
                    raise _Replaced
                silence.after_poll()
                if silence.seconds >= _PING_SECONDS and native.has_limit() and not is_pinging:
                    self._send(dealer, protocol.Call(call.token, protocol.Ping(), call.restarts), silence)
                    is_pinging = True
            if (reply := dealer.recv()) == _OUTDATED:
                raise _Replaced
            if reply != _PONG or isinstance(call.request, protocol.Ping):
                return reply, not is_pinging
            silence.seconds, is_pinging = 0, False

    def close(self) -> None:
        self.connection.close()
        fd, self.ledger_fd = self.ledger_fd, -1
        if fd >= 0:
            os.close(fd)
        while self._idle:
            self._idle.pop()[0].close()  # in a forked child, pyzmq knows to leave the parent's sockets alone


_contexts: dict[int, "zmq.Context[zmq.Socket[bytes]]"] = {}


def _new_socket() -> "zmq.Socket[bytes]":
    """In a context of our own, so that a program's `Context.instance().term()` does not wait for us.

    A context starts its threads with its first socket, and aborts the process if it lacks a descriptor for them.
    """
    pid = os.getpid()
    descriptors.require_spare(2 if pid in _contexts else 8)
    context = _contexts.get(pid) or zmq.Context()
    dealer = context.socket(zmq.DEALER)
    if _contexts.setdefault(pid, context) is context:
        return dealer
    dealer.close()  # another thread was quicker
    context.term()
    return _contexts[pid].socket(zmq.DEALER)
