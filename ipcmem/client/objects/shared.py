"""An object that travels through any pickle, with its arrays in shared memory."""

import copy
from typing import Any

from ipcmem.client import native
from ipcmem.client.memory.pool import Pool
from ipcmem.client.session.session import Session
from ipcmem.sizes import KiB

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
        *,
        stream: object = None,
        from_worker: bool = False,
    ) -> None:
        """A batch `from_worker` leaves GPU arrays on their GPU, and its tickets die with this process."""
        until, parcel = native.deadline(timeout), native.Parcel(session, obj, stream)
        parcel.plan(pool, stay=from_worker, room=_PIPE_BYTES)
        parcel.place(until)
        self._session, self._pool = session, pool
        self._payload, self._references, self._transient = parcel.payload(), parcel.references, from_worker

    def load(self) -> Any:
        """The object as a receiver would get it."""
        return native.unpack(self._payload, self._references)

    def __reduce__(self) -> Any:
        return _load, (self._payload, native.write_tickets(self._references, self._transient))

    def _reduce_in_parcel(self) -> Any:
        """The parcel's message lists the blocks, so it needs no tickets."""
        return native.unpack, (self._payload, self._references, native.READ_ONLY)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Shared":
        return Shared(self._session, copy.deepcopy(self.load(), memo), self._pool, 0)

    def __repr__(self) -> str:
        return f"<ipcmem.Shared: {len(self._references)} buffer(s), {len(self._payload)} bytes of pickle>"


def _load(payload: bytes, tickets: list[bytes | Exception]) -> Any:
    return native.unpack(payload, [native.load_reference(ticket) for ticket in tickets])
