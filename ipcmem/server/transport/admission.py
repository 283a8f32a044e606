"""The descriptor socket: who gets in, the descriptors they were granted, and the notices that they get."""

import array
import asyncio
import contextlib
import os
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from ipcmem import protocol
from ipcmem.errors import AccessDenied, IpcMemError, ProtocolError
from ipcmem.server import log
from ipcmem.server.clients.liveness import Liveness
from ipcmem.server.config import Guests
from ipcmem.server.responder import Responder
from ipcmem.server.state.descriptor_store import DescriptorStore
from ipcmem.server.state.saved import Member, Saved
from ipcmem.system import descriptors, linux

_SO_PEERGROUPS = 59
_GREETING_SECONDS = 30


def _check_peer(connection: socket.socket, guests: Guests) -> int:
    """Returns the peer's uid, if it may come in."""
    _, uid, gid = linux.peer_of(connection)
    groups = {gid}
    if guests.gids:
        with contextlib.suppress(OSError):
            groups.update(array.array("I", connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)))
    if uid != os.geteuid() and uid not in guests.uids and not groups & guests.gids:
        raise AccessDenied(
            f"the daemon belongs to uid {os.geteuid()} and does not admit uid {uid}: "
            "start it with --allow-uid or --allow-gid"
        )
    return uid


def _asks_for_restart(data: bytes) -> bool:
    return protocol.version_of(data) == protocol.RESTART_VERSION


def _stored_name(member: Member) -> str:
    return f"c{member.number:x}"


