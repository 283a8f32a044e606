"""The ZeroMQ socket: one request in, one reply out."""

import asyncio
import contextlib
import socket
from typing import Any

import zmq
import zmq.asyncio

from ipcmem import protocol
from ipcmem.errors import IpcMemError, ProtocolError
from ipcmem.server import log
from ipcmem.server.pacing import in_background
from ipcmem.server.responder import Responder
from ipcmem.settings.address import Address

_MAX_CALLS_EACH = 1024
_BACKLOG = 16  # messages per connection, each way; a client has one request and one ping on each at a time


class Control:
    def __init__(self, responder: Responder, address: Address) -> None:
        self._responder, self._address = responder, address
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.MAXMSGSIZE, protocol.MAX_MESSAGE_BYTES)
        # ROUTER drops what goes past the limit, which only a client that does not read its replies reaches.
        self._socket.setsockopt(zmq.SNDHWM, _BACKLOG)
        self._socket.setsockopt(zmq.RCVHWM, _BACKLOG)

    def accept(self, listener: socket.socket) -> None:
        """An earlier listener stays, since closing it would drop the connections that it has accepted."""
        self._socket.setsockopt(zmq.USE_FD, listener.detach())
        self._socket.bind(str(self._address))

    def close(self) -> None:
        self._context.destroy(linger=200)

    async def serve(self) -> None:
        while True:
            peer, *frames = await self._socket.recv_multipart(copy=False)
            in_background(self._answer(peer.bytes, frames))
            await asyncio.sleep(0)  # under a flood, receiving never waits, and so never lets the rest run

    async def _answer(self, peer: bytes, frames: list[zmq.Frame]) -> None:
        reply: protocol.Message
        try:
            if len(frames) != 1:
                raise ProtocolError(f"a request is one frame, not {len(frames)}")
            call = protocol.decode(frames[0].bytes, protocol.ANY_CALL)
            if self._responder.is_outdated(call):
                reply = protocol.OUTDATED
            else:
                uid = int(str(frames[0].get("Peer-Address")).rsplit(":", 3)[1])
                reply = protocol.Reply(await self._call(call, uid))
        except Exception as error:
            if not isinstance(error, IpcMemError | ValueError):
                log.exception("a request failed")
            reply = protocol.failure_of(error)
        with contextlib.suppress(zmq.ZMQError):
            await self._socket.send_multipart([peer, protocol.encode(reply)], zmq.DONTWAIT, copy=False)

    async def _call(self, call: protocol.Call[Any], uid: int) -> object:
        member = self._responder.members.member(call.token, uid)
        if member.calls >= _MAX_CALLS_EACH and not isinstance(call.request, protocol.Ping):
            raise ProtocolError(f"a client can have {_MAX_CALLS_EACH} requests in progress")
        member.calls += 1
        try:
            return await self._responder.handle(member, call)
        finally:
            member.calls -= 1
