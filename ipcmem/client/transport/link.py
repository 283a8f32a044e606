"""The sockets between one client and its daemon."""

import contextlib
import functools
import itertools
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import zmq

from ipcmem import protocol
from ipcmem.client.transport.dialing import POLL_MILLISECONDS, REACH_SECONDS, NoDaemon, Silence, greet, receive
from ipcmem.client.transport.limits import RESTARTS_OFFSET, has_limit
from ipcmem.errors import AccessDenied, DaemonUnavailable, Unreachable
from ipcmem.settings.address import Address
from ipcmem.system import descriptors, linux

T = TypeVar("T")

_IDLE_SOCKETS = 4
_PING_SECONDS = 0.1
_PONG = protocol.encode(protocol.Reply(protocol.Pong()))
_OUTDATED = protocol.encode(protocol.OUTDATED)
_NOTICE = protocol.Unmap | protocol.Adopted | protocol.Welcome  # a server that takes over may repeat the last two


class _Replaced(Exception):
    """Another server has taken over."""


def process_name() -> str:
    """The program's, and that of its multiprocessing.Process."""
    process = getattr(sys.modules.get("multiprocessing"), "current_process", None)
    role = process().name if process else "MainProcess"
    name = os.path.basename(sys.argv[0] if sys.argv else "") or "python"
    return (name if role == "MainProcess" else f"{name} {role}")[:80].encode(errors="replace").decode()


class Link:
    """A client's standing connection, and a ZeroMQ socket for each request in progress.

    One socket per request needs no lock and no matching of replies, so threads do not wait for each other's
    slow calls, and an interrupted call leaves nothing behind. Every wait heeds the thread's `Limit`.

    The standing connection outlasts the server. The others end with it, which a count in the ledger reveals.
    """

    def __init__(self, address: Address, until: float, hello: protocol.Hello) -> None:
        self.address, self._is_announced = address, False
        self._idle: list[tuple[zmq.Socket[bytes], int]] = []  # each with that count from before it connected
        self._lanes: list[int] = []  # that are free
        self._new_lanes, self._serials = itertools.count(), itertools.count(1)
        self.connection, welcome, (self.ledger_fd,) = greet(address, hello, protocol.Welcome, until)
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
        return receive(self.address, self.connection, _NOTICE, until, 0)[0]  # type: ignore[no-any-return]

    def tell(self, message: protocol.Message) -> None:
        with contextlib.suppress(OSError):
            self.connection.send(protocol.encode(message), socket.MSG_NOSIGNAL)

    def fetch(self, grant: bytes) -> int:
        """The descriptor that a reply granted. The caller closes it."""
        with self._blame_death():
            ask = functools.partial(greet, self.address, protocol.Fetch(grant), protocol.Fetched, math.inf)
            connection, _, (fd,) = self._reach(ask, math.inf)
        connection.close()
        return fd

    def sibling(self, until: float, hello: protocol.Hello) -> "Link":
        return self._reach(lambda: Link(self.address, until, hello), until)

    def _reach(self, dial: Callable[[], T], until: float) -> T:
        """A daemon binds its socket again if that is removed."""
        silence = Silence(self.address)
        while True:
            try:
                return dial()
            except NoDaemon:
                if self.has_ended(within=POLL_MILLISECONDS / 1000):
                    raise self._gone() from None
            silence.after_poll()
            if silence.seconds > REACH_SECONDS or time.monotonic() >= until:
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
        fd = self.connection.fileno()
        return fd < 0 or descriptors.is_hung_up(fd, within)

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
            return int.from_bytes(os.pread(self.ledger_fd, 8, RESTARTS_OFFSET), sys.byteorder)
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
                Silence(self.address),
            )
            while (reply := self._ask(call, silence)) is None:
                pass
        finally:
            self._lanes.append(lane)
        with self._blame_death():
            value: T = protocol.decode(reply, protocol.reply_type(type(request))).value
        return value

    def _ask(self, call: protocol.Call[Any], silence: Silence) -> bytes | None:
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
        if has_limit():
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

    def _send(self, dealer: "zmq.Socket[bytes]", call: protocol.Call[Any], silence: Silence) -> None:
        data = protocol.encode(call)
        if len(data) > protocol.MAX_MESSAGE_BYTES:
            raise ValueError(f"a request can have {protocol.MAX_MESSAGE_BYTES} bytes, not {len(data)}")
        while True:
            with contextlib.suppress(zmq.Again):
                dealer.send(data, zmq.DONTWAIT)
                return
            if self.has_ended():
                raise self._gone()
            if not dealer.poll(POLL_MILLISECONDS, zmq.POLLOUT):
                silence.after_poll()
                if silence.seconds > REACH_SECONDS and not os.path.exists(self.address.path):
                    raise self._removed()
                if silence.seconds > 1:
                    descriptors.require_spare(1)  # ZeroMQ would try to connect for good
            if self._restarts() != call.restarts:
                raise _Replaced

    def _round_trip(
        self, dealer: "zmq.Socket[bytes]", call: protocol.Call[Any], silence: Silence
    ) -> tuple[bytes, bool]:
        """The reply, and whether nothing more will come on that socket."""
        is_pinging = False
        self._send(dealer, call, silence)
        while True:
            # ZeroMQ says nothing when its peer dies; the standing connection and the ledger do.
            while not dealer.poll(POLL_MILLISECONDS):
                if self.has_ended() and not dealer.poll(20):
                    raise self._gone()
                if self._restarts() != call.restarts:
                    raise _Replaced
                silence.after_poll()
                if silence.seconds >= _PING_SECONDS and has_limit() and not is_pinging:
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
