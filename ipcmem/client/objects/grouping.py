"""Decides which bytes to copy, so that arrays that shared storage still do and nothing else comes along."""

from dataclasses import dataclass

import numpy as np

from ipcmem.interop.strided import Strided

_ALIGNMENT = 16  # of any element
_MOST_COMPARED = 64
_MOST_WORK = 10_000


@dataclass
class Piece:
    """One copy: a range of addresses as it is, or with `gather` the elements of equal arrays in C order."""

    members: list[int]  # indices into the caller's arrays
    low: int
    high: int
    gather: bool = False


def _share_elements(left: Strided, right: Strided) -> bool:
    try:  # works on addresses alone, so those of a GPU will do
        return bool(np.shares_memory(left.numpy(), right.numpy(), max_work=_MOST_WORK))  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _overlapping(arrays: list[Strided]) -> list[Piece]:
    pieces: list[Piece] = []
    last_device = None
    ranges = [(-1 if a.device is None else a.device, *a.bounds(), i) for i, a in enumerate(arrays) if a.nbytes]
    for device, low, high, index in sorted(ranges):
        if device == last_device and low < pieces[-1].high:
            pieces[-1].members.append(index)
            pieces[-1].high = max(pieces[-1].high, high)
        else:
            pieces.append(Piece([index], low, high))
        last_device = device
    return pieces


def _untangled(piece: Piece, arrays: list[Strided]) -> list[Piece]:
    """Two columns of a table overlap in range, but have no element in common."""
    groups: list[list[int]] = []
    for index in piece.members:
        linked = [g for g in groups if any(_share_elements(arrays[index], arrays[other]) for other in g)]
        groups = [g for g in groups if g not in linked] + [[index, *(other for g in linked for other in g)]]
    pieces = []
    for group in groups:
        lows, highs = zip(*(arrays[index].bounds() for index in group), strict=True)
        pieces.append(Piece(group, min(lows), max(highs)))
    return pieces


def plan(arrays: list[Strided]) -> list[Piece]:
    pieces = [Piece([index], 0, 0, gather=True) for index, array in enumerate(arrays) if not array.nbytes]
    for found in _overlapping(arrays):
        sparse = found.high - found.low > sum(arrays[index].nbytes for index in found.members)
        for piece in _untangled(found, arrays) if sparse and len(found.members) <= _MOST_COMPARED else [found]:
            first = arrays[piece.members[0]]
            layouts = {(a.address, a.shape, a.strides, a.dtype) for a in map(arrays.__getitem__, piece.members)}
            if len(layouts) == 1 and piece.high - piece.low > first.nbytes:
                piece.gather, piece.low, piece.high = True, 0, first.nbytes
            pieces.append(piece)
    return pieces


def padding(piece: Piece) -> int:
    """The bytes to leave in front of a copy, so that each of its arrays stays as aligned as it was."""
    return piece.low % _ALIGNMENT if len(piece.members) > 1 else 0
