"""Finds blocks for a parcel's copies when they are not all free, or are to share some."""

import random
import time
from collections import Counter
from typing import TypeAlias

from ipcmem import protocol
from ipcmem.client.memory.base_pool import allocate_in, block_size, info_of, session_of, take_from
from ipcmem.client.memory.pool import Complaint, Pool, built_in_pool, message_pool, refuse
from ipcmem.client.objects.parts import Piece, common_blocks
from ipcmem.client.references.reference import Reference
from ipcmem.client.session.session import Session
from ipcmem.errors import NeverFits, PoolExhausted
from ipcmem.settings.sizes import KiB, MiB

MESSAGE_BYTES = 64 * MiB  # of the small arrays and the pickle; beyond it they take a block of a pool
_SMALL_BYTES = 256 * KiB
_SLICE_SECONDS = 1.0


_Block: TypeAlias = tuple[int, list[Piece]]  # its size, and its pieces


def pool_for_pickle(session: Session, chosen: Pool | None, size: int) -> Pool:
    """Only a pickle that is too large for a message counts against a pool's capacity."""
    if size <= MESSAGE_BYTES:
        return message_pool(session)
    return chosen if chosen is not None and chosen.kind == "host" else built_in_pool(session, -1)


def allocate(session: Session, pieces: list[Piece], until: float, together: bool) -> None:
    """Out-of-band buffers that a message could hold need not wait for a full pool: the host's takes them."""
    optional = [piece for piece in pieces if piece.out_of_band and piece.pool.name != "host"]
    if optional and sum(piece.size for piece in optional) <= MESSAGE_BYTES:
        try:
            return _assign(_lay_out(pieces, together), 0)
        except PoolExhausted:
            for piece in optional:
                piece.pool = built_in_pool(session, -1)
    return _assign(_lay_out(pieces, together), until)


def _lay_out(pieces: list[Piece], together: bool) -> list[_Block]:
    """Rounding each array up can keep an item from fitting that nearly fills its pool, so its small ones then share."""
    totals: Counter[Pool] = Counter()
    for piece in () if together else pieces:
        totals[piece.pool] += block_size(piece.size)
    tight = {pool for pool, total in totals.items() if total > pool.capacity * 7 // 8}
    blocks: list[_Block] = []
    common: dict[Pool, list[Piece]] = {}
    for piece in pieces:
        if not piece.is_pickle and (together or (piece.pool in tight and piece.size < _SMALL_BYTES)):
            common.setdefault(piece.pool, []).append(piece)
        else:
            piece.start = 0
            blocks.append((piece.size, [piece]))
    return [block for sharing in common.values() for block in common_blocks(sharing)] + blocks


def _assign(blocks: list[_Block], until: float) -> None:
    references = allocate_all([(pieces[0].pool, size) for size, pieces in blocks], until)
    for (_, pieces), reference in zip(blocks, references, strict=True):
        for piece in pieces:
            piece.reference = reference


def _block_sizes(pool: Pool, sizes: list[tuple[Pool, int]]) -> list[int]:
    return [min(block_size(size), pool.capacity) for other, size in sizes if other is pool]


def allocate_all(sizes: list[tuple[Pool, int]], until: float) -> list[Reference]:
    """All or nothing: producers that each waited with a part in hand could wait for each other forever."""
    totals = {pool: sum(_block_sizes(pool, sizes)) for pool in {pool for pool, _ in sizes}}
    for pool, total in totals.items():
        if total > pool.capacity:
            refuse(pool, max(total, sum(size for other, size in sizes if other is pool)))
    complaint = Complaint()
    while True:
        taken: list[Reference | None] = []
        try:
            taken.append(allocate_in(*sizes[0], min(max(until - time.monotonic(), 0), _SLICE_SECONDS)))
            taken += [take_from(pool, size) for pool, size in sizes[1:]]
            _order([wanted for wanted, reference in zip(sizes, taken, strict=True) if reference is None])
            return [found or allocate_in(pool, size, 0) for (pool, size), found in zip(sizes, taken, strict=True)]
        except PoolExhausted as error:
            taken.clear()
            if isinstance(error, NeverFits):
                raise
            for pool, total in totals.items() if len(sizes) > 1 else ():
                session_of(pool).link.call(protocol.CheckLetters(info_of(pool).id, total))
            if time.monotonic() >= until:
                raise
            complaint.make_if_due(error)
        time.sleep(random.SystemRandom().uniform(0.001, 0.02))


def _order(missing: list[tuple[Pool, int]]) -> None:
    """Asks for all that each pool lacks in one request, and not in one per size."""
    for pool in {pool for pool, _ in missing} if len(missing) > 1 else ():
        counts = Counter(_block_sizes(pool, missing))
        session_of(pool).link.call(protocol.Stock(info_of(pool).id, list(counts.items())))
