"""The one rule for objects that hold arrays: those in a pool go by reference, and the others are copied once."""

import random
import time
from collections import defaultdict
from typing import Any

import numpy as np

from ipcmem import driver, protocol
from ipcmem.client import native
from ipcmem.client.memory import copying
from ipcmem.client.memory.pool import Pool, named_pool
from ipcmem.client.native import Part
from ipcmem.client.objects import grouping
from ipcmem.client.objects.grouping import Piece
from ipcmem.client.session.session import Session
from ipcmem.errors import NeverFits, PoolExhausted
from ipcmem.interop import foreign, numpy
from ipcmem.interop.strided import Strided
from ipcmem.sizes import KiB

# Smaller copies share a block. A larger one gets its own, so that keeping one array does not keep the others.
_OWN_BLOCK_BYTES = 256 * KiB
_ALIGNMENT = 512


def _destination(session: Session, chosen: Pool | None, kinds: set[int], device: int | None) -> Pool:
    """The chosen pool, unless the array could not keep its type there."""
    if chosen is not None and (Part.NUMPY if chosen.kind == "device" else Part.CUPY) not in kinds:
        return chosen
    return named_pool(session, "host" if device is None else f"cuda:{driver.devices()[device]}")


class _Copier:
    def __init__(self, parcel: native.Parcel, private: list[tuple[int, int, Any]]) -> None:
        self._parcel = parcel
        self._indices, self.kinds, found = zip(*private, strict=True)
        self.arrays = [array if isinstance(array, Strided) else numpy.describe(array) for array in found]

    def _source(self, piece: Piece) -> Strided:
        first = self.arrays[piece.members[0]]
        if piece.gather:
            return foreign.compacted(first)
        size = piece.high - piece.low
        return Strided(first.owner, piece.low, (size,), (1,), np.dtype("uint8"), first.device, first.stream)

    def copy(self, piece: Piece, target: native.Reference | bytearray, start: int) -> None:
        source, at = self._source(piece), start + grouping.padding(piece)
        if isinstance(target, bytearray):
            copying.fill_host(np.ndarray(source.shape, source.dtype, target, at), source)
        else:
            copying.fill(native.make_buffer(target, source.shape, source.dtype, at), source)
        tensors = sum(self.kinds[member] == Part.TORCH for member in piece.members)
        storage = (start, at - start + piece.high - piece.low) if tensors > 1 and source.nbytes else None
        for member in piece.members:
            array = self.arrays[member]
            offset, strides = (at, None) if piece.gather else (at + array.address - piece.low, array.strides)
            self._parcel.place(
                self._indices[member], self.kinds[member], target, array.shape, array.dtype, offset, strides, storage
            )


def copy_private(
    session: Session, parcel: native.Parcel, pool: Pool | None, timeout: float | None, *, to_store: bool = False
) -> None:
    """A stored value is one block per pool, so that it maps at once and every array of it can be written to."""
    if not parcel.private:
        return
    until, copier = native.deadline(timeout), _Copier(parcel, parcel.private)
    blocks: defaultdict[tuple[Pool, int], list[tuple[Piece, int]]] = defaultdict(list)
    ends: defaultdict[tuple[Pool, int], int] = defaultdict(int)
    common: defaultdict[Pool, int] = defaultdict(int)
    for number, piece in enumerate(grouping.plan(copier.arrays), 1):
        size = grouping.padding(piece) + piece.high - piece.low
        kinds, device = {copier.kinds[m] for m in piece.members}, copier.arrays[piece.members[0]].device
        stays_on_host = device is None and (pool is None or pool.kind == "host")
        if stays_on_host and size <= native.INLINE_BYTES and not to_store and len(kinds) == len(piece.members) == 1:
            copier.copy(piece, bytearray(size), 0)
            continue
        target = _destination(session, pool, kinds, device)
        if size >= _OWN_BLOCK_BYTES and not to_store:
            key = target, number
        else:
            if ends[target, common[target]] + size > target._info.largest_buffer:
                common[target] = number
            key = target, common[target]
        start = ends[key]
        blocks[key].append((piece, start))
        ends[key] = start + -(-size // _ALIGNMENT) * _ALIGNMENT
    lasts = [(target, *pieces[-1]) for (target, _), pieces in blocks.items()]
    sizes = [(target, start + grouping.padding(last) + last.high - last.low) for target, last, start in lasts]
    for reference, pieces in zip(_allocate_all(sizes, until), blocks.values(), strict=True):
        for piece, start in pieces:
            copier.copy(piece, reference, start)


def _allocate_all(sizes: list[tuple[Pool, int]], until: float) -> list[native.Reference]:
    """All or nothing: producers that each waited with a part in hand could wait for each other forever."""
    for pool in {pool for pool, _ in sizes} if len(sizes) > 1 else ():
        total = sum(min(native.block_size(size), pool.capacity) for other, size in sizes if other is pool)
        if total > pool.capacity:
            pool._refuse(total)
    while True:
        references: list[native.Reference] = []
        try:
            for pool, size in sizes:
                references.append(
                    pool.empty(size, timeout=0 if references else max(until - time.monotonic(), 0))._reference
                )
            return references
        except PoolExhausted as error:
            references.clear()
            if isinstance(error, NeverFits) or time.monotonic() >= until:
                raise
        time.sleep(random.SystemRandom().uniform(0.001, 0.02))


def message_pool(session: Session) -> Pool:
    return named_pool(session, protocol.MESSAGE_POOL)


class Shared:
    """What `Client.share` returns. Its pickle loads as the original object, with the arrays in shared memory."""

    __module__ = "ipcmem"

    def __init__(self, session: Session, obj: object, pool: Pool | None, timeout: float | None) -> None:
        native.deadline(timeout)
        parcel = native.Parcel(session, obj)
        copy_private(session, parcel, pool, timeout)
        self._table, self._body = parcel.table(), parcel.body
        self._references = parcel.references
        self._transient = False  # its tickets die with this process

    def load(self) -> Any:
        """The object as a receiver would get it."""
        return _unpack(self._table, self._body, self._references)

    def __reduce__(self) -> Any:
        return _load, (self._table, self._body, native.write_tickets(self._references, self._transient))

    def _reduce_in_parcel(self) -> Any:
        """The parcel's message lists the blocks, so it needs no tickets."""
        return _unpack, (self._table, self._body, self._references)

    def __repr__(self) -> str:
        return (
            f"<ipcmem.Shared: {len(self._references)} buffer(s), {len(self._table) + len(self._body)} bytes of pickle>"
        )


def _unpack(table: bytes, body: bytes, references: list[native.Reference]) -> Any:
    return native.unpack(native.read_table(table), body, references, False)


def _load(table: bytes, body: bytes, tickets: list[bytes | Exception]) -> Any:
    return _unpack(table, body, [native.load_reference(ticket) for ticket in tickets])
