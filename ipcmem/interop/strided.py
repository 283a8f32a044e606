"""The place and the layout of an array, whichever library it is from."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt

from ipcmem.interop.dtypes import DType


def packed_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(extent, 1)
    return tuple(reversed(strides))


@dataclass(slots=True)
class Strided:
    """An array, on the host or on a GPU."""

    owner: Any
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    device: int | None = None
    stream: int | None = None  # the one on which its pending writes are queued

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    @property
    def contiguous(self) -> bool:
        packed = packed_strides(self.shape, self.dtype.itemsize)
        return all(extent <= 1 or a == b for extent, a, b in zip(self.shape, self.strides, packed, strict=True))

    def bounds(self) -> tuple[int, int]:
        """The addresses of its first byte and of the one after its last."""
        low, high = self.address, self.address + self.dtype.itemsize
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if not extent:
                return self.address, self.address
            if stride < 0:
                low += (extent - 1) * stride
            else:
                high += (extent - 1) * stride
        return low, high

    def elements(self) -> npt.NDArray[Any]:
        """As a numpy array of plain bytes, which only a host array's may be read through."""
        interface = {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|u{size}" if (size := self.dtype.itemsize) in (1, 2, 4, 8) else f"|V{size}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))
