"""Arrays that speak DLPack. `capsule` has the native half."""

from collections.abc import Callable
from typing import Any

from ipcmem.interop import capsule, dtypes
from ipcmem.interop.strided import Strided, packed_strides

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13  # DLPack's device types


def describe(array: Any, stream_on: Callable[[int], int]) -> Strided:
    kind, ordinal = array.__dlpack_device__()
    if kind not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED):
        raise TypeError(f"cannot copy from DLPack device type {int(kind)}")
    device = max(int(ordinal), 0) if kind in (CUDA, CUDA_MANAGED) else None
    stream = None if device is None else stream_on(device)
    try:
        owner = array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:  # a producer from before DLPack 1.0
        owner = array.__dlpack__(stream=stream)
    address, _, dlpack_type, shape, steps = capsule.peek(owner)
    dtype = dtypes.from_dlpack(*dlpack_type)
    size = dtype.itemsize
    strides = packed_strides(shape, size) if steps is None else tuple(step * size for step in steps)
    return Strided(owner, address, shape, strides, dtype, device, stream)
