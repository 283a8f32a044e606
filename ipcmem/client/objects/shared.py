"""An object that travels through any pickle, with its arrays in shared memory.

Whoever may still read its values holds a token: the `Shared` itself, each unloaded pickle, and each reader while it
loads. So the reader that frees the token is the last, and needs no copies.
"""

import copy
from collections.abc import Collection
from typing import Any

from ipcmem.client.memory.base_pool import allocate_in, session_of
from ipcmem.client.memory.pool import Pool, message_pool
from ipcmem.client.memory.tickets import load_reference, load_references, write_tickets  # noqa: F401  (stored values name the first)
from ipcmem.client.objects.contents import Access, Contents, contents_of
from ipcmem.client.objects.parcel import READ_ONLY, Parcel
from ipcmem.client.references.reference import Reference
from ipcmem.client.session.session import Session
from ipcmem.client.transport.limits import deadline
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
        until, parcel = deadline(timeout), Parcel(session, obj, stream, writable=writable)
        parcel.plan(pool, room=_PIPE_BYTES)
        parcel.place(until)
        self._session, self._pool, self._writable = session, pool, writable
        self._payload, self._references = parcel.payload(), parcel.references
        if parcel.has_values and writable is None:
            self._references = [*self._references, allocate_in(message_pool(session), 1, timeout)]

    def load(self) -> Any:
        """The object as a receiver would get it."""
        return unpack(self._payload, self._references)

    def __reduce__(self) -> Any:
        return _load, (self._payload, write_tickets(self._references, False))

    def __reduce_in_parcel__(self, is_snapshot: bool) -> Any:
        """The parcel's message lists the blocks, so it needs no tickets."""
        if is_snapshot:
            return _itself, (self.load(),)
        return unpack, (self._payload, self._references, READ_ONLY)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Shared":
        return Shared(self._session, copy.deepcopy(self.load(), memo), self._pool, 0, writable=self._writable)

    def __repr__(self) -> str:
        return f"<ipcmem.Shared: {len(self._references)} buffer(s), {len(self._payload)} bytes of pickle>"


class Handover:
    """A `Shared` for one reader, with the blocks that are `given`. Its tickets die with this process.

    It leaves GPU arrays on their GPU.
    """

    def __init__(self, obj: object, pool: Pool, timeout: float, given: Collection[Reference]) -> None:
        until, parcel = deadline(timeout), Parcel(session_of(pool), obj, given=given)
        parcel.plan(pool, stay=True, room=_PIPE_BYTES)
        parcel.place(until)
        self._payload, self._references = parcel.payload(), parcel.references

    def __reduce__(self) -> Any:
        return _take, (self._payload, write_tickets(self._references, True))


def unpack(payload: bytes, references: list[Reference], readonly: bool = False) -> Any:
    return contents_of(payload, references).load(Access.READ if readonly else Access.OWN)


def _itself(obj: Any) -> Any:
    return obj


def _contents(payload: bytes, tickets: list[bytes | Exception]) -> Contents:
    return contents_of(payload, load_references(tickets))


def _load(payload: bytes, tickets: list[bytes | Exception]) -> Any:
    contents = _contents(payload, tickets)
    return contents.load(Access.LAST if contents.values() and contents.references[-1].end_if_last() else Access.OWN)


def _take(payload: bytes, tickets: list[bytes | Exception]) -> Any:
    return _contents(payload, tickets).load(Access.LAST)
