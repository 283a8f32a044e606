"""A list of any host objects, in shared memory once."""

import contextlib
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

from ipcmem.client.datasets.base import Dataset
from ipcmem.client.datasets.chunks import BasePacked, Packer, map_chunks, new_packed, parts_of
from ipcmem.client.memory.base_pool import allocate_in, block_size, session_of
from ipcmem.client.memory.pool import Pool, memory_limit, refuse
from ipcmem.client.memory.tickets import load_references, write_tickets
from ipcmem.client.references.reference import Reference
from ipcmem.client.session.segments import mapping_lazily
from ipcmem.client.transport.limits import deadline
from ipcmem.errors import IpcMemError


class Packed(BasePacked, Dataset):
    """A read-only sequence, each of whose elements comes back as a private copy. Get one from `Client.pack`."""

    __module__ = "ipcmem"
    __slots__ = ("__weakref__",)

    def __reduce_in_parcel__(self, is_snapshot: bool = False) -> Any:
        return _load, parts_of(self)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<ipcmem.Packed: {len(self):,} elements>"


def _load(references: list[Reference], counts: list[int], indices: range) -> Packed:
    """Maps it now, so that no read needs the daemon. An exception here would hang a multiprocessing.Pool."""
    packed = new_packed(Packed, references, counts, indices)
    with contextlib.suppress(IpcMemError, OSError), mapping_lazily():  # the first read meets it again
        map_chunks(packed)
    return packed


def _reduce(packed: Packed) -> Any:
    references, *rest = parts_of(packed)
    return _redeem, (write_tickets(references, False), *rest)


def _redeem(tickets: list[bytes | Exception], counts: list[int], indices: range) -> Packed:
    return _load(load_references(tickets), counts, indices)


ForkingPickler.register(Packed, _reduce)


def _elements_of(iterable: Any) -> Iterable[object]:
    """A map-style dataset need not raise IndexError at its end."""
    if hasattr(iterable, "__iter__") or not (hasattr(iterable, "__len__") and hasattr(iterable, "__getitem__")):
        return iter(iterable)  # type: ignore[no-any-return]
    return (iterable[index] for index in range(len(iterable)))


def pack(iterable: Iterable[object], pool: Pool, timeout: float | None) -> Packed:
    if pool.kind == "device":
        raise ValueError(f"elements are host objects, so they cannot go into the device pool {pool.name!r}")
    deadline(timeout)  # a bad one is refused before the iterable is used up
    taken = 0

    def allocate(size: int) -> Reference:
        nonlocal taken
        if taken + size > pool.capacity:  # it would wait for its own chunks
            refuse(pool, taken + size)
        taken += block_size(size)
        with memory_limit(timeout):
            return allocate_in(pool, size, timeout)

    packer = Packer(session_of(pool), allocate)
    try:
        packer.pack(_elements_of(iterable))
        return new_packed(Packed, packer.references, packer.counts, range(sum(packer.counts)))
    finally:
        del packer  # or an error's traceback would keep the chunks
