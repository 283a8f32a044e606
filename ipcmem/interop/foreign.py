"""Finds the bytes and the layout of anybody's array."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ipcmem.interop import cuda_interface, cupy, dlpack, numpy, torch
from ipcmem.interop.libraries import is_instance
from ipcmem.interop.strided import Strided


def describe(array: Any, stream_on: Callable[[int], int]) -> Strided:
    """`stream_on` gives our stream on a GPU, which a DLPack producer makes wait for its writes."""
    if is_instance(array, "numpy.ma", "MaskedArray"):
        raise TypeError("cannot copy a masked array: a buffer has no mask, so pass array.filled()")
    if isinstance(array, np.ndarray | np.generic):
        return numpy.describe(np.asarray(array))
    if is_instance(array, "torch", "Tensor"):
        return torch.describe(array)
    if is_instance(array, "cupy", "ndarray"):
        return cupy.describe(array)
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return dlpack.describe(array, stream_on)
    if interface := getattr(array, "__cuda_array_interface__", None):
        return cuda_interface.describe(array, interface)
    found = np.asarray(memoryview(array) if isinstance(array, bytes) else array)
    if isinstance(array, str) or (found.dtype.hasobject and not found.ndim):
        raise TypeError(f"cannot copy from a {type(array).__name__}: it is neither an array nor a buffer")
    return numpy.describe(found)


def stream_handle(stream: Any) -> int:
    """The driver's handle for a torch, CuPy, Numba or cuda.core stream, or for a bare handle."""
    if hasattr(stream, "__cuda_stream__"):
        found = stream.__cuda_stream__
        return int((found() if callable(found) else found)[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle).__name__ == "CUstream" or (type(handle) is int and handle >= 0):
        return int(handle)
    raise TypeError(f"stream must be a torch, CuPy or cuda.core stream, or a stream's handle, not {stream!r}")
