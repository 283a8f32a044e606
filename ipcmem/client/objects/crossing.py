"""Copies a message to another daemon, in chunks. Whoever uses this carries the manifest and the chunks across.

Nothing here loads the object, so the carrier needs neither its classes nor its libraries.
"""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from ipcmem.client.memory import copying
from ipcmem.client.memory.base_buffer import make_buffer
from ipcmem.client.memory.pool import Pool, message_pool
from ipcmem.client.objects import placing
from ipcmem.client.objects.contents import Contents, read_message
from ipcmem.client.objects.parcel import parcel_of, write_message
from ipcmem.client.objects.parts import aligned
from ipcmem.client.references.reference import Reference, reference_to
from ipcmem.client.session.session import STAYS, Session
from ipcmem.errors import StaleBuffer
from ipcmem.interop import numpy
from ipcmem.interop.strided import Strided

Name: TypeAlias = tuple[int, int]  # a block and its generation
Bytes: TypeAlias = npt.NDArray[np.uint8]

_ALIGNMENT = 512  # of a block, which every array in it keeps


class Stretch(NamedTuple):
    """Bytes of one block that the object uses."""

    block: Name
    source: int
    size: int
    place: int  # of the block in the message's list, and so of its copy
    target: int


Chunk: TypeAlias = list[Stretch]


@dataclass(frozen=True)
class Manifest:
    """A message without its blocks' bytes. The copy of a block has only its stretches, so a view costs its own size."""

    sizes: list[int]  # of the copies
    stretches: list[Stretch]
    form: tuple[list[tuple[Any, ...]], bytes, int, int, int]  # with the offsets that the copies will have

    def chunks(self, largest: int) -> Iterator[Chunk]:
        chunk, room = [], largest
        for block, source, size, place, target in self.stretches:
            while size:
                taken = min(size, room)
                chunk.append(Stretch(block, source, taken, place, target))
                source, size, target, room = source + taken, size - taken, target + taken, room - taken
                if not room:
                    yield chunk
                    chunk, room = [], largest
        if chunk:
            yield chunk


def hold(session: Session, name: Name) -> Reference:
    session.check_alive()
    reference = reference_to(session, *name)
    if reference is None:
        raise StaleBuffer("the object is gone: its sender has died, or has let go of it")
    return reference


def open_message(session: Session, name: Name) -> Contents:
    """Once the GPU work on its blocks has finished. The contents keep the message alive."""
    contents = read_message(hold(session, name))
    for reference in contents.references:
        reference.wait(math.inf)
    return contents


def _range_of(row: tuple[Any, ...], reference: Reference, is_whole: bool) -> tuple[int, int]:
    if is_whole:
        if reference.is_tagged:
            raise TypeError(STAYS)
        return 0, reference.place[3]
    _, _, shape, dtype, offset, strides, _, storage, *_ = row
    if storage is not None:
        return storage[0], storage[0] + storage[1]
    array = make_buffer(reference, shape, dtype, offset, strides)
    return Strided(None, offset, array.shape, array.strides, array.dtype).bounds()


def _stretches(block: Name, place: int, ranges: list[tuple[int, int]]) -> list[Stretch]:
    merged: list[list[int]] = []
    for low, high in sorted(ranges):
        low -= low % _ALIGNMENT
        if merged and low <= aligned(merged[-1][1]):
            merged[-1][1] = max(merged[-1][1], high)
        else:
            merged.append([low, high])
    stretches, end = [], 0
    for low, high in merged:
        stretches.append(Stretch(block, low, high - low, place, end))
        end += aligned(high - low)
    return stretches


def _moved(row: tuple[Any, ...], stretches: list[Stretch]) -> tuple[Any, ...]:
    kind, place, shape, dtype, offset, strides, readonly, storage, *rest = row
    stretch = stretches[bisect.bisect_right(stretches, offset, key=lambda each: each.source) - 1]
    shift = stretch.target - stretch.source
    storage = storage and (storage[0] + shift, storage[1])
    return kind, place, shape, dtype, offset + shift, strides, readonly, storage, *rest


def describe(contents: Contents) -> Manifest:
    references, is_whole = contents.references, contents.names_whole_block
    rows, data, inline_size, body_size, spilled = contents.form()
    ranges: list[list[tuple[int, int]]] = [[] for _ in references]
    for row in rows:
        if row[1] >= 0:
            ranges[row[1]].append(_range_of(row, references[row[1]], is_whole(row)))
    if spilled >= 0:
        ranges[spilled].append((0, inline_size + body_size))
    by_block = [_stretches(reference.name, place, ranges[place]) for place, reference in enumerate(references)]
    rows = [row if row[1] < 0 or is_whole(row) else _moved(row, by_block[row[1]]) for row in rows]
    return Manifest(
        [stretches[-1].target + stretches[-1].size for stretches in by_block],
        [stretch for stretches in by_block for stretch in stretches],
        (rows, data, inline_size, body_size, spilled),
    )


def read(session: Session, chunk: Chunk) -> list[Bytes]:
    """Views of host memory, and copies of a GPU's. A block that has been used again since raises StaleBuffer."""
    buffers = [make_buffer(hold(session, each.block), each.size, "uint8", each.source) for each in chunk]
    return [buffer.copy_to_host() if buffer.pool.kind == "device" else buffer.numpy() for buffer in buffers]


class Arrival:
    """The copies of a manifest's blocks, one in each of the pools. Several threads may write chunks at once."""

    def __init__(self, session: Session, manifest: Manifest, pools: list[Pool], until: float) -> None:
        self._session, self._form = session, manifest.form
        self._blocks = placing.allocate_all(list(zip(pools, manifest.sizes, strict=True)), until) if pools else []

    def write(self, chunk: Chunk, arrays: list[Bytes]) -> None:
        for stretch, array in zip(chunk, arrays, strict=True):
            if array.shape != (stretch.size,):
                raise ValueError(f"a stretch of {stretch.size} bytes arrived with {array.size}")
            target = make_buffer(self._blocks[stretch.place], stretch.size, "uint8", stretch.target)
            copying.fill(target, numpy.describe(array))

    def finish(self) -> Contents:
        """The message, once every chunk has been written."""
        parcel = parcel_of(self._session, self._blocks, *self._form)
        message = write_message(message_pool(self._session), parcel, 0)
        return open_message(self._session, message.name)

    def close(self) -> None:
        self._blocks = []
