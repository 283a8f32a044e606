"""Keeps calls going whatever room the pools have.

A server holds a request while it places the reply, and a program may keep every result. So a wait for memory could
last for ever. Host arrays that find no room pass through the daemon's own pool instead, and nothing stays there.
"""

import time
import weakref

from ipcmem.client.memory.base_pool import session_of
from ipcmem.client.memory.pool import Pool, message_pool, pool_by_id
from ipcmem.client.objects.parcel import Parcel
from ipcmem.client.objects.parts import Piece
from ipcmem.client.references.reference import Reference
from ipcmem.client.session.session import Session
from ipcmem.errors import NeverFits, PoolExhausted

_IN_FLIGHT_SHARE = 4  # one caller's requests take up to a quarter of a pool
_KEPT_SHARE = 2  # and one process's results up to half
_MOST_KEPT = 1 << 17  # blocks
_REPLY_SECONDS = 10.0  # to wait for GPU memory, which has nowhere else to go


def allowance(pool: Pool, most_bytes: int) -> int:
    return min(pool.capacity // _IN_FLIGHT_SHARE, most_bytes) or 1


def weight_of(pieces: list[Piece], most_bytes: int) -> float:
    """A caller sends no more once the weights of its calls add up to 1."""
    return sum(piece.size / allowance(piece.pool, most_bytes) for piece in pieces)


def place(parcel: Parcel, until: float, is_pressing: bool) -> bool:
    """Copies the values. Returns False if their pools are full for now, unless it `is_pressing`."""
    try:
        parcel.place(0)
        return True
    except PoolExhausted as error:
        if not is_pressing and not isinstance(error, NeverFits):
            return False
    for piece in parcel.pieces:
        if piece.pool.kind != "device":
            piece.pool = message_pool(session_of(piece.pool))
    parcel.place(until)
    return True


def place_now(parcel: Parcel) -> None:
    """In the built-in pools."""
    if parcel.plan(None):
        place(parcel, time.monotonic() + _REPLY_SECONDS, True)


class _Kept:
    """The host blocks that results were left in. A block does not say when it ends, so a full list is looked over."""

    def __init__(self) -> None:
        self._sizes: dict[tuple[int, int], int] = {}
        self._total = self._pause = 0

    def admit(self, session: Session, sizes: dict[tuple[int, int], int], most: int) -> bool:
        wanted = sum(sizes.values())
        if self._total + wanted > most and self._pause <= 0:
            self._sizes = {name: size for name, size in self._sizes.copy().items() if session.is_live(*name)}
            self._total, self._pause = sum(self._sizes.copy().values()), len(self._sizes) // 16
        self._pause -= 1
        if self._total + wanted > most:
            return False
        self._sizes.update(sizes)
        self._total += wanted
        return True


_kept: "weakref.WeakKeyDictionary[Session, _Kept]" = weakref.WeakKeyDictionary()


def may_keep(session: Session, values: list[Reference]) -> bool:
    """Whether a result's values may stay in their blocks. If not, those on the host are copied to private memory."""
    sizes, capacity = {}, 0
    for reference in values:
        pool_id, _, _, size = reference.place
        pool = pool_by_id(session, pool_id)
        if pool is message_pool(session):
            return False
        if pool.kind == "host":
            sizes[reference.name], capacity = max(size, pool.capacity // _KEPT_SHARE // _MOST_KEPT), pool.capacity
    kept = _kept.get(session) or _kept.setdefault(session, _Kept())
    return not sizes or kept.admit(session, sizes, capacity // _KEPT_SHARE)