class Admission:
    """`restart` gets the connection of whoever asks for one, and whether to force it."""

    def __init__(
        self, responder: Responder, saved: Saved, store: DescriptorStore, restart: Callable[[socket.socket, bool], None]
    ) -> None:
        self.responder, self.saved, self.store, self.restart = responder, saved, store, restart
        self.liveness = Liveness(
            responder.members, store, responder.ledger_fd, responder.deaths.burials, responder.bury
        )

    def take_over(self) -> None:
        """It hears nothing, and buries nobody, until the loop next runs."""
        for member in self.responder.members.living.values():
            if member.has_process:
                self.liveness.take_over(member)
            if _stored_name(member) in self.store.left:
                _Connection(self, socket.socket(fileno=self.store.take(_stored_name(member))), member)
            else:
                asyncio.get_running_loop().call_soon(self.liveness.note_hang_up, member)

    async def serve(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a connection: %s", error.strerror)
                await asyncio.sleep(0.1)
            else:
                _Connection(self, connection, None)
                await asyncio.sleep(0)


class _Connection:
    """A message stays in the socket until it has been answered, so a server that takes over may meet it again.

    A client can therefore get a second Welcome or Adopted. One whose connection was not yet stored dials again.
    """

    def __init__(self, admission: Admission, connection: socket.socket, member: Member | None) -> None:
        self._admission, self._responder, self._socket = admission, admission.responder, connection
        self._member: Member | None = None
        self._may_repeat = member is not None
        self._notices: deque[int] = deque()
        self._loop = asyncio.get_running_loop()
        self._patience = self._loop.call_later(_GREETING_SECONDS, self._close)
        connection.setblocking(False)
        self._loop.add_reader(connection, self._read)
        if member is not None:
            self._attach(member)

    def _attach(self, member: Member) -> None:
        self._member = member
        self._patience.cancel()
        member.tell_to_unmap, member.hang_up = self._tell_to_unmap, self._close

    def _read(self) -> None:
        try:
            data, extras, flags, _ = self._socket.recvmsg(
                protocol.MAX_MESSAGE_BYTES, socket.CMSG_LEN(4), socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC
            )
        except (BlockingIOError, ConnectionResetError):  # a reset comes ahead of messages still to be read
            return
        except OSError:
            data, extras, flags = b"", [], 0
        fds, goes_on = descriptors.received(extras), False
        if flags & socket.MSG_CTRUNC and not fds and self._member is not None:  # we have no descriptor to spare
            self._loop.remove_reader(self._socket)
            self._patience = self._loop.call_later(0.1, self._loop.add_reader, self._socket, self._read)
            return
        try:
            goes_on = bool(data) and (self._open(data) if self._member is None else self._hear(self._member, data, fds))
        except (IpcMemError, OSError) as error:
            version = protocol.RESTART_VERSION if _asks_for_restart(data) else None
            with contextlib.suppress(OSError):
                self._socket.send(protocol.encode(protocol.failure_of(error), version))
        finally:
            for fd in fds:
                os.close(fd)
            self._consume()
            if not goes_on:
                self._close()

    def _consume(self) -> None:
        self._may_repeat = False
        with contextlib.suppress(OSError):
            try:
                self._socket.recv(1)
            except ConnectionResetError:
                self._socket.recv(1)

    def _send(self, message: protocol.Message, *fds: int) -> None:
        socket.send_fds(self._socket, [protocol.encode(message)], fds)

    def _open(self, data: bytes) -> bool:
        """Returns whether the connection stays."""
        uid, responder = _check_peer(self._socket, self._admission.saved.daemon.options.guests), self._responder
        if _asks_for_restart(data):
            force = protocol.decode(data, protocol.Restart, protocol.RESTART_VERSION).force
            self._admission.restart(self._socket.dup(), force)
            return False
        message: Any = protocol.decode(data, protocol.Hello | protocol.Fetch)
        if isinstance(message, protocol.Fetch):
            self._send(protocol.Fetched(), responder.provisioner.granted_descriptor(message.grant, uid))
            return False
        mapped = () if message.parent is None else responder.members.member(message.parent, uid).mapped
        with self._admission.saved.journal:
            self._attach(member := responder.members.admit(uid, message.pages, mapped))
            self._admission.liveness.expect(member)
            self._admission.store.keep(_stored_name(member), self._socket.fileno())
        self._welcome(member)
        return True

    def _welcome(self, member: Member) -> None:
        identity = self._admission.saved.daemon.identity
        self._send(protocol.Welcome(identity, member.token, member.number, member.pages), self._responder.ledger_fd)
        self._responder.provisioner.remind(member)

    def _hear(self, member: Member, data: bytes, fds: list[int]) -> bool:
        expected = protocol.Born | protocol.Unmapped | protocol.StillBusy | protocol.Renamed
        message = protocol.decode(data, expected | protocol.Hello if self._may_repeat else expected)
        if isinstance(message, protocol.Unmapped):
            self._responder.provisioner.note_unmapped(member, message.segment)
        elif isinstance(message, protocol.StillBusy):
            self._responder.provisioner.note_busy(message.segment)
        elif isinstance(message, protocol.Renamed):
            self._responder.members.rename(member, message.name)
        elif isinstance(message, protocol.Hello):
            with contextlib.suppress(OSError):  # its pidfd may wait behind this, though it has hung up
                self._welcome(member)
        elif (member.has_process and not self._may_repeat) or len(fds) != 1:
            raise ProtocolError("a client sends one pidfd, once")
        else:
            if not member.has_process:
                self._admission.liveness.begin(member, message.name, fds[0])
                fds.clear()
            self._send(protocol.Adopted())
        return True

    def _tell_to_unmap(self, segment: int) -> None:
        self._notices.append(segment)
        self._flush()

    def _flush(self) -> None:
        """A stopped client's socket fills up, and it must still hear of every segment."""
        if self._socket.fileno() < 0:
            return
        try:
            while self._notices:
                self._send(protocol.Unmap(self._notices[0]))
                self._notices.popleft()
        except BlockingIOError:
            self._loop.add_writer(self._socket, self._flush)
            return
        except OSError:
            pass  # `_read` meets the end of the connection
        self._loop.remove_writer(self._socket)

    def _close(self) -> None:
        if self._socket.fileno() < 0:
            return
        self._patience.cancel()
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()
        if self._member is not None:
            self._admission.store.drop(_stored_name(self._member))
            self._admission.liveness.note_hang_up(self._member)
