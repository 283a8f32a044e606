"""CuPy arrays."""

import sys
from typing import Any

from ipcmem.interop import libraries
from ipcmem.interop.strided import Strided


def describe(array: Any) -> Strided:
    with array.device:
        stream = sys.modules["cupy"].cuda.get_current_stream().ptr
    return Strided(array, array.data.ptr, array.shape, array.strides, array.dtype, array.device.id, stream)


def view(array: Strided) -> Any:
    cupy = libraries.load("cupy")
    low, high = array.bounds()
    memory = cupy.cuda.UnownedMemory(low, high - low, array.owner, array.device)
    pointer = cupy.cuda.MemoryPointer(memory, array.address - low)
    return cupy.ndarray(array.shape, array.dtype, pointer, array.strides if array.nbytes else None)
