"""An object that travels through any pickle, with its arrays in shared memory.

Whoever may still read its values holds a token: the `Shared` itself, each unloaded pickle, and each reader while it
loads. So the reader that frees the token is the last, and needs no copies.
"""

import copy
from collections.abc import Collection
from typing import Any

from ipcmem.client import native
from ipcmem.client.memory.pool import Pool, message_pool
from ipcmem.client.native import Access
from ipcmem.client.session.session import Session
from ipcmem.settings.sizes import KiB

_PIPE_BYTES = 64 * KiB  # a longer pickle is quicker through shared memory


class Shared:
    """What `Client.share` returns. Its pickle loads as the original object, with the arrays in shared memory."""

    __module__ = "ipcmem"

    def __init__(
        self,
        session: Session,
        obj: object,
        pool: Pool | None,
        timeout: float | None,
        stream: object = None,
        writable: bool | None = None,
    ) -> None:
        until, parcel = native.deadline(timeout), native.Parcel(session, obj, stream, writable=writable)
        parcel.plan(pool, room=_PIPE_BYTES)
        parcel.place(until)
        self._session, self._pool, self._writable = session, pool, writable
        self._payload, self._references = parcel.payload(), parcel.references
        if parcel.has_values and writable is None:
            self._references = [*self._references, message_pool(session)._allocate(1, timeout)]

    def load(self) -> Any:
        """The object as a receiver would get it."""
        return native.unpack(self._payload, self._references)

    def __reduce__(self) -> Any:
        return _load, (self._payload, native.write_tickets(self._references, False))

    def _reduce_in_parcel(self, is_snapshot: bool) -> Any:
        """The parcel's message lists the blocks, so it needs no tickets."""
        if is_snapshot:
            return _itself, (self.load(),)
        return native.unpack, (self._payload, self._references, native.READ_ONLY)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Shared":
        return Shared(self._session, copy.deepcopy(self.load(), memo), self._pool, 0, writable=self._writable)

    def __repr__(self) -> str:
        return f"<ipcmem.Shared: {len(self._references)} buffer(s), {len(self._payload)} bytes of pickle>"


class Handover:
    """A `Shared` for one reader, with the blocks that are `given`. Its tickets die with this process.

    It leaves GPU arrays on their GPU.
    """

    def __init__(self, obj: object, pool: Pool, timeout: float, given: Collection[native.Reference]) -> None:
        until, parcel = native.deadline(timeout), native.Parcel(pool._session, obj, given=given)
        parcel.plan(pool, stay=True, room=_PIPE_BYTES)
        parcel.place(until)
        self._payload, self._references = parcel.payload(), parcel.references

    def __reduce__(self) -> Any:
        return _take, (self._payload, native.write_tickets(self._references, True))


def _itself(obj: Any) -> Any:
    return obj


def _contents(payload: bytes, tickets: list[bytes | Exception]) -> native.Contents:
    return native.contents_of(payload, [native.load_reference(ticket) for ticket in tickets])


def _load(payload: bytes, tickets: list[bytes | Exception]) -> Any:
    contents = _contents(payload, tickets)
    return contents.load(Access.LAST if contents.has_values and contents.references[-1].end_if_last() else Access.OWN)


def _take(payload: bytes, tickets: list[bytes | Exception]) -> Any:
    return _contents(payload, tickets).load(Access.LAST)
