"""Finds the bytes and the layout of anybody's array."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ipcmem.interop import cupy, dlpack, dtypes, numpy, torch, torch_streams
from ipcmem.interop.libraries import is_instance
from ipcmem.interop.strided import Strided, packed_strides
from ipcmem.system import driver

_DLPACK_GPUS = 2, 13  # CUDA's own memory, and managed memory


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
        return _from_cuda_interface(array, interface)
    found = np.asarray(memoryview(array) if isinstance(array, bytes) else array)
    if isinstance(array, str) or (found.dtype.hasobject and not found.ndim):
        raise TypeError(f"cannot copy from a {type(array).__name__}: it is neither an array nor a buffer")
    return numpy.describe(found)


def _from_cuda_interface(array: Any, interface: dict[str, Any]) -> Strided:
    """Numba's arrays, for one, have it."""
    if interface.get("mask") is not None:
        raise TypeError("cannot copy a masked array: a buffer has no mask")
    fields = interface.get("descr") if interface["typestr"][1] == "V" else None
    dtype = dtypes.resolve(fields if fields and fields[0][0] else interface["typestr"])[0]
    address, shape = int(interface["data"][0] or 0), tuple(interface["shape"])
    strides = tuple(interface.get("strides") or packed_strides(shape, dtype.itemsize))
    device = driver.current_device()
    if address:
        with driver.context(device):
            which = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            device = int(driver.call("cuPointerGetAttribute", which, address))
    return Strided(array, address, shape, strides, dtype, device, interface.get("stream"))


def can_be_on_gpu(cls: type) -> bool:
    return hasattr(cls, "__dlpack_device__") or hasattr(cls, "__cuda_array_interface__")


def is_on_gpu(array: Any) -> bool:
    """For an object whose class can be."""
    if is_instance(array, "torch", "Tensor"):
        return bool(array.is_cuda)
    with contextlib.suppress(Exception):  # it lacks the method, or DLPack lacks its type, as with Arrow's text
        return array.__dlpack_device__()[0] in _DLPACK_GPUS
    return hasattr(array, "__cuda_array_interface__")


def has_current_stream(array: object) -> bool:
    return is_instance(array, "torch", "Tensor") or is_instance(array, "cupy", "ndarray")


def current_streams(gpu: int) -> set[int]:
    """This thread's, in the libraries that have one."""
    streams = sys.modules.get("cupy.cuda.stream")
    cupys = streams and streams.get_current_stream(gpu).ptr
    return {torch.current_stream(gpu), cupys or driver.LEGACY_STREAM}


def _named_handle(stream: Any) -> Any:
    if isinstance(stream, type) or getattr(stream, "is_closed", False) is True:
        return None
    if hasattr(stream, "__cuda_stream__"):
        found = stream.__cuda_stream__
        return int((found() if callable(found) else found)[1])
    if is_instance(stream, "torch", "Stream"):
        return torch_streams.handle_of(stream) if stream.device.type == "cuda" else None
    if is_instance(stream, "cupy.cuda.stream", "_BaseStream"):
        return stream.ptr
    return int(stream) if type(stream).__name__ == "CUstream" else getattr(stream, "cuda_stream", stream)


def stream_handle(stream: Any) -> int:
    """The driver's handle for a torch, CuPy, Numba or cuda.core stream, or for a bare handle."""
    handle = stream if type(stream) is int else _named_handle(stream)
    if type(handle) is int and 0 <= handle < 1 << 64:
        return handle
    raise TypeError(f"stream must be an open torch, CuPy or cuda.core stream, or a stream's handle, not {stream!r}")


def default_streams_gpu(stream: Any) -> int:
    """Only torch's default streams belong to one GPU. The others mean the current one's."""
    return int(stream.device_index) if is_instance(stream, "torch", "Stream") else driver.current_device()
